"""How much held-out text also stands in the training text, where a model could have learned it by heart."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

PASSAGE = 100  # bytes: longer than any stock phrase
_SAMPLE, _CHUNK, _TABLE_BITS = 4096, 1 << 16, 22
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64


def _hashes(blocks: Iterable[str]) -> Iterator[np.ndarray]:
    """A polynomial hash of the passage that starts at each byte, in order."""
    powers, inverses = (
        np.full(_CHUNK + PASSAGE, x, np.uint64).cumprod() for x in (_BASE, pow(_BASE, -1, 2**64))
    )
    data = b""
    for block in blocks:
        data = data[1 - PASSAGE :] + block.encode()
        for start in range(0, len(data) - PASSAGE + 1, _CHUNK):
            chunk = np.frombuffer(data[start : start + _CHUNK + PASSAGE - 1], np.uint8)
            sums = np.zeros(len(chunk) + 1, np.uint64)
            np.cumsum(chunk * inverses[: len(chunk)], out=sums[1:])
            yield (sums[PASSAGE:] - sums[:-PASSAGE]) * powers[PASSAGE : len(chunk) + 1]


def _sample(blocks: Iterable[str], size: int) -> np.ndarray:
    stride, seen, kept = max(1, size // _SAMPLE), 0, [np.empty(0, np.uint64)]
    for hashes in _hashes(blocks):
        kept.append(hashes[-seen % stride :: stride].copy())
        seen += len(hashes)
    return np.concatenate(kept)


def repeated_shares(
    train: Iterable[str], held_out: Mapping[str, tuple[Iterable[str], int]]
) -> dict[str, float]:
    """For each {name: (blocks, bytes)}, the share of a sample of its passages that occur in `train`."""
    samples = {name: _sample(*text) for name, text in held_out.items()}
    sought, shift = np.unique(np.concatenate(list(samples.values()))), np.uint64(64 - _TABLE_BITS)
    likely, found = np.zeros(1 << _TABLE_BITS, bool), np.zeros(len(sought), bool)
    likely[sought >> shift] = True
    for hashes in _hashes(train):
        near = hashes[likely[(hashes >> shift).view(np.int64)]]
        places = sought.searchsorted(near).clip(max=len(sought) - 1)
        found[places[sought[places] == near]] = True
    return {
        name: float(np.isin(ours, sought[found]).mean()) if len(ours) else 0.0
        for name, ours in samples.items()
    }
