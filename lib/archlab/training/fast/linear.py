"""fp32 matrix products through oneDNN, on processors where it beats torch's default."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from archlab.training.hardware import prefers_onednn

_WORTH_IT = 1 << 20  # multiply-adds; below this, setting oneDNN up costs more than it saves


def _suits(x: Tensor, weight: Tensor) -> bool:
    fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    dense = x.is_cpu and not x.is_nested and x.layout == weight.layout == torch.strided
    return fp32 and dense and prefers_onednn() and x.numel() * len(weight) >= _WORTH_IT


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [N, K] times the transpose of weight [M, K], with no gradient of its own."""
    if not _suits(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if not weight.T.is_contiguous():  # other strides send oneDNN to a reference kernel
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """aᵀb for a [N, M] and b [N, K]."""
    if not _suits(a.T, b.T):
        return a.T @ b
    # oneDNN copies its first operand, so that should be the narrower one.
    return product(a.T, b.T) if a.shape[1] <= b.shape[1] else product(b.T, a.T).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (to_x, to_weight, to_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight.T) if to_x else None,
            transposed_product(grad, x) if to_weight else None,
            grad.sum(0) if to_bias else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.ndim != 2 or (bias is not None and bias.ndim != 1) or not _suits(input, weight):
        return None
    out: Tensor = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return out.view(*input.shape[:-1], -1)
