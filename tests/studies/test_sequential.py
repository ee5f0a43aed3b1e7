"""The rule that adds runs until a verdict is settled, on scores whose truth is known."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from archlab.studies import optimum
from archlab.studies.calibration import simulate
from archlab.studies.sequential import LOOKS, Arm, Design, contrast, share
from archlab.studies.statistics import Rule, verdict_of

RULE = Rule.read({})


def play(curves, pairs=(("variant", "control"),), noise=1e-4, seed=0, margin=0.02, **design):
    """Each curve is a function of the rung. A run costs one minute."""
    arms, generator = {label: Arm() for label in curves}, np.random.default_rng(seed)
    curve = {arms[label]: its for label, its in curves.items()}

    def train(wanted):
        for arm, rung in wanted:
            arm.rungs.append(rung)
            arm.scores.append(curve[arm](rung) + noise * generator.normal())
            arm.minutes.append(1.0)

    design = Design(Rule.read({"margin": margin}), **design)
    design.play({label: [arm] for label, arm in arms.items()}, pairs, train)
    return design.judge(arms, "control").set_index("variant").loc["variant"], arms


def bowl(lowest=0.0, at=0.0):
    return lambda rung: lowest + 0.02 * (rung - at) ** 2


@given(st.floats(-0.49, 0.49), st.floats(0.001, 0.04), st.floats(0, 5))
def test_the_lowest_point_of_an_exact_parabola_is_found(at, curvature, lowest):
    rungs = (-1, 1, 0, 0, 3)
    scores = tuple(lowest + curvature * (rung - at) ** 2 + 9 * (rung == 3) for rung in rungs)
    found = optimum.fit(rungs, scores)
    assert (found.rung, found.loss, found.spare) == pytest.approx((at, lowest, 1), abs=1e-6)


def test_the_noise_of_the_fit_is_that_of_numpys():
    rungs, scores = (-1, 1, 0, 0, 0.5, 0.5), (2.06, 2.01, 1.996, 1.998, 2.003, 1.999)
    found, (terms, spread) = optimum.fit(rungs, scores), np.polyfit(rungs, scores, 2, cov=True)
    powers = np.array([found.rung**2, found.rung, 1])
    assert found.loss == pytest.approx(powers @ terms)
    assert found.noise * found.squares / found.spare == pytest.approx(powers @ spread @ powers)


def test_at_fixed_rates_and_one_look_it_is_the_t_interval_widened_for_few_runs():
    ours, theirs = np.array([1.0, 1.02, 0.99, 1.01]), np.array([1.02, 1.0, 1.03, 1.01])
    row = contrast(Arm(False, [0] * 4, [*ours]), Arm(False, [0] * 4, [*theirs]), RULE, 1.0)
    expected = stats.ttest_ind(ours, theirs)
    low, high = expected.confidence_interval()
    assert row["difference"] == pytest.approx((low + high) / 2)
    assert row["ci_high"] - row["ci_low"] == pytest.approx((high - low) * math.sqrt(1 + 3 / 3**2))


def test_the_shares_of_any_path_through_the_looks_sum_to_at_most_one():
    path = [(runs, 8) for runs in LOOKS] + [(64, runs) for runs in LOOKS if runs > 8]
    assert share(4, 8) == share(8, 4) and 0.95 < sum(share(*look) for look in path) <= 1


@pytest.mark.parametrize("at", [-5.3, -1.2, 0.485, 2, 6.6])
def test_a_variant_that_only_wants_another_rate_is_equivalent(at):
    row, arms = play({"control": bowl(), "variant": bowl(at=at)})
    assert row.verdict == "equivalent" and abs(row.difference) < 1e-3
    assert arms["variant"].best.rung == pytest.approx(at, abs=0.05)


def test_a_cliff_beside_the_best_rate_is_not_mistaken_for_a_deeper_valley():
    row, _ = play({"control": bowl(), "variant": lambda rung: bowl()(rung) + 0.6 * (rung > 0.6)})
    assert row.verdict == "equivalent" and row.ci_low < 0 < row.ci_high


def test_a_rate_that_diverges_is_passed_over_and_a_variant_that_always_does_is_worse():
    row, _ = play({"control": bowl(), "variant": lambda rung: bowl(-0.1)(rung) if rung < 0.9 else math.nan})
    assert (row.verdict, row.diverged) == ("better", 1)
    assert play({"control": bowl(), "variant": lambda rung: math.nan})[0].verdict == "worse"
    assert play({"control": lambda rung: math.nan, "variant": bowl()})[0].verdict == "inconclusive"


def test_a_side_that_diverges_at_its_own_rate_cannot_win_and_is_not_called_worse_for_it():
    steady, lucky = (
        Arm(False, [0] * 8, [0.001, -0.001] * 4),
        Arm(False, [0] * 4, [-0.3, -0.31, -0.3, math.nan]),
    )
    for sides in ((lucky, steady), (steady, lucky)):
        row = contrast(*sides, RULE, 1.0)
        assert row["verdict"] == "inconclusive" and abs(row["difference"]) == pytest.approx(0.303, abs=1e-3)
    below = Arm(True, [-1, 1, 0, 0], [math.nan, -0.29, -0.3, -0.301])
    assert contrast(below, steady, RULE, 1.0)["verdict"] == "inconclusive"


def test_noise_is_no_cliff_so_noisy_runs_keep_to_their_budget():
    for seed in range(20):
        _, arms = play({"control": bowl(), "variant": bowl()}, noise=0.3, seed=seed, minutes=12)
        assert max(map(len, arms.values())) <= 24


def test_a_clear_verdict_stops_at_the_first_look_and_an_open_one_at_the_budget():
    assert play({"control": bowl(), "variant": bowl(0.1)}, minutes=100)[0].seeds == 4
    alike = dict.fromkeys(("control", "variant"), lambda rung: 0.06 * rung**2)
    for minutes, runs in ((1, 4), (7, 6), (13, 12), (19, 12), (20, 16)):
        row, arms = play(alike, noise=0.001, minutes=minutes, margin=0)
        assert (row.verdict, row.seeds, len(arms["control"])) == ("inconclusive", runs, 8 + 4 * (runs == 16))


def test_a_fixed_number_of_runs_has_one_look():
    row, arms = play({"control": bowl(), "variant": bowl()}, noise=0.004, runs=5)
    assert [*map(len, arms.values())] == [5, 5] and row.p_holm == row.p_value


def test_a_controls_runs_do_not_depend_on_who_it_meets():
    def rough(rung):
        return bowl(at=1.3)(rung) + 0.01 * math.sin(40 * rung)

    met = [
        play({"control": rough, "variant": x}, noise=0, minutes=40)[1] for x in (bowl(1), rough, bowl(0.02))
    ]
    assert len({tuple(arms["control"].rungs[:8]) for arms in met}) == 1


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
    monkeypatch.setattr("archlab.studies.sequential.share", lambda *_: 4.0)
    assert simulate(0, noise=0.012, studies=150)["false"].mean() > 0.1
