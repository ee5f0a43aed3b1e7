import itertools
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import archlab
from archlab.files import runs_dir
from archlab.model.cost import count_parameters
from archlab.runs import train as train_module
from archlab.runs.train import Job
from archlab.studies import timing, tuning
from helpers import TINY

HERE = TINY | {"workers": 1}


def test_a_study_tunes_pairs_judges_and_confirms(text, monkeypatch):
    variants = {"baseline": {}, "same": {}, "classic": {"d_model": 2, "n_heads": 1}}
    study = archlab.compare(variants, text, 3, **HERE | {"steps": 30})
    assert list(study.table.verdict) == ["control", "equivalent", "worse"]
    assert (study.table[["parameters", "flops_per_token", "train_seconds"]] > 0).all(axis=None)
    assert all(report.passed for report in study.audits.values()) and len(study.audits) == 3
    for variant, trials in study.tuning.groupby("variant"):
        best = trials[trials.chosen].iloc[0]
        assert best.score == trials.score.min() and {best.lr / 2, best.lr * 2} <= set(trials.lr)
        assert set(study.runs[study.runs.variant == variant].lr) == {best.lr}
    assert list(study.runs.score) == [archlab.load_run(i).val_loss for i in study.runs.run_id]
    assert [archlab.load_run(i).variant for i in study.runs.run_id[:3]] == ["baseline", "baseline", "classic"]
    confirmed = study.confirm()
    assert list(confirmed.runs.score) == [
        archlab.load_run(i).evaluate("test")["loss"] for i in confirmed.runs.run_id
    ]
    tuned_on = {archlab.load_run(i).settings["seed"] for i in study.tuning.run_id}
    assert len({*study.seeds, *confirmed.seeds, *tuned_on}) == 7
    assert list(confirmed.table.lr) == list(study.table.lr) and "test split" in repr(confirmed)
    assert study.plot()._repr_png_().startswith(b"\x89PNG")

    monkeypatch.setattr(train_module, "Trainer", None)
    monkeypatch.setattr("archlab.studies.audits.audit", None)
    assert archlab.compare(variants, text, 3, **HERE | {"steps": 30}).confirm().table.equals(confirmed.table)


def test_tuning_extends_the_grid_either_way_and_climbs_out_of_divergence(text):
    best = {"high": 16.0, "low": 1 / 8, "fragile": 1 / 32, "endless": 1e9}

    def table(jobs, labels, stage):
        rows = [(label, job.settings.lr) for job, label in zip(jobs, labels, strict=True)]
        loss = [math.nan if n == "fragile" and lr > 0.05 else abs(math.log(lr / best[n])) for n, lr in rows]
        return pd.DataFrame(rows, columns=["variant", "lr"]).assign(score=loss, run_id="")

    with pytest.warns(archlab.ArchlabWarning, match="endless: its best lr is at the end of the grid"):
        found = tuning.tune(
            dict.fromkeys(best, Job.read("classic", text, TINY)), 1.0, SimpleNamespace(table=table)
        )
    assert dict(found[found.chosen][["variant", "lr"]].values) == best | {"endless": 256}


def test_diverged_runs_stay_in_the_table(text):
    variants = {"baseline": {}, "wild": {"variant": "classic", "lr": 100}}
    with pytest.warns(archlab.ArchlabWarning, match="2 of 2 runs of wild diverged"):
        study = archlab.compare(variants, text, [4, 9], tune=False, audit=False, **HERE)
    assert list(study.table.diverged) == [0, 2] and study.table.verdict[1] == "worse" and len(study.runs) == 4
    assert "2 diverged" in study.plot().axes[0].texts[0].get_text()


@pytest.mark.parametrize(
    ("variants", "options", "message"),
    [
        ({"baseline": {}, "leaky": {"causal": False}}, {}, "leaky fails the audit"),
        ({"a": {}, "b": {"tokenizer": "byte"}}, {}, "one tokenizer"),
        ({"a": {}, "b": {"lr": 0.1}}, {}, "tune=False"),
        ({"a": {}, "b": {"nrom": "layer"}}, {}, "did you mean 'norm'"),
        ("baseline", {}, "at least two"),
        (["baseline", "baseline"], {}, "listed twice"),
        (["baseline", "classic"], {"seeds": 1}, "from 2 to"),
        (["baseline", "classic"], {"seeds": 10**12}, "from 2 to"),
        (["baseline", "classic"], {"seeds": [1, 1]}, "different seeds"),
        (["baseline", "classic"], {"seed": 1}, "not `seed`"),
        (["baseline", "classic"], {"baseline": "clasic"}, "did you mean 'classic'"),
        (["baseline", "classic"], {"workers": 0}, "workers=0"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(text, variants, options, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.compare(variants, text, **HERE | options)
    assert archlab.list_runs().empty


FAST = HERE | {"tune": False, "audit": False}


def test_a_twin_is_added_and_judged_against(text):
    study = archlab.compare(["baseline", "favor"], text, 2, **FAST)
    table, scores = study.table.set_index("variant"), study.runs.groupby("variant").score.mean()
    assert list(table.index) == ["baseline", "favor", "favor-twin"] and table.twin["favor"] == "favor-twin"
    assert table.twin_difference["favor"] == pytest.approx(scores["favor"] - scores["favor-twin"])
    assert study.against("favor-twin").table.difference[1] == table.twin_difference["favor"]
    alone = archlab.compare(["favor"], text, 2, n_features=8, **FAST).confirm(3)
    assert alone.baseline == "favor-twin" and len(alone.runs) == 6 and "twin" not in alone.table


def clock(stalls=0.0):
    """A step takes as many seconds as it has layers. Of the last job's, some take 3 times that."""

    def times(jobs, timed):
        seconds = np.tile([float(job.settings.n_layers) for job in jobs.values()], (timed, 1))
        seconds[: round(stalls * timed), -1] *= 3
        return seconds

    return times


def test_equal_time_is_measured_once_and_stored(text, monkeypatch):
    variants = {"baseline": {}, "same": {}, "slow": {"n_layers": 3}, "quick": {"n_layers": 1}}
    assert set(timing.step_seconds({"a": Job.read("baseline", text, TINY)}, 2)) == {"a"}
    monkeypatch.setattr(timing, "_times", clock())
    monkeypatch.setattr(timing, "_others_seconds", lambda: 0.0)
    study = archlab.compare(variants, text, 2, equal="time", **FAST)
    steps = [archlab.load_run(i).step for i in study.runs.run_id[:4]]
    assert steps == list(study.table.steps) == [12, 12, 8, 24] and "time ratio" not in repr(study)
    monkeypatch.setattr(timing, "_times", None)
    assert archlab.compare(variants, text, 2, equal="time", **FAST).table.equals(study.table)


def test_a_doubtful_time_ratio_says_so_until_it_is_measured_again(text, monkeypatch):
    def ask(**more):
        study = archlab.compare(
            {"baseline": {}, "slow": {"n_layers": 3}}, text, 2, equal="time", **FAST, **more
        )
        return study.table.iloc[1], repr(study)

    monkeypatch.setattr(timing, "_times", clock(stalls=0.6))
    monkeypatch.setattr(timing, "_others_seconds", lambda: 0.0)
    row, words = ask()
    assert (row.time_ratio, row.time_ratio_high) == (1.5, 3) and "varied while it was measured" in words
    (stored,) = runs_dir().glob(".timings/*.json")
    stored.write_text('{"time_ratio": 4.0}')  # as the first release stored it
    row, words = ask()
    assert row.steps == 3 and "without its spread; pass retime=True" in words
    monkeypatch.setattr(timing, "_times", clock())
    row, words = ask(retime=True)
    assert row.steps == 8 and "retime" not in words
    monkeypatch.setattr(timing, "_others_seconds", itertools.count(step=1e6).__next__)
    assert "other programs took" in ask(retime=True)[1]


def test_equal_parameters_finds_the_nearest_width(text):
    settings = FAST | {"d_model": 32, "n_layers": 4, "steps": 1}
    table = archlab.compare(["tied"], text, 2, equal="parameters", **settings).table.set_index("variant")
    size = archlab.load_corpus(text).vocab_size
    counts = {
        d: count_parameters(archlab.build("tied", vocab_size=size, d_model=d, n_heads=2))
        for d in range(40, 90, 4)
    }
    best = min(counts, key=lambda d: abs(counts[d] - table.parameters["baseline"]))
    assert (table.d_model["baseline"], table.d_model["tied"], table.parameters["tied"]) == (
        32,
        best,
        counts[best],
    )


def test_an_added_twin_takes_its_variants_scale(text):
    variants = {"geometric": {"d_model": 8, "steps": 3}, "wider": {"variant": "geometric", "steps": 2}}
    table = archlab.compare(variants, text, 2, **FAST).table.set_index("variant")
    for label in variants:
        assert table.loc[label, ["d_model", "steps"]].equals(
            table.loc[table.twin[label], ["d_model", "steps"]]
        )
