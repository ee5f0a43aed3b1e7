"""What a paired t test can detect with a given number of seeds."""

import math
from functools import lru_cache

from scipy import optimize, special


def power(effect_size: float, seeds: int, alpha: float = 0.05) -> float:
    """The chance that a two-sided test at `alpha` rejects, if the mean difference is effect_size SDs."""
    df, shift = seeds - 1, abs(effect_size) * math.sqrt(seeds)
    critical = special.stdtrit(df, 1 - alpha / 2)
    # Far in a tail the noncentral distribution function gives NaN where it should give 0.
    below, far_below = (_or_zero(special.nctdtr(df, shift, t)) for t in (critical, -critical))
    return 1 - below + far_below


def _or_zero(probability: float) -> float:
    return 0.0 if math.isnan(probability) else float(probability)


@lru_cache(maxsize=1024)
def detectable_effect_size(seeds: int, alpha: float = 0.05, wanted: float = 0.8) -> float:
    """The smallest mean difference, in SDs, that `seeds` pairs find with probability `wanted`."""
    if wanted <= alpha:
        return 0.0
    high = 1.0
    while power(high, seeds, alpha) < wanted:
        high *= 2
    return float(optimize.brentq(lambda size: power(size, seeds, alpha) - wanted, 0, high))


def seeds_needed(effect: float, spread: float, alpha: float = 0.05, wanted: float = 0.8) -> int:
    """The fewest seeds that find `effect` with probability `wanted`, if differences have SD `spread`."""
    if not effect:
        raise ValueError("no number of seeds finds an effect of 0")
    size, low, high = abs(effect) / max(spread, abs(effect) * 1e-6), 1, 2
    while power(size, high, alpha) < wanted:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if power(size, middle, alpha) < wanted else (low, middle)
    return high
