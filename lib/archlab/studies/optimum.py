"""A variant's loss at its best learning rate, from runs at several rates. Nothing here knows about training.

A *rung* is the base-2 logarithm of a rate. Near its lowest point, loss against rung is about a parabola.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

REACH = 8  # doublings from the first rate, either way
_CLIFF = 0.1  # nats above the best. A parabola through a run that is worse than this would dip too deep
_CLEAR_OF_NOISE = 5.0  # standard deviations, under which a rise is no cliff
# Where each run goes, from the best rate so far. Most go there, and some to each side to keep checking it.
_PATTERN = (-1, 1, 0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Optimum:
    rung: float
    loss: float
    squares: float = 0.0  # the sum of the squared residuals
    spare: int = 0  # their degrees of freedom
    noise: float = 1.0  # the variance of `loss`, over that of one run
    slope_noise: float = 0.0  # the same, for the parabola's slope at `rung`
    bend: float = 0.0  # the factor of the squared rung
    dip: float = 0.0  # how far `loss` is below the parabola's value at the best rung that was tried

    def variance(self, of_a_run: float) -> float:
        """Of `loss`: from the seeds, from a best rate that may lie elsewhere, and from the curve's shape."""
        slope = of_a_run * self.slope_noise
        missed = slope / (4 * self.bend + math.sqrt(slope)) if slope else 0.0
        return of_a_run * self.noise + missed**2 + (self.dip / 2) ** 2


@dataclass(frozen=True)
class _Tried:
    means: dict[float, float]  # by rung, lowest first
    squares: float  # of the runs about those means
    spare: int
    best: float
    width: float  # how far from `best` the parabola is fitted: a doubling, or less beside a cliff

    @classmethod
    def of(cls, rungs: Sequence[float], scores: Sequence[float]) -> "_Tried":
        finished: dict[float, list[float]] = {rung: [] for rung in sorted(rungs)}
        for rung, score in zip(rungs, scores, strict=True):
            finished[rung] += [score] * math.isfinite(score)
        # A rate at which a run diverged is as bad as can be, unless no rate is safe.
        safe = {rung: its for rung, its in finished.items() if len(its) == rungs.count(rung)}
        usable = safe or {rung: its for rung, its in finished.items() if its}
        means = dict.fromkeys(finished, math.inf) | {rung: fmean(its) for rung, its in usable.items()}
        squares = sum((score - means[rung]) ** 2 for rung, its in usable.items() for score in its)
        spare, best = sum(len(its) - 1 for its in usable.values()), min(means, key=means.__getitem__)
        height = max(_CLIFF, _CLEAR_OF_NOISE * math.sqrt(squares / max(spare, 1)))
        cliff = min(
            (abs(rung - best) for rung, mean in means.items() if mean > means[best] + height), default=2
        )
        return cls(means, squares, spare, best, next((width for width in (1.0, 0.5) if width < cliff), 0.25))

    @property
    def open_side(self) -> int:
        return -1 if self.best == min(self.means) else 1 if self.best == max(self.means) else 0


@lru_cache(maxsize=256)
def fit(rungs: tuple[float, ...], scores: tuple[float, ...]) -> Optimum:
    tried = _Tried.of(rungs, scores)
    means, best, width = tried.means, tried.best, tried.width
    kept = [rung for rung, mean in means.items() if abs(rung - best) <= width and math.isfinite(mean)]
    if not kept:
        return Optimum(best, math.nan)
    near = np.isin(rungs, kept) & np.isfinite(scores)
    x, y = np.asarray(rungs)[near] - best, np.asarray(scores, float)[near]
    design = np.vander(x, min(len(kept), 3), increasing=True)
    inverse = np.linalg.inv(design.T @ design)
    terms = inverse @ design.T @ y
    squares, spare = float(np.square(y - design @ terms).sum()), len(y) - len(terms)
    if not spare:  # then runs that repeat a rate elsewhere say how large the noise is
        squares, spare = tried.squares, tried.spare
    if len(terms) < 3:
        return Optimum(best, float(terms[0]), squares, spare, float(inverse[0, 0]))
    _, slope, bend = terms
    lowest = float(np.clip(-slope / (2 * bend), x.min(), x.max())) if bend > 0 else 0.0
    value, tangent = np.array([1, lowest, lowest**2]), np.array([0, 1, 2 * lowest])
    noise, slope_noise = (float(weights @ inverse @ weights) for weights in (value, tangent))
    loss = float(value @ terms)
    return Optimum(best + lowest, loss, squares, spare, noise, slope_noise, max(bend, 0.0), terms[0] - loss)


def open_side(rungs: Sequence[float], scores: Sequence[float]) -> int:
    """-1 or 1 if no lower or higher rate than the best has been tried, and otherwise 0."""
    return _Tried.of(rungs, scores).open_side


def to_bracket(rungs: Sequence[float], scores: Sequence[float]) -> list[float]:
    """Two more rungs, until the best has a near neighbour on each side. The search starts at rung 0."""
    tried = _Tried.of(rungs, scores)
    best, width, side = tried.best, tried.width, tried.open_side
    if side:
        return [] if abs(best) >= REACH else [best + side, best + 2 * side if abs(best) > 1 else best]
    bare = [way for way in (-1, 1) if not any(0 < way * (rung - best) <= width for rung in rungs)]
    return [*(best + way * width for way in bare), best][:2] if bare else []


def next_rungs(rungs: Sequence[float], scores: Sequence[float], total: int) -> list[float]:
    """The rungs that bring the runs to `total`. They are round numbers, so that studies share their runs."""
    centre, width = 0.0, 1.0
    if rungs:
        width = _Tried.of(rungs, scores).width
        centre = round(fit(tuple(rungs), tuple(scores)).rung / min(width, 0.5)) * min(width, 0.5)
    return [centre + width * _PATTERN[index % len(_PATTERN)] for index in range(len(rungs), total)]
