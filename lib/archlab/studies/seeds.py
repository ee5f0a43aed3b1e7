"""Reading the seeds that a study is asked for."""

import itertools
from collections.abc import Iterable
from typing import Any

from archlab.errors import ArchlabError, brief

TUNING_SEED = 1_000_000
CONFIRMING_SEEDS = 2_000_000  # added to each exploring seed
_MAX_SEEDS = 10_000


def read_seeds(seeds: Any) -> list[int]:
    asked = f"seeds={brief(seeds)}"
    try:
        listed = seeds if isinstance(seeds, Iterable) else range(seeds)
        chosen = [seed.__index__() for seed in itertools.islice(listed, _MAX_SEEDS + 1)]
    except (TypeError, AttributeError):
        raise ArchlabError(f"{asked}: should be a count or a list of whole numbers") from None
    if not 2 <= len(chosen) <= _MAX_SEEDS or len(set(chosen)) < len(chosen):
        raise ArchlabError(f"{asked}: a verdict takes from 2 to {_MAX_SEEDS:,} different seeds")
    if not all(0 <= seed < TUNING_SEED for seed in chosen):
        raise ArchlabError(f"seeds must be from 0 to {TUNING_SEED - 1:,}; the rest tune and confirm")
    return chosen
