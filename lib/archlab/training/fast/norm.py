"""RMSNorm on the CPU, where torch composes it from several passes over memory each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        )
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, weight = ctx.saved_tensors
        # Both gradients are sums of this one product: down its columns, and along its rows.
        both = (grad * unit).reshape(-1, len(weight))
        along = (both @ (weight / len(weight))).view(scale.shape)
        return (grad * weight).addcmul_(unit, along, value=-1).mul_(scale), both.sum(0), None


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if (
        weight is None
        or weight.ndim != 1
        or not (input.is_cpu and input.dtype == weight.dtype == torch.float32)
    ):
        return None
    out: Tensor = _RmsNorm.apply(input, weight, torch.finfo(input.dtype).eps if eps is None else eps)
    return out
