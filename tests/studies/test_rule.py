"""Which runs a study asks for and how it judges them, on scores whose truth is known."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from archlab.studies import caveats
from archlab.studies.calibration import simulate
from archlab.studies.rule import LOOKS, TUNING_SEED, Arm, Rule, leaders
from archlab.studies.search import Curve
from archlab.studies.statistics import verdict_of

PAIRS = [("variant", "control")]
ONE_LOOK = Rule(shares=[1.0])


def follow(rule, curves, noise=0.0, seed=0):
    """`curves` has a function of the rate's logarithm for each arm. A run costs one minute."""
    generator = np.random.default_rng(seed)
    while wanted := rule.next_runs([*curves], PAIRS):
        for arm, trial in wanted:
            score = curves[arm](math.log2(arm.rate(1.0, trial.log_rate, trial.stage)))
            arm.trials.append(trial._replace(score=score + noise * generator.normal(), minutes=1.0))


def play(curves, noise=1e-4, seed=0, minutes=math.inf, margin=0.02):
    """The verdict's row, and each variant's runs, when runs are added until it is settled."""
    rule, arms = Rule(margin, minutes=minutes), {Arm(label): its for label, its in curves.items()}
    follow(rule, arms, noise, seed)
    runs = {arm.label: arm.curve() for arm in arms}
    return SimpleNamespace(**rule.contrast(runs["variant"], runs["control"])), runs


def at_one_rate(*scores):
    return Curve((0,) * len(scores), scores)


def bowl(lowest=0.0, at=0.0):
    return lambda log_rate: lowest + 0.02 * (log_rate - at) ** 2


@given(st.floats(-0.49, 0.49), st.floats(0.001, 0.04), st.floats(0, 5))
def test_the_lowest_point_of_an_exact_parabola_is_found(at, curvature, lowest):
    log_rates = (-1, 1, 0, 0, 3)
    scores = tuple(lowest + curvature * (log_rate - at) ** 2 + 9 * (log_rate == 3) for log_rate in log_rates)
    found = Curve(log_rates, scores).best
    assert (found.log_rate, found.loss, found.degrees) == pytest.approx((at, lowest, 1), abs=1e-6)


def test_the_noise_of_the_fit_is_that_of_numpys():
    log_rates, scores = (-1, 1, 0, 0, 0.5, 0.5), (2.06, 2.01, 1.996, 1.998, 2.003, 1.999)
    found, (terms, spread) = Curve(log_rates, scores).best, np.polyfit(log_rates, scores, 2, cov=True)
    powers = np.array([found.log_rate**2, found.log_rate, 1])
    assert found.loss == pytest.approx(powers @ terms)
    assert found.noise * found.squares / found.degrees == pytest.approx(powers @ spread @ powers)


def test_at_fixed_rates_and_one_look_it_is_the_t_interval_widened_for_few_runs():
    ours, theirs = np.array([1.0, 1.02, 0.99, 1.01]), np.array([1.02, 1.0, 1.03, 1.01])
    row = ONE_LOOK.contrast(at_one_rate(*ours), at_one_rate(*theirs))
    expected = stats.ttest_ind(ours, theirs)
    low, high = expected.confidence_interval()
    assert row["difference"] == pytest.approx((low + high) / 2)
    assert row["ci_high"] - row["ci_low"] == pytest.approx((high - low) * math.sqrt(1 + 3 / 3**2))


def test_the_shares_of_any_path_through_the_looks_sum_to_at_most_one():
    path = [(runs, 8) for runs in LOOKS] + [(64, runs) for runs in LOOKS if runs > 8]
    share = Rule().share
    assert share(4, 8) == share(8, 4) and 0.95 < sum(share(*look) for look in path) <= 1


@pytest.mark.parametrize("at", [-5.3, -1.2, 0.485, 2, 6.6])
def test_a_variant_that_only_wants_another_rate_is_equivalent(at):
    row, arms = play({"control": bowl(), "variant": bowl(at=at)})
    assert row.verdict == "equivalent" and abs(row.difference) < 1e-3
    assert arms["variant"].best.log_rate == pytest.approx(at, abs=0.05)


def test_a_cliff_beside_the_best_rate_is_not_mistaken_for_a_deeper_valley():
    row, _ = play({"control": bowl(), "variant": lambda log_rate: bowl()(log_rate) + 0.6 * (log_rate > 0.6)})
    assert row.verdict == "equivalent" and row.ci_low < 0 < row.ci_high


def test_a_rate_that_diverges_is_passed_over_and_a_variant_that_always_does_is_worse():
    row, _ = play(
        {"control": bowl(), "variant": lambda log_rate: bowl(-0.1)(log_rate) if log_rate < 0.9 else math.nan}
    )
    assert (row.verdict, row.diverged) == ("better", 1)
    assert play({"control": bowl(), "variant": lambda log_rate: math.nan})[0].verdict == "worse"
    assert play({"control": lambda log_rate: math.nan, "variant": bowl()})[0].verdict == "inconclusive"


def test_a_side_that_diverges_at_its_own_rate_cannot_win_and_is_not_called_worse_for_it():
    steady, lucky = at_one_rate(*[0.001, -0.001] * 4), at_one_rate(-0.3, -0.31, -0.3, math.nan)
    for sides in ((lucky, steady), (steady, lucky)):
        row = ONE_LOOK.contrast(*sides)
        assert row["verdict"] == "inconclusive" and abs(row["difference"]) == pytest.approx(0.303, abs=1e-3)
    below = Curve((-1, 1, 0, 0), (math.nan, -0.29, -0.3, -0.301))
    assert ONE_LOOK.contrast(below, steady)["verdict"] == "inconclusive"


def test_noise_is_no_cliff_so_noisy_runs_keep_to_their_budget():
    for seed in range(20):
        _, arms = play({"control": bowl(), "variant": bowl()}, noise=0.3, seed=seed, minutes=12)
        assert max(map(len, arms.values())) <= 24


def test_a_clear_verdict_stops_at_the_first_look_and_an_open_one_at_the_budget():
    assert play({"control": bowl(), "variant": bowl(0.1)}, minutes=100)[0].seeds == 4
    alike = dict.fromkeys(("control", "variant"), lambda log_rate: 0.06 * log_rate**2)
    for minutes, runs in ((1, 4), (7, 6), (13, 12), (19, 12), (20, 16)):
        row, arms = play(alike, noise=0.001, minutes=minutes, margin=0)
        assert (row.verdict, row.seeds, len(arms["control"])) == ("inconclusive", runs, 8 + 4 * (runs == 16))


@pytest.mark.parametrize(
    ("curve", "best"),
    [
        (bowl(), 0),
        (bowl(at=4), 4),
        (bowl(at=-3), -3),
        (lambda log_rate: bowl(at=-5)(log_rate) if log_rate < -4.3 else math.nan, -5),
        (lambda log_rate: -log_rate / 100, 8),
    ],
)
def test_with_seeds_the_rate_is_found_on_another_seed_and_all_share_the_rest(curve, best):
    control, variant = Arm("control"), Arm("variant")
    follow(Rule(seeds=[7, 3]), {control: bowl(), variant: curve})
    assert [x[:3] for x in control.trials if x.stage == "tuning"] == [
        ("tuning", log_rate, TUNING_SEED) for log_rate in (-1, 1, 0)
    ]
    assert max(Counter(variant.curve().log_rates).values()) == 1
    for arm, log_rate in ((control, 0), (variant, best)):
        assert [(x.seed, x.log_rate) for x in arm.trials if x.seed != TUNING_SEED] == [
            (7, log_rate),
            (3, log_rate),
        ]


@pytest.mark.parametrize("best", [-20, -13, -4, 0, 1, 11])
def test_scouts_find_a_rate_that_is_far_off(best):
    def fragile(log_rate):
        return abs(log_rate - best) / 50 if log_rate < best + 3 else math.nan

    variant = Arm("variant", scouted=True)
    follow(Rule(seeds=[0, 1]), {Arm("control"): bowl(), variant: fragile})
    assert variant.rate(1.0, variant.chosen) == 2.0**best
    assert len(variant.curve("scouting")) <= 14 and len(variant.curve()) == 3


def test_a_variant_with_fewer_points_of_a_grid_gets_as_many_trials():
    control, points = Arm("control"), [Arm("variant") for _ in range(3)]
    curves = dict(zip(points, (bowl(0.02), bowl(-0.01, at=2), bowl()), strict=True))
    follow(Rule(seeds=[0, 1]), {control: bowl(at=0.27)} | curves)
    assert len(set(control.curve().log_rates)) == sum(len(arm.curve()) for arm in points) > 9
    assert control.chosen == 0.25 and leaders(points) == {"variant": points[1]}
    assert [len(arm.curve("seeds")) for arm in (control, *points)] == [2, 0, 2, 0]


def test_a_controls_runs_do_not_depend_on_who_it_meets():
    def rough(log_rate):
        return bowl(at=1.3)(log_rate) + 0.01 * math.sin(40 * log_rate)

    met = [
        play({"control": rough, "variant": x}, noise=0, minutes=40)[1] for x in (bowl(1), rough, bowl(0.02))
    ]
    assert len({tuple(arms["control"].log_rates[:8]) for arms in met}) == 1


@pytest.mark.parametrize(
    ("effect", "world"),
    [
        (0, {}),
        (0.02, {}),
        (-0.02, {"shared": 0.7}),
        (0, {"noisier": 5, "noise": 0.002}),
        (0, {"bend": 0.002}),
    ],
)
def test_errors_stay_under_the_level_with_tuning_and_early_stopping(effect, world):
    found = simulate(effect, studies=150, **world)
    assert found["false"].mean() <= 0.05 and found.covered.mean() >= 0.93
    assert found.settled.mean() > 0.4  # so that it is not by saying nothing
    shown = [verdict_of(*ends, 0.02) for ends in zip(found.ci_low, found.ci_high, strict=True)]
    assert shown == list(found.verdict)


def test_the_simulation_catches_a_rule_that_looks_for_free(monkeypatch):
    monkeypatch.setattr(Rule, "share", lambda *_: 4.0)
    assert simulate(0, noise=0.012, studies=150)["false"].mean() > 0.1


def test_a_verdict_that_a_diverged_control_leaves_open_is_not_blamed_on_the_number_of_comparisons():
    table = pd.DataFrame(
        {"variant": ["baseline", "mine"], "verdict": ["control", "inconclusive"], "diverged": [1, 0]}
    ).assign(ci_low=0.05, ci_high=0.1, seeds=[8, 4], pairs=4)
    ((label, caveat),) = caveats._of_verdicts(table, 0.02)
    assert label == "mine" and "would say worse, but the runs that diverged" in caveat
