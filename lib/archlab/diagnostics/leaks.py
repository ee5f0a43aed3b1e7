"""Does a model see what it must not: later tokens, or other rows of the batch?

These checks change the input and watch the output, so they also find leaks that carry no gradient.
"""

from collections.abc import Iterator
from itertools import product

import pandas as pd
import torch
from torch import Tensor, nn

from archlab.leaks.probe import Path, Probe, altered
from archlab.leaks.source import leak_source
from archlab.seeding import stream

ROWS = 2
_EVERY_CUT_UP_TO, _SAMPLED_CUTS = 256, 6
_PICTURED = 256  # tokens at most
Result = tuple[float, str]  # the change that was seen (0 for none), and where


def random_ids(vocab_size: int, length: int, generator: torch.Generator) -> Tensor:
    return torch.randint(vocab_size, (ROWS, length), generator=generator)


def _cuts(length: int, count: int, generator: torch.Generator) -> list[int]:
    drawn = torch.randperm(length - 1, generator=generator)[:count] + 1
    return sorted({1, length - 1, *drawn.tolist()})


def _trials(
    probes: dict[str, Probe], paths: list[Path], lengths: list[int]
) -> Iterator[tuple[Probe, Path, int, bool, str]]:
    for weights, probe in probes.items():
        for path in paths:
            for length in lengths:
                # Every cut where a fault shows best, and a sample of cuts everywhere else.
                thorough = weights == "perturbed" and length == lengths[0] and path in paths[:2]
                yield probe, path, length, thorough, f"{path}, {weights} weights"


def future_leak(probes: dict[str, Probe], paths: list[Path], lengths: list[int]) -> Result:
    count = 0
    for probe, path, length, thorough, where in _trials(probes, paths, lengths):
        generator = stream(probe.seed, "future", length, where)
        ids = random_ids(probe.vocab_size, length, generator)
        before = probe.logits(ids, path).detach()
        for cut in _cuts(length, _EVERY_CUT_UP_TO if thorough else _SAMPLED_CUTS, generator):
            count += 1
            other = altered(ids, (..., slice(cut, None)), probe.vocab_size, generator, flat=count % 3 == 0)
            if moved := probe.dependence(ids, other, (slice(None), slice(cut)), path, before):
                source = leak_source(probe, ids, other, path, cut=cut)
                return (
                    moved,
                    f"changing tokens from position {cut} of {length} moves earlier logits ({where}){source}",
                )
    return 0.0, f"earlier logits stood still at {count} cuts on {len(paths)} code paths"


def batch_leak(probes: dict[str, Probe], paths: list[Path], lengths: list[int]) -> Result:
    for probe, path, length, _, where in _trials(probes, paths, lengths[:1]):
        generator = stream(probe.seed, "batch", where)
        ids = random_ids(probe.vocab_size, length, generator)
        before = probe.logits(ids, path).detach()
        for row in range(ROWS):
            others = torch.arange(ROWS) != row
            other = altered(ids, others, probe.vocab_size, generator, flat=bool(row))
            if moved := probe.dependence(ids, other, row, path, before):
                source = leak_source(probe, ids, other, path, row=row)
                return moved, f"one row's logits move when another row changes ({where}){source}"
    return 0.0, "rows of a batch do not affect each other"


def influence(model: nn.Module, ids: Tensor, vocab_size: int) -> pd.DataFrame:
    """DataFrame[changed, position, change]: how far each position's logits move when one token does."""
    return _influence(Probe(model, vocab_size, 0), ids.long()[None], Path())


def _influence(probe: Probe, ids: Tensor, path: Path) -> pd.DataFrame:
    generator, before, rows = stream("influence"), probe.logits(ids, path), []
    for changed in range(ids.shape[1]):
        after = probe.logits(altered(ids, (0, changed), probe.vocab_size, generator), path)
        moves = (after - before)[0].abs().amax(-1).tolist()
        rows += [(changed, position, move) for position, move in enumerate(moves)]
    return pd.DataFrame(rows, columns=["changed", "position", "change"])


def pictured(model: nn.Module, vocab_size: int, length: int, seed: int) -> pd.DataFrame | None:
    """`influence` in the first way of running the model, short before long, that shows its leak."""
    ids = random_ids(vocab_size, length, stream(seed, "tokens"))
    probe = Probe(model, vocab_size, seed).warmed(ids).perturb(1)
    for count, path in product(sorted({min(length, 16), length}), (Path(), Path(training=True))):
        if count <= _PICTURED and probe.runs(ids[:, :count], path):
            moves = _influence(probe, ids[:, :count], path)
            if moves.change[moves.position < moves.changed].max() > 0:
                return moves
    return None
