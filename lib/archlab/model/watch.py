"""Watching what a model's attention kernels are given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archlab.model.copying import evaluating
from archlab.model.forward_pass import Mask
from archlab.model.parts import PartModule
from archlab.model.transformer import Attention

LONGEST_SAMPLE = 256  # tokens of a row, or measuring would make linear attention quadratic
_WRITTEN_WEIGHTS = 1 << 16  # written-out attention weights of one layer, which limits the rows used
Call = tuple[Any, Tensor, Tensor, Tensor, Mask]  # a kernel, and its q, k, v and mask


@contextmanager
def kernel_calls(model: nn.Module) -> Iterator[list[Call]]:
    """A list that fills with what each attention kernel is given, in order."""
    calls: list[Call] = []

    def note(kernel: Any, inputs: Any) -> None:
        # One that takes a `Mask` can be given these inputs again, as in `kernel.weights(q, k, mask)`.
        calls.append(
            (kernel.own if isinstance(kernel, PartModule) and kernel.raw_inputs else kernel, *inputs)
        )

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Attention):
                hooks.enter_context(layer.kernel.register_forward_pre_hook(note))
        yield calls


@torch.no_grad()
def sampled_calls(model: Any, ids: Tensor) -> list[Call]:
    """The calls on as much of ids [B, T] as leaves the attention weights cheap to write out."""
    ids = ids[:, :LONGEST_SAMPLE]
    rows = max(1, _WRITTEN_WEIGHTS // (model.config.n_heads * ids.shape[1] ** 2))
    with evaluating(model), kernel_calls(model) as calls:
        model.features(ids[:rows])
    return calls
