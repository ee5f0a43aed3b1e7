"""Races: the rule on numbers alone, and then real ones of tiny models, with real processes."""

import contextvars
import json
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab import ArchlabError
from archlab.model.copying import pickled
from archlab.runs.job import Job
from archlab.studies.race_engine import Racing
from archlab.studies.race_ideas import Course, Fitted, idea_of
from archlab.studies.race_rule import Entry, Standings, steps_of
from archlab.studies.race_simulation import simulate_races
from archlab.training.hardware import describe_machine
from archlab.variant import registry
from archlab.variant.protocols import PROTOCOLS
from helpers import ROOT, TINY, flags, runs_dir, wait_until
from null_ideas import NULL

SIZE = TINY | {
    "steps": 16,
    "n_layers": 1,
    "max_seq_len": 8,
    "precision": "fp32",
    "score_tokens": 256,
    "lr": 1e-3,
}
HERE = {"workers": 1, "progress": False}
HEAD = "import os, signal, time\nimport torch\nimport torch.nn.functional as F\nimport archlab\n\n"


pytestmark = pytest.mark.usefixtures("shared_audits")


def written(folder, name, body, slot="activation"):
    """A file whose idea has `body` from its line 7."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    given = "progress" if slot == "schedule" else "x, step"
    (path := folder / f"{name}.py").write_text(
        f"{HEAD}def idea({given}):\n{lines}\narchlab.register({name!r}, {slot}=idea)\n"
    )
    return path


def by_idea(race):
    return race.table.set_index("idea")


# The rule


def played(effects, rivals=()):
    """A race without noise. The `rivals` cannot be in one stack."""
    belief = PROTOCOLS["standard"].belief
    standings = Standings(0.95, {"full": belief, "short": belief}, {key: Entry(key, key) for key in effects})
    for key in effects:
        while queue := standings.queue([key]):
            entry = queue[0]
            entry.stack = (*(x for x in standings.champion if not {x, key} <= {*rivals}), key)
            for ask in [*standings.for_champion("full"), *standings.wanted(entry)]:
                standings.scores[ask] = 3 + sum(effects[x] for x in ask.stack)
            standings.judge(entry)
    return standings


@given(st.lists(st.sampled_from([-0.05, -0.02, 0.0, 0.03]), min_size=1, max_size=6))
def test_without_noise_it_keeps_just_the_gains_and_losers_cost_least(effects):
    standings = played(effects := {str(index): x for index, x in enumerate(effects)})
    assert standings.champion == tuple(key for key, x in effects.items() if x < 0)
    assert all(standings.entries[key].stage == "heat" for key, x in effects.items() if x == 0.03)
    for key in standings.champion:  # each is judged against the champion, and not against the start
        assert standings.entries[key].difference == pytest.approx(effects[key], abs=1e-4)


def test_rivals_meet_head_to_head_and_each_final_has_seeds_of_its_own():
    standings = played(
        {"good": -0.03, "other": -0.03, "best": -0.06, "fair": -0.04}, ["good", "best", "fair"]
    )
    assert standings.champion == ("other", "best")
    assert "best beat it head to head" in standings.entries["good"].reason
    assert standings.entries["fair"].status == "dropped"
    finals = [ask.seed for ask in standings.scores if ask.seed >= 10]
    assert len(finals) == len({*finals}) == 9


def test_a_reason_names_the_rival_whose_place_an_idea_took():
    entries = played({"a": -0.1, "b": -0.05, "c": 0.05}, rivals="ab").entries
    assert entries["b"].reason.endswith("in the place of a") and "place" not in entries["c"].reason


def test_a_later_final_needs_more_evidence():
    standings = played({str(index): -0.05 for index in range(12)})
    widths = [x.ci_high - x.ci_low for x in standings.entries.values()]
    assert widths == sorted(widths) and widths[-1] > 1.1 * widths[0]


def test_in_simulation_it_keeps_a_gain_and_not_luck():
    race, greedy = simulate_races(10, 0.02, races=30).itertuples()
    assert race.keeps_a_useless_idea <= 0.1 < 0.5 < greedy.keeps_a_useless_idea and race.keeps_the_gain >= 0.8


# Real races


@pytest.fixture
def faster(tmp_path):
    """The races here start from far too low a rate, so this is a large gain."""
    return written(tmp_path, "faster", "return 8.0", "schedule")


def test_a_race_stacks_its_winners_and_goes_on_after_their_files_are_gone(
    text, tmp_path, faster, no_pictures
):
    archlab.register("same", activation="relu")
    archlab.register("slow", embedding_lr_scale=0.01, muon_lr_scale=0.01)
    first = archlab.race([faster, "same", "slow"], text, name="night", **SIZE, **HERE)
    assert dict(by_idea(first).status) == {"faster": "kept", "same": "dropped", "slow": "dropped"}
    assert by_idea(first).runs["slow"] == 0.25 and "changes nothing" in by_idea(first).reason["same"]

    written(
        tmp_path, "faster", "return 3.0", "schedule"
    )  # an edit, which beats the start but not the champion
    race = archlab.race([faster], name="night", **HERE)
    faster.unlink()
    assert race.kept == ["faster"] and by_idea(race).difference["faster (2)"] > 0
    assert race.losses.loss.is_monotonic_decreasing and "with faster" in race._repr_html_()

    run = archlab.train(archlab.race(name="night").champion, text, **SIZE)
    assert {*run.history.lr} == {8e-3}
    race.export(tmp_path / "out")
    assert archlab.train(f"{tmp_path}/out/champion.py:champion", text, **SIZE).id == run.id
    confirmed = race.confirm(3)
    assert (confirmed.split, [*confirmed.table.verdict]) == ("test", ["control", "better"])
    assert min(confirmed.seeds) >= 2_000_000
    wider = race.confirm(2, "embedded", d_model=24)
    assert wider.corpus == "embedded" and [*wider.table.d_model] == [24, 24]
    with pytest.raises(ArchlabError, match="champion has a schedule of its own"):
        race.confirm(2, schedule="cosine")

    study = archlab.compare(["baseline", "known-gelu"], text, 2, tune=False, **SIZE, **HERE)
    assert {*study.tried().table.variant} - {"night-champion"} == {
        "known-gelu",
        "faster",
        "faster (2)",
        "slow",
    }
    with pytest.raises(ArchlabError, match="began with another d_model"):
        archlab.race(["same"], name="night", d_model=8)


BAD = {
    "block-means": (
        "return torch.cat([block + block.mean(1, True) for block in x.split(4, 1)], 1)",
        "leaks at line 7",
    ),
    "chunk-summaries": (
        "return x + torch.stack([chunk.amax(1) for chunk in x.split(4, 1)]).mean(0)[:, None]",
        "leaks at line 7",
    ),
    "circular-filter": (
        "y = torch.fft.rfft(x.float(), dim=1)\nreturn torch.fft.irfft(y * y.abs().tanh(), x.shape[1], dim=1)",
        "leaks at line 7",
    ),
    "late-leak": ("return x.roll(-1, 1) if step > 3 else x.relu()", "fails the audit once trained"),
    "raises": ("return x.nothing", "fails at line 7"),
    "hangs": ("while True:\n    time.sleep(1)", r"limit of 0.25 minutes at line 8, in idea \(`time.sleep"),
    "fills": ("held = []\nwhile True: held.append(torch.ones(10**7))", "GiB of memory at line 8"),
    "exits": ("os._exit(1)", "killed its process at line 7"),
    "aborts-late": (
        "if step > 3 and torch.is_grad_enabled() and len(x) == 4: os.abort()\nreturn x.relu()",
        "killed its process at line 7",
    ),
    "is-killed": ("os.kill(os.getpid(), signal.SIGKILL)", "killed its process at line 7"),
    "has-a-typo": ("return (", "SyntaxError"),
}


@pytest.mark.parametrize("names", [[*BAD][:4], [*BAD][4:]], ids=["leaks", "crashes"])
def test_a_bad_idea_costs_only_its_own_row(names, text, tmp_path):
    files = [written(tmp_path, name, BAD[name][0]) for name in names]
    (patching := tmp_path / "patching.py").write_text(f"{HEAD}F.relu = None\narchlab.register('x', seed=3)")
    limits = {"idea_minutes": 0.25 if "hangs" in names else 5, "idea_gib": 0.5}
    race = archlab.race([*files, patching, "misspelt", "known-gelu"], text, **limits, **SIZE, **HERE)
    table = by_idea(race)
    for name in names:
        assert table.status[name] == "invalid" and table.reason.str.contains(BAD[name][1])[name], (
            table.reason[name]
        )
    assert "sets seed" in table.reason["x"] and "unknown variant" in table.reason["misspelt"]
    assert math.isfinite(table.difference["known-gelu"]) and not race.waiting


def test_a_dearer_idea_gets_fewer_steps(text):
    archlab.register("twice", batch_size=2 * SIZE["batch_size"], optimizer="adamw")
    size = SIZE | {"steps": 32, "optimizer": "adamw"}
    archlab.race(["twice"], text, runs=4.75, **size, **HERE)
    runs = [archlab.load_run(x) for x in archlab.list_runs().id]
    assert [run.step for run in runs if run.settings["batch_size"] == 8] == [6]  # a quarter of 32 / √2
    asked = {"seeds": 2, "equal": "flops", "tune": False, "audit": False}
    study = archlab.compare({"baseline": {}, "twice": {"batch_size": 8}}, text, **asked, **size, **HERE)
    assert study.table.set_index("variant").steps.to_dict() == {"baseline": 32, "twice": 16}


@given(st.floats(0.3, 2), st.sampled_from(["scout", "short"]))
def test_a_short_run_charges_a_dear_idea_the_loss_that_a_full_one_would(share, length):
    def behind(length):
        ours, theirs = (steps_of(length, round(x * 10**7), 10**7) for x in (share, 1))
        return ours**-0.5 - theirs**-0.5

    assert behind(length) == pytest.approx(behind("full"), rel=0.25, abs=1e-8)


def test_it_keeps_to_its_budget_and_a_larger_one_goes_on(text, faster):
    race = archlab.race([faster], text, runs=6, **SIZE, **HERE)
    assert race.saved.runs <= 6 and race.waiting and "waiting for its final" in race.table.reason[0]
    assert archlab.race([faster], runs=6).saved.runs == race.saved.runs
    assert archlab.race(hours=1e-6).saved.runs == race.saved.runs
    assert archlab.race(runs=20, **HERE).kept == ["faster"]


def shell(*words):
    command = [sys.executable, "-m", "archlab", "race", *map(str, words), "--workers=1", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_it_survives_a_kill_and_takes_ideas_from_another_process(text, tmp_path, faster):
    gate = tmp_path / "gate"
    waits = written(
        tmp_path,
        "waits",
        f"print('hello')\nwhile not os.path.isdir({str(gate)!r}): time.sleep(0.1)\nreturn 0 * x",
    )
    words = [faster, waits, f"--corpus={text}", "--runs=50", *flags(SIZE)]
    first = shell(*words)
    wait_until(lambda: len([*runs_dir().glob(".races/race/ideas/*.json")]) == 2)
    gate.mkdir()
    wait_until(lambda: [*runs_dir().glob("*/weights.safetensors")][2:])
    first.send_signal(signal.SIGKILL)
    first.communicate()
    before = archlab.race().saved.runs

    second = shell(*words)
    wait_until(lambda: archlab.race().saved.runs > before)
    joined = archlab.race(["known-gelu"], **HERE)
    answer = json.loads(second.communicate()[0])
    assert by_idea(joined).status["known-gelu"] != "invalid" and not joined.saved.standings.queue(
        joined.entered
    )
    assert (second.returncode, answer["error"], answer["kept"][0]) == (0, None, "faster")
    assert [row["entered"] for row in answer["ideas"]][:2] == [True, True]


@pytest.mark.parametrize(("word", "code"), [("--hours=soon", 2), ("--name=../up", 1), ("--d-model=7", 1)])
def test_a_call_that_fails_still_prints_one_object(word, code, capsys):
    from archlab.cli import main

    with pytest.raises(SystemExit) as ended:
        main(["race", "known-gelu", "--protocol=none", word, "--json"])
    assert ended.value.code == code and json.loads(capsys.readouterr().out)["error"]
    assert not [*runs_dir().glob(".races/*/race.json")]


def test_on_a_cluster_a_run_that_kills_its_process_leaves_the_worker(text, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    late = written(tmp_path, "late", BAD["aborts-late"][0])
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        table = by_idea(
            archlab.race([late, "known-gelu"], text, runs=5, cluster=cluster, progress=False, **SIZE)
        )
    assert "killed its process at line 7" in table.reason["late"] and math.isfinite(
        table.difference["known-gelu"]
    )


def test_a_race_whose_only_idea_is_invalid_still_answers(tmp_path):
    (file := tmp_path / "two.py").write_text(f"{HEAD}archlab.register('wrong', d_model=-1)")
    race = archlab.race([file], **SIZE)
    assert [*race.table.status] == ["invalid"] and "No idea" in repr(race) and race._repr_html_()


def test_a_kept_ideas_fault_is_not_put_down_to_a_newcomer_nor_are_tight_limits_to_the_champion(
    text, tmp_path
):
    source = "def fast(progress, seed):\n    assert seed != 20\n    return 8.0\n"
    (file := tmp_path / "fragile.py").write_text(f"{HEAD}{source}archlab.register('fragile', schedule=fast)")
    assert archlab.race([file], text, **SIZE, **HERE).kept == ["fragile"]
    archlab.register("sound", embedding_lr_scale=12.0, muon_lr_scale=8.0)
    hurried = archlab.race(["sound"], idea_minutes=1e-5, **HERE)
    assert hurried.kept == ["fragile"] and "passed its limit" in by_idea(hurried).reason["sound"]
    table = by_idea(archlab.race(["sound"], idea_minutes=5, **HERE))  # its final begins with seed 20
    assert (table.status["fragile"], table.status["sound (2)"]) == ("invalid", "kept")


def course(*variants):
    ideas = [idea_of(registry.look_up(name)) for name in ("baseline", *variants)]
    made = Course("baseline", ideas[0], pickled(SIZE), None, "flops", [describe_machine("cpu")])
    return made, ideas[1:], contextvars.copy_context().run(made.fit, [], None, None)


def test_ideas_that_cannot_be_in_one_model_are_rivals_and_the_export_is_what_won(tmp_path, monkeypatch):
    def noisy(x, dropout=0.0):
        return x.relu() + dropout

    archlab.register("kernel", kernel=NULL["kernel"])
    archlab.register("mixer", mixer=NULL["mixer"])
    archlab.register("settings", dropout=0.1, warmup=0.5)
    archlab.register("parts", activation=noisy, schedule=lambda progress: 1.0)
    made, (kernel, mixer, settings, parts), start = course("kernel", "mixer", "settings", "parts")
    fitted = contextvars.copy_context().run(made.fit, [kernel, settings, parts], mixer, start)
    assert fitted.stack == (settings.key, parts.key, mixer.key)
    modules = {
        f"idea_{n}": SimpleNamespace(IDEA=pickle.loads(x.code))
        for n, x in enumerate((settings, parts, mixer), 1)
    }
    exec(fitted.recipe, {"archlab": archlab, **modules})
    exported = Job.read("champion", None, SIZE | {"steps": fitted.job.settings.steps})
    assert exported.settled(made.machines).id == fitted.job.id and exported.settings.dropout == 0.1


def test_an_idea_does_not_inherit_its_champions_caveat():
    standings = Standings(entries={key: Entry(key, key) for key in "ab"}, champions=[(), ("a",)])
    job, racing = Job.read("baseline", None, SIZE), object.__new__(Racing)
    racing.standings, racing._fitted = standings, {("a",): Fitted(("a",), job, 1, ["old"], "")}
    racing._place(standings.entries["b"], Fitted(("a", "b"), job.but(d_ff=8), 1, ["old", "new"], ""))
    assert standings.entries["b"].caveat == "new"


def test_work_that_begins_late_in_a_run_is_paid_for():
    def late(x, step, start=0):
        return x.relu() + (x @ x.new_zeros(64, 9999) @ x.new_zeros(9999, 64) if step >= start else 0)

    archlab.register("always", activation=late)
    archlab.register("halfway", activation=late, start=SIZE["steps"] // 2)
    made, ideas, start = course("always", "halfway")
    always, halfway = (
        contextvars.copy_context().run(made.fit, [], x, start).cost - start.cost for x in ideas
    )
    assert halfway == pytest.approx(always / 2)


def test_a_stored_race_opens_and_goes_on(tmp_path, no_pictures):
    shutil.copytree(
        Path(__file__).with_name("race_format_1"), runs_dir() / ".races" / "night"
    )  # never regenerated
    race = archlab.race(name="night")
    assert race.kept == ["faster"] and by_idea(race).status["misspelt"] == "invalid"
    assert "muon_lr_scale=20.0" in race.export(tmp_path / "out").with_name("champion.py").read_text()
    assert math.isfinite(by_idea(archlab.race(["known-elu"], name="night", **HERE)).difference["known-elu"])


def test_the_documented_loop_reads_its_answers(tmp_path, monkeypatch, capsys):
    archlab.race(["misspelt"], name="night", **SIZE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "races.md").read_text("utf-8"), re.S)[1]
    exec(loop, {})
    assert re.fullmatch(r"power \w+ it was .*\npower \(2\) \w+ it was .*\n", capsys.readouterr().out)
