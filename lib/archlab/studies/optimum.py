"""A variant's loss at its best learning rate, from runs at several rates. Nothing here knows about training.

A *rung* is the base-2 logarithm of a rate. Near its lowest point, loss against rung is about a parabola.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

REACH = 8  # doublings from the first rate, either way
_CLIFF = 0.1  # nats above the best. A parabola through a run that is worse than this would dip too deep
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
    curvature: float = 0.0
    dip: float = 0.0  # how far `loss` is below the parabola's value at the best rung that was tried

    def variance(self, of_a_run: float) -> float:
        """Of `loss`: from the seeds, from a best rate that may lie elsewhere, and from the curve's shape."""
        slope = of_a_run * self.slope_noise
        missed = slope / (4 * self.curvature + math.sqrt(slope)) if slope else 0.0
        return of_a_run * self.noise + missed**2 + (self.dip / 2) ** 2


def _means(rungs: Sequence[float], scores: Sequence[float]) -> dict[float, float]:
    """By rung, lowest first. A rate at which any run diverged is as bad as can be."""
    found: dict[float, list[float]] = {rung: [] for rung in sorted(rungs)}
    for rung, score in zip(rungs, scores, strict=True):
        found[rung].append(score if math.isfinite(score) else math.inf)
    return {rung: sum(its) / len(its) for rung, its in found.items()}


def _window(means: dict[float, float]) -> tuple[float, float]:
    """The best rung, and how far from it the parabola is fitted: a doubling, or less beside a cliff."""
    best = min(means, key=means.__getitem__)
    cliffs = [abs(rung - best) for rung, mean in means.items() if mean > means[best] + _CLIFF]
    return best, next((width for width in (1.0, 0.5) if width < min(cliffs, default=2)), 0.25)


@lru_cache(maxsize=256)
def fit(rungs: tuple[float, ...], scores: tuple[float, ...]) -> Optimum:
    means = _means(rungs, scores)
    best, width = _window(means)
    kept = [rung for rung, mean in means.items() if abs(rung - best) <= width and math.isfinite(mean)]
    if not kept:
        return Optimum(best, math.nan)
    near = np.isin(rungs, kept)
    x, y = np.asarray(rungs)[near] - best, np.asarray(scores, float)[near]
    design = np.vander(x, min(len(kept), 3), increasing=True)
    inverse = np.linalg.inv(design.T @ design)
    terms = inverse @ design.T @ y
    squares, spare = float(np.square(y - design @ terms).sum()), len(y) - len(terms)
    if not spare:  # then runs that repeat a rate elsewhere say how large the noise is
        others = [
            score - means[rung] for rung, score in zip(rungs, scores, strict=True) if means[rung] < math.inf
        ]
        squares, spare = float(np.square(others).sum()), len(others) - sum(map(math.isfinite, means.values()))
    if len(terms) < 3:
        return Optimum(best, float(terms[0]), squares, spare, float(inverse[0, 0]))
    _, slope, curvature = terms
    lowest = float(np.clip(-slope / (2 * curvature), x.min(), x.max())) if curvature > 0 else 0.0
    value, tangent = np.array([1, lowest, lowest**2]), np.array([0, 1, 2 * lowest])
    noise, slope_noise = (float(weights @ inverse @ weights) for weights in (value, tangent))
    loss = float(value @ terms)
    return Optimum(
        best + lowest, loss, squares, spare, noise, slope_noise, max(curvature, 0.0), terms[0] - loss
    )


def open_side(rungs: Sequence[float], scores: Sequence[float]) -> int:
    """-1 or 1 if no lower or higher rate than the best has been tried, and otherwise 0."""
    means = _means(rungs, scores)
    best = min(means, key=means.__getitem__)
    return -1 if best == min(means) else 1 if best == max(means) else 0


def to_bracket(rungs: Sequence[float], scores: Sequence[float]) -> list[float]:
    """Two more rungs, until the best has a neighbour near enough on each side. The search starts at rung 0."""
    (best, width), side = _window(_means(rungs, scores)), open_side(rungs, scores)
    if side:
        return [] if abs(best) >= REACH else [best + side, best + 2 * side if abs(best) > 1 else best]
    bare = [way for way in (-1, 1) if not any(0 < way * (rung - best) <= width for rung in rungs)]
    return [*(best + way * width for way in bare), best][:2] if bare else []


def next_rungs(rungs: Sequence[float], scores: Sequence[float], total: int) -> list[float]:
    """The rungs that bring the runs to `total`. They are round numbers, so that studies share their runs."""
    centre, width = 0.0, 1.0
    if rungs:
        width = _window(_means(rungs, scores))[1]
        centre = round(fit(tuple(rungs), tuple(scores)).rung / min(width, 0.5)) * min(width, 0.5)
    return [centre + width * _PATTERN[index % len(_PATTERN)] for index in range(len(rungs), total)]
