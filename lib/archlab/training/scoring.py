"""Scoring a model so that held-out text never changes it, not even from one batch to the next."""

import math
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archlab.model.copying import evaluating, fresh_copies, private_copy, uncompiled
from archlab.seeding import seeded, stream_seed

_SAMPLED = (1, 8, 64)  # of the batches of each shape


class Pass(NamedTuple):
    """One call of a model: its [B, T] input, and the seed of whatever it drew at random."""

    ids: Tensor
    seed: int = 0


class Scored(NamedTuple):
    scores: dict[str, float]
    passes: list[Pass]  # for the audit: a sample, with every shape that they had


class Unchanged(nn.Module):
    """Stands for a language model in eval mode. Every call starts from the state that it has now."""

    def __init__(self, model: nn.Module, seed: int = 0) -> None:
        super().__init__()
        self._another, self._seed, self._shapes = fresh_copies(model), seed, Counter[torch.Size]()
        self._here = nn.Parameter(next(model.parameters()).new_empty(0))  # a task looks for its device
        self._sample: list[Pass] = []
        self._luckiest: tuple[float, Pass | None] = math.inf, None

    @property
    def passes(self) -> list[Pass]:
        """With the one that did best, since a leak that opens only now and then would show there."""
        return [*{one.seed: one for one in (self._luckiest[1], *self._sample) if one}.values()]

    def _call(self, method: str, ids: Tensor, *more: Tensor) -> Any:
        self._shapes[ids.shape] += 1
        one = Pass(ids.cpu(), stream_seed(self._seed, "scoring", self._shapes.total()))
        with evaluating(model := self._another()), drawing(one.seed, self._here.device), uncompiled():
            # The ids may be a view of the same memory as their targets.
            output = getattr(model, method)(ids.clone(), *more)
        loss = float(output if more else -output.log_softmax(-1).amax(-1).mean())  # or else its doubt
        self._luckiest = min(self._luckiest, (loss, one), key=lambda pair: pair[0])
        if self._shapes[ids.shape] in _SAMPLED:
            self._sample.append(one)
        return output

    def forward(self, ids: Tensor) -> Any:
        return self._call("__call__", ids)

    def loss(self, ids: Tensor, targets: Tensor) -> Any:
        return self._call("loss", ids, targets)


def drawing(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """The random numbers of one pass, so that the audit can meet the very same."""
    return seeded(seed, "audit", device=device, libraries=True)


def score(task: Any, model: Any, split: str, limit: int | None = None) -> Scored:
    """On the whole split, or on about `limit` tokens of it."""
    if task.settings.task == "parse":  # whose every batch is several calls
        with drawing(task.settings.seed, next(model.parameters()).device):
            return Scored(task.score(private_copy(model), split, limit), [])
    unchanged = Unchanged(model, task.settings.seed)
    return Scored(task.score(unchanged, split, limit), unchanged.passes)
