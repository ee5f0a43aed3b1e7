"""Watching what a model's attention kernels are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archlab.model.copying import evaluating
from archlab.model.forward_pass import Mask
from archlab.model.transformer import Attention

LONGEST_SAMPLE = 256  # tokens of a row, or measuring would make linear attention quadratic
_WRITTEN_WEIGHTS = 1 << 16  # written-out attention weights of one layer, which limits the rows used
Call = tuple[Any, Tensor, Tensor, Tensor, Mask]  # a kernel, and its q, k, v and mask


@contextmanager
def kernel_calls(model: nn.Module) -> Iterator[list[Call]]:
    """A list that fills with what each attention kernel is given, in order."""
    calls: list[Call] = []
    kernels = [layer.kernel for layer in model.modules() if isinstance(layer, Attention)]
    hooks = [
        k.register_forward_pre_hook(lambda kernel, given: calls.append((kernel, *given))) for k in kernels
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def sampled_calls(model: Any, ids: Tensor) -> list[Call]:
    """The calls on as much of ids [B, T] as leaves the attention weights cheap to write out."""
    ids = ids[:, :LONGEST_SAMPLE]
    rows = max(1, _WRITTEN_WEIGHTS // (model.config.n_heads * ids.shape[1] ** 2))
    with evaluating(model), kernel_calls(model) as calls:
        model.features(ids[:rows])
    return calls
