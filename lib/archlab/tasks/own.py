"""A task of the user's: a function of (batch_size, seq_len, generator) that gives (ids, targets)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.files import json_hash
from archlab.models.base_config import Part
from archlab.models.parts import code
from archlab.models.parts.slots import named_arguments
from archlab.models.parts.survey import is_throwaway
from archlab.seeding import seeded
from archlab.tasks.generated import GeneratedTask
from archlab.training.config import IGNORED, TrainingConfig
from archlab.training.hooks import Hook


class Numbers:
    """Stands where a tokenizer would. Text is token ids with spaces between them."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size

    def encode(self, text: str) -> np.ndarray:
        words = text.split()
        if not words or not all(word.isdecimal() and int(word) < self.vocab_size for word in words):
            raise ArchlabError(f"this task's prompt is token ids below {self.vocab_size}, such as '1 0 1'")
        return np.array([*map(int, words)])

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def to_json(self) -> bytes:
        return b"%d" % self.vocab_size

    @classmethod
    def from_json(cls, content: bytes) -> "Numbers":
        return cls(int(content))


@dataclass(frozen=True)
class OwnData:
    """Stands where a corpus would."""

    part: Part
    vocab_size: int

    @property
    def name(self) -> str:
        return self.part.name

    origin = name

    @property
    def tokenizer(self) -> Numbers:
        return Numbers(self.vocab_size)

    @property
    def hash(self) -> str:
        return json_hash([self.part.code, self.part.options, self.vocab_size])


class OwnTask(GeneratedTask):
    def __init__(self, data: OwnData, settings: TrainingConfig) -> None:
        super().__init__(settings)
        function = code.load([data.part], settings.user_parts(), is_throwaway())[data.part.code]
        sized = {"vocab_size": data.vocab_size} if "vocab_size" in named_arguments(function, "task") else {}
        # Built alike for every seed, so that a table which it draws is the same task for all of them.
        self._hook = Hook(
            "task", function, settings.model_copy(update={"seed": 0}), data.part.options | sized
        )
        self._vocab_size = data.vocab_size

    def _examples(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        length, fault = self.settings.max_seq_len, self._hook.fault
        with seeded("task", generator.initial_seed(), libraries=True):  # in case it ignores the generator
            pair = self._hook(rows, length, generator)
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_whole, pair))):
            raise fault("should return (ids, targets), two tensors of whole numbers,")
        ids, targets = (torch.as_tensor(x).long() for x in pair)
        if ids.ndim != 2 or ids.shape != targets.shape or len(ids) != rows or not 0 < ids.shape[1] <= length:
            raise fault(
                f"should return ids and targets of one shape, [{rows}, at most {length}], not "
                f"{list(ids.shape)} and {list(targets.shape)},"
            )
        if not len(scored := targets[targets != IGNORED]):
            raise fault(f"gives a batch in which every target is {IGNORED}")
        if len(
            stray := (used := torch.cat([ids.flatten(), scored]))[(used < 0) | (used >= self._vocab_size)]
        ):
            raise fault(f"gives the token {int(stray[0])}, outside its vocab_size={self._vocab_size},")
        return ids, targets


def _is_whole(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and not torch.as_tensor(value).is_floating_point()
