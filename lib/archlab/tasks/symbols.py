"""Generated tasks: multi-query associative recall (Arora et al., arXiv:2312.04927), copying, sorting."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from archlab.data.tokenizers import EOS, UNK, Tokenizer, WordTokenizer
from archlab.files import json_hash
from archlab.training.config import IGNORED, SYMBOLS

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
