"""The output layer and cross-entropy together, a few rows at a time, for large vocabularies."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.training.config import IGNORED
from archlab.training.fast import compiled
from archlab.training.fast.linear import product, transposed_product
from archlab.training.fast.shortcut import Shortcut

_SMALL_VOCABULARY = 1024  # up to here the logits are no larger than the other activations
_CPU_CHUNK_BYTES = 20 << 20  # stays in a last-level cache
_GPU_ROWS = 4096
_ALIGN = 64  # matrix kernels run a third slower when rows do not start on a cache line
_DEFAULTS = {"reduction": "mean", "label_smoothing": 0.0}


def _rows(x: Tensor, size: int, dtype: torch.dtype) -> int:
    """In a chunk."""
    fitting = _CPU_CHUNK_BYTES // (size * dtype.itemsize) // _ALIGN * _ALIGN
    return max(fitting, _ALIGN) if x.is_cpu else _GPU_ROWS


def _softmax_in_place(x: Tensor) -> None:
    if compiled.suit(x) and x.is_contiguous() and len(x) % compiled.LANES == 0:
        compiled.call("softmax", *x.shape, x)
    else:
        torch.softmax(x, -1, out=x)


def _summed(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The loss alone, in total."""
    rows, total = _rows(x, len(weight), torch.float32), x.new_zeros((), dtype=torch.float32)
    for chunk, wanted in zip(x.split(rows), target.split(rows), strict=True):
        logits = product(chunk, weight).float()
        total += F.nll_loss(torch.log_softmax(logits, -1, out=logits), wanted, reduction="sum")
    return total


class _ChunkedLoss(Shortcut):
    """Works out both gradients while each chunk of logits is at hand, so none is kept."""

    @staticmethod
    def plain(x: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
        return F.cross_entropy(F.linear(x.to(dtype), weight.to(dtype)).float(), target)

    @staticmethod
    def value(x: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        size, rows, tiny = len(weight), _rows(x, len(weight), dtype), torch.finfo(torch.float32).tiny
        low_x, padded = x.to(dtype), F.pad(weight.to(dtype), (0, 0, 0, -size % _ALIGN))
        scored = (target != IGNORED)[:, None]
        classes, right = target[:, None] * scored, torch.empty_like(scored, dtype=torch.float32)
        to_x, to_weight = torch.empty_like(x), torch.zeros_like(weight)
        for span in (slice(start, start + rows) for start in range(0, len(x), rows)):
            odds = product(low_x[span], padded)
            odds[:, size:] = -torch.inf
            _softmax_in_place(odds)
            right[span] = odds.gather(1, classes[span])
            odds.scatter_(1, classes[span], (right[span] - 1).to(dtype))
            to_x[span] = product(odds, padded.T)
            to_weight += transposed_product(odds, low_x[span] * scored[span])[:size]
            del odds  # before the next is allocated, so that it lands in the same memory
        # A target's probability can be too small for a float. To look would make the host wait for a GPU.
        if x.is_cpu and (right < tiny).any():
            total = _summed(low_x, padded[:size], target)
        else:
            total = -(right.clamp_min(tiny).log() * scored).sum()
        return total / scored.sum(), to_x, to_weight, scored

    @staticmethod
    def gradients(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
        *_, to_x, to_weight, scored = saved
        each = grad / scored.sum().clamp_min(1)
        return to_x * (each * scored), to_weight * each


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Tensor | None:
    usual = all(value is None or value == _DEFAULTS.get(name) for name, value in options.items())
    shaped = input.ndim == linear_weight.ndim == 2 and target.shape == input.shape[:1]
    if not (usual and shaped) or len(linear_weight) <= _SMALL_VOCABULARY:
        return None
    kind = input.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    if linear_weight.dtype != torch.float32 or dtype == torch.float16:  # too narrow for probabilities
        return None
    if torch.is_grad_enabled() and (input.requires_grad or linear_weight.requires_grad):
        return _ChunkedLoss.apply(input, linear_weight, target, dtype)
    return _summed(input.to(dtype), linear_weight.to(dtype), target) / (target != IGNORED).sum()
