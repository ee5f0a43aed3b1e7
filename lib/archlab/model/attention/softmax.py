from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.attention.masks import Mask


def with_earlier(k: Tensor, v: Tensor, state: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """All the keys and values so far, which `state` then holds."""
    if state:
        k, v = torch.cat([state["k"], k], -2), torch.cat([state["v"], v], -2)
    state.update(k=k, v=v)
    return k, v


class SoftmaxKernel(nn.Module):
    """softmax(q kᵀ / √Dh) v. A query with every key hidden gives zeros."""

    takes_bias = True

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]."""
        n_queries, n_keys = q.shape[-2], k.shape[-2]
        dropout = self.dropout if self.training else 0.0
        if mask.bias is not None:
            added = mask.bias.to(q.dtype).where(~mask.dense(n_queries, n_keys, q.device), -torch.inf)
            return F.scaled_dot_product_attention(q, k, v, attn_mask=added, dropout_p=dropout)
        if mask.padding is None and mask.custom is None and (n_queries in (1, n_keys) or not mask.causal):
            causal = mask.causal and n_queries > 1
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        visible = ~mask.dense(n_queries, n_keys, q.device)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=dropout)

    def step(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, state: dict[str, Any]) -> Tensor:
        """`forward` for the next tokens only. A kernel without this method is recomputed instead."""
        return self(q, *with_earlier(k, v, state), mask)

    def weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """The [B, H, T, S] attention pattern, written out: for pictures, and as `forward`'s naive twin."""
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if mask.bias is None else mask.bias)
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0.0)
