"""The search for a variant's best learning rate, and its loss there. Nothing here knows about training.

A *rung* is a rate, counted in doublings from where the search starts. Near its lowest point, loss against
rung is about a parabola.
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
class Curve:
    """A variant's runs so far: the rung and the score of each. A score that is not finite diverged."""

    rungs: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()

    def __len__(self) -> int:
        return len(self.rungs)

    @property
    def best(self) -> Optimum:
        return _fit(self)

    @property
    def chosen(self) -> float:
        """Of the rungs that gave a score, the nearest to the parabola's lowest point."""
        finished = [x for x, score in zip(self.rungs, self.scores, strict=True) if math.isfinite(score)]
        return min(finished or self.rungs, key=lambda rung: abs(rung - self.best.rung))

    @property
    def diverged(self) -> list[float]:
        return [x for x, score in zip(self.rungs, self.scores, strict=True) if not math.isfinite(score)]

    @property
    def unstable(self) -> bool:
        """Whether a run diverged at or below its best rate. The runs that are left then flatter it."""
        return min(self.diverged, default=math.inf) <= self.best.rung

    @property
    def open_side(self) -> int:
        """-1 or 1 if no lower or higher rate than the best has been tried, and otherwise 0."""
        best = _by_rung(self).best
        return -1 if best == min(self.rungs) else 1 if best == max(self.rungs) else 0


def scouting_rungs(scouts: Curve) -> list[float]:
    """Wide strides, and then doublings, until the best has a worse rung on each side."""
    if not scouts:
        return [*_FIRST_SCOUTS]
    best = best_scout(scouts)
    for step in (_STRIDE, 1) if best % _STRIDE == 0 else (1,):
        beside = (best - step, best + step)
        if wanted := [rung for rung in beside if rung not in scouts.rungs and abs(rung) <= _SCOUTS_REACH]:
            return wanted
    return []


def best_scout(scouts: Curve) -> float:
    """If all diverged it is the lowest, so that the search moves down."""
    return _by_rung(scouts).best


def bracketing_rungs(curve: Curve) -> list[float]:
    """Two more rungs, until the best has a near neighbour on each side."""
    tried, side = _by_rung(curve), curve.open_side
    best, width = tried.best, tried.width
    if side:
        return [] if abs(best) >= _REACH else [best + side, best + 2 * side if abs(best) > 1 else best]
    bare = [way for way in (-1, 1) if not any(0 < way * (rung - best) <= width for rung in curve.rungs)]
    return [*(best + way * width for way in bare), best][:2] if bare else []


def next_rungs(curve: Curve, total: int) -> list[float]:
    """The rungs that bring the runs to `total`. They are round numbers, so that studies share their runs."""
    centre, width = 0.0, 1.0
    if curve:
        width = _by_rung(curve).width
        centre = round(curve.best.rung / min(width, 0.5)) * min(width, 0.5)
    return [centre + width * _PATTERN[index % len(_PATTERN)] for index in range(len(curve), total)]


def finer_rungs(curve: Curve, total: int) -> list[float]:
    """The same, with rungs that are all new: half a doubling from the best, then quarters, and so on."""
    offsets = (
        sign * odd / 2**depth
        for depth in itertools.count(1)
        for odd in range(1, 2**depth, 2)
        for sign in (-1, 1)
    )
    near = (curve.chosen + offset for offset in offsets)
    new = (rung for rung in near if rung not in curve.rungs)
    return [*itertools.islice(new, max(0, total - len(curve)))]


@dataclass(frozen=True)
class _ByRung:
    means: dict[float, float]  # lowest rung first
    squares: float  # of the runs about those means
    spare: int
    best: float
    width: float  # how far from `best` the parabola is fitted: a doubling, or less beside a cliff


def _by_rung(curve: Curve) -> _ByRung:
    finished: dict[float, list[float]] = {rung: [] for rung in sorted(curve.rungs)}
    for rung, score in zip(curve.rungs, curve.scores, strict=True):
        if math.isfinite(score):
            finished[rung].append(score)
    # A rate at which a run diverged is as bad as can be, unless no rate is safe.
    safe = {rung: its for rung, its in finished.items() if len(its) == curve.rungs.count(rung)}
    usable = safe or {rung: its for rung, its in finished.items() if its}
    means = dict.fromkeys(finished, math.inf) | {rung: fmean(its) for rung, its in usable.items()}
    squares = sum((score - means[rung]) ** 2 for rung, its in usable.items() for score in its)
    spare, best = sum(len(its) - 1 for its in usable.values()), min(means, key=means.__getitem__)
    height = max(_CLIFF, _CLEAR_OF_NOISE * math.sqrt(squares / max(spare, 1)))
    cliff = min((abs(rung - best) for rung, mean in means.items() if mean > means[best] + height), default=2)
    return _ByRung(means, squares, spare, best, next((width for width in (1.0, 0.5) if width < cliff), 0.25))


@lru_cache(maxsize=256)
def _fit(curve: Curve) -> Optimum:
    rungs, scores, tried = curve.rungs, curve.scores, _by_rung(curve)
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
