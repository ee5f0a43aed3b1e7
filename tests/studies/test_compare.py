import itertools

import numpy as np
import pytest

import archlab
from archlab.runs import train as train_module
from archlab.runs.job import Job
from archlab.studies import timing
from helpers import TINY, count_parameters

HERE = TINY | {"workers": 1}
FAST = HERE | {"tune": False, "audit": False}


def test_a_study_tunes_pairs_judges_and_confirms(text, monkeypatch):
    variants = {"baseline": {}, "same": {}, "classic": {"d_model": 2, "n_heads": 1}}
    size = HERE | {"steps": 30, "n_layers": 1}
    study = archlab.compare(variants, text, 3, **size)
    assert list(study.table.verdict) == ["control", "equivalent", "worse"]
    assert (study.table[["parameters", "flops_per_token", "train_seconds"]] > 0).all(axis=None)
    assert all(report.passed for report in study.audits.values()) and len(study.audits) == 3
    for variant, trials in study.tuning.groupby("variant"):
        best = trials[trials.chosen].iloc[0]
        assert best.score == trials.score.min() and trials.lr.min() < best.lr < trials.lr.max()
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
    assert archlab.compare(variants, text, 3, **size).confirm().table.equals(confirmed.table)


def test_a_variants_own_rate_is_where_its_search_starts_or_is_kept(text):
    archlab.register("slow", activation="gelu", lr=1e-3)
    variants, size = {"baseline": {"lr": 0.03}, "slow": {}}, FAST | {"n_layers": 1, "steps": 4}
    assert archlab.compare(variants, text, 2, **size).table.lr.tolist() == [0.03, 1e-3]
    study = archlab.compare(variants, text, 2, **size | {"tune": True})
    assert study.tuning.groupby("variant").lr.nth(2).tolist() == [0.03, 1e-3] and study.table.lr[1] > 1e-3


def test_a_rate_at_the_end_of_the_search_has_a_caveat(text, monkeypatch):
    monkeypatch.setattr("archlab.studies.search._REACH", 1)
    with pytest.warns(archlab.ArchlabWarning, match="slow: its best lr is at the end of the search, 0.0002"):
        study = archlab.compare(
            {"baseline": {}, "slow": {"lr": 1e-4}}, text, 2, **FAST | {"tune": True, "steps": 2}
        )
    assert "end of the search" in study.table.caveat[1]


@pytest.mark.usefixtures("shared_store")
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


@pytest.mark.usefixtures("shared_store")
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
    monkeypatch.setattr(timing, "_times", clock())
    assert "pass retime=True" in ask()[1]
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


@pytest.mark.usefixtures("shared_store")
def test_an_added_twin_takes_its_variants_scale(text):
    variants = {"geometric": {"d_model": 8, "steps": 3}, "wider": {"variant": "geometric", "steps": 2}}
    table = archlab.compare(variants, text, 2, **FAST).table.set_index("variant")
    for label in variants:
        assert table.loc[label, ["d_model", "steps"]].equals(
            table.loc[table.twin[label], ["d_model", "steps"]]
        )
