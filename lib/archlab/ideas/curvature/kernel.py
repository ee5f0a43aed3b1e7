"""Attention by geodesic distance, with a curvature for each head (github.com/Dave-creekside/geo-att)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.ideas.curvature import CurvatureStart
from archlab.ideas.curvature.fast import CurvedAttention, Layout
from archlab.ideas.curvature.geodesic import distances, pattern, place
from archlab.model.forward_pass import Mask
from archlab.model.watch import sampled_calls
from archlab.training.fast.shortcut import is_ordinary

_NEARLY_FLAT = 1e-3  # under this |κ|, the fast form's gradient for κ would be lost in rounding


def starting_rho(start: CurvatureStart, n_heads: int) -> Tensor:
    """ρ [H], where κ = 2·tanh(ρ). The one-sided starts have the published one's sizes."""
    rho = torch.linspace(-1, 1, n_heads)
    return {"published": rho, "zero": torch.zeros(n_heads), "positive": rho.abs(), "negative": -rho.abs()}[
        start
    ]


class GeometricKernel(nn.Module):
    """softmax(−distance(scale·q, scale·k) / τ) v, where each head has its own curvature κ and τ."""

    raw_inputs = True

    def __init__(
        self,
        rho: Tensor,
        learn: bool = True,
        temperature: float = 1.0,
        scale: float = 1.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.scale, self.dropout = scale, dropout
        self.rho = nn.Parameter(rho.clone(), requires_grad=learn)
        self.log_temperature = nn.Parameter(torch.full_like(rho, math.log(temperature)))

    @property
    def curvature(self) -> Tensor:
        return 2 * self.rho.tanh()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]. A query that sees no key gives zeros."""
        wide = torch.promote_types(q.dtype, torch.float32)
        shape = q.shape[1], len(q), q.shape[2], k.shape[2]  # of the weights, heads first
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        hidden = hidden[(None,) * (4 - hidden.ndim)]
        given = [x.transpose(0, 1).to(wide) for x in (q, k, v)]
        given += [x.to(wide)[:, None, None, None] for x in (self.curvature, self.log_temperature.exp())]
        kept = F.dropout(given[0].new_ones(shape), self.dropout) if self.training and self.dropout else None
        layout = Layout(self.scale, hidden.transpose(0, 1), mask.causal, kept)
        with torch.autocast(q.device.type, enabled=False):
            mixed = CurvedAttention.of(*given, layout)
            if self.rho.requires_grad and is_ordinary(*given) and (flat := self._nearly_flat()):
                q, k, values, kappa, tau = (x[flat] for x in given)
                exact = pattern(q, k, kappa, tau, self.scale, layout.hidden.expand(shape)[flat])
                exact = (exact if kept is None else exact * kept[flat]) @ values
                mixed = mixed.index_copy(0, torch.tensor(flat, device=q.device), exact)
        mixed = mixed.transpose(0, 1).to(v.dtype)
        if mask.padding is None and mask.custom is None:
            return mixed
        return mixed.masked_fill(hidden.all(-1, keepdim=True), 0.0)

    def _nearly_flat(self) -> list[int]:
        return [head for head, kappa in enumerate(self.curvature.tolist()) if abs(kappa) < _NEARLY_FLAT]

    def weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """The [B, H, T, S] attention pattern, written out: for pictures, and as `forward`'s naive twin."""
        hidden, tau = (
            mask.dense(q.shape[-2], k.shape[-2], q.device),
            self.log_temperature.exp()[:, None, None],
        )
        with torch.autocast(q.device.type, enabled=False):
            return pattern(*self._widened(q, k), tau, self.scale, hidden)

    @torch.no_grad()
    def describe(self, q: Tensor, k: Tensor, mask: Mask) -> dict[str, Tensor]:
        """For each head [H]: κ, κ·mean‖u‖² over its queries and keys, τ, and the share of pairs clamped."""
        q, k, kappa = self._widened(q, k)
        ours, theirs = place(q, kappa, self.scale), place(k, kappa, self.scale)
        clamped = distances(ours, theirs, kappa)[1] | (ours.beyond > 0) | (theirs.beyond.mT > 0)
        seen = ~mask.dense(q.shape[-2], k.shape[-2], q.device).expand_as(clamped)
        square = (torch.cat([q, k], -2).float() * self.scale).square().sum(-1).mean((0, 2))
        return {
            "curvature": self.curvature,
            "effective_curvature": self.curvature * square,
            "temperature": self.log_temperature.exp(),
            "clamped": (clamped & seen).sum((0, 2, 3)) / seen.sum((0, 2, 3)),
        }

    def _widened(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and κ [H, 1, 1], in fp32 at least."""
        wide = torch.promote_types(q.dtype, torch.float32)
        return q.to(wide), k.to(wide), self.curvature.to(wide)[:, None, None]


def make_kernel(
    n_heads: int,
    head_dim: int,
    *,
    curvature_start: CurvatureStart,
    learn_curvature: bool,
    point_scale: float,
    distance_temperature: float,
    init_std: float,
    attention_dropout: float,
) -> GeometricKernel:
    length = init_std * (n_heads * head_dim * head_dim) ** 0.5  # of q and k, as they start
    rho = starting_rho(curvature_start, n_heads)
    return GeometricKernel(
        rho, learn_curvature, distance_temperature, point_scale / length, attention_dropout
    )


def by_head(model: Any, batch: tuple[Tensor, ...]) -> dict[str, float]:
    """The geometry of each curved head, for a run's history."""
    return {
        f"{name}/{layer}/{head}": value
        for layer, (kernel, q, k, _, mask) in enumerate(sampled_calls(model, batch[0]))
        if isinstance(kernel, GeometricKernel)
        for name, heads in kernel.describe(q, k, mask).items()
        for head, value in enumerate(heads.tolist())
    }
