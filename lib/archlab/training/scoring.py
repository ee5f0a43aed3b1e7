"""Scoring a model so that held-out text never changes it, not even from one batch to the next."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archlab.models.modes import evaluating, fresh_copies, private_copy
from archlab.models.parts.copying import uncompiled
from archlab.seeding import seeded

_SAMPLED = (1, 4, 16, 64)  # of the batches of each shape


class Scored(NamedTuple):
    scores: dict[str, float]
    batches: list[Tensor]  # a sample of the inputs, with every shape that they had, for the audit


class Unchanged(nn.Module):
    """Stands for a language model in eval mode. Every call starts from the state that it has now."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._another, self._shapes = fresh_copies(model), Counter[torch.Size]()
        self._here = nn.Parameter(next(model.parameters()).new_empty(0))  # a task looks for its device
        self.batches: list[Tensor] = []

    def _call(self, method: str, ids: Tensor, *more: Tensor) -> Any:
        self._shapes[ids.shape] += 1
        if self._shapes[ids.shape] in _SAMPLED:
            self.batches.append(ids.cpu())
        with evaluating(model := self._another()), uncompiled():
            # The ids may be a view of the same memory as their targets.
            return getattr(model, method)(ids.clone(), *more)

    def forward(self, ids: Tensor) -> Any:
        return self._call("__call__", ids)

    def loss(self, ids: Tensor, targets: Tensor) -> Any:
        return self._call("loss", ids, targets)


def score(task: Any, model: Any, split: str, limit: int | None = None) -> Scored:
    """On the whole split, or on about `limit` tokens of it."""
    settings = task.settings
    with seeded(settings.seed, "scoring", device=next(model.parameters()).device, libraries=True):
        if settings.task == "parse":  # whose every batch is several calls
            return Scored(task.score(private_copy(model), split, limit), [])
        unchanged = Unchanged(model)
        return Scored(task.score(unchanged, split, limit), unchanged.batches)
