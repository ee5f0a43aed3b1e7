"""RMSNorm on the CPU, where torch composes it from several passes over memory each way."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.training.fast import compiled
from archlab.training.fast.compiled import Heads
from archlab.training.fast.shortcut import Shortcut, learn_alike


def _with_four_axes(x: Tensor) -> Tensor:
    return x[(..., *[None] * (4 - x.ndim), slice(None))]


class _RmsNorm(Shortcut):
    @staticmethod
    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def value(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        out, scales, x = x.new_empty(x.shape), x.new_empty(x.shape[:-1]), _with_four_axes(x)
        compiled.call("rms_norm", *x.shape, Heads(x), weight, eps, out, scales)
        return out, scales

    @staticmethod
    def gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float, scales: Tensor) -> tuple[Tensor, ...]:
        to_x, to_weight = x.new_empty(x.shape), x.new_zeros(len(x), len(weight))
        x, grad = _with_four_axes(x), _with_four_axes(grad)
        compiled.call("rms_norm_gradients", *x.shape, Heads(x), weight, scales, Heads(grad), to_x, to_weight)
        return to_x, to_weight.sum(0)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if weight is None or not input.shape[-1:] == weight.shape == tuple(normalized_shape):
        return None
    if not (2 <= input.ndim <= 4 and compiled.suit(input, weight) and learn_alike(input, weight)):
        return None
    eps = torch.finfo(input.dtype).eps if eps is None else float(eps)
    return _RmsNorm.apply(input, weight.contiguous(), eps)
