"""What a study asks for when it is told no protocol or no seeds, and how it words its verdicts."""

import json
import math

import pytest

import archlab
from archlab.cli import main
from helpers import TINY, flags, runs_dir

pytestmark = pytest.mark.usefixtures("shared_store")
SIZE = TINY | {"steps": 2, "n_layers": 1, "workers": 1}
QUICK = SIZE | {"tune": False, "audit": False}
PAIR = ["baseline", "classic"]
# With no margin, and a change too small to find, the verdict stays open and the whole budget is spent.
OPEN, NO_MARGIN = {"baseline": {}, "near": {"dropout": 0.01}}, QUICK | {"margin": 0}


def counts(study):
    return study.table.seeds.tolist()


def test_a_study_has_the_standard_protocol_unless_told_none(text, capsys):
    size = {name: x for name, x in SIZE.items() if name != "protocol"}
    size |= {"corpus": text, "tokenizer": "char", "seeds": 2}
    usual = archlab.compare(PAIR, tune=False, audit=False, **size)
    plain = archlab.compare(PAIR, tune=False, audit=False, protocol=None, **size)
    ablation = archlab.ablate("baseline", {"activation": ["relu", "gelu"]}, tune=False, audit=False, **size)
    assert (usual.protocol, ablation.protocol, plain.protocol) == ("standard", "standard", None)
    assert [x.settings["baseline"]["embed_previous"] > 0 for x in (usual, plain)] == [True, False]
    for study, more in ((usual, []), (plain, ["--protocol", "none"])):
        capsys.readouterr()
        main(["compare", *PAIR, "--no-tune", "--no-audit", "--json", *flags(size), *more])
        assert json.loads(capsys.readouterr().out)["id"] == study.id


def test_a_control_gets_six_runs_first_where_the_noise_is_unmeasured_and_a_variant_three(text):
    study = archlab.compare(OPEN, text, runs=3, **NO_MARGIN)
    assert counts(study) == [6, 3]
    study = archlab.compare({"baseline": {}, "slow": {"lr": 1e-6}}, text, runs=8, **QUICK | {"steps": 12})
    assert counts(study) == [6, 3] and study.table.verdict[1] == "worse" and not study.next_step


def test_an_open_verdict_gets_runs_up_to_the_budget_and_says_how_to_go_on(text):
    study = archlab.compare(OPEN, text, runs=8, **NO_MARGIN)
    assert counts(study) == [8, 8] and study.table.verdict[1] == "inconclusive"
    assert "such as runs=16" in study.next_step


def test_a_budget_in_flops_is_the_runs_that_it_pays_for(text):
    same = archlab.compare(OPEN, text, runs=8, **NO_MARGIN)
    each = 3 * same.table.flops_per_token.max() * SIZE["steps"] * SIZE["batch_size"] * SIZE["max_seq_len"]
    study = archlab.compare(OPEN, text, flops=8.9 * each, **NO_MARGIN)
    assert study.runs.run_id.equals(same.runs.run_id)
    script = archlab.load_study(study.id).request.script.text()
    assert "runs=8" in script and "flops=" not in script
    assert counts(archlab.compare(OPEN, text, flops=1, **NO_MARGIN))[1] == 3  # made whatever they cost


def test_a_budget_in_minutes_is_turned_into_runs_once(text):
    study = archlab.compare(OPEN, text, minutes=0.01, **NO_MARGIN)
    record = json.loads((path := runs_dir() / ".studies" / f"{study.id}.json").read_text())
    assert (record["request"]["budget"], record["request"]["runs"]) == ({"minutes": 0.01}, 3)
    record["request"]["runs"] = 8  # as a faster machine might have found
    path.write_text(json.dumps(record))
    again = archlab.compare(OPEN, text, minutes=0.01, **NO_MARGIN)
    assert again.id == study.id and (counts(study)[1], counts(again)[1]) == (3, 8)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"runs": 4, "minutes": 1}, "give runs or minutes, not both"),
        ({"runs": 4, "seeds": 2}, "cannot go with seeds"),
        ({"flops": 1e9, "ladder": {"d_ff": [8, 16]}}, "cannot go with a ladder"),
        ({"runs": 0}, "runs=0"),
        ({"runs": 65}, "runs=65"),
        ({"runs": 2.5}, "runs=2.5"),
        ({"flops": -1}, "flops=-1"),
        ({"minutes": math.inf}, "minutes=inf"),
    ],
)
def test_a_bad_budget_is_refused(text, budget, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.compare(PAIR, text, **QUICK, **budget)


def test_a_verdict_leads_with_the_twin(text):
    study = archlab.compare(["baseline", "favor"], text, 2, **QUICK)
    first, second = study.verdicts[0].split(". ")
    assert "favor " in first and "its twin favor-twin" in first and "baseline" not in first
    assert "favor " in second and "baseline" in second and "twin" not in second


def test_an_interval_wider_than_the_losses_is_said_in_words(text):
    usual, strict = (archlab.compare(PAIR, text, 2, level=level, **QUICK) for level in (0.5, 0.9999))
    assert usual.table.ci_low.notna()[1] and strict.table.difference[1] == usual.table.difference[1]
    for study in (strict, archlab.load_study(strict.id)):
        row = study.table.iloc[1]
        assert row[["ci_low", "ci_high", "detectable"]].isna().all() and row.verdict == "inconclusive"
        assert "since the runs vary by as much as the losses themselves" in study.verdicts[0]
