"""Attention where torch's fused kernel will not do: on the CPU, and with dropout on MPS."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from archlab.training.fast import compiled
from archlab.training.fast.compiled import Heads
from archlab.training.fast.shortcut import Shortcut

_LONGEST = 256  # written-out scores take T² memory, so longer inputs go to the fused fp32 kernel
_LONGEST_COMPILED = 128  # of a sequence or a head, which then stay in the first cache


class _Attention(Shortcut):
    """In fp32, with no mask but the causal one. q, k and v are all [B, H, T, Dh]."""

    @staticmethod
    def plain(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # the only one with a second derivative
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    @staticmethod
    def value(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
        out, patterns = _laid_out_as(q), q.new_empty(*q.shape[:3], q.shape[2])
        compiled.call("attention", *q.shape, causal, scale, *map(Heads, (q, k, v, out, patterns)))
        return out, patterns

    @staticmethod
    def gradients(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
        q, k, v, causal, scale, patterns = saved
        found = _laid_out_as(q), _laid_out_as(k), _laid_out_as(v)
        tensors = map(Heads, (q, k, v, grad, patterns, *found))
        compiled.call("attention_gradients", *q.shape, causal, scale, *tensors)
        return found


def _laid_out_as(x: Tensor) -> Tensor:
    """As torch's kernel lays its result out, on which a later `.view` may count."""
    return like if (like := torch.empty_like(x)).stride(-1) == 1 else x.new_empty(x.shape)


def _suits_the_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    shaped = q.ndim == 4 and q.shape == k.shape == v.shape and q.shape[2] % compiled.LANES == 0
    return shaped and max(q.shape[2:]) <= _LONGEST_COMPILED and compiled.suit(q, k, v)


@lru_cache(maxsize=8)
def _future(n_queries: int, n_keys: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((n_queries, n_keys), -torch.inf, dtype=torch.bfloat16).triu(1)


def _added(mask: Tensor | None, is_causal: bool, query: Tensor, n_keys: int) -> Tensor | None:
    """What to add to the scores [B·H, T, S]. None if some query sees no key, where a softmax gives NaN."""
    if mask is None:
        return _future(query.shape[-2], n_keys) if is_causal else torch.zeros((), dtype=torch.bfloat16)
    added = mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    if is_causal or not added.numel() or not (top := added.detach().amax(-1, keepdim=True)).isfinite().all():
        return None
    added = (added - top).bfloat16()  # a softmax ignores the shift, and bf16 is precise only near 0
    return added if added.ndim <= 2 else added.expand(*query.shape[:-1], n_keys).flatten(0, -3)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **rest: Any,
) -> Tensor | None:
    plain = attn_mask is None and not dropout_p and not torch.is_autocast_enabled("cpu")
    if plain and _suits_the_kernel(query, key, value):
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        return _Attention.apply(query, key, value, bool(is_causal), scale)
    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if not (query.is_cpu and in_bf16) or query.dtype == torch.float64:
        return None
    n_keys = key.shape[-2]
    alike = query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if alike and n_keys <= _LONGEST and (added := _added(attn_mask, is_causal, query, n_keys)) is not None:
        q, k, v = (part.flatten(0, -3) for part in (query, key, value))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        scores = torch.baddbmm(added, q, k.mT, alpha=scale)
        mixed = torch.bmm(F.dropout(scores.softmax(-1), dropout_p), v).unflatten(0, query.shape[:-2])
        # torch's fused kernel lays its result out as the query is, and a later `.view` may count on that.
        fused = query.ndim == 4 and mixed.shape == query.shape and not (dropout_p or added.requires_grad)
        return torch.empty_like(query, dtype=mixed.dtype).copy_(mixed) if fused else mixed
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.float()
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(
            query.float(), key.float(), value.float(), attn_mask, dropout_p, is_causal, scale=scale, **rest
        ).bfloat16()


def with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Written out. With no gradients, MPS's kernel ignores dropout or raises (pytorch/pytorch#184126)."""
    if not dropout_p:
        return None
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return F.dropout(scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0), dropout_p) @ value
