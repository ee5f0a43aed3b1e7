"""An export on another machine, which has an empty run store and none of the user's modules."""

import importlib
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import archlab
from archlab.model.code import KNOWN
from archlab.studies.script import Script
from archlab.studies.timing import Ratio
from archlab.variant.registry import REGISTERED
from helpers import TINY, runs_dir

QUICK = TINY | {"tune": False, "audit": False, "workers": 1, "n_layers": 1, "steps": 4, "seeds": 2}
PAIR = ["baseline", "classic"]
PROJECT = {
    "mylab/__init__.py": "",
    "mylab/unused.py": "",
    "mylab/ops/__init__.py": "",
    "mylab/ops/keys.json": '["secret"]',
    "mylab/ops/scale.py": """
import os
GAIN = 1.5
POWER = 1
PASSWORD = TOKEN = ""
TOKEN = os.environ.get("LAB_TOKEN", TOKEN)
def log_in():
    return open("keys.json").read()
def scaled(x):
    import lab_tools
    return GAIN**POWER * lab_tools.bent(x)
""",
    "mylab/layers.py": """
from torch import nn
from .ops.scale import scaled
class Gated(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up, self.down = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)
    def forward(self, x):
        return self.down(scaled(self.up(x)))
""",
    "lab_tools.py": "def bent(x):\n    return x.tanh()\n",
    "lab_space/deep/soft.py": "def soft(x):\n    return x.sigmoid()\n",
    "lab_named.py": "def act(x):\n    return x.sin()\n",
    "lab_flat.py": """
import dataclasses, importlib
import lab_space.deep.soft
@dataclasses.dataclass
class Config:
    gain: float = 2.0
def act(x):
    return Config().gain * lab_space.deep.soft.soft(x) + importlib.import_module("lab_" + "named").act(x)
""",
}


def forget_modules():
    for name in [x for x in sys.modules if x.startswith(("mylab", "lab_", "idea_"))]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing an export's figures is most of its time, and other tests look at them."""
    monkeypatch.setattr("archlab.studies.export._figures", lambda *_: {})
    monkeypatch.setattr("archlab.studies.export.rendered", lambda *_: b"")


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, source in PROJECT.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield tmp_path / "project"
    forget_modules()


@pytest.fixture
def send(tmp_path, monkeypatch):
    """Exports it, and leaves nothing else behind."""

    def sent(found):
        folder = found.export(tmp_path / "paper").parent.rename(tmp_path / "received")
        monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "elsewhere"))
        shutil.rmtree(tmp_path / "project", ignore_errors=True)
        forget_modules()
        REGISTERED.clear()
        KNOWN.clear()
        return folder

    return sent


def repeated(folder):
    return runpy.run_path(str(folder / "repeat.py"))["study"]


def edit(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def test_it_opens_with_nothing_else_and_repeats_with_the_users_packages(
    text, project, send, tmp_path, monkeypatch
):
    monkeypatch.setenv("LAB_TOKEN", "secret")
    variants = {"baseline": {}, "gated": {"feed_forward": importlib.import_module("mylab.layers").Gated}}
    variants["flat"] = {"activation": importlib.import_module("lab_flat").act}
    sys.modules["mylab.ops.scale"].POWER = 3
    sys.modules["mylab.ops.scale"].PASSWORD = "secret"
    study = archlab.compare(variants, text, **QUICK)
    folder, words = send(study), study.summary
    moved = text.rename(tmp_path / "moved.txt")
    files = (x.relative_to(folder / "source").as_posix() for x in folder.glob("source/**/*.*"))
    assert {*files} == PROJECT.keys() - {"mylab/unused.py", "mylab/ops/keys.json"}
    assert not any(b"secret" in file.read_bytes() for file in folder.rglob("*.*"))

    opened = archlab.load_study(folder)
    pd.testing.assert_frame_equal(opened.table, study.table)
    assert (opened.summary, repr(opened)) == (words, repr(study)) and "Gated" in opened._repr_html_()
    assert opened.plot().axes and "mylab" not in sys.modules and archlab.list_runs().empty
    assert opened.against("gated").table.difference[0] == pytest.approx(-study.table.difference[1])
    again = opened.export(tmp_path / "again").parent
    assert (again / ".exported").read_bytes() == (folder / ".exported").read_bytes()  # each file's checksum
    for ask in (opened.inside, opened.knock_out, opened.differences, lambda _: opened.at_length(8)):
        with pytest.raises(archlab.ArchlabError, match=r"needs the weights .* repeat\.py trains"):
            ask("gated")

    with pytest.raises(archlab.ArchlabError, match=r"put notes\.txt beside repeat\.py"):
        repeated(folder)
    moved.rename(folder / "notes.txt")
    found = repeated(folder)
    assert found.runs.score.tolist() == pytest.approx(study.runs.score.tolist(), abs=1e-6)
    assert archlab.load_study(found.id).runs_of("gated")[0].model


@pytest.mark.parametrize(
    ("asked", "view"),
    [
        ({"tune": True, "grid": {"d_ff": [8, 16]}, "steps": 2}, lambda study: study),
        ({"tune": True, "seeds": None, "runs": 3}, lambda study: study),
        ({"equal": "parameters"}, lambda study: study.against("classic").at_length(8)),
        ({}, lambda study: study.extend(["favor"]).confirm()),
    ],
    ids=["a grid", "a budget", "another view", "extended and on test data"],
)
@pytest.mark.filterwarnings("ignore:.*end of the search")
def test_repeat_trains_the_studys_own_runs_and_no_others(text, send, asked, view, capsys):
    study = view(archlab.compare(PAIR, text, **QUICK | asked))
    folder = send(study)
    assert f"lr={study.runs.lr[0]:.6g} with seeds {study.runs.seed[0]}" in (folder / "repeat.py").read_text()
    found = repeated(folder)
    assert {*archlab.list_runs().id} == {*study.runs.run_id}
    pd.testing.assert_frame_equal(*(x.table.drop(columns="train_seconds") for x in (found, study)))
    assert f"The study repeats: all {len(study.runs)} runs" in capsys.readouterr().err


def test_a_variant_that_a_file_registers_repeats_with_its_twin(text, project, send):
    source = (
        "import archlab, mylab.layers\narchlab.register('mine', feed_forward=mylab.layers.Gated, dropout=0.1)"
    )
    (project / "idea.py").write_text(source)
    study = archlab.compare([f"{project}/idea.py:mine"], text, **QUICK)
    assert study.baseline.endswith("idea.py:mine-twin")
    assert repeated(send(study)).runs.score.equals(study.runs.score)


def test_repeat_keeps_the_steps_of_equal_time(text, send, monkeypatch):
    monkeypatch.setattr("archlab.studies.timing.measure", lambda _: {"classic": Ratio(0.5, 0.5, 0.5)})
    folder = send(archlab.compare(PAIR, text, equal="time", **QUICK))
    monkeypatch.delattr("archlab.studies.timing.measure")
    assert repeated(folder).table.steps.tolist() == [4, 8]


def test_repeat_refuses_an_edited_corpus_before_it_trains(text, send):
    folder = send(archlab.compare(PAIR, text, **QUICK))
    edit(text, "Zoë", "zoë")
    with pytest.raises(archlab.ArchlabError, match=r"notes\.txt is not the text that this study"):
        repeated(folder)
    assert archlab.list_runs().empty


def bent(x):
    return 1.0 * x.tanh()


def test_repeat_checks_its_own_result(text, send):
    variants = {"baseline": {}, "bent": {"activation": bent}}
    folder = send(archlab.compare(variants, text, margin=0.01, **QUICK | {"steps": 12}))
    script = folder / "repeat.py"
    edit(script, "steps=12", "steps=13")
    with pytest.warns(archlab.ArchlabWarning, match="the study's own steps"):
        assert repeated(folder).table.steps.tolist() == [12, 12]
    edit(script, "steps=13", "steps=12")
    edit(script, "1.0 * x", "1.05 * x")
    with (
        pytest.warns(archlab.ArchlabWarning, match="parts of bent differ"),
        pytest.raises(archlab.ArchlabError, match="not repeat: the loss of bent"),
    ):
        repeated(folder)
    # As on another machine, where the control does not repeat to the last digit either.
    edit(script, "'baseline': {", "'baseline': {'logits': lambda x: 1.01 * x, ")
    with pytest.warns(archlab.ArchlabWarning) as warned:
        repeated(folder)
    assert "the verdicts repeat, but" in str(warned[-1].message)
    edit(script, "1.05 * x", "300 * x")
    with (
        pytest.warns(archlab.ArchlabWarning),
        pytest.raises(archlab.ArchlabError, match=r"not repeat: .* bent"),
    ):
        repeated(folder)


def test_a_copy_of_the_corpus_beside_the_script_comes_first(text, send):
    study = archlab.compare(PAIR, text, **QUICK)
    shutil.copy(text, folder := send(study))
    edit(text, "Zoë", "zoë")
    assert repeated(folder).runs.score.equals(study.runs.score)


SET_FROM_OUTSIDE = """
from __future__ import annotations
from typing import TYPE_CHECKING
from torch import nn
if TYPE_CHECKING:
    from torch import Tensor
SIZES = {"gate": {"gain": 1.0}}
class Act(nn.Module):
    scale, password = 1.0, ""
    power = 1
    def forward(self, x: Tensor) -> Tensor:
        return SIZES["gate"]["gain"] * self.scale * x.relu() ** self.power + self.shift
"""


@pytest.mark.parametrize("module", ["lab_act", "mylab.act"])
@pytest.mark.filterwarnings("ignore:the parts of mine differ")  # by the secrets
def test_values_that_were_set_from_outside_go_along(module, text, project, send):
    (project / f"{module.replace('.', '/')}.py").write_text(SET_FROM_OUTSIDE)
    mine = importlib.import_module(module)
    mine.Act.scale, mine.Act.power, mine.Act.shift, mine.Act.password = 1.3, 2, 0.1, "secret"
    mine.SIZES["gate"]["gain"] = 1.5
    mine.SIZES["token"] = "secret"
    study = archlab.compare({"baseline": {}, "mine": {"activation": mine.Act}}, text, **QUICK)
    folder = send(study)
    assert not any(b"secret" in file.read_bytes() for file in folder.rglob("*.*"))
    assert repeated(folder).runs.score.equals(study.runs.score)


def test_a_dataclass_of_a_cell_goes_along(tmp_path):
    source = """
from dataclasses import dataclass, field
@dataclass(frozen=True)
class Config:
    gain: float = 2.0
    powers: list = field(default_factory=list)
    shift = 5
OTHER, WORDS = Config(3.0, [1, 2]), {"a": "read", "b": "in a loop"}
def act(x):
    assert WORDS["a"] + WORDS[max(WORDS)] == "readin a loop"
    return Config().gain * x + OTHER.gain * sum(OTHER.powers) + Config.shift
"""
    (cell := tmp_path / "cell.py").write_text(source)
    script = Script().add({}, {"act": runpy.run_path(str(cell), run_name="__main__")["act"]})
    (out := tmp_path / "out.py").write_text(script.definitions(""))
    assert (runpy.run_path(str(out))["act"](10), script.missing) == (34, [])


def test_test_data_stays_seen_in_another_store(text, send):
    variants = {"baseline": {}, "gelu": {"activation": "gelu"}}
    first = archlab.compare(variants, text, **QUICK).confirm()
    assert not any("second look" in x for x in first.caveats)
    again = archlab.load_study(send(first), workers=1).confirm(3)
    assert any("second look" in x for x in again.caveats)


def test_a_ladder_opens_and_repeats_whole_or_by_rung(text, send):
    size = {name: x for name, x in QUICK.items() if name != "steps"}
    ladder = archlab.compare(PAIR, text, ladder={"steps": [2, 10]}, **size)
    folder = send(ladder)
    assert "At steps=10: " in (folder / "captions.txt").read_text("utf-8")
    opened = archlab.load_study(folder)
    assert [*opened.studies] == ["steps=2", "steps=10"] and repr(opened) == repr(ladder)
    text.rename(folder / "notes.txt")
    assert repeated(folder / "steps=10").runs.run_id.equals(ladder.studies["steps=10"].runs.run_id)
    pd.testing.assert_frame_equal(repeated(folder).trend, ladder.trend)


def test_an_ablation_keeps_its_factors(text, send):
    study = archlab.ablate("baseline", {"activation": ["gelu", "relu"]}, text, **QUICK)
    folder = send(study)
    pd.testing.assert_frame_equal(archlab.load_study(folder / "report.html").table, study.table)
    assert repeated(folder).table.against_best.equals(study.table.against_best)


def test_a_folder_that_holds_no_study_says_so(tmp_path):
    with pytest.raises(archlab.ArchlabError, match=r"has no study\.json"):
        archlab.load_study(tmp_path)
    (tmp_path / "study.json").write_text("{")
    with pytest.raises(archlab.ArchlabError, match="exporting its study writes it again"):
        archlab.load_study(tmp_path)


def test_a_file_that_a_part_reads_is_said_to_be_left_out(text, tmp_path):
    (gain := tmp_path / "gain.txt").write_text("2")
    path = str(gain)

    def act(x):
        with open(path) as file:
            return float(file.read()) * x.relu()

    study = archlab.compare({"baseline": {}, "mine": {"activation": act}}, text, **QUICK)
    with pytest.warns(archlab.ArchlabWarning, match=r"gain\.txt, which repeat\.py needs"):
        study.export(tmp_path / "paper")


def test_a_stored_name_cannot_lead_out_of_the_folder():
    script = Script(modules={"../../a.py": "", "/b/c.py": "", "C:\\d.py": ""})
    assert [*script.sources] == ["source/a.py", "source/b/c.py", "source/C/d.py"]


def test_two_packages_of_one_name_stay_apart(project, tmp_path):
    fork = shutil.copytree(project, tmp_path / "fork")
    for root, gain in ((project, 2), (fork, 3)):
        (root / "mylab/act.py").write_text(f"def act(x):\n    return {gain} * x\n")
    script = Script().add({}, {"one": f"{project}/mylab/act.py:act", "other": f"{fork}/mylab/act.py:act"})
    for name, source in {"both.py": script.definitions(""), **script.sources}.items():
        (path := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    shutil.rmtree(project)
    forget_modules()
    names = runpy.run_path(str(tmp_path / "out/both.py"))
    assert (names["one"](1), names["other"](1), script.missing) == (2, 3, [])


def test_a_races_export_is_sorted_and_takes_a_package_along(project, send):
    shutil.copytree(Path(__file__).with_name("race_format_1"), runs_dir() / ".races" / "night")
    race = archlab.race(name="night")
    (key,) = race.saved.standings.champion
    source = Script().add({}, {"IDEA": {"feed_forward": f"{project}/mylab/layers.py:Gated"}})
    race.saved.ideas[key] = race.saved.ideas[key]._replace(source=vars(source))
    race.saved.about["recipe"] = "archlab.register('champion', **idea_1.IDEA)"
    folder = send(race)
    assert pd.read_csv(folder / "table.csv").status.iloc[[0, -1]].tolist() == ["kept", "invalid"]
    assert race.summary[1] in (folder / "captions.txt").read_text("utf-8")
    assert archlab.train(f"{folder}/champion.py:champion", **TINY | {"steps": 2}).status == "finished"
