"""Attention by geodesic distance, with a curvature for each head (github.com/Dave-creekside/geo-att)."""

import math
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from archlab.ideas.curvature import CurvatureConfig, CurvatureStart
from archlab.ideas.curvature.geodesic import Points, distances, place
from archlab.models.attention.masks import Mask
from archlab.models.attention.softmax import SoftmaxKernel
from archlab.models.attention.watch import sampled_calls

_NEARLY_FLAT = 1e-3  # under this |κ|, the fast form's gradient for κ would be lost in rounding
_FLAT = 2.0**-40
_HIDDEN = -1e30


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
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        with torch.autocast(q.device.type, enabled=False):
            ours, theirs, kappa = self._points(q, k)
            kappas, temperature = kappa.flatten().tolist(), self.log_temperature.exp()[:, None, None]
            weights = _fast_weights(ours, theirs, kappa, temperature, hidden, kappas)
            if mask.padding is not None or mask.custom is not None:
                weights = weights.masked_fill(hidden, 0.0)
            if flat := [i for i, x in enumerate(kappas) if abs(x) < _NEARLY_FLAT and self.rho.requires_grad]:
                ours, theirs = (Points(*(x[:, flat] for x in points)) for points in (ours, theirs))
                exact = _weights(
                    ours, theirs, kappa[flat], temperature[flat], hidden.expand_as(weights)[:, flat]
                )
                weights = weights.index_copy(1, torch.tensor(flat, device=q.device), exact)
        weights = F.dropout(weights, self.dropout, self.training)
        return (weights.to(v.dtype).transpose(0, 1) @ v.transpose(0, 1)).transpose(0, 1)

    def weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """The [B, H, T, S] attention pattern, written out: for pictures, and as `forward`'s naive twin."""
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        with torch.autocast(q.device.type, enabled=False):
            return _weights(*self._points(q, k), self.log_temperature.exp()[:, None, None], hidden)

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

    def _points(self, q: Tensor, k: Tensor) -> tuple[Points, Points, Tensor]:
        both = torch.cat([q, k], -2).to(torch.promote_types(q.dtype, torch.float32))
        kappa = self.curvature.to(both.dtype)[:, None, None]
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


def _weights(ours: Points, theirs: Points, kappa: Tensor, temperature: Tensor, hidden: Tensor) -> Tensor:
    scores = -distances(ours, theirs, kappa)[0] / temperature
    return scores.masked_fill(hidden, _HIDDEN).softmax(-1).masked_fill(hidden, 0.0)


def _fast_weights(
    ours: Points, theirs: Points, kappa: Tensor, temperature: Tensor, hidden: Tensor, kappas: list[float]
) -> Tensor:
    """`_weights`, with heads first in memory, so that neighbours of one sign are one piece."""
    signs = [(x > _FLAT) - (x < -_FLAT) for x in kappas]
    size, saddle = kappa.abs().where(kappa.abs() > _FLAT, 1.0), kappa < -_FLAT
    keys = theirs.as_keys(kappa) * (size * (1 + saddle))
    sharpness = (1 + ~saddle) * size.rsqrt() / temperature
    queries, keys = (x.transpose(0, 1).contiguous() for x in (ours.as_queries(), keys))
    hidden = hidden[(None,) * (4 - hidden.ndim)].transpose(0, 1)
    weights: Tensor = _Weights.apply(queries, keys, sharpness[..., None], hidden, signs)
    return weights.transpose(0, 1)


class _Weights(torch.autograd.Function):
    """softmax(−sharpness · arc(queries keysᵀ)), with few passes over the T × S numbers and few copies."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, sharpness: Tensor, hidden: Tensor, signs: list[int]
    ) -> Tensor:
        arcs = queries @ keys.mT
        runs = [(sign, len(list(heads))) for sign, heads in groupby(signs)]
        roots = torch.empty_like(arcs)
        for (sign, _), *pieces in zip(
            runs, *(x.split([n for _, n in runs]) for x in (arcs, roots)), strict=True
        ):
            _arc_in_place(sign, *pieces)
        weights = torch.addcmul(hidden.to(arcs.dtype) * _HIDDEN, arcs, sharpness, value=-1)
        torch.softmax(weights, -1, out=weights)
        ctx.save_for_backward(queries, keys, sharpness, arcs, roots, weights)
        ctx.signs = signs
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, sharpness, arcs, roots, weights = ctx.saved_tensors
        grad = torch._softmax_backward_data(grad, weights, -1, weights.dtype)
        to_sharpness = -(grad.flatten(2)[..., None, :] @ arcs.flatten(2)[..., None]).sum(1, keepdim=True)
        grad.div_(F.threshold(roots, 0.0, math.inf))  # a root of 0 is a clamp
        slope = sharpness * sharpness.new_tensor([-1 if s < 0 else -0.5 for s in ctx.signs]).view_as(
            sharpness
        )
        return (grad @ keys).mul_(slope), (grad.mT @ queries).mul_(slope), to_sharpness, None, None


def _arc_in_place(sign: int, x: Tensor, root: Tensor) -> None:
    """x becomes asin √x, √x or acosh(1 + x). Its derivative is then 1/(2·root), 1/(2·root) or 1/root."""
    if sign > 0:
        x.clamp_(0, 1)
        torch.addcmul(x, x, x, value=-1, out=root).sqrt_()
        x.sqrt_().asin_()
    elif sign < 0:
        torch.add(x.clamp_min_(0), 2, out=root).mul_(x).sqrt_()
        x.add_(root).log1p_()
    else:
        root.copy_(x.clamp_min_(0).sqrt_())
