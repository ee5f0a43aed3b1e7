"""Associative recall as a task for the training loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.data.recall import IGNORED, examples
from archlab.data.sources import SPLITS
from archlab.errors import unknown
from archlab.models.modes import evaluating
from archlab.seeding import stream
from archlab.training.fast import computing
from archlab.training.settings import Settings

_HELD_OUT_ROWS, _SCORING_TOKENS = 512, 4096


class RecallTask:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def _examples(self, rows: int, *names: object) -> tuple[Tensor, Tensor]:
        return examples(rows, self.settings.max_seq_len, self.settings.recall_pairs, stream(*names))

    def batch(self, index: int) -> tuple[Tensor, ...]:
        return self._examples(self.settings.batch_size, self.settings.seed, "batches", index)

    def loss(self, model: Any, batch: tuple[Tensor, ...]) -> Tensor:
        loss: Tensor = model.loss(*batch)
        return loss

    @torch.no_grad()
    def answers(self, model: Any, split: str, limit: int | None = None) -> dict[str, Tensor]:
        """Each held-out query's `loss`, whether it was `right`, and its `distance` back to the value."""
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        device, length = next(model.parameters()).device, self.settings.max_seq_len
        rows = None if limit is None else -(-limit // length)
        inputs, targets = (part[:rows] for part in self._examples(_HELD_OUT_ROWS, "recall", split))
        with evaluating(model), computing(device, "fp32", self.settings.fast):
            groups = inputs.split(max(1, _SCORING_TOKENS // length))
            logits = torch.cat([model(group.to(device)).cpu() for group in groups])
        row, place = (targets != IGNORED).nonzero(as_tuple=True)
        stored = (inputs[row] == inputs[row, place, None]).int().argmax(1) + 1
        logits, targets = logits[row, place], targets[row, place]
        loss = F.cross_entropy(logits, targets, reduction="none")
        return {"loss": loss, "right": logits.argmax(1) == targets, "distance": place - stored}

    def score(self, model: Any, split: str, limit: int | None = None) -> dict[str, float]:
        answers = self.answers(model, split, limit)
        loss = float(answers["loss"].mean())
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "accuracy": float(answers["right"].float().mean()),
            "tokens": len(answers["loss"]),
        }
