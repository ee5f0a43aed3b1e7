"""A task of the user's: a function of (batch_size, seq_len, generator) that gives (ids, targets)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archlab.data import tokenizers
from archlab.files import json_hash
from archlab.model import code
from archlab.model.base_config import Part
from archlab.model.slots import named_arguments
from archlab.model.tracing import is_throwaway
from archlab.seeding import seeded
from archlab.tasks.generated import GeneratedTask
from archlab.training.config import IGNORED, TrainingConfig
from archlab.training.hooks import Hook


class Numbers(tokenizers.Numbers):
    """A run of a user's task stores only the size of its vocabulary."""

    def to_json(self) -> bytes:
        return b"%d" % self.vocab_size

    @staticmethod
    def from_json(content: bytes) -> "Numbers":
        return Numbers(int(content))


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
