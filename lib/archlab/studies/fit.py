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
from scipy import special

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


_NO_RUNS = Sample((), (), (), None)
UNKNOWN = Estimate(*[np.nan] * 5)


def _log_t(x: np.ndarray) -> np.ndarray:
    """Student's density with 3 degrees of freedom, whose tails let the runs overturn any belief."""
    return -2 * np.log1p(np.square(x, dtype=np.float32) / 3)


class _Parabolas(NamedTuple):
    """The K parabolas that are tried on one sample."""

    best: np.ndarray  # [K], the best log rate
    bend: np.ndarray  # [K], over the belief's
    flattened: np.ndarray  # [K, runs], each score as it would have been at the best rate


def _parabolas(sample: Sample, belief: Belief, level: float) -> _Parabolas:
    """`level` is taken off every score, to keep the sums of squares precise."""
    scores = np.array(sample.scores) - level
    if sample.best_tried is None:
        return _Parabolas(np.zeros(1), np.ones(1), scores[None])
    best, bend = (x.ravel() for x in np.meshgrid(sample.best_tried + _BEST_RATES, _BENDS))
    rise = belief.bend * bend[:, None] * (np.array(sample.log_rates) - best[:, None]) ** 2
    return _Parabolas(best, bend, scores - rise)


class _Moments(NamedTuple):
    """Under one kind of noise: the logarithm of its whole weight, and then means over the parabolas."""

    log_weight: float
    value: float
    value_squared: float
    variance: float  # of a run with the usual noise
    log_rate: float


@lru_cache(maxsize=256)
def estimate(belief: Belief, ours: Sample, theirs: Sample = _NO_RUNS) -> Estimate:
    """Our lowest loss, less theirs if they have any runs."""
    level, sides = float(np.mean(ours.scores)), 2 if theirs.scores else 1
    one, other = _parabolas(ours, belief, level), _parabolas(theirs, belief, level)
    if sides == 1:
        log_prior = (_log_t(one.best / belief.rate_spread) + _log_t(np.log(one.bend) / belief.bend_spread))[
            :, None
        ]
    else:
        log_prior = _log_prior(one.best, other.best, belief.rate_spread, _RATES_APART)
        log_prior += _log_prior(np.log(one.bend), np.log(other.bend), belief.bend_spread, _BENDS_APART)
    seeds, side = np.array(ours.seeds + theirs.seeds), np.repeat([0, 1], [len(ours.seeds), len(theirs.seeds)])
    degrees, found = belief.runs + len(seeds) - sides, []
    for log_odds, shared, noisier in _kinds_of_noise(belief, sides):
        covariance = shared * (seeds[:, None] == seeds) + np.diag(noisier[side] ** 2 - shared)
        its = _weigh(one, other, log_prior, covariance, np.eye(sides)[side], belief)
        found.append(
            its._replace(log_weight=its.log_weight + log_odds, variance=its.variance * noisier[0] ** 2)
        )
    mean = _Moments(*(special.softmax([its.log_weight for its in found]) @ np.array(found)).tolist())
    error = max(mean.value_squared - mean.value**2, 0.0) ** 0.5
    return Estimate(mean.value + level * (sides == 1), error, degrees, mean.variance**0.5, mean.log_rate)


def _weigh(
    ours: _Parabolas,
    theirs: _Parabolas,
    log_prior: np.ndarray,
    covariance: np.ndarray,
    design: np.ndarray,
    belief: Belief,
) -> _Moments:
    """Generalised least squares for the lowest losses, for each of our parabolas (rows) with each of theirs.

    With X the `design` [runs, sides], C the `covariance` up to its scale, and S the squared residuals plus
    the belief's, a pair's weight is prior · S^(−degrees/2) / √(det C · det XᵀC⁻¹X).
    """
    n, (runs, sides) = ours.flattened.shape[1], design.shape
    degrees, signs = belief.runs + runs - sides, np.array([1, -1][:sides])
    precision = np.linalg.inv(covariance)
    of_lowest = np.linalg.inv(design.T @ precision @ design)  # the covariance of the lowest losses
    solve = of_lowest @ design.T @ precision
    residual = precision - precision @ design @ solve
    a, b = ours.flattened, theirs.flattened
    squares = 2 * a @ residual[:n, n:] @ b.T
    squares += ((a @ residual[:n, :n]) * a).sum(1)[:, None]
    squares += ((b @ residual[n:, n:]) * b).sum(1) + belief.runs * belief.noise**2
    squares = squares.astype(np.float32)  # for speed, now that nothing more cancels

    log_weights = log_prior - degrees / 2 * np.log(squares)
    weights = np.exp((log_weights - (top := float(log_weights.max()))).clip(-50)).astype(float)
    weights /= (total := weights.sum())
    volume = (np.linalg.slogdet(of_lowest)[1] - np.linalg.slogdet(covariance)[1]) / 2
    # The value is a part that depends on the row, plus one that depends on the column.
    by_row, by_column = a @ (signs @ solve)[:n], b @ (signs @ solve)[n:]
    rows, columns, variance = weights.sum(1), weights.sum(0), np.vdot(weights, squares) / degrees
    squared = rows @ by_row**2 + 2 * by_row @ weights @ by_column + columns @ by_column**2
    return _Moments(
        log_weight=top + np.log(total) + volume,
        value=rows @ by_row + columns @ by_column,
        value_squared=squared + variance * (signs @ of_lowest @ signs),
        variance=variance,
        log_rate=rows @ ours.best,
    )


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
