"""The search for a variant's best learning rate, and its loss there. Nothing here knows about training.

A `log_rate` is a rate, counted in doublings from where the search starts. Near its lowest point, loss against
it is about a parabola.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

_REACH = 8  # doublings from the first rate, either way
_CLIFF = 0.1  # nats above the best. A parabola through a run that is worse than this would dip too deep
_CLEAR_OF_NOISE = 5.0  # standard deviations, under which a rise is no cliff
# Where each run goes, from the best rate so far. Most go there, and some to each side to keep checking it.
_PATTERN = (-1, 1, 0, 0, 0, 0, 0, 0)
# A whole model or an optimizer may want any rate at all, so its scouts start wide, in strides of 8 times.
_STRIDE, _FIRST_SCOUTS, _SCOUTS_REACH = 3, (-9, -6, -3, 0, 3, 6), 24


@dataclass(frozen=True)
class Optimum:
    log_rate: float
    loss: float
    squares: float = 0.0  # the sum of the squared residuals
    degrees: int = 0  # of freedom, of those residuals
    noise: float = 1.0  # the variance of `loss`, over that of one run
    slope_noise: float = 0.0  # the same, for the parabola's slope at `log_rate`
    bend: float = 0.0  # the factor of the squared `log_rate`
    dip: float = 0.0  # how far `loss` is below the parabola's value at the best rate that was tried

    def variance(self, of_a_run: float) -> float:
        """Of `loss`: from the seeds, from a best rate that may lie elsewhere, and from the curve's shape."""
        slope = of_a_run * self.slope_noise
        missed = slope / (4 * self.bend + math.sqrt(slope)) if slope else 0.0
        return of_a_run * self.noise + missed**2 + (self.dip / 2) ** 2


@dataclass(frozen=True)
class Curve:
    """A variant's runs so far: the rate and the score of each. A score that is not finite diverged."""

    log_rates: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()

    def __len__(self) -> int:
        return len(self.log_rates)

    @property
    def best(self) -> Optimum:
        return _fit(self)

    @property
    def chosen(self) -> float:
        """Of the rates that gave a score, the nearest to the parabola's lowest point."""
        finished = [x for x, score in zip(self.log_rates, self.scores, strict=True) if math.isfinite(score)]
        return min(finished or self.log_rates, key=lambda log_rate: abs(log_rate - self.best.log_rate))

    @property
    def diverged(self) -> list[float]:
        return [x for x, score in zip(self.log_rates, self.scores, strict=True) if not math.isfinite(score)]

    @property
    def unstable(self) -> bool:
        """Whether a run diverged at or below its best rate. The runs that are left then flatter it."""
        return min(self.diverged, default=math.inf) <= self.best.log_rate

    @property
    def open_side(self) -> int:
        """-1 or 1 if no lower or higher rate than the best has been tried, and otherwise 0."""
        best = _by_rate(self).best
        return -1 if best == min(self.log_rates) else 1 if best == max(self.log_rates) else 0


def scouting_rates(scouts: Curve) -> list[float]:
    """Wide strides, and then doublings, until the best has a worse rate on each side."""
    if not scouts:
        return [*_FIRST_SCOUTS]
    best = best_scout(scouts)
    for step in (_STRIDE, 1) if best % _STRIDE == 0 else (1,):
        beside = (best - step, best + step)
        if wanted := [
            log_rate
            for log_rate in beside
            if log_rate not in scouts.log_rates and abs(log_rate) <= _SCOUTS_REACH
        ]:
            return wanted
    return []


def best_scout(scouts: Curve) -> float:
    """If all diverged it is the lowest, so that the search moves down."""
    return _by_rate(scouts).best


def bracketing_rates(curve: Curve) -> list[float]:
    """Two more rates, until the best has a near neighbour on each side."""
    tried, side = _by_rate(curve), curve.open_side
    best, width = tried.best, tried.width
    if side:
        return [] if abs(best) >= _REACH else [best + side, best + 2 * side if abs(best) > 1 else best]
    bare = [
        way
        for way in (-1, 1)
        if not any(0 < way * (log_rate - best) <= width for log_rate in curve.log_rates)
    ]
    return [*(best + way * width for way in bare), best][:2] if bare else []


def next_rates(curve: Curve, total: int) -> list[float]:
    """The rates that bring the runs to `total`. They are round numbers, so that studies share their runs."""
    centre, width = 0.0, 1.0
    if curve:
        width = _by_rate(curve).width
        centre = round(curve.best.log_rate / min(width, 0.5)) * min(width, 0.5)
    return [centre + width * _PATTERN[index % len(_PATTERN)] for index in range(len(curve), total)]


def finer_rates(curve: Curve, total: int) -> list[float]:
    """The same, with rates that are all new: half a doubling from the best, then quarters, and so on."""
    offsets = (
        sign * odd / 2**depth
        for depth in itertools.count(1)
        for odd in range(1, 2**depth, 2)
        for sign in (-1, 1)
    )
    near = (curve.chosen + offset for offset in offsets)
    new = (log_rate for log_rate in near if log_rate not in curve.log_rates)
    return [*itertools.islice(new, max(0, total - len(curve)))]


@dataclass(frozen=True)
class _ByRate:
    means: dict[float, float]  # lowest rate first
    squares: float  # of the runs about those means
    degrees: int
    best: float
    width: float  # how far from `best` the parabola is fitted: a doubling, or less beside a cliff


def _by_rate(curve: Curve) -> _ByRate:
    finished: dict[float, list[float]] = {log_rate: [] for log_rate in sorted(curve.log_rates)}
    for log_rate, score in zip(curve.log_rates, curve.scores, strict=True):
        if math.isfinite(score):
            finished[log_rate].append(score)
    # A rate at which a run diverged is as bad as can be, unless no rate is safe.
    safe = {
        log_rate: its for log_rate, its in finished.items() if len(its) == curve.log_rates.count(log_rate)
    }
    usable = safe or {log_rate: its for log_rate, its in finished.items() if its}
    means = dict.fromkeys(finished, math.inf) | {log_rate: fmean(its) for log_rate, its in usable.items()}
    squares = sum((score - means[log_rate]) ** 2 for log_rate, its in usable.items() for score in its)
    degrees, best = sum(len(its) - 1 for its in usable.values()), min(means, key=means.__getitem__)
    height = max(_CLIFF, _CLEAR_OF_NOISE * math.sqrt(squares / max(degrees, 1)))
    cliff = min(
        (abs(log_rate - best) for log_rate, mean in means.items() if mean > means[best] + height), default=2
    )
    return _ByRate(
        means, squares, degrees, best, next((width for width in (1.0, 0.5) if width < cliff), 0.25)
    )


@lru_cache(maxsize=256)
def _fit(curve: Curve) -> Optimum:
    log_rates, scores, tried = curve.log_rates, curve.scores, _by_rate(curve)
    means, best, width = tried.means, tried.best, tried.width
    kept = [
        log_rate for log_rate, mean in means.items() if abs(log_rate - best) <= width and math.isfinite(mean)
    ]
    if not kept:
        return Optimum(best, math.nan)
    near = np.isin(log_rates, kept) & np.isfinite(scores)
    x, y = np.asarray(log_rates)[near] - best, np.asarray(scores, float)[near]
    design = np.vander(x, min(len(kept), 3), increasing=True)
    inverse = np.linalg.inv(design.T @ design)
    terms = inverse @ design.T @ y
    squares, degrees = float(np.square(y - design @ terms).sum()), len(y) - len(terms)
    if not degrees:  # then runs that repeat a rate elsewhere say how large the noise is
        squares, degrees = tried.squares, tried.degrees
    if len(terms) < 3:
        return Optimum(best, float(terms[0]), squares, degrees, float(inverse[0, 0]))
    _, slope, bend = terms
    lowest = float(np.clip(-slope / (2 * bend), x.min(), x.max())) if bend > 0 else 0.0
    value, tangent = np.array([1, lowest, lowest**2]), np.array([0, 1, 2 * lowest])
    noise, slope_noise = (float(weights @ inverse @ weights) for weights in (value, tangent))
    loss = float(value @ terms)
    return Optimum(best + lowest, loss, squares, degrees, noise, slope_noise, max(bend, 0.0), terms[0] - loss)
