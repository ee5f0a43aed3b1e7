"""A BiLSTM encoder with as many parameters as the transformer stack of the same settings."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from archlab.model.base_config import BaseConfig
from archlab.model.parts import Build
from archlab.model.transformer import make_norm


class RecurrentBlock(nn.Module):
    parameter_roles: ClassVar = dict.fromkeys(("rightward", "leftward", "out"), "matrix")

    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        d = config.d_model
        # Solves 8·h·(d + h) + 2·h·d = 4·d² + 2·d·d_ff, which is a transformer block's count.
        width = max(1, round(((228 * d * d + 64 * d * config.ff_width) ** 0.5 - 10 * d) / 16))
        self.norm = make_norm(config)
        self.rightward, self.leftward = (nn.LSTM(d, width, batch_first=True) for _ in range(2))
        self.out = nn.Linear(2 * width, d, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mirror: Tensor) -> Tensor:
        """`mirror` [B, T, 1] reverses each sentence and leaves its padding last, where nothing reads it."""
        with torch.autocast(x.device.type, enabled=False):
            given = self.norm(x)
            backward = self.leftward(given.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
            both = torch.cat([self.rightward(given)[0], backward], -1)
        return x + self.out(self.dropout(both))


class Recurrent(nn.Module):
    def __init__(self, build: Build) -> None:
        super().__init__()
        self.forward_pass = build.forward_pass
        self.blocks = nn.ModuleList(RecurrentBlock(build.config) for _ in range(build.config.n_layers))

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, D] -> [B, T, D]. Padding must come after each sentence."""
        padding = self.forward_pass.mask.padding
        assert padding is not None
        places, lengths = torch.arange(x.shape[1], device=x.device), (~padding).sum(1, keepdim=True)
        mirror = places.where(padding, lengths - 1 - places)[..., None]
        for block in self.blocks:
            x = block(x, mirror)
        return x
