"""How far apart two variants are at their best rates, given all that is known. It takes only numbers.

A run's loss is its variant's lowest loss, plus `bend` times the squared distance from the best log rate,
plus noise. Part of the noise may be common to all runs of one seed. None of this is known exactly, so every
combination on a grid is weighed by how likely it was beforehand and by how well it explains the runs.
The size of the noise needs no grid. A `Belief` counts as so many earlier runs, as in the moderated t test
(Smyth, 2004, doi:10.2202/1544-6115.1027).
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from archlab.variant.protocols import Belief

_BEST_RATES = np.arange(-2, 2.1, 0.25)  # in doublings from the best that was tried
_BENDS = 1.7 ** np.arange(-3.0, 6)  # times the belief's
_SHARED = (0.0, 0.6, 0.85, 0.999)  # of a run's variance
_NOISIER = {1: 1.0, 2: 0.06, 5: 0.02}  # the odds that one side has so many times the usual noise
# How far two variants' best rates are apart, and the logarithms of their bends, as a rule.
_RATES_APART, _BENDS_APART = 0.35, 0.3


class Sample(NamedTuple):
    """The runs of one variant that a parabola can describe."""

    log_rates: tuple[float, ...]
    scores: tuple[float, ...]
    seeds: tuple[int, ...]
    best_tried: float | None  # None if its rate is given, and so is not in doubt


class Estimate(NamedTuple):
    value: float  # one sample's lowest loss, or the first's minus the second's
    error: float  # the scale of its t distribution
    degrees: float  # of freedom
    noise: float  # the standard deviation of one of the first's runs
    log_rate: float  # the first's best


UNKNOWN = Estimate(*[np.nan] * 5)


def _log_t(x: np.ndarray) -> np.ndarray:
    """Student's density with 3 degrees of freedom, whose tails let the runs overturn any belief."""
    return -2 * np.log1p(np.square(x, dtype=np.float32) / 3)


def _parabolas(sample: Sample, belief: Belief) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of K parabolas, its best rate and its bend [K], and the scores less its rise [K, runs]."""
    if sample.best_tried is None:
        return np.zeros(1), np.ones(1), np.array([sample.scores])
    best, bend = (x.ravel() for x in np.meshgrid(sample.best_tried + _BEST_RATES, _BENDS))
    rise = belief.bend * bend[:, None] * (np.array(sample.log_rates) - best[:, None]) ** 2
    return best, bend, sample.scores - rise


@lru_cache(maxsize=256)
def estimate(belief: Belief, ours: Sample, theirs: Sample | None = None) -> Estimate:
    """Grids have a row for each of our parabolas, and a column for each of theirs."""
    best, bend, left = _parabolas(ours, belief)
    if theirs is None:
        its_left, sides = np.zeros((1, 0)), 1
        log_prior = (_log_t(best / belief.rate_spread) + _log_t(np.log(bend) / belief.bend_spread))[:, None]
    else:
        (its_best, its_bend, its_left), sides = _parabolas(theirs, belief), 2
        log_prior = _log_prior(best, its_best, belief.rate_spread, _RATES_APART)
        log_prior += _log_prior(np.log(bend), np.log(its_bend), belief.bend_spread, _BENDS_APART)
    level, count = np.mean(ours.scores), len(ours.scores)  # taken off, to keep the sums of squares precise
    left, its_left = left - level, its_left - level
    seeds = np.array([*ours.seeds, *(theirs.seeds if theirs else ())])
    side = (np.arange(len(seeds)) >= count).astype(int)
    design, wanted, degrees = np.eye(sides)[side], np.array([1, -1][:sides]), belief.runs + len(seeds) - sides

    sums = []
    for log_odds, shared, noisier in _kinds_of_noise(belief, sides):
        covariance = shared * (seeds[:, None] == seeds) + np.diag(noisier[side] ** 2 - shared)
        precision = np.linalg.inv(covariance)
        doubt = np.linalg.inv(design.T @ precision @ design)  # of the lowest losses, by least squares
        solve = doubt @ design.T @ precision
        residual = precision - precision @ design @ solve
        squares = 2 * left @ residual[:count, count:] @ its_left.T
        squares += ((left @ residual[:count, :count]) * left).sum(1)[:, None]
        squares += ((its_left @ residual[count:, count:]) * its_left).sum(1) + belief.runs * belief.noise**2
        squares = squares.astype(np.float32)  # for speed, now that nothing more cancels
        log_weight = log_prior - degrees / 2 * np.log(squares)
        weight = np.exp((log_weight - (top := float(log_weight.max()))).clip(-50))
        top += log_odds + (np.linalg.slogdet(doubt)[1] - np.linalg.slogdet(covariance)[1]) / 2
        # The value is a part that depends on the row, plus one that depends on the column.
        a, b = left @ (wanted @ solve)[:count], its_left @ (wanted @ solve)[count:]
        variance, weight = float(np.vdot(weight, squares)) / degrees, weight.astype(float)
        rows, columns = weight.sum(1), weight.sum(0)
        square = rows @ a**2 + columns @ b**2 + 2 * a @ weight @ b + variance * (wanted @ doubt @ wanted)
        sums.append(
            [top, rows.sum(), rows @ a + columns @ b, square, variance * noisier[0] ** 2, rows @ best]
        )
    tops, table = np.array(sums)[:, 0], np.array(sums)[:, 1:]
    total = np.exp(tops - tops.max()) @ table
    value, square, variance, log_rate = (total[1:] / total[0]).tolist()
    error = max(square - value**2, 0.0) ** 0.5
    return Estimate(value + float(level) * (theirs is None), error, degrees, variance**0.5, log_rate)


def _log_prior(ours: np.ndarray, theirs: np.ndarray, together: float, apart: float) -> np.ndarray:
    """Two variants tend to be alike, and that is how the control's curve tells of the other's."""
    return _log_t((ours[:, None] + theirs) / 2 / together) + _log_t((ours[:, None] - theirs) / apart)


def _kinds_of_noise(belief: Belief, sides: int) -> list[tuple[float, float, np.ndarray]]:
    """Each one's log odds, the variance that a seed's runs share, and each side's noise over the usual."""
    return [
        (
            np.log(_NOISIER[max(times)])
            - (0 if belief.shared is None else abs(shared - belief.shared) / 0.3),
            shared,
            np.array(times),
        )
        for shared in (_SHARED if sides == 2 else _SHARED[:1])
        for times in itertools.product(_NOISIER, repeat=sides)
        if sides == 1 or min(times) == 1
    ]
