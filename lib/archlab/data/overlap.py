"""Where held-out tokens repeat the training split, from which a model could have learned them by heart."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from archlab.data.token_files import Tokens
from archlab.data.tokenizers import Tokenizer

PASSAGE = 100  # bytes: longer than any stock phrase
_MOST = 1 << 23  # passages that are looked for in one split
_CHUNK = 1 << 16
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64


def _hashes(tokens: Tokens, length: int) -> Iterator[np.ndarray]:
    """A polynomial hash of the `length` tokens that start at each place, in order."""
    powers, inverses = (
        np.full(_CHUNK + length, x, np.uint64).cumprod() for x in (_BASE, pow(_BASE, -1, 2**64))
    )
    ids = np.empty(0, np.uint64)
    for block in tokens.blocks():
        for start in range(0, len(block), _CHUNK):
            before = ids[max(0, len(ids) + 1 - length) :]
            ids = np.concatenate([before, block[start : start + _CHUNK].astype(np.uint64) + 1])
            sums = np.zeros(len(ids) + 1, np.uint64)
            np.cumsum(ids * inverses[: len(ids)], out=sums[1:])
            yield (sums[length:] - sums[:-length]) * powers[length : len(ids) + 1]


def _every(stride: int, hashes: Iterator[np.ndarray]) -> np.ndarray:
    seen, kept = 0, []
    for some in hashes:
        kept.append(some[-seen % stride :: stride].copy())
        seen += len(some)
    return np.concatenate(kept)


def _among(sought: np.ndarray, hashes: Iterator[np.ndarray]) -> np.ndarray:
    """Whether each occurs. A Bloom filter, small enough to stay in cache, rules most of `hashes` out."""
    distinct, inverse = np.unique(sought, return_inverse=True)
    bits, one = max(1, len(distinct).bit_length() - 2), np.uint64(1)

    def marks(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each, a word of the filter and two of its bits."""
        return (some >> 64 - bits).view(np.int64), one << (some >> 34 & 63) | one << (some >> 28 & 63)

    words, found = np.zeros(1 << bits, np.uint64), np.zeros(len(distinct), bool)
    np.bitwise_or.at(words, *marks(distinct))
    for some in hashes:
        word, mark = marks(some)
        near = np.sort(some[words[word] & mark == mark])
        places = distinct.searchsorted(near).clip(max=len(distinct) - 1)
        found[places[distinct[places] == near]] = True
    return found[inverse]


def find_repeats(tokens: Mapping[str, Tokens], tokenizer: Tokenizer) -> dict[str, list[list[int]]]:
    """For each held-out split, the [start, stop] of every passage that also stands in the training split."""

    def size(split: str, start: int, stop: int) -> int:
        return int(tokenizer.sizes(tokens[split][start:stop].numpy()).sum())

    sample = min(len(tokens["train"]), _CHUNK)
    length = min(PASSAGE, math.ceil(PASSAGE * sample / max(1, size("train", 0, sample))))
    strides = {split: math.ceil(len(its) / _MOST) for split, its in tokens.items() if split != "train"}
    sought = [_every(stride, _hashes(tokens[split], length)) for split, stride in strides.items()]
    found = np.split(_among(np.concatenate(sought), _hashes(tokens["train"], length)), [len(sought[0])])
    repeats = {}
    for (split, stride), hits in zip(strides.items(), found, strict=True):
        # A repeat may reach almost to the next place that was looked for, on either side.
        places = np.flatnonzero(hits) * stride
        starts, stops = (
            (places - stride + 1).clip(0),
            (places + length + stride - 1).clip(0, len(tokens[split])),
        )
        apart = np.flatnonzero(starts[1:] > stops[:-1])
        spans = np.stack([np.r_[starts[:1], starts[apart + 1]], np.r_[stops[apart], stops[-1:]]], 1).tolist()
        # So many tokens may still be a short phrase, or unknown words that hide different text.
        repeats[split] = [[a, b] for a, b in spans if size(split, a, min(b, a + 10 * PASSAGE)) >= PASSAGE]
    return repeats
