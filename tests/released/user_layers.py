"""Layers written against release c282824, with its import paths. An edit would change their runs' ids."""

import torch
from torch import nn

import archlab
from archlab.models.attention import geodesic
from archlab.models.attention.favor import FavorKernel
from archlab.models.attention.layer import Attention
from archlab.models.attention.masks import Mask
from archlab.models.attention.softmax import SoftmaxKernel
from archlab.models.config import ModelConfig
from archlab.models.state_space import scan


class Warmed(SoftmaxKernel):
    def __init__(self, n_heads, head_dim, spread=0.5):
        super().__init__()
        self.heat = nn.Parameter(1 + spread * torch.randn(n_heads, 1, 1))
        self.turn = nn.Linear(head_dim, head_dim)

    def forward(self, q, k, v, mask):
        return super().forward(q * self.heat, k, v + self.turn(v), Mask(custom=mask))


class FewFeatures(FavorKernel):
    def __init__(self, n_heads, head_dim):
        super().__init__(head_dim, 8)

    def forward(self, q, k, v, mask):
        return super().forward(q, k, v, Mask(causal=True))


class Gated(Attention):
    def __init__(self, d_model, n_heads):
        super().__init__(ModelConfig(d_model=d_model, n_heads=n_heads))
        self.gate = nn.Linear(d_model, 1)
        self.router = archlab.HeadRouter(d_model, 2)

    def forward(self, x):
        return super().forward(x, Mask(causal=True)) * self.gate(x).sigmoid() * self.router(x)[..., :1]


class Fading(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.table, self.out = nn.Embedding(3, d_model), nn.Linear(d_model, d_model)

    def forward(self, x):
        summed = scan(x.permute(2, 0, 1), -self.table.weight[0].abs()).permute(1, 2, 0)
        return self.out(
            summed * geodesic.geodesic_distance(x[..., None, :], x[..., None, :] / 2, 0.0)[..., 0]
        )
