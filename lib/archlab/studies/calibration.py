"""Simulated studies whose truth is known, to count how often the rule is wrong."""

import math
from typing import Any

import numpy as np
import pandas as pd

from archlab.studies.rule import Arm, Rule
from archlab.variant.protocols import PROTOCOLS, Belief


def simulate(
    effect: float,
    protocol: str = "standard",
    *,
    believed: bool = True,
    noisier: float = 1.0,
    off: float = 0.35,
    most_runs: int = 8,
    studies: int = 200,
    seed: int = 0,
    **truth: float,
) -> pd.DataFrame:
    """A row for each study of a variant that is `effect` nats from its control, each at its best rate.

    Runs have the `noise`, `shared` and `bend` that were measured for the protocol, unless `truth` gives
    others. The rule is told of the protocol's only if they are `believed`. The variant has `noisier` times
    the noise, and its best rate is about `off` doublings from the control's. Each side's bend varies too.
    A curve is steeper above its best rate than below, and four doublings above, a run diverges.
    """
    generator, usual = np.random.default_rng(seed), PROTOCOLS[protocol].belief
    rule = Rule(runs=most_runs, belief=usual if believed else Belief())
    noise, shared, bend = (truth.get(name, getattr(usual, name)) for name in ("noise", "shared", "bend"))

    def study() -> dict[str, float]:
        control, variant = (Arm(label, belief=rule.belief) for label in ("control", "variant"))
        by_seed, start = generator.normal(size=128), generator.uniform(-0.5, 0.5)
        curves = {control: (0.0, 1.0, start), variant: (effect, noisier, start + off * generator.normal())}
        bends = {arm: bend * generator.lognormal(0, 0.25) for arm in curves}
        while wanted := rule.next_runs([control, variant], [("variant", "control")]):
            for arm, trial in wanted:
                lowest, times, best = curves[arm]
                luck = math.sqrt(shared) * by_seed[trial.seed]
                luck += math.sqrt(times**2 - shared) * generator.normal()
                away = trial.log_rate - best
                score = lowest + bends[arm] * 8 * (math.expm1(away / 2) - away / 2) + noise * luck
                arm.trials.append(trial._replace(score=score if away < 4 else math.nan))
        return rule.contrast(variant.curve(), control.curve())

    table = pd.DataFrame(study() for _ in range(studies))
    untrue = {"better": effect >= 0, "worse": effect <= 0, "equivalent": abs(effect) >= rule.margin}
    table["false"] = [untrue.get(verdict, False) for verdict in table.verdict]
    table["covered"] = (table.ci_low <= effect) & (effect <= table.ci_high)
    half = (table.ci_high - table.ci_low) / 2
    return table.assign(settled=table.verdict != "inconclusive", runs=table.seeds, interval=half)


# Each is a true difference, and how its world differs from `standard`'s.
_WORLDS: dict[str, tuple[float, dict[str, Any]]] = {
    "standard, no difference": (0.0, {}),
    "standard, better by the margin": (-0.02, {}),
    "screen, no difference": (0.0, {"protocol": "screen"}),
    "screen, worse by the margin": (0.02, {"protocol": "screen"}),
    "screen, but seeds share no luck": (0.0, {"protocol": "screen", "shared": 0.0}),
    "a best rate far from the control's": (0.02, {"off": 2.0}),
    "a rate that hardly matters": (0.0, {"bend": 0.002}),
    "a rate that matters greatly": (0.02, {"bend": 0.08}),
    "both sides twice as noisy as believed": (0.0, {"noise": 0.0082}),
    "a variant twice as noisy as its control": (0.0, {"noisier": 2.0}),
    "a variant five times as noisy": (0.0, {"noisier": 5.0}),
    "your own corpus": (0.02, {"believed": False}),
    "your own, noisy, with up to 32 runs": (0.0, {"believed": False, "noise": 0.025, "most_runs": 32}),
}


def error_rates(studies: int = 1000) -> pd.DataFrame:
    """For each world, the shares of `studies` that were false, covered and settled, and the mean cost."""
    rows = []
    for seed, (world, (effect, rest)) in enumerate(_WORLDS.items()):
        found = simulate(effect, studies=studies, seed=seed, **rest)
        means = found[["false", "covered", "settled", "runs"]].mean()
        rows.append(
            {
                "world": world,
                "truth": effect,
                "studies": studies,
                **means,
                "interval": found.interval.median(),
            }
        )
    return pd.DataFrame(rows)
