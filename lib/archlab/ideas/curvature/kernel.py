"""Attention by geodesic distance, with a curvature for each head (github.com/Dave-creekside/geo-att)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.ideas.curvature import CurvatureConfig, CurvatureStart
from archlab.ideas.curvature.fast import HIDDEN, attend
from archlab.ideas.curvature.geodesic import Points, distances, place
from archlab.models.attention.masks import Mask
from archlab.models.attention.softmax import SoftmaxKernel
from archlab.models.attention.watch import sampled_calls

_NEARLY_FLAT = 1e-3  # under this |κ|, the fast form's gradient for κ would be lost in rounding
_ALL = slice(None)


def starting_rho(start: CurvatureStart, n_heads: int) -> Tensor:
    """ρ [H], where κ = 2·tanh(ρ). The one-sided starts have the published one's sizes."""
    rho = torch.linspace(-1, 1, n_heads)
    return {"published": rho, "zero": torch.zeros(n_heads), "positive": rho.abs(), "negative": -rho.abs()}[
        start
    ]


class GeometricKernel(SoftmaxKernel):
    """softmax(−distance(scale·q, scale·k) / τ) v, where each head has its own curvature κ and τ."""

    takes_bias = False

    def __init__(
        self,
        rho: Tensor,
        learn: bool = True,
        temperature: float = 1.0,
        scale: float = 1.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(dropout)
        self.scale = scale
        self.rho = nn.Parameter(rho.clone(), requires_grad=learn)
        self.log_temperature = nn.Parameter(torch.full_like(rho, math.log(temperature)))

    @property
    def curvature(self) -> Tensor:
        return 2 * self.rho.tanh()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]. A query that sees no key gives zeros."""
        if torch.compiler.is_exporting():  # the fast form branches on the curvatures, which a graph cannot
            return self.weights(q, k, mask) @ v
        wide, shape = torch.promote_types(q.dtype, torch.float32), (*q.shape[:-1], k.shape[-2])
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        hidden = hidden[(None,) * (4 - hidden.ndim)]
        heads: Any = tuple(x.transpose(0, 1).to(wide) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            kappa, temperature, kept = self.curvature.to(wide), self.log_temperature.exp().to(wide), None
            if self.training and self.dropout:
                kept = F.dropout(heads[0].new_ones(shape[1], shape[0], *shape[2:]), self.dropout)
            mixed = attend(heads, kappa, temperature, self.scale, hidden.transpose(0, 1), mask.causal, kept)
            learning = self.rho.requires_grad
            if flat := [i for i, x in enumerate(kappa.tolist()) if abs(x) < _NEARLY_FLAT and learning]:
                exact = self._exact(q, k, hidden.expand(shape)[:, flat], flat).transpose(0, 1)
                exact = (exact if kept is None else exact * kept[flat]) @ heads[2][flat]
                mixed = mixed.index_copy(0, torch.tensor(flat, device=q.device), exact)
        mixed = mixed.transpose(0, 1).to(v.dtype)
        if mask.padding is None and mask.custom is None:
            return mixed
        return mixed.masked_fill(hidden.all(-1, keepdim=True), 0.0)

    def weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """The [B, H, T, S] attention pattern, written out: for pictures, and as `forward`'s naive twin."""
        with torch.autocast(q.device.type, enabled=False):
            return self._exact(q, k, mask.dense(q.shape[-2], k.shape[-2], q.device))

    def _exact(self, q: Tensor, k: Tensor, hidden: Tensor, heads: Any = _ALL) -> Tensor:
        apart = distances(*self._points(q, k, heads))[0]
        scores = -apart / self.log_temperature.exp()[heads, None, None]
        return scores.masked_fill(hidden, HIDDEN).softmax(-1).masked_fill(hidden, 0.0)

    @torch.no_grad()
    def describe(self, q: Tensor, k: Tensor, mask: Mask) -> dict[str, Tensor]:
        """For each head [H]: κ, κ·mean‖u‖² over its queries and keys, τ, and the share of pairs clamped."""
        ours, theirs, kappa = self._points(q, k)
        clamped = distances(ours, theirs, kappa)[1] | (ours.beyond > 0) | (theirs.beyond.mT > 0)
        seen = ~mask.dense(q.shape[-2], k.shape[-2], q.device).expand_as(clamped)
        square = (torch.cat([q, k], -2).float() * self.scale).square().sum(-1).mean((0, 2))
        return {
            "curvature": self.curvature,
            "effective_curvature": self.curvature * square,
            "temperature": self.log_temperature.exp(),
            "clamped": (clamped & seen).sum((0, 2, 3)) / seen.sum((0, 2, 3)),
        }

    def _points(self, q: Tensor, k: Tensor, heads: Any = _ALL) -> tuple[Points, Points, Tensor]:
        both = torch.cat([q[:, heads], k[:, heads]], -2).to(torch.promote_types(q.dtype, torch.float32))
        kappa = self.curvature.to(both.dtype)[heads, None, None]
        parts = (x.split([q.shape[-2], k.shape[-2]], -2) for x in place(both, kappa, self.scale))
        ours, theirs = zip(*parts, strict=True)
        return Points(*ours), Points(*theirs), kappa


def make_kernel(config: CurvatureConfig) -> GeometricKernel:
    length = config.init_std * (config.d_model * config.head_dim) ** 0.5  # of q and k, as they start
    rho, scale = starting_rho(config.curvature_start, config.n_heads), config.point_scale / length
    return GeometricKernel(
        rho, config.learn_curvature, config.distance_temperature, scale, config.attention_dropout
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
