import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower
from statsmodels.stats.weightstats import ttost_paired

import archlab
from archlab.studies.power import power, seeds_needed
from archlab.studies.statistics import means

BASE = np.array([2.0, 2.1, 1.9, 2.05, 1.95])
WOBBLE = np.array([1, -1, 0.5, -0.5, 0]) / 1000


def table(**scores):
    rows = [(name, seed, score) for name, values in scores.items() for seed, score in enumerate(values)]
    return pd.DataFrame(rows, columns=["variant", "seed", "score"])


def verdict(other, baseline=BASE, **rule):
    return archlab.judge(table(baseline=baseline, other=other), **rule).verdict.item()


@given(st.integers(0, 9999), st.integers(2, 12), st.integers(1, 5), st.sampled_from([0.9, 0.95, 0.99]))
def test_every_number_agrees_with_scipy_and_statsmodels(seed, n, family, level):
    base, *others = np.random.default_rng(seed).normal(2, 0.01, (family + 1, n))
    scores = table(baseline=base, **{f"v{i}": values for i, values in enumerate(others)})
    ours = archlab.judge(scores.sample(frac=1, random_state=seed), level=level).sort_values("variant")
    tests = [stats.ttest_rel(values, base) for values in others]
    np.testing.assert_allclose(ours[["ci_low", "ci_high"]], [t.confidence_interval(level) for t in tests])
    np.testing.assert_allclose(ours.p_value, [t.pvalue for t in tests])
    np.testing.assert_allclose(ours.effect_size, [t.statistic / math.sqrt(n) for t in tests])
    tost = [ttost_paired(values, base, -0.02, 0.02)[0] for values in others]
    if seed % 4 == 0:  # statsmodels collects garbage on each call, which is slow
        np.testing.assert_allclose(ours.p_holm, multipletests(ours.p_value, method="holm")[1])
        np.testing.assert_allclose(ours.p_equivalence, multipletests(tost, method="holm")[1])
    interval = stats.t.interval(level, n - 1, base.mean(), stats.sem(base))
    np.testing.assert_allclose(means(scores, level).loc[0, ["mean_low", "mean_high"]].astype(float), interval)


def simulate(effects, studies, seed, margin=0.0):
    """Verdicts [studies, variants] for 5 seeds whose paired differences have SD 0.01."""
    rng, found = np.random.default_rng(seed), []
    frame = table(baseline=BASE, **{f"v{i}": BASE for i in range(len(effects))})
    for _ in range(studies):
        noise = rng.normal(0, 0.01 / math.sqrt(2), (len(effects) + 1, 5))
        frame["score"] = (rng.normal(2, 0.05, 5) + noise + np.array([0, *effects])[:, None]).ravel()
        found.append(list(archlab.judge(frame, margin=margin).verdict))
    return np.array(found)


def error(rate, studies):
    return math.sqrt(rate * (1 - rate) / studies)


@pytest.mark.parametrize("family", [1, 6])
def test_false_differences_stay_within_five_percent_of_families(family):
    rate = np.isin(simulate([0] * family, 3000, family), ["better", "worse"]).any(1).mean()
    print(f"family of {family}: {rate:.4f}")
    assert 0.025 < rate <= 0.05 + 3 * error(0.05, 3000)


@pytest.mark.parametrize("size", [0.5, 1.0, 2.0])
def test_power_is_what_theory_gives(size):
    theory = TTestPower().power(size, 5, 0.05)
    rate = (simulate([-0.01 * size], 2000, 7) != "inconclusive").mean()
    print(f"effect size {size}: {rate:.4f} against {theory:.4f}")
    assert rate == pytest.approx(theory, abs=3 * error(theory, 2000))
    assert power(size, 5) == pytest.approx(theory)


def test_false_equivalence_at_the_margin_stays_within_five_percent():
    assert (simulate([0.02], 2000, 3, 0.02) == "equivalent").mean() <= 0.05 + 3 * error(0.05, 2000)


@pytest.mark.parametrize("size", [0.1, 0.5, 1.0, 1.6])
def test_seeds_needed_and_detectable_effect(size):
    assert seeds_needed(size * 0.01, 0.01) == math.ceil(TTestPower().solve_power(size, alpha=0.05, power=0.8))
    row = archlab.judge(table(baseline=BASE, a=BASE + size * WOBBLE, b=BASE)).iloc[0]
    assert TTestPower().power(row.detectable / (size * WOBBLE).std(ddof=1), 5, 0.025) == pytest.approx(0.8)
    assert seeds_needed(size, 0) == 2


def test_verdicts_in_their_order():
    assert verdict(BASE) == verdict(BASE, margin=0) == "equivalent"
    assert verdict(BASE - 0.005 + WOBBLE) == "equivalent"  # significant, but inside the margin
    assert verdict(BASE - 0.005 + WOBBLE, margin=0.001) == "better"
    assert verdict(BASE + 0.1 + WOBBLE) == verdict(BASE + 0.1) == "worse"
    assert verdict(BASE + 0.1 + WOBBLE, higher_is_better=True) == "better"
    assert verdict(BASE + 100 * WOBBLE) == "inconclusive"
    assert verdict([1.0], [2.0]) == "inconclusive"
    assert archlab.judge(table(baseline=BASE)).empty


@pytest.mark.parametrize("lost", [math.nan, math.inf, -math.inf])
def test_a_diverged_run_is_counted_and_cannot_win(lost):
    def but_one(values):
        return [*values[:-1], lost]

    assert verdict(but_one(BASE - 0.5 + WOBBLE)) == verdict(but_one(BASE)) == "inconclusive"
    assert verdict(but_one(BASE + 0.5 + WOBBLE)) == verdict([lost] * 5) == "worse"
    assert verdict(BASE + 0.5 + WOBBLE, but_one(BASE)) == verdict(BASE, but_one(BASE)) == "inconclusive"
    judged = archlab.judge(
        table(baseline=BASE, gone=[lost] * 5, some=but_one(BASE), good=BASE - 0.5 + WOBBLE)
    )
    assert list(judged.diverged) == [5, 1, 0] and list(judged.pairs) == [0, 4, 5]
    assert judged.p_holm[2] == pytest.approx(3 * judged.p_value[2])


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (table(base=BASE, a=BASE), {}, "unknown baseline 'baseline'"),
        (table(baseline=BASE, a=BASE[:4]), {}, "has seed 4"),
        (pd.concat([table(baseline=BASE)] * 2), {}, "more than one score"),
        (table(baseline=BASE).drop(columns="seed"), {}, "'seed' is missing"),
        (table(baseline=["1,5", "2"]), {}, "'1,5'.* is not a number"),
        (table(baseline=BASE), {"level": 95}, "level=95"),
        (table(baseline=BASE), {"margin": -1}, "margin=-1"),
    ],
)
def test_bad_tables(scores, options, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.judge(scores, **options)


def test_equivalent_never_stands_beside_an_interval_that_leaves_the_margin():
    differences = [-0.021, 0.021, 0.0, 0.012, -0.012]  # the 90% interval is inside ±0.02, and the 95% one not
    rows = [("baseline", seed, 2.0) for seed in range(5)] + [
        ("a", s, 2 + d) for s, d in enumerate(differences)
    ]
    row = archlab.judge(pd.DataFrame(rows, columns=["variant", "seed", "score"])).iloc[0]
    assert row.p_equivalence < 0.05 and row.ci_low < -0.02 and row.verdict == "inconclusive"
