"""The audit after training: the very model that was scored, on batches that it was scored on.

A leak may open only after some steps, or only at some length or batch size, where the audit before training
does not look. Each pass here gives every row its own cut, so that a few passes try them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.leaks.probe import ROUNDING, Path, Probe, altered, change
from archlab.leaks.source import leak_source
from archlab.model.copying import evaluating, fresh_copies
from archlab.seeding import stream
from archlab.training.config import READ_AHEAD
from archlab.training.scoring import Pass

_MOST_PASSES = 8  # of cuts, for one batch
_MIXTURES = 16


class _Trained(Probe):
    """Runs the model as scoring does: each call on a new copy, inside any `while_evaluating()`."""

    def _note_state(self) -> None:
        self._another = fresh_copies(self.model)

    def _restore_state(self) -> None:
        self.model = self._another()

    def _forward(self, ids: Tensor) -> Any:
        if self.model.training:
            return self.model(ids)
        with evaluating(self.model):
            return self.model(ids)

    def logits(self, ids: Tensor, path: Path) -> Tensor:
        """A few random mixtures of them, which move if any does. All of them may take gigabytes."""
        logits = super().logits(ids, path).detach().nan_to_num().clamp_(-1e3, 1e3)
        # From NumPy, since torch's draws may be frozen here.
        mixtures = np.random.default_rng(0).standard_normal((logits.shape[-1], _MIXTURES), "f4")
        return logits @ torch.from_numpy(mixtures).to(logits)


def trained_leak(model: Any, passes: Sequence[Pass], settings: Any, training: bool = False) -> str:
    """What lets the model see later tokens or other rows in these passes. Empty if nothing does."""
    if (not settings.causal and settings.task in (*READ_AHEAD, "own")) or model.vocab_size < 2:
        return ""
    probe, path = _Trained(model, model.vocab_size, 0), Path(training, training, fast=settings.fast)
    try:
        for ids, probe.seed in passes:
            if leak := _leak_in(probe, ids.cpu(), path):
                return leak
    except ArchlabError as error:
        # A model need not be able to take a step beyond its last, but it must stand being scored.
        return "" if training else f"{error}, so a leak cannot be ruled out"
    return ""


def _leak_in(probe: Probe, ids: Tensor, path: Path) -> str:
    (rows, length), before = ids.shape, probe.logits(ids, path)
    generator, where = stream("trained", int(ids.sum())), f"({path}, {rows} × {length} tokens)"

    def shows_leak(cuts: Tensor, flat: bool) -> Tensor | None:
        """The changed ids, if changing each row from its cut onwards moves any logit before a cut."""
        kept = torch.arange(length) < cuts[:, None]
        other = altered(ids, ~kept, probe.vocab_size, generator, flat)
        return other if probe.dependence(ids, other, kept, path, before, ROUNDING["fp32"] / 10) else None

    for index, cuts in enumerate(_cuts(rows, length, generator)):
        if (other := shows_leak(cuts, flat := index % 2 == 1)) is None:
            continue
        if change(before, probe.logits(ids, path)) > ROUNDING["fp32"]:
            return f"the same input and seed give other logits {where}, so a leak cannot be ruled out"
        for cut in sorted({*cuts.tolist()} - {0, length}):
            if (later := shows_leak(torch.full_like(cuts, cut), flat)) is not None:
                source = leak_source(probe, ids, later, path, cut=cut)
                return f"changing tokens from position {cut} moves earlier logits {where}{source}"
        source = leak_source(probe, ids, other, path, row=int(cuts.argmax()))
        return f"one row's logits move when another row changes {where}{source}"
    return ""


def _cuts(rows: int, length: int, generator: torch.Generator) -> Iterator[Tensor]:
    """For each pass, where each row starts to change. The first two change every other row, whole."""
    if rows > 1:
        yield from (length * (torch.arange(rows) % 2 == parity) for parity in (0, 1))
    if length > 1:
        # Should there be too many to try, the ends come first, and the border of any chunk.
        first = 1, length - 1, 1 << (length - 1).bit_length() - 1
        drawn = (torch.randperm(length - 1, generator=generator) + 1).tolist()
        order = torch.tensor([*dict.fromkeys([*first, *drawn])])
        passes = min(-(-len(order) // rows), _MOST_PASSES)
        yield from order[torch.arange(passes * rows) % len(order)].view(passes, rows)
