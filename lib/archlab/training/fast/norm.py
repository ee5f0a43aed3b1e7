"""RMSNorm on the CPU, where torch composes it from several passes over memory each way."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.training.fast.shortcut import Shortcut, learn_alike


class _RmsNorm(Shortcut):
    @staticmethod
    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def value(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        return (x * scale).mul_(weight), scale

    @staticmethod
    def gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor) -> tuple[Tensor, ...]:
        scaled = grad * scale
        # Both gradients are sums of this one product: down its columns, and along its rows.
        both = (scaled * x).reshape(-1, len(weight))
        along = (both @ (weight / len(weight))).view(scale.shape).mul_(scale.square())
        return scaled.mul_(weight).addcmul_(x, along, value=-1), both.sum(0)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if weight is None or not input.shape[-1:] == weight.shape == tuple(normalized_shape):
        return None
    if not (input.is_cpu and input.dtype == weight.dtype == torch.float32 and learn_alike(input, weight)):
        return None
    # q and k come as strided views, and one copy costs less than reading those four times.
    return _RmsNorm.apply(input.contiguous(), weight, torch.finfo(input.dtype).eps if eps is None else eps)
