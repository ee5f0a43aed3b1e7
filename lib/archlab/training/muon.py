"""Muon (Jordan et al., kellerjordan.github.io/posts/muon): momentum, then orthogonalise the update.

`torch.optim.Muon` takes one matrix at a time and always uses bf16. This one takes all matrices
of a shape together, in the run's precision, and is tested equal to it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_WORTH_IT = 128  # columns


def orthogonalise(x: Tensor) -> Tensor:
    """[N, R, C] with R <= C -> the same with singular values near 1, by Newton-Schulz iteration."""
    a, b, c = _QUINTIC
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cpu and x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1] >= _WORTH_IT:
        # Rounding in XXᵀ grows with each iteration, so it is formed afresh part of the way.
        return _on_the_small_side(_on_the_small_side(x, 2), _ITERATIONS - 2)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _on_the_small_side(x: Tensor, iterations: int) -> Tensor:
    """The same iteration. Each is X ← p(XXᵀ)·X, so XXᵀ and the product of the p's can be carried instead."""
    a, b, c = _QUINTIC
    gram, product = x @ x.mT, None
    for left in reversed(range(iterations)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if left else gram
    assert product is not None
    return product @ x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                velocity = state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                update = weight.grad.lerp(velocity, group["momentum"]).to(self.dtype)  # Nesterov
                # A stack [N, R, C] is N matrices, each orthogonalised alone.
                for matrix, its in (
                    zip(weight, update, strict=True) if weight.ndim == 3 else [(weight, update)]
                ):
                    by_shape[tuple(sorted(matrix.shape))].append((matrix, _wide(its, matrix)))
            for pairs in by_shape.values():
                updates = orthogonalise(torch.stack([update for _, update in pairs]))
                for (weight, _), update in zip(pairs, updates, strict=True):
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    stretch = max(1.0, weight.shape[0] / weight.shape[1]) ** 0.5
                    weight.add_(_wide(update, weight), alpha=-group["lr"] * stretch)


def _wide(update: Tensor, weight: Tensor) -> Tensor:
    return update.T if weight.shape[0] > weight.shape[1] else update
