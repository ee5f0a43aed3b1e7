"""Published changes, each written as you would write your own. Copy one into a cell to start from it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import archlab


class SwiGLU(nn.Module):
    """One projection gates another (Shazeer, arXiv:2002.05202)."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        width = 2 * d_ff // 3  # three matrices, with as many weights as the usual two
        self.gate, self.up = nn.Linear(d_model, width), nn.Linear(d_model, width)
        self.down = nn.Linear(width, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def elu(x: Tensor) -> Tensor:
    """x where it is positive, and eˣ − 1 elsewhere (Clevert et al., arXiv:1511.07289)."""
    return F.elu(x)


class ALiBi(nn.Module):
    """Each head discounts a key by its distance (Press et al., arXiv:2108.12409)."""

    slopes: Tensor

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.register_buffer("slopes", 2 ** (-8 * torch.arange(1, n_heads + 1) / n_heads))

    def bias(self, length: int) -> Tensor:
        place = torch.arange(length, device=self.slopes.device)
        return -self.slopes[:, None, None] * (place[:, None] - place).abs()


class ValueResidual(nn.Module):
    """Later layers blend in the first layer's values (Zhou et al., arXiv:2410.17897)."""

    def __init__(self, n_heads: int, head_dim: int, layer_index: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.tensor(0.5)) if layer_index else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shared: dict[str, Tensor]) -> Tensor:
        if self.share is None:
            shared["first values"] = v
        else:
            v = v + self.share * (shared["first values"] - v)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=~mask)


class LinearAttention(nn.Module):
    """Scores are products of 1 + ELU (Katharopoulos et al., arXiv:2006.16236), here written out in full."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = ((1 + F.elu(q)) @ (1 + F.elu(k)).mT) * ~mask
        return scores @ v / scores.sum(-1, keepdim=True).clamp_min(1e-6)


class MultiQuery(archlab.Attention):
    """All heads share one key and one value (Shazeer, arXiv:1911.02150)."""

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__(d_model, n_heads)
        self.qkv = nn.Linear(d_model, d_model + 2 * (d_model // n_heads))

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        q, k, v = self.qkv(x).unflatten(-1, (self.n_heads + 2, -1)).split([self.n_heads, 1, 1], dim=2)
        return q, k.expand_as(q), v.expand_as(q)


class OutputGate(nn.Module):
    """The layer's input gates each feature of the heads' output (Qiu et al., arXiv:2505.06708)."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, d_model)

    def forward(self, heads: Tensor, x: Tensor) -> Tensor:
        return heads * self.gate(x).sigmoid().view_as(heads)


class Signum(torch.optim.Optimizer):
    """Steps by the sign of the momentum (Bernstein et al., arXiv:1802.04434)."""

    def __init__(self, param_groups: Any, lr: float, beta: float = 0.9) -> None:
        super().__init__(param_groups, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - group["beta"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(momentum.sign(), alpha=group["lr"])
