"""Twins of users' layers, grids, other lengths and ladders."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import archlab
from archlab.studies.ladder import trend
from helpers import SMALL, TINY
from own_layers import Mixer, Plain

QUICK = TINY | {"workers": 1, "audit": False, "precision": "fp32"}
UNSTEPPED = {name: value for name, value in QUICK.items() if name != "steps"}


def test_plain_attention_is_equivalent_to_its_twin_and_none_at_all_is_worse(text):
    class Deaf(Plain):
        def forward(self, q, k, v, mask):
            return v

    archlab.register("kernel", kernel=Plain)
    archlab.register("mixer", mixer=Mixer)
    archlab.register("deaf", kernel=Deaf)
    options = QUICK | {"steps": 60, "n_layers": 1, "tune": False}
    table = archlab.compare(["kernel", "mixer", "deaf"], text, 5, **options).table.set_index("variant")
    assert table[["twin", "twin_verdict"]].dropna().T.to_dict("list") == {
        "kernel": ["baseline", "equivalent"],
        "mixer": ["mixer-twin", "equivalent"],
        "deaf": ["baseline", "worse"],
    }


def test_a_twin_differs_by_the_layer_alone(text):
    archlab.register("mine", kernel=Plain, base="poh", qk_norm=False, lr=0.01)
    study = archlab.compare(
        {"a": {"variant": "mine", "depth": "tied"}}, text, 2, tune=False, sharpness=2, **QUICK
    )
    ours, twin = study.settings["a"], study.settings[study.baseline]
    assert {name for name in ours if ours[name] != twin[name]} == {"parts"}
    assert ours["parts"][0]["options"] == {"sharpness": 2} and (twin["depth"], twin["lr"]) == ("tied", 0.01)


def test_a_combination_keeps_its_twin_at_its_size_and_is_not_overridden_in_silence(text):
    archlab.register("both", base="geometric", routing="soft", d_ff=8, n_layers=1)
    with pytest.raises(archlab.ArchlabError, match="both was registered with n_layers=1"):
        archlab.compare(["baseline", "both"], text, 2, **UNSTEPPED)
    archlab.register("both", base="geometric", routing="soft", d_ff=8)
    ladder = archlab.compare(["baseline", "both"], text, 2, tune=False, ladder={"steps": [2, 4]}, **UNSTEPPED)
    twin = ladder.first.twins["both"]
    assert [ladder.first.settings[twin][name] for name in ("d_ff", "n_layers", "qk_norm")] == [8, 2, False]
    found = ladder.trend.set_index("variant")
    assert found.twin_change["both"] == pytest.approx(found.change["both"] - found.change[twin])


def test_a_grid_chooses_on_the_tuning_seed_and_the_baseline_gets_as_many_trials(text):
    archlab.register("mine", kernel=Plain)
    study = archlab.compare(
        ["baseline", "mine"], text, 2, grid={"sharpness": np.array([0.0, 30.0])}, **QUICK | {"n_layers": 1}
    )
    trials = dict(list(study.tuning.groupby("variant")))
    # A second seed may check a rate beside a cliff, which gives no further choice.
    choices = {label: len(rows.drop_duplicates(["options", "lr"])) for label, rows in trials.items()}
    assert choices["baseline"] == choices["mine"] >= 6
    confirmed = study.confirm().runs.set_index("variant")
    for label, rows in trials.items():
        (best,), final = rows[rows.chosen].itertuples(), confirmed.loc[label]
        assert best.score < rows.score.median()
        ours, tuned = (archlab.load_run(run_id).settings for run_id in (final.run_id.iloc[0], best.run_id))
        assert {name for name in ours if ours[name] != tuned[name]} == {"seed"}
        assert study.table.set_index("variant").options[label] == best.options


def test_a_setting_in_a_grid_goes_to_the_variants_that_it_acts_on(text, recwarn):
    study = archlab.compare(["favor"], text, 2, grid={"n_features": [4, 8]}, **QUICK | {"steps": 2})
    assert study.tuning.groupby("variant").options.nunique().to_dict() == {"favor": 2, "favor-twin": 1}
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]


def test_a_longer_window_is_scored_with_no_more_training(text):
    study = archlab.compare(["baseline", "tied"], text, 2, tune=False, score_length=50, **QUICK)
    run, ids = archlab.load_run(study.runs.run_id[0]), archlab.load_corpus(text).valid.long()
    with torch.no_grad():
        logits = torch.cat([run.model(window[None])[0] for window in ids[:-1].split(50)])
    assert study.runs.score[0] == pytest.approx(float(F.cross_entropy(logits, ids[1:])), abs=1e-5)
    assert study.at_length(16).runs.score[0] == pytest.approx(run.val_loss) != study.runs.score[0]
    assert len(archlab.list_runs()) == 4
    confirmed = study.confirm()
    assert (
        confirmed.runs.score[0]
        == archlab.load_run(confirmed.runs.run_id[0]).evaluate("test", length=50)["loss"]
    )


@pytest.mark.parametrize(
    "task", [{"task": "recall", "recall_pairs": 2, "score_length": 40}, {"task": "sort"}]
)
def test_a_users_kernel_takes_a_task(task):
    archlab.register("mine", kernel=Plain)
    table = archlab.compare(["mine"], seeds=2, tune=False, **QUICK | task).table
    assert table.accuracy.between(0, 1).all() and table.verdict[0] == "equivalent"


def test_a_ladder_is_the_study_of_each_rung(text):
    ladder = archlab.compare(["baseline", "tied"], text, 2, tune=False, ladder={"steps": [3, 6]}, **UNSTEPPED)
    alone = archlab.compare(["baseline", "tied"], text, 2, tune=False, steps=6, **UNSTEPPED)
    pd.testing.assert_frame_equal(ladder.studies["steps=6"].table, alone.table)
    tied = ladder.table[ladder.table.variant == "tied"]
    assert ladder.trend.change[0] == pytest.approx(np.diff(tied.difference)[0])
    assert tied.training_flops.tolist() == [3 * alone.table.flops_per_token[0] * n * 4 * 16 for n in (3, 6)]
    assert ladder.confirm().split == "test" and "steps=3" in repr(ladder)


def test_a_trend_is_a_t_test_on_each_seeds_slope():
    noise, flops = np.random.default_rng(0), {"b": 1e3, "a": 1e2, "c": 1e5}
    slopes = {"baseline": 0, "up": -0.05, "down": 0.05, "flat": 0, "lost": -0.05}
    runs = pd.DataFrame(
        {"rung": rung, "training_flops": cost, "variant": name, "seed": seed}
        | {"score": (slope - 0.2) * np.log10(cost) + seed + noise.normal(0, 0.002)}
        for rung, cost in flops.items()
        for name, slope in slopes.items()
        for seed in range(5)
    )
    runs.loc[runs.query("variant == 'lost' and seed == 0 and rung == 'c'").index, "score"] = np.nan
    found = trend(runs, "baseline", 0.02, 0.95).set_index("variant")
    assert found.gain.to_dict() == {"up": "grows", "down": "fades", "flat": "steady", "lost": "inconclusive"}
    scores = runs.pivot(index=["variant", "seed"], columns="training_flops", values="score")
    rises = [
        3 * stats.linregress([2, 3, 5], row).slope
        for row in (scores.loc["up"] - scores.loc["baseline"]).values
    ]
    assert found.loc["up", ["ci_low", "ci_high"]].tolist() == pytest.approx(
        stats.ttest_1samp(rises, 0).confidence_interval()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"sharpnes": [1]}}, "did you mean 'sharpness'"),
        ({"grid": {"sharpness": 2}}, "takes a list"),
        ({"grid": {"sharpness": []}}, "from 1 to 256"),
        ({"grid": {"sharpness": range(10**12)}}, "from 1 to 256"),
        ({"grid": {"sharpness": range(20), "dropout": [0.1] * 20}}, "400 points"),
        ({"grid": {"sharpness": [1]}, "sharpness": 2}, "give it once"),
        ({"grid": {"sharpness": [1]}, "tune": False}, "tune=False"),
        ({"grid": {"lr": [1]}}, "tuned at every point"),
        ({"grid": {"tokenizer": ["bpe"]}}, "changes what a score means"),
        ({"grid": {"n_features": [4]}}, "no effect on any"),
        ({"ladder": {"steps": [5]}}, "at least two rungs"),
        ({"ladder": {"steps": [5, 0]}}, "steps=0"),
        ({"ladder": {"steps": [5, 6], "d_ff": [8]}}, "as many values"),
        ({"ladder": {"d_model": [8, 16]}}, "give it once"),
        ({"ladder": {"step": [8, 16]}}, "did you mean 'steps'"),
        ({"score_length": 17, "positions": "learned"}, "positions='sinusoidal'"),
        ({"score_length": 5000}, "too few for a window"),
        ({"score_length": 1.5}, "whole number"),
        ({"options": {"window": 1}}, "unknown option of"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(text, options, message):
    archlab.register("mine", kernel=Plain)
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.compare(["baseline", "mine"], text, **UNSTEPPED | options)
    assert archlab.list_runs().empty


@pytest.mark.parametrize("extra", [0, 3000])
def test_equal_parameters_for_a_layer_that_reads_a_tensor_as_it_is_built(text, extra):
    class Sloped(Plain):
        def __init__(self, n_heads, head_dim, extra=0):
            super().__init__(n_heads, head_dim, torch.linspace(1, 2, n_heads).mean().item())
            self.table = torch.nn.Parameter(torch.zeros(extra))

    archlab.register("mine", kernel=Sloped, extra=extra, depth="tied")
    settings = QUICK | {"d_model": 24, "tune": False}
    table = archlab.compare(["baseline", "mine"], text, 2, equal="parameters", **settings).table
    table, size = table.set_index("variant"), archlab.load_corpus(text).vocab_size
    models = {d: archlab.build("mine", vocab_size=size, **SMALL | {"d_model": d}) for d in range(4, 64, 4)}
    gaps = {
        d: abs(sum(p.numel() for p in m.parameters()) - table.parameters["baseline"])
        for d, m in models.items()
    }
    assert table.d_model["mine"] == min(gaps, key=gaps.get) != 24
