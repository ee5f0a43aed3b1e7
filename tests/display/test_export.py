"""A study's files, read back by other readers."""

import ast
import base64
import io
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

import archlab
from helpers import TINY

QUICK = TINY | {"tune": False, "audit": False, "workers": 1, "n_layers": 1}
ODD = r"=[<b>a_b</b>] & $5% | \x{ #~^ λé"


@pytest.fixture
def study(text):
    variants = {"baseline": {}, ODD: {"variant": "favor"}, "lost": {"variant": "classic", "lr": 1e4}}
    with pytest.warns(archlab.ArchlabWarning, match="diverged"):
        return archlab.compare(variants, text, [3, 17], tune=False, workers=1, **TINY | {"max_seq_len": 4})


def first_column(page):
    return [row.td.text for row in BeautifulSoup(page, "html.parser").table.tbody.find_all("tr")]


def test_every_file_holds_the_study_and_text_stays_text(study, tmp_path):
    report = study.export(folder := tmp_path / "mon étude")
    expected = study.table.sort_values("mean", ignore_index=True)
    names = list(expected.variant)
    table = pd.read_csv(folder / "table.csv")
    assert table.variant[names.index(ODD)] == f"'{ODD}"
    assert table["mean"].tolist() == pytest.approx(expected["mean"].tolist(), rel=1e-5, nan_ok=True)
    markdown = (folder / "table.md").read_text("utf-8")
    assert first_column(MarkdownIt().enable("table").render(markdown)) == names
    assert f"{study.table['mean'][0]:.3f}" in markdown and "2 diverged" in markdown
    tex = r"={[}\ensuremath{<}b\ensuremath{>}a\_b\ensuremath{<}/b\ensuremath{>}{]} \& \$5\% {\textbar}"
    tex += r" {\textbackslash}x\{ \#{\textasciitilde}{\textasciicircum} \ensuremath{\lambda}é &"
    assert tex in (folder / "table.tex").read_text("utf-8")
    for name in ("verdicts", "seeds", "curves"):
        assert Image.open(folder / f"{name}.png").width > 1000
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert ElementTree.parse(folder / f"{name}.svg").getroot().tag.endswith("svg")

    page = report.read_text("utf-8")
    soup = BeautifulSoup(page, "html.parser")
    assert first_column(page) == names and not soup.select("b, script, link, a") and str(tmp_path) not in page
    for image in soup.find_all("img"):
        Image.open(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,")))).verify()
    wanted = [
        "seeds 3, 17",
        "d_model=16",
        "baseline: passed",
        "earlier logits stood still",
        *study.runs.run_id,
    ]
    assert all(
        words in soup.text for words in [*wanted, torch.__version__.partition("+")[0], "not confirmed"]
    )

    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
        paper += r"\begin{document}\input{table}\end{document}"
        done = subprocess.run(
            ["pdflatex", "-halt-on-error", paper], cwd=folder, capture_output=True, input=b""
        )
        assert done.returncode == 0 and b"Overfull" not in done.stdout


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_an_export_says_how_it_stands_and_is_kept_if_the_next_one_differs(text, tmp_path, only_svg):
    study = archlab.compare(["baseline", "classic"], text, 2, **QUICK | {"steps": 20})
    study.export(folder := tmp_path / "paper")
    first = contents(folder)
    for words in ("depth 1, 20 steps", "baseline 0.008, classic 0.002", "Not confirmed", "settles nothing"):
        assert words in first["table.tex"].decode()
    seconds = pd.read_csv(folder / "table.csv").set_index("variant").seconds[study.table.variant]
    assert seconds.tolist() == pytest.approx([20 * x for x in study.measured["step_seconds"].values()], 1e-4)
    archlab.load_study(study.id).export(folder)
    assert contents(folder) == first
    (folder / "repeat.py").write_text("mine")
    with pytest.warns(archlab.ArchlabWarning, match="now in earlier-1"):
        study.against("classic").export(folder)
    assert contents(folder / "earlier-1") == first | {"repeat.py": b"mine"}
    assert archlab.load_study(folder).baseline == "classic"
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(archlab.ArchlabError, match="is not from an export"):
        study.export(tmp_path)
    assert (tmp_path / "table.tex").read_text() == "mine"


def test_control_characters_in_labels_break_no_file(text, tmp_path, only_svg):
    labels = {"a\nb\x1b": r"a\nb\x1b", "gelu\r": r"gelu\r", "nul\0": r"nul\x00"}
    variants = dict(zip(labels, [{}, {"activation": "gelu"}, {"variant": "classic"}], strict=True))
    study = archlab.compare(variants, text, 2, **QUICK)
    report = study.export(folder := tmp_path / "paper")
    shown = [labels[label] for label in study.table.sort_values("mean").variant]
    assert {*pd.read_csv(folder / "table.csv").variant} == {"a\nb\x1b", "gelu\r", labels["nul\0"]}
    assert len(pd.read_csv(folder / "runs.csv")) == 6
    assert (
        first_column(MarkdownIt().enable("table").render((folder / "table.md").read_text("utf-8"))) == shown
    )
    assert first_column(report.read_text("utf-8")) == first_column(study._repr_html_()) == shown
    for path in (
        report,
        *folder.glob("*.svg"),
        folder / "table.tex",
        folder / "table.md",
        folder / "repeat.py",
        folder / "captions.txt",
    ):
        assert not set(path.read_bytes()) & set(b"\r\0\x1b"), path.name
    assert all(ElementTree.parse(path).getroot().tag.endswith("svg") for path in folder.glob("*.svg"))
    written = ast.walk(ast.parse((folder / "repeat.py").read_bytes()))
    assert {node.value for node in written if isinstance(node, ast.Constant)} >= labels.keys()


@pytest.mark.usefixtures("shared_store")
@pytest.mark.parametrize(
    ("asked", "view"),
    [
        ({}, lambda study: study),
        ({}, lambda study: study.confirm()),
        ({}, lambda study: study.at_length(8)),
        ({"steps": 2}, lambda study: study),
        ({"eval_every": 2, "patience": 1, "lr": 0.2}, lambda study: study),
        ({"seeds": None, "runs": 3, "tune": True}, lambda study: study),
    ],
    ids=["plain", "on test data", "at a length", "with no estimates", "stopped early", "at several rates"],
)
def test_the_curves_end_where_the_table_does(text, tmp_path, asked, view, monkeypatch):
    monkeypatch.setattr("archlab.studies.export._figures", lambda *_: {})
    size = QUICK | {"seeds": 2, "steps": 40} | asked
    study = view(archlab.compare(["baseline", "classic"], text, **size))
    curves = pd.read_csv(study.export(tmp_path / "paper").with_name("curves.csv"))
    ends = curves.groupby(["variant", "step"]).loss.mean().groupby("variant").last()
    assert ends[study.table.variant].tolist() == pytest.approx(study.table["mean"].tolist(), abs=2e-5)
    assert curves.variant.unique().tolist() == study.table.sort_values("mean").variant.tolist()
    moved = (curves.loss - curves.estimate).groupby([curves.variant, curves.seed])
    if study.score_length:
        assert (moved.first() == 0).all()
    elif asked.get("steps") != 2:
        assert (moved.max() - moved.min()).max() < 1e-4 and curves.estimate.count() > 4


class Gated(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up, self.down = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)

    def forward(self, x):
        return self.down(self.up(x).tanh())


@pytest.mark.usefixtures("no_pictures")
def test_a_users_class_is_named_and_what_it_replaced_is_not_the_same_for_all(text, tmp_path):
    variants = {"baseline": {}, "mine": {"feed_forward": Gated}, "known-dyt": {}}
    variants["half"] = {"layers": [{"feed_forward": Gated}, {}]}
    variants["both"] = {"variant": "known-dyt", "feed_forward": Gated}
    study = archlab.compare(variants, text, 2, **QUICK | {"steps": 2, "n_layers": 2})
    page = BeautifulSoup(study.export(tmp_path / "paper").read_bytes(), "html.parser")
    (same,) = (p.text for p in page.find_all("p") if p.text.startswith("The same for all"))
    assert "n_layers=2" in same and not any(f" {x}=" in same for x in ("activation", "feed_forward", "norm"))
    rows = [
        [x.text for x in row.find_all(["th", "td"])]
        for row in page.find("h2", string="Settings").find_next("table").find_all("tr")
    ]
    cells = pd.DataFrame(rows[1:], columns=rows[0]).set_index("variant")
    usual = study.settings["baseline"]["activation"]
    assert cells.activation["baseline"] == usual and cells.activation["mine"].startswith("up to Gated")
    assert cells.activation["half"] == f"{cells.activation['mine']} / {usual}"
    assert cells.feed_forward["mine"].startswith("Gated @") and cells.feed_forward["baseline"] == "mlp"
    assert "mine (feed_forward=Gated)" in study.verdicts[0] and "known-dyt (" not in study.verdicts[1]
    assert "both (feed_forward=Gated) " in study.verdicts[3]
    assert (
        "baseline" in study.against("mine").verdicts[0]
        and "mine (feed_forward=Gated)" in study.against("mine").verdicts[0]
    )
    for words in (
        repr(study),
        *((tmp_path / "paper" / x).read_text("utf-8") for x in ("captions.txt", "table.md")),
    ):
        assert "mine has feed_forward=Gated" in words.replace("\\", "")


@pytest.mark.usefixtures("no_pictures")
def test_confirmed_is_said_only_of_an_effect_that_was(text, tmp_path):
    variants = {"baseline": {}, "slow": {"lr": 1e-6}, "same": {}}
    explored = archlab.compare(variants, text, 3, **QUICK)
    final = explored.confirm()
    assert explored.confirmed == [] and final.confirmed == archlab.load_study(final.id).confirmed == ["slow"]
    assert final.confirmation == "Confirmed with fresh seeds on test data: slow is worse than baseline."
    assert archlab.list_studies().status.tolist() == ["explored", "partly confirmed"]
    scores = final.runs.pivot(index="seed", columns="variant", values="score").baseline

    def with_gaps(**gaps):
        moved = final.runs.seed.map(scores) + final.runs.variant.map(gaps).fillna(0)
        return final._with(runs=final.runs.assign(score=moved))

    faded, turned, new = with_gaps(slow=0), with_gaps(slow=-1), with_gaps(same=-1)
    for study in (faded, turned, new, final.confirm(4), replace(final, measured={})):
        assert study.confirmed == [] and "confirmed" not in study.standing.lower()
    assert "not again on test data: slow is worse than baseline" in faded.standing
    assert "Found on test data: same is better than baseline" in new.standing
    folder = faded.export(tmp_path / "paper").parent
    for name in ("report.html", "captions.txt", "table.md", "table.tex"):
        assert "confirmed" not in (folder / name).read_text("utf-8").lower(), name
