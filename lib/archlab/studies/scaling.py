"""From losses at several lengths of training to a gain in tokens, and to a forecast. Tables in, numbers out.

A *length* is a run's tokens over those of the study's own runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

LEAST_GAIN, MOST_GAIN = 1 / 8, 4.0  # one doubling beyond the lengths that are trained
_POWERS = np.geomspace(0.02, 2, 120)
_DRAWS = 400


@dataclass(frozen=True)
class PowerLaw:
    """L(length) = scale · length^(−power) + floor."""

    scale: float
    power: float

    @classmethod
    def fit(cls, lengths: np.ndarray, losses: np.ndarray) -> "PowerLaw":
        """By least squares. For each power the rest is a straight line."""
        x = lengths ** -_POWERS[:, None]
        x, y = x - x.mean(1, keepdims=True), losses - losses.mean()
        scales = x @ y / np.square(x).sum(1)
        best = np.square(y - scales[:, None] * x).sum(1).argmin()
        return cls(float(scales[best]), float(_POWERS[best]))

    def length_for(self, difference: float) -> float:
        """At which the loss is `difference` above that at length 1. Infinite if it never falls so far."""
        if self.scale <= 0 or math.isnan(difference):
            return math.nan
        left = 1 + difference / self.scale
        return math.exp(min(-math.log(left) / self.power, 700)) if left > 0 else math.inf


def _noise(runs: pd.DataFrame, by: Sequence[str]) -> tuple[float, int]:
    """The standard deviation of a run's score among those that are alike, and its degrees of freedom."""
    groups = runs.groupby(list(by)).score
    spare = len(runs) - groups.ngroups
    return math.sqrt(
        np.square(runs.score - groups.transform("mean")).sum() / spare
    ) if spare else math.nan, spare


def gain(control: pd.DataFrame, difference: float, low: float, high: float, level: float) -> list[float]:
    """How many times the tokens the control needs to make up `difference`, with the ends of its interval.

    `control` is [length, score]. A gain far outside those lengths is given as 0 or as infinite.
    """
    control = control.dropna()
    lengths, losses = control.length.to_numpy(float), control.score.to_numpy(float)
    if len(set(lengths)) < 3:
        return [math.nan] * 3
    (spread, spare), generator = _noise(control, ["length"]), np.random.default_rng(0)
    # The curve is uncertain too, so each end of the interval goes through the curves that the runs allow.
    luck = (
        spread
        * generator.normal(size=(_DRAWS, len(losses)))
        / np.sqrt(generator.chisquare(spare, (_DRAWS, 1)) / spare)
    )
    curves = [PowerLaw.fit(lengths, losses + noise) for noise in luck]
    ends = (
        np.quantile(np.nan_to_num([c.length_for(end) for c in curves], nan=default), share, method="nearest")
        for end, share, default in ((high, (1 - level) / 2, 0.0), (low, (1 + level) / 2, math.inf))
    )
    middle = PowerLaw.fit(lengths, losses).length_for(difference)
    found = [
        middle,
        *(end if math.isfinite(low + high) and not math.isnan(middle) else math.nan for end in ends),
    ]
    return [0.0 if x < LEAST_GAIN else math.inf if x > MOST_GAIN else float(x) for x in found]


def forecast(short: pd.DataFrame, difference: float, half: float, times: float, level: float) -> list[float]:
    """The difference at length `times`, with the ends of its interval, if it goes as a + b / √length.

    `short` is [length, is_control, score] below length 1, where the difference is `difference` ± `half`.
    """
    if short.score.isna().any():
        return [math.nan] * 3
    sides = short.groupby(["is_control", "length"]).score
    means, counts = sides.mean(), sides.size()
    lengths = np.array([*means[True].index, 1.0])
    weights = np.array([times**-0.5, 1]) @ np.linalg.pinv(np.vander(lengths**-0.5, 2))
    spread, spare = _noise(short, ["is_control", "length"])
    halves = special.stdtrit(spare, (1 + level) / 2) * spread * np.sqrt(1 / counts[False] + 1 / counts[True])
    expected = float(weights @ [*(means[False] - means[True]), difference])
    reach = float(np.linalg.norm(weights * [*halves, half]))
    return [expected, expected - reach, expected + reach]
