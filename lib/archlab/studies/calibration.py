"""Simulated studies whose truth is known, to count how often the sequential rule is wrong."""

import math
from typing import Any

import numpy as np
import pandas as pd

from archlab.studies.rule import Arm, Rule


def simulate(
    effect: float,
    noise: float = 0.005,
    *,
    bend: float = 0.015,
    noisier: float = 1.0,
    shared: float = 0.0,
    most_runs: int = 12,
    studies: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """A row for each study of a variant that is `effect` nats from its control, each at its best rate.

    Each best rate is up to a doubling from where the search starts. A rate one doubling from it costs about
    `bend`, and more above than below; four doublings above, a run diverges. `noise` is the standard
    deviation of a control's run, a variant's is `noisier` times that, and `shared` of their variance is
    common to the runs of one seed.
    """
    generator, rule = np.random.default_rng(seed), Rule(minutes=most_runs)

    def study() -> dict[str, float]:
        control, variant, by_seed = Arm("control"), Arm("variant"), generator.normal(size=128)
        truth = {control: (0.0, noise), variant: (effect, noise * noisier)}
        best = {arm: generator.uniform(-1, 1) for arm in truth}
        while wanted := rule.next_runs([control, variant], [("variant", "control")]):
            for arm, trial in wanted:
                (lowest, spread), off = truth[arm], trial.log_rate - best[arm]
                luck = math.sqrt(shared) * by_seed[trial.seed] + math.sqrt(1 - shared) * generator.normal()
                score = lowest + bend * 8 * (math.expm1(off / 2) - off / 2) + spread * luck
                arm.trials.append(trial._replace(score=score if off < 4 else math.nan, minutes=1.0))
        return rule.contrast(variant.curve(), control.curve())

    table = pd.DataFrame(study() for _ in range(studies))
    untrue = {"better": effect >= 0, "worse": effect <= 0, "equivalent": abs(effect) >= rule.margin}
    table["false"] = [untrue.get(verdict, False) for verdict in table.verdict]
    table["covered"] = (table.ci_low <= effect) & (effect <= table.ci_high)
    return table.assign(settled=table.verdict != "inconclusive", runs=table.seeds)


# Each is a true difference, and how its world differs from the usual one.
_WORLDS: dict[str, tuple[float, dict[str, Any]]] = {
    "no difference": (0.0, {}),
    "better by the margin": (-0.02, {}),
    "worse by the margin": (0.02, {}),
    "noisy runs, up to 64 of them": (0.0, {"noise": 0.012, "most_runs": 64}),
    "a variant twice as noisy as its control": (0.0, {"noisier": 2.0}),
    "a variant five times as noisy": (0.0, {"noisier": 5.0}),
    "luck mostly shared within a seed": (-0.02, {"shared": 0.7}),
    "a rate that hardly matters": (0.0, {"bend": 0.002}),
    "a rate that matters greatly": (0.02, {"bend": 0.08}),
}


def error_rates(studies: int = 1000) -> pd.DataFrame:
    """For each world, the shares of `studies` that were false, covered and settled, and their mean runs."""
    return pd.DataFrame(
        {"world": world, "truth": effect, "studies": studies}
        | dict(
            simulate(effect, studies=studies, seed=seed, **rest)[
                ["false", "covered", "settled", "runs"]
            ].mean()
        )
        for seed, (world, (effect, rest)) in enumerate(_WORLDS.items())
    )
