"""Curved attention with its gradients written out, in few passes. `geodesic.pattern` is its twin.

Each head's space is rescaled to a curvature of 1, 0 or −1, where no series is needed. Tensors have their
heads first, [H, B, ...], so that neighbours of one sign are one piece of memory.
"""

import math
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archlab.ideas.curvature.geodesic import HIDDEN, REACH, pattern
from archlab.training.fast.shortcut import Shortcut

_FLAT = 2.0**-40
_BAND = 32  # queries at a time on a CPU: their scores stay in its cache, and their future is left out


class Layout(NamedTuple):
    """All that curved attention takes which has no gradient."""

    scale: float
    hidden: Tensor  # broadcasts against [H, B, T, S]
    causal: bool
    kept: Tensor | None  # multiplies the weights, for dropout

    def bands(self, q: Tensor, k: Tensor) -> list[tuple[slice, slice]]:
        """Some queries, and the keys that they may see."""
        n_queries, ahead = q.shape[-2], k.shape[-2] - q.shape[-2]
        size = _BAND if q.is_cpu and ahead >= 0 else n_queries
        return [
            (slice(first, first + size), slice(first + size + ahead if self.causal else None))
            for first in range(0, n_queries, max(1, size))
        ]


class CurvedAttention(Shortcut):
    """q, k and v [H, B, T or S, Dh], with κ and τ [H, 1, 1, 1] -> [H, B, T, Dh]."""

    @staticmethod
    def plain(q: Tensor, k: Tensor, v: Tensor, kappa: Tensor, tau: Tensor, layout: Layout) -> Tensor:
        weights = pattern(q, k, kappa, tau, layout.scale, layout.hidden)
        return (weights if layout.kept is None else weights * layout.kept) @ v

    @staticmethod
    def value(
        q: Tensor, k: Tensor, v: Tensor, kappa: Tensor, tau: Tensor, layout: Layout
    ) -> tuple[Tensor, ...]:
        sign = kappa.sign() * (kappa.abs() > _FLAT)
        root = kappa.abs().where(sign != 0, 1.0).sqrt()
        one, twice, stretch = torch.ones_like(sign), 1.0 + (sign < 0).to(sign.dtype), root * layout.scale
        # As in `geodesic.Points`. Their product is the haversine, or in a hyperbolic head twice that.
        queries, *of_q = _place(q, stretch, sign, one, [0 * one, one], [one, 0 * one])
        keys, *of_k = _place(k, stretch, sign, twice / -2, [twice, 0 * one], [-2 * twice * sign, twice])
        mixing = queries, keys, v.contiguous(), (1 + (sign >= 0)) / (root * tau), sign
        mixed, *of_bands = _mix(*mixing, layout, keep=any(x.requires_grad for x in (q, k, v, kappa, tau)))
        return mixed, *of_q, *of_k, root, *mixing, *of_bands

    @staticmethod
    def gradients(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kappa: Tensor, tau: Tensor, layout: Layout, *saved: Any
    ) -> tuple[Tensor, ...]:
        of_q, of_k = saved[:6], saved[6:12]
        root, queries, keys, values, sharpness, sign, *of_bands = saved[12:]
        to_queries, to_keys, to_v, to_sharpness = _unmix(
            grad.contiguous(), queries, keys, values, sharpness, sign, layout, of_bands
        )
        to_q, by_q = _unplace(to_queries, q, root * layout.scale, *of_q)
        to_k, by_k = _unplace(to_keys, k, root * layout.scale, *of_k)
        to_root = (by_q + by_k) * layout.scale - to_sharpness * sharpness / root
        return to_q, to_k, to_v, to_root * sign / (2 * root), -to_sharpness * sharpness / tau


def _place(
    x: Tensor, stretch: Tensor, sign: Tensor, factor: Tensor, offsets: list[Tensor], slopes: list[Tensor]
) -> tuple[Tensor, ...]:
    """x [H, B, T, Dh] -> [factor·û, offsets + slopes·A], which is two wider, and what `_unplace` needs."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).contiguous()
    angle = length.clamp_min_(torch.finfo(x.dtype).eps ** 2) * (stretch / 2)
    near = angle.clamp_max(REACH[x.dtype] / 2)
    sine = angle.sin().where(sign > 0, near.sinh().where(sign < 0, angle))
    half = sine.square()
    whole = 2 * sine * angle.cos().where(sign > 0, (1 - sign * half).sqrt())
    gain, placed = factor * whole / length, x.new_empty(*x.shape[:-1], x.shape[-1] + 2)
    torch.mul(x, gain, out=placed[..., :-2])
    for column, offset, slope in zip(placed[..., -2:].split(1, -1), offsets, slopes, strict=True):
        torch.addcmul(offset, slope, half, out=column)
    free = (sign >= 0) | (near == angle)
    turn = 2 * factor * (1 - 2 * sign * half) / length
    return placed, length, gain, turn * free, whole * free, *slopes


def _unplace(grad: Tensor, x: Tensor, stretch: Tensor, *saved: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and of its stretch."""
    length, gain, turn, whole, first, second = saved
    along = (grad[..., :-2] * x).sum(-1, keepdim=True)
    to_angle = along * turn + (first * grad[..., -2:-1] + second * grad[..., -1:]) * whole
    to_length = to_angle * (stretch / 2) - along * gain / length
    to_x = (x * (to_length / length)).addcmul_(grad[..., :-2], gain)
    return to_x, (to_angle * length).sum((1, 2), keepdim=True) / 2


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, sharpness: Tensor, sign: Tensor, layout: Layout, keep: bool
) -> tuple[Tensor, ...]:
    """softmax(−sharpness · arc(queries keysᵀ)) values, a band at a time, and what `_unmix` needs of each."""
    runs = [(its, len(list(heads))) for its, heads in groupby(sign.flatten().tolist())]
    mixed, saved = values.new_empty(*queries.shape[:-1], values.shape[-1]), []
    added = layout.hidden.to(queries.dtype) * HIDDEN
    for rows, seen in layout.bands(queries, keys):
        arcs = queries[..., rows, :] @ keys[..., seen, :].mT
        roots = torch.empty_like(arcs)
        for (its, _), *pieces in zip(
            runs, *(x.split([n for _, n in runs]) for x in (arcs, roots)), strict=True
        ):
            _arc_in_place(its, *pieces)
        torch.threshold_(roots, 0.0, math.inf)  # a root of 0 is a clamp, which has no gradient
        weights = torch.addcmul(added[..., rows, seen], arcs, sharpness, value=-1)
        torch.softmax(weights, -1, out=weights)
        used = weights if layout.kept is None else weights * layout.kept[..., rows, seen]
        mixed[..., rows, :] = used @ values[..., seen, :]
        saved += [arcs, roots, weights] * keep
    return mixed, *saved


def _unmix(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sharpness: Tensor,
    sign: Tensor,
    layout: Layout,
    saved: list[Tensor],
) -> tuple[Tensor, ...]:
    """The gradients of queries, keys, values and sharpness."""
    to_queries, to_keys, to_values, to_sharpness = map(torch.zeros_like, (queries, keys, values, sharpness))
    for (rows, seen), arcs, roots, weights in zip(
        layout.bands(queries, keys), *[iter(saved)] * 3, strict=True
    ):
        to_weights, used = grad[..., rows, :] @ values[..., seen, :].mT, weights
        if layout.kept is not None:
            to_weights, used = (x * layout.kept[..., rows, seen] for x in (to_weights, weights))
        to_values[..., seen, :] += used.mT @ grad[..., rows, :]
        to_scores = torch._softmax_backward_data(to_weights, weights, -1, weights.dtype)
        by_head = map(torch.dot, to_scores.flatten(1), arcs.flatten(1))
        to_sharpness -= torch.stack([*by_head]).view_as(sharpness)
        to_queries[..., rows, :] = to_scores.div_(roots) @ keys[..., seen, :]
        to_keys[..., seen, :] += to_scores.mT @ queries[..., rows, :]
    slope = -sharpness / (1 + (sign >= 0))
    return to_queries.mul_(slope), to_keys.mul_(slope), to_values, to_sharpness


def _arc_in_place(sign: float, x: Tensor, root: Tensor) -> None:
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
