"""Generated tasks: multi-query associative recall (Arora et al., arXiv:2312.04927), copying, sorting."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.data.sources import SPLITS
from archlab.data.tokenizers import EOS, UNK, Tokenizer, WordTokenizer
from archlab.errors import unknown
from archlab.files import json_hash
from archlab.model.copying import evaluating
from archlab.seeding import stream
from archlab.training.config import IGNORED, SYMBOLS, TrainingConfig
from archlab.training.fast import computing

_HELD_OUT_ROWS, _SCORING_TOKENS = 512, 4096
_BLANK, _FIRST_KEY, _FIRST_VALUE = 2, 3, 3 + SYMBOLS
_COPIED = 16  # kinds of item


@dataclass(frozen=True)
class Generated:
    """Stands where a corpus would. Its words are `.` (a blank), keys k0 to k63 and values v0 to v63.

    In sorting, the keys are the items and the values are their ranks.
    """

    name: str

    @property
    def origin(self) -> str:
        return self.name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return WordTokenizer(
            [EOS, UNK, ".", *(f"{kind}{index}" for kind in "kv" for index in range(SYMBOLS))]
        )

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def hash(self) -> str:
        return json_hash([self.name, SYMBOLS])


def recall_examples(rows: int, length: int, pairs: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Inputs and targets [rows, length]: `pairs` of key and value, then each key once more among blanks.

    Only those repeats are scored, and the answer is the key's value.
    """

    def distinct(choices: int) -> Tensor:
        return torch.rand(rows, choices, generator=generator).argsort(1)[:, :pairs]

    keys = _FIRST_KEY + distinct(SYMBOLS)
    values = _FIRST_VALUE + torch.randint(SYMBOLS, (rows, pairs), generator=generator)
    asked = 2 * pairs + distinct(length - 2 * pairs)
    inputs = torch.full((rows, length), _BLANK)
    inputs[:, : 2 * pairs] = torch.stack([keys, values], -1).flatten(1)
    return inputs.scatter_(1, asked, keys), torch.full_like(inputs, IGNORED).scatter_(1, asked, values)


def copying_examples(rows: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Selective copying (Poli et al., arXiv:2403.17844). Inputs and targets [rows, length].

    An eighth of the tokens are items, scattered among blanks. The last eighth asks for them in order, with
    the prompts v0, v1 and so on, and only those answers are scored.
    """
    count = min(max(1, length // 8), SYMBOLS)
    items = _FIRST_KEY + torch.randint(_COPIED, (rows, count), generator=generator)
    places = torch.rand(rows, length - count, generator=generator).argsort(1)[:, :count].sort(1).values
    inputs, targets = torch.full((rows, length), _BLANK), torch.full((rows, length), IGNORED)
    inputs[:, -count:], targets[:, -count:] = _FIRST_VALUE + torch.arange(count), items
    return inputs.scatter_(1, places, items), targets


def sorting_examples(rows: int, items: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Inputs and targets [rows, items]: distinct items in random order, and the rank of each among them."""
    drawn = torch.rand(rows, SYMBOLS, generator=generator).argsort(1)[:, :items]
    return _FIRST_KEY + drawn, _FIRST_VALUE + drawn.argsort(1).argsort(1)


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
