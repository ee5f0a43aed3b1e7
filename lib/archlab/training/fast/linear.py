"""fp32 matrix products through oneDNN, on processors where it beats torch's default."""

import torch
from torch import Tensor

from archlab.training.fast.shortcut import Shortcut, learn_alike
from archlab.training.hardware import prefers_onednn

_WORTH_IT = 1 << 20  # multiply-adds; below this, setting oneDNN up costs more than it saves


def _suits(x: Tensor, weight: Tensor) -> bool:
    fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return fp32 and x.is_cpu and prefers_onednn() and x.numel() * len(weight) >= _WORTH_IT


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [N, K] times the transpose of weight [M, K], with no gradient of its own."""
    if not _suits(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if not weight.T.is_contiguous():  # other strides send oneDNN to a reference kernel
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """aᵀb for a [N, M] and b [N, K]."""
    if not _suits(a.T, b.T):
        return a.T @ b
    # oneDNN copies its first operand, so that should be the narrower one.
    return product(a.T, b.T) if a.shape[1] <= b.shape[1] else product(b.T, a.T).T


class _Linear(Shortcut):
    @staticmethod
    def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def value(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        return (product(x, weight, bias),)

    @staticmethod
    def gradients(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
        return product(grad, weight.T), transposed_product(grad, x), None if bias is None else grad.sum(0)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.ndim != 2 or not _suits(input, weight) or not learn_alike(input, weight):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    out: Tensor = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return out.view(*input.shape[:-1], -1)
