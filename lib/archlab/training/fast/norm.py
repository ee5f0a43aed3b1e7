"""RMSNorm on the CPU, where torch composes it from several passes over memory each way."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.training.fast.shortcut import Shortcut, learn_alike


def _scale(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class _RmsNorm(Shortcut):
    @staticmethod
    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def value(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        scale = _scale(x, eps)
        return (x * scale).mul_(weight), scale

    @staticmethod
    def gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor) -> tuple[Tensor, ...]:
        scaled = grad * scale
        # Both gradients are sums of this one product: down its columns, and along its rows.
        both = (scaled * x).reshape(-1, len(weight))
        along = (both @ (weight / len(weight))).view(scale.shape).mul_(scale.square())
        return scaled.mul_(weight).addcmul_(x, along, value=-1), both.sum(0)


class _RmsNormOfView(_RmsNorm):
    """For q and k, which are strided views and slow to read. It keeps a scaled copy for the gradients."""

    @staticmethod
    def value(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        scale = _scale(x, eps)
        unit = torch.mul(x, scale, out=x.new_empty(x.shape))  # contiguous, as torch's result is
        return unit * weight, scale, unit

    @staticmethod
    def gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float, *kept: Tensor) -> tuple[Tensor, ...]:
        scale, unit = kept
        both = (grad * unit).reshape(-1, len(weight))
        along = (both @ (weight / len(weight))).view(scale.shape)
        return (grad * weight).addcmul_(unit, along, value=-1).mul_(scale), both.sum(0)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if weight is None or not input.shape[-1:] == weight.shape == tuple(normalized_shape):
        return None
    if not (input.is_cpu and input.dtype == weight.dtype == torch.float32 and learn_alike(input, weight)):
        return None
    form = _RmsNorm if input.is_contiguous() else _RmsNormOfView
    return form.apply(input, weight, torch.finfo(input.dtype).eps if eps is None else eps)
