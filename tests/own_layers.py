"""Layers as a user would write them."""

import torch
import torch.nn.functional as F
from torch import nn


class Plain(nn.Module):
    def __init__(self, n_heads, head_dim, sharpness=1.0):
        super().__init__()
        self.sharpness = sharpness

    def forward(self, q, k, v, mask):
        scores = self.sharpness * q @ k.mT / q.shape[-1] ** 0.5
        return scores.masked_fill(mask, -torch.inf).softmax(-1) @ v


class Tempered(Plain):
    """Has a parameter."""

    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.heat = nn.Parameter(torch.ones(n_heads, 1, 1))

    def forward(self, q, k, v, mask):
        return super().forward(q * self.heat, k, v, mask)


class Leaky(Plain):
    def forward(self, q, k, v, mask):
        return super().forward(q, k.roll(1, -2), v, mask)


class Mixer(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads = n_heads
        self.q, self.k, self.v, self.back = (nn.Linear(d_model, d_model) for _ in range(4))

    def attend(self, x, **how):
        q, k, v = (f(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.back(F.scaled_dot_product_attention(q, k, v, **how).transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(x, is_causal=True)


class MaskedMixer(Mixer):
    def forward(self, x, mask):
        return self.attend(x, attn_mask=~mask)


class Remembering(nn.RMSNorm):
    """A norm with state in a plain attribute."""

    def __init__(self, d_model):
        super().__init__(d_model)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + self.steps / 8)
