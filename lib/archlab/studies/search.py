"""The search for a variant's best learning rate, and its loss there. Nothing here knows about training.

A `log_rate` is a rate, counted in doublings from where the search starts. Near its lowest point, loss against
it is about a parabola.
"""

import itertools
import math
from dataclasses import dataclass
from statistics import fmean

from archlab.studies.fit import UNKNOWN, Estimate, Sample, estimate
from archlab.variant.protocols import Belief

TUNING_SEED = 1_000_000  # of the runs that only choose a rate
CHECKING_SEED = TUNING_SEED + 1  # of those that check a doubtful choice
_REACH = 8  # doublings from the first rate, either way
_CLIFF = 0.1  # nats above the best. A parabola through a run that is worse than this would dip too deep
_CLEAR_OF_NOISE = 5.0  # standard deviations, under which a rise is no cliff
_WIDTHS = (1.5, 1.0, 0.5)  # doublings either side of the best rate that a parabola may cover
# Where each run goes, in steps from the best rate so far. Half a doubling from it costs so little that a run
# there says nearly as much about the lowest loss, and two such runs also show which way the best rate lies.
_PATTERN, _STEP = (0, -1, 1, 0, -2, 2, 0, 0), 0.5
# A whole model or an optimizer may want any rate at all, so its scouts start wide, in strides of 8 times.
_STRIDE, _FIRST_SCOUTS, _SCOUTS_REACH = 3, (-9, -6, -3, 0, 3, 6), 24


@dataclass(frozen=True)
class Curve:
    """A variant's runs so far: the rate, score and seed of each. A score that is not finite diverged."""

    log_rates: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    seeds: tuple[int, ...] = ()
    belief: Belief = Belief()  # noqa: RUF009

    def __len__(self) -> int:
        return len(self.log_rates)

    @property
    def sample(self) -> Sample:
        """The runs that finished near the best rate."""
        tried = _by_rate(self)
        near = {
            x for x, mean in tried.means.items() if abs(x - tried.best) <= tried.width and mean < math.inf
        }
        runs = zip(self.log_rates, self.scores, self.seeds, strict=True)
        kept = [run for run in runs if run[0] in near and math.isfinite(run[1])]
        log_rates, scores, seeds = zip(*kept, strict=True) if kept else ((), (), ())
        return Sample(log_rates, scores, seeds, tried.best if len(tried.means) > 1 else None)

    @property
    def best(self) -> Estimate:
        """Its lowest point, from its own runs. If they only choose a rate, that is simply the best rate's."""
        sample, tried = self.sample, _by_rate(self)
        if not sample.scores:
            return UNKNOWN._replace(log_rate=tried.best)
        found = estimate(self.belief, sample)
        if len(set(self.seeds) - {CHECKING_SEED}) == 1:
            return found._replace(value=tried.means[tried.best], log_rate=tried.best)
        return found if len(set(sample.log_rates)) > 1 else found._replace(log_rate=tried.best)

    @property
    def chosen(self) -> float:
        """Of the rates that gave a score, the nearest to the lowest point."""
        lowest = self.best.log_rate
        return min(self.sample.log_rates or self.log_rates, key=lambda log_rate: abs(log_rate - lowest))

    @property
    def diverged(self) -> list[float]:
        return [x for x, score in zip(self.log_rates, self.scores, strict=True) if not math.isfinite(score)]

    @property
    def unstable(self) -> bool:
        """Whether a run diverged at or below its best rate. The runs that are left then flatter it."""
        return min(self.diverged, default=math.inf) <= self.best.log_rate

    @property
    def open_side(self) -> int:
        """-1 or 1 if the best rate seems to lie below or above all that were tried, and otherwise 0."""
        best = _by_rate(self).best
        side = -1 if best == min(self.log_rates) else 1 if best == max(self.log_rates) else 0
        by_luck = len(set(self.seeds)) > 1 and len(set(self.sample.log_rates)) > 2
        return 0 if by_luck and side * (self.best.log_rate - best) < 0 else side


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
    """One or two more rates, until the best has a near neighbour on each side."""
    tried, side = _by_rate(curve), curve.open_side
    best, width = tried.best, min(tried.width, 1.0)
    if side:
        further = [best + side, best + 2 * side][: 1 + (abs(best) > 2)]
        return [log_rate for log_rate in further if abs(log_rate) < _REACH + 1]
    gaps = ([way * (x - best) for x in curve.log_rates if way * (x - best) > 0] for way in (-1, 1))
    return [best + way * width for way, its in zip((-1, 1), gaps, strict=True) if min(its, default=0) > width]


def doubtful_rates(curve: Curve) -> list[float]:
    """The best, if one run chose it from just below a cliff. Under other seeds the cliff may come sooner."""
    tried = _by_rate(curve)
    above = (score for x, score in zip(curve.log_rates, curve.scores, strict=True) if 0 < x - tried.best < 1)
    at_edge = not all(score <= tried.means[tried.best] + _CLIFF for score in above)
    return [tried.best] if at_edge and curve.log_rates.count(tried.best) == 1 else []


def next_rates(curve: Curve, total: int) -> list[float]:
    """The rates that bring the runs to `total`. They are round numbers, so that studies share their runs."""
    centre, step = 0.0, _STEP
    if curve:
        step = min(_STEP, _by_rate(curve).width / 2)
        centre = round(curve.best.log_rate / step) * step
    return [centre + step * _PATTERN[index % len(_PATTERN)] for index in range(len(curve), total)]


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
    best: float
    width: float  # how far from `best` the parabola is fitted, which is less beside a cliff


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
    return _ByRate(means, best, next((width for width in _WIDTHS if width < cliff), 0.25))
