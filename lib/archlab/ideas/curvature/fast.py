"""Curved attention with its gradients written out, in few passes. `GeometricKernel.weights` is its twin.

Each head's space is rescaled to a curvature of 1, 0 or −1, where no series is needed. Tensors have their
heads first, [H, B, ...], so that neighbours of one sign are one piece of memory.
"""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from archlab.ideas.curvature.geodesic import REACH

HIDDEN = -1e30
_FLAT = 2.0**-40
_BAND = 32  # queries at a time on a CPU: their scores stay in its cache, and their future is left out


def attend(
    heads: tuple[Tensor, Tensor, Tensor],
    curvature: Tensor,
    temperature: Tensor,
    scale: float,
    hidden: Tensor,
    causal: bool,
    kept: Tensor | None,
) -> Tensor:
    """q, k and v [H, B, T or S, Dh] -> [H, B, T, Dh]. `kept` multiplies the weights, for dropout."""
    (q, k, v), signs = heads, [(x > _FLAT) - (x < -_FLAT) for x in curvature.tolist()]
    sign = curvature.new_tensor(signs)[:, None, None, None]
    root = curvature.view_as(sign).abs().where(sign != 0, 1.0).sqrt()
    one, twice, stretch = torch.ones_like(sign), 1.0 + (sign < 0).to(sign.dtype), root * scale
    # As in `geodesic.Points`. Their product is the haversine, or in a hyperbolic head twice that.
    queries = _Place.apply(q, stretch, sign, one, [0 * one, one], [one, 0 * one])
    keys = _Place.apply(k, stretch, sign, twice / -2, [twice, 0 * one], [-2 * twice * sign, twice])
    sharpness = (1 + (sign >= 0)) / (root * temperature.view_as(root))
    n_queries, ahead = q.shape[-2], k.shape[-2] - q.shape[-2]
    size = _BAND if q.is_cpu and ahead >= 0 else n_queries
    bands = [
        (slice(first, first + size), slice(first + size + ahead if causal else None))
        for first in range(0, n_queries, max(1, size))
    ]
    mixed: Tensor = _Mix.apply(queries, keys, v.contiguous(), sharpness, hidden, kept, signs, bands)
    return mixed


class _Place(torch.autograd.Function):
    """x [H, B, T, Dh] -> [factor·û, offsets + slopes·A], which is two wider."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stretch: Tensor, sign: Tensor, factor: Tensor, offsets: Any, slopes: Any
    ) -> Tensor:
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
        ctx.save_for_backward(x, stretch, length, gain, turn * free, whole * free, *slopes)
        return placed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, stretch, length, gain, turn, whole, first, second = ctx.saved_tensors
        along = (grad[..., :-2] * x).sum(-1, keepdim=True)
        to_angle = along * turn + (first * grad[..., -2:-1] + second * grad[..., -1:]) * whole
        to_length = to_angle * (stretch / 2) - along * gain / length
        to_x = (x * (to_length / length)).addcmul_(grad[..., :-2], gain)
        return to_x, (to_angle * length).sum((1, 2), keepdim=True) / 2, None, None, None, None


class _Mix(torch.autograd.Function):
    """softmax(−sharpness · arc(queries keysᵀ)) values, for one band of queries at a time."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        queries, keys, values, sharpness, hidden, kept, ctx.signs, ctx.bands = given
        runs = [(sign, len(list(heads))) for sign, heads in groupby(ctx.signs)]
        mixed, saved = values.new_empty(*queries.shape[:-1], values.shape[-1]), []
        added = hidden.to(queries.dtype) * HIDDEN
        for rows, seen in ctx.bands:
            arcs = queries[..., rows, :] @ keys[..., seen, :].mT
            roots = torch.empty_like(arcs)
            for (sign, _), *pieces in zip(
                runs, *(x.split([n for _, n in runs]) for x in (arcs, roots)), strict=True
            ):
                _arc_in_place(sign, *pieces)
            torch.threshold_(roots, 0.0, math.inf)  # a root of 0 is a clamp, which has no gradient
            weights = torch.addcmul(added[..., rows, seen], arcs, sharpness, value=-1)
            torch.softmax(weights, -1, out=weights)
            used = weights if kept is None else weights * kept[..., rows, seen]
            mixed[..., rows, :] = used @ values[..., seen, :]
            saved += [arcs, roots, weights] * any(ctx.needs_input_grad)
        ctx.save_for_backward(queries, keys, values, sharpness, kept, *saved)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sharpness, kept, *saved = ctx.saved_tensors
        to_queries, to_keys, to_values, to_sharpness = map(
            torch.zeros_like, (queries, keys, values, sharpness)
        )
        grad = grad.contiguous()
        for (rows, seen), arcs, roots, weights in zip(ctx.bands, *[iter(saved)] * 3, strict=True):
            to_weights, used = grad[..., rows, :] @ values[..., seen, :].mT, weights
            if kept is not None:
                to_weights, used = (x * kept[..., rows, seen] for x in (to_weights, weights))
            to_values[..., seen, :] += used.mT @ grad[..., rows, :]
            to_scores = torch._softmax_backward_data(to_weights, weights, -1, weights.dtype)
            by_head = map(torch.dot, to_scores.flatten(1), arcs.flatten(1))
            to_sharpness -= torch.stack([*by_head]).view_as(sharpness)
            to_queries[..., rows, :] = to_scores.div_(roots) @ keys[..., seen, :]
            to_keys[..., seen, :] += to_scores.mT @ queries[..., rows, :]
        slope = sharpness * sharpness.new_tensor([-1 if s < 0 else -0.5 for s in ctx.signs]).view_as(
            sharpness
        )
        return to_queries.mul_(slope), to_keys.mul_(slope), to_values, to_sharpness, None, None, None, None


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
