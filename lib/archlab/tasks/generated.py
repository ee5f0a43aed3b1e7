"""Recall and sorting as tasks for the training loop."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.data.sources import SPLITS
from archlab.errors import unknown
from archlab.model.copying import evaluating
from archlab.seeding import stream
from archlab.tasks.symbols import copying_examples, recall_examples, sorting_examples
from archlab.training.config import IGNORED, TrainingConfig
from archlab.training.fast import computing

_HELD_OUT_ROWS, _SCORING_TOKENS = 512, 4096


class GeneratedTask(ABC):
    def __init__(self, settings: TrainingConfig) -> None:
        self.settings = settings

    @abstractmethod
    def _examples(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]: ...

    def batch(self, index: int) -> tuple[Tensor, ...]:
        return self._examples(self.settings.batch_size, stream(self.settings.seed, "batches", index))

    def loss(self, model: Any, batch: tuple[Tensor, ...]) -> Tensor:
        loss: Tensor = model.loss(*batch)
        return loss

    @torch.no_grad()
    def _held_out(self, model: Any, split: str, limit: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, targets and logits. A split is the same rows whatever the seed."""
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        inputs, targets = self._examples(_HELD_OUT_ROWS, stream(self.settings.task, split))
        device, length = next(model.parameters()).device, inputs.shape[1]
        rows = None if limit is None else -(-limit // length)
        with evaluating(model), computing(device, "fp32", self.settings.fast):
            groups = inputs[:rows].split(max(1, _SCORING_TOKENS // length))
            return inputs[:rows], targets[:rows], torch.cat([model(g.to(device)).cpu() for g in groups])

    def score(self, model: Any, split: str, limit: int | None = None) -> dict[str, float]:
        _, targets, logits = self._held_out(model, split, limit)
        logits, targets = logits[(targets != IGNORED).cpu()], targets[targets != IGNORED].cpu()
        return scores_of(F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets)


def scores_of(losses: Tensor, right: Tensor) -> dict[str, float]:
    loss, accuracy = float(losses.mean()), float(right.float().mean())
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "accuracy": accuracy,
        "tokens": right.numel(),
    }


class RecallTask(GeneratedTask):
    def _examples(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return recall_examples(rows, self.settings.max_seq_len, self.settings.recall_pairs, generator)

    def answers(self, model: Any, split: str, limit: int | None = None) -> dict[str, Tensor]:
        """Each held-out query's `loss`, whether it was `right`, and its `distance` back to the value."""
        inputs, targets, logits = self._held_out(model, split, limit)
        row, place = (targets != IGNORED).nonzero(as_tuple=True)
        stored = (inputs[row] == inputs[row, place, None]).int().argmax(1) + 1
        logits, targets = logits[row, place], targets[row, place]
        loss = F.cross_entropy(logits, targets, reduction="none")
        return {"loss": loss, "right": logits.argmax(1) == targets, "distance": place - stored}


class CopyingTask(GeneratedTask):
    def _examples(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return copying_examples(rows, self.settings.max_seq_len, generator)


def kendall_tau(a: Tensor, b: Tensor) -> Tensor:
    """τ-b of each row of [N, T]; 0 for a row whose values are all the same."""
    ours, theirs = ((x[:, :, None] - x[:, None, :]).sign().flatten(1).float() for x in (a, b))
    return F.cosine_similarity(ours, theirs)


class SortingTask(GeneratedTask):
    def _examples(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return sorting_examples(rows, self.settings.sort_items, generator)

    def score(self, model: Any, split: str, limit: int | None = None) -> dict[str, float]:
        _, ranks, logits = self._held_out(model, split, limit)
        said = logits.argmax(-1)
        return scores_of(F.cross_entropy(logits.mT, ranks, reduction="none"), said == ranks) | {
            "kendall_tau": float(kendall_tau(said, ranks).mean()),
            "exact_match": float((said == ranks).all(1).float().mean()),
        }
