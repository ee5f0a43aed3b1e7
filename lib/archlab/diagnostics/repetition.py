"""How repetitive a sample is."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from archlab.errors import ArchlabError


def repetition(ids: Sequence[int], n: int = 4) -> dict[str, float]:
    """The commonest token's share, the longest run of one token, and the share of n-grams that are new."""
    tokens = [int(token) for token in ids]
    if len(tokens) < n:
        raise ArchlabError(f"{len(tokens)} tokens are too few to hold a {n}-gram")
    grams = [tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)]
    return {
        "top_share": max(Counter(tokens).values()) / len(tokens),
        "longest_run": max(len(list(run)) for _, run in groupby(tokens)),
        "distinct_ngrams": len(set(grams)) / len(grams),
    }
