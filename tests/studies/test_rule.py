"""Which runs a study asks for and how it judges them, on scores whose truth is known."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from archlab.studies import caveats, fit, wording
from archlab.studies.calibration import simulate
from archlab.studies.rule import Arm, Rule, leaders
from archlab.studies.search import TUNING_SEED, Curve
from archlab.studies.statistics import verdict_of
from archlab.variant.protocols import PROTOCOLS, Belief

PAIRS = [("variant", "control")]
STANDARD = PROTOCOLS["standard"].belief
ONE_LOOK = Rule(seeds=[0], belief=STANDARD)


def follow(rule, curves, noise=0.0, seed=0):
    """`curves` has a function of the rate's logarithm for each arm."""
    generator = np.random.default_rng(seed)
    while wanted := rule.next_runs([*curves], PAIRS):
        for arm, trial in wanted:
            score = curves[arm](math.log2(arm.rate(1.0, trial.log_rate, trial.stage)))
            arm.trials.append(trial._replace(score=score + noise * generator.normal()))


def play(curves, noise=1e-4, seed=0, runs=16, margin=0.02, belief=STANDARD):
    """The verdict's row, and each variant's runs, when runs are added until it is settled."""
    rule = Rule(margin, runs=runs, belief=belief)
    arms = {Arm(label, belief=belief): its for label, its in curves.items()}
    follow(rule, arms, noise, seed)
    found = {arm.label: arm.curve() for arm in arms}
    return SimpleNamespace(**rule.contrast(found["variant"], found["control"])), found


def at_one_rate(*scores, first_seed=0):
    return Curve((0,) * len(scores), scores, tuple(range(first_seed, first_seed + len(scores))), STANDARD)


def table_of(**scores):
    rows = [(name, seed, 0.01, x) for name, its in scores.items() for seed, x in enumerate(its)]
    return pd.DataFrame(rows, columns=["variant", "seed", "lr", "score"])


def bowl(lowest=0.0, at=0.0):
    return lambda log_rate: lowest + 0.02 * (log_rate - at) ** 2


@pytest.fixture
def one_kind_of_noise(monkeypatch):
    """With no doubt about how the noise is shared, the estimate has a closed form."""

    def choose(shared):
        monkeypatch.setattr(fit, "_NOISIER", {1: 1.0})
        monkeypatch.setattr(fit, "_SHARED", (shared,))
        monkeypatch.setattr("archlab.studies.rule.estimate", fit.estimate.__wrapped__)

    return choose


OURS, THEIRS = np.array([1.0, 1.02, 0.99, 1.01]), np.array([1.02, 1.03, 1.0, 1.035])


def test_with_no_belief_and_no_shared_luck_it_is_the_two_sample_t_interval(one_kind_of_noise):
    one_kind_of_noise(0.0)
    row = Rule(seeds=[0], belief=Belief(runs=0)).contrast(at_one_rate(*OURS), at_one_rate(*THEIRS))
    expected = stats.ttest_ind(OURS, THEIRS)
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected.confidence_interval(), rel=1e-4)
    assert row["p_value"] == pytest.approx(expected.pvalue, rel=1e-4)


def test_a_belief_counts_as_so_many_earlier_runs(one_kind_of_noise):
    one_kind_of_noise(0.0)
    row = ONE_LOOK.contrast(at_one_rate(*OURS), at_one_rate(*THEIRS))
    degrees = STANDARD.runs + 6
    variance = (STANDARD.runs * STANDARD.noise**2 + 4 * OURS.var() + 4 * THEIRS.var()) / degrees
    expected = stats.t.interval(0.95, degrees, (OURS - THEIRS).mean(), math.sqrt(variance / 2))
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected, rel=1e-4)


def test_shared_luck_is_taken_out_as_generalised_least_squares_does(one_kind_of_noise):
    from statsmodels.api import GLS

    one_kind_of_noise(0.8)
    row = Rule(seeds=[0], belief=Belief(runs=0)).contrast(at_one_rate(*OURS[:3]), at_one_rate(*THEIRS))
    seeds, ours = np.array([0, 1, 2, 0, 1, 2, 3]), np.arange(7) < 3
    covariance = 0.8 * (seeds[:, None] == seeds) + 0.2 * np.eye(7)
    expected = GLS([*OURS[:3], *THEIRS], np.column_stack([ours, np.ones(7)]), covariance).fit()
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected.conf_int()[0], rel=1e-4)


@settings(max_examples=15)
@given(st.lists(st.floats(-0.03, 0.03), min_size=7, max_size=7), st.floats(0, 8))
def test_a_difference_turns_round_with_its_sides(noise, level):
    def contrast(order):
        rates, scores = (0, -0.5, 0.5, 0), [level + x for x in noise]
        sides = Curve(rates[:3], (*scores[:3],), (0, 1, 2)), Curve(rates, (*scores[3:],), (0, 1, 2, 3))
        return Rule().contrast(*sides[::order])

    one, other = contrast(1), contrast(-1)
    assert (one["ci_low"], one["ci_high"]) == pytest.approx((-other["ci_high"], -other["ci_low"]), abs=1e-5)


def test_runs_that_each_beat_the_same_seed_are_better_although_the_seeds_differ_by_more():
    theirs = np.array([4.10, 4.16, 4.07, 4.13])
    ours = at_one_rate(*theirs - [0.029, 0.022, 0.026, 0.034])
    assert Rule().contrast(ours, at_one_rate(*theirs))["verdict"] == "better"
    assert Rule().contrast(ours, at_one_rate(*theirs, first_seed=10))["verdict"] == "inconclusive"


@pytest.mark.parametrize("belief", [Belief(), *(PROTOCOLS[name].belief for name in ("screen", "standard"))])
def test_a_copy_of_the_controls_scores_is_equivalent(belief):
    scores, rates = (3.592, 3.600, 3.587, 3.580), (0, -0.5, 0.5, 0)
    copy, control = (Curve(rates[:n], scores[:n], (0, 1, 2, 3)[:n], belief) for n in (3, 4))
    assert Rule(belief=belief).contrast(copy, control)["verdict"] == "equivalent"


def test_two_runs_a_side_are_enough_with_measured_noise_and_wild_ones_overturn_it():
    quiet = ONE_LOOK.judge(table_of(control=[3.590, 3.585], variant=[3.560, 3.566]), "control").iloc[0]
    assert quiet.verdict == "better" and quiet.ci_high - quiet.ci_low < 0.02
    wild = ONE_LOOK.judge(table_of(control=[3.590, 3.585], variant=[3.50, 3.63]), "control").iloc[0]
    assert wild.verdict == "inconclusive"


@pytest.mark.parametrize("rule", [Rule(), Rule(seeds=[0, 1])])
def test_an_interval_wider_than_the_losses_is_told_in_words(rule):
    judged = rule.judge(table_of(control=[3.0, 9.0], variant=[8.0, 2.5]), "control")
    assert judged.verdict[0] == "inconclusive" and judged[["ci_low", "ci_high"]].isna().all(axis=None)
    table = pd.concat([pd.DataFrame([{"variant": "control", "diverged": 0}]), judged]).assign(
        steps=1, seconds=1
    )
    assert "vary by as much as the losses" in wording.verdicts(table, "control", {}, 0.02, {})[0]


@pytest.mark.parametrize("at", [-5.3, -1.2, 0.485, 0.9, 2, 6.6])
def test_a_variant_that_only_wants_another_rate_is_equivalent(at):
    row, arms = play({"control": bowl(), "variant": bowl(at=at)})
    assert row.verdict == "equivalent" and abs(row.difference) < 3e-3
    assert arms["variant"].best.log_rate == pytest.approx(at, abs=0.3)


def test_a_cliff_beside_the_best_rate_is_not_mistaken_for_a_deeper_valley():
    row, _ = play({"control": bowl(), "variant": lambda log_rate: bowl()(log_rate) + 0.6 * (log_rate > 0.4)})
    assert row.verdict == "equivalent" and row.ci_low < 0 < row.ci_high


@pytest.mark.parametrize("fallen", [2.5, math.nan])
@pytest.mark.parametrize(("edge", "safe"), [(-0.9, -1), (-0.6, -0.75), (-0.1, -0.25)])
def test_one_lucky_seed_does_not_choose_a_rate_at_which_the_others_fall_off_a_cliff(edge, safe, fallen):
    """The loss falls with the rate up to a cliff, which the tuning seed meets last."""
    rule, arms = Rule(seeds=[0, 1, 2]), [Arm("control"), Arm("variant")]
    while wanted := rule.next_runs(arms, PAIRS):
        for arm, trial in wanted:
            stands = trial.log_rate < (-0.1 if trial.seed == TUNING_SEED else edge)
            arm.trials.append(trial._replace(score=2.2 - 0.05 * trial.log_rate if stands else fallen))
    assert arms[1].curve("seeds").log_rates == (safe,) * 3 and max(arms[1].curve("seeds").scores) < 2.3


def test_a_rate_that_diverges_is_passed_over_and_a_variant_that_always_does_is_worse():
    row, _ = play(
        {"control": bowl(), "variant": lambda log_rate: bowl(-0.1)(log_rate) if log_rate < 0.4 else math.nan}
    )
    assert (row.verdict, row.diverged) == ("better", 1)
    assert play({"control": bowl(), "variant": lambda log_rate: math.nan})[0].verdict == "worse"
    assert play({"control": lambda log_rate: math.nan, "variant": bowl()})[0].verdict == "inconclusive"


def test_a_side_that_diverges_at_its_own_rate_cannot_win_and_is_not_called_worse_for_it():
    steady, lucky = at_one_rate(*[0.001, -0.001] * 4), at_one_rate(-0.3, -0.31, -0.3, math.nan)
    for sides in ((lucky, steady), (steady, lucky)):
        row = ONE_LOOK.contrast(*sides)
        assert row["verdict"] == "inconclusive" and abs(row["difference"]) == pytest.approx(0.303, abs=1e-3)
    below = Curve((0, -0.5, 0.5, 0), (-0.3, math.nan, -0.29, -0.301), (0, 1, 2, 3))
    assert ONE_LOOK.contrast(below, steady)["verdict"] == "inconclusive"


def test_noise_is_no_cliff_so_noisy_runs_keep_near_their_budget():
    for seed in range(10):
        _, arms = play({"control": bowl(), "variant": bowl()}, noise=0.3, seed=seed, runs=12, belief=Belief())
        assert max(map(len, arms.values())) <= 24


def test_a_clear_verdict_stops_at_the_first_look_and_an_open_one_at_the_budget():
    for belief, of_control in ((STANDARD, 4), (Belief(), 6)):
        row, arms = play({"control": bowl(), "variant": bowl(0.1)}, belief=belief)
        assert (row.seeds, len(arms["control"])) == (3, of_control)
    for budget, runs in ((1, 3), (4, 4), (7, 7), (12, 12)):
        row, arms = play({"control": bowl(), "variant": bowl()}, runs=budget, margin=0)
        assert (row.verdict, row.seeds, len(arms["control"])) == ("inconclusive", runs, max(runs, 4))


def test_a_verdict_that_only_just_holds_gets_more_runs_while_the_budget_lasts():
    close = {"control": bowl(), "variant": lambda log_rate: bowl(0.007)(log_rate) + 0.007 * (log_rate == 0)}
    at_once, given_room = (play(close, runs=runs, margin=0)[0] for runs in (3, 8))
    assert at_once.verdict == given_room.verdict == "worse" and given_room.seeds > at_once.seeds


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

    met = [play({"control": rough, "variant": x}, noise=0)[1] for x in (bowl(1), rough, bowl(0.02))]
    fewest = min(len(arms["control"]) for arms in met)
    assert fewest > 4 and len({arms["control"].log_rates[:fewest] for arms in met}) == 1


@pytest.mark.parametrize(
    ("effect", "world"), [(0, {}), (0.02, {"protocol": "screen"}), (0, {"noisier": 2}), (0, {"off": 1.5})]
)
def test_errors_stay_near_the_level_with_tuning_and_early_stopping(effect, world):
    found = simulate(effect, studies=80, **world)  # notebook 09 has enough studies to hold it to the level
    for errors in (found["false"], ~found.covered):
        assert stats.binomtest(errors.sum(), len(found), 0.05, "greater").pvalue > 0.02
    assert found.settled.mean() > 0.8  # so that it is not by saying nothing
    shown = [verdict_of(*ends, 0.02) for ends in zip(found.ci_low, found.ci_high, strict=True)]
    assert shown == list(found.verdict)


def test_the_simulation_catches_a_rule_that_looks_for_free(monkeypatch):
    monkeypatch.setattr(Rule, "share", lambda *_: 4.0)
    monkeypatch.setattr("archlab.studies.rule._SHARE_TO_STOP", 4.0)
    assert simulate(0, noise=0.012, studies=60)["false"].mean() > 0.15


def test_a_verdict_that_a_diverged_control_leaves_open_is_not_blamed_on_the_number_of_comparisons():
    table = pd.DataFrame(
        {"variant": ["baseline", "mine"], "verdict": ["control", "inconclusive"], "diverged": [1, 0]}
    ).assign(ci_low=0.05, ci_high=0.1, seeds=[8, 4], pairs=4)
    ((label, caveat),) = caveats._of_verdicts(table, 0.02)
    assert label == "mine" and "would say worse, but the runs that diverged" in caveat
