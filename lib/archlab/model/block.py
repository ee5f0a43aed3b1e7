"""The one transformer block."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.attention.layer import Attention
from archlab.model.attention.masks import Mask
from archlab.model.base_config import BaseConfig
from archlab.model.cache import Cache, TokenSubset
from archlab.model.norms import make_norm
from archlab.model.parts.adapters import InLayer, UserAttention, UserBranch, fill
from archlab.model.parts.site import building, site_for


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": relu2,
}


class Activation(nn.Module):
    """A module, so that a hook can reach the feed-forward's hidden layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = ACTIVATIONS[name]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class FeedForward(nn.Module):
    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.d_model, config.ff_width, bias=config.bias and config.ff_bias)
        self.activation = fill("activation", config, InLayer, lambda _: Activation(config.activation))
        self.out = nn.Linear(config.ff_width, config.d_model, bias=config.bias and config.ff_bias)

    def forward(
        self, x: Tensor, mask: Mask | None = None, cache: Cache | TokenSubset | None = None
    ) -> Tensor:
        return self.out(self.activation(self.up(x)))


class Block(nn.Module):
    """Two residual branches: attention across positions, then a feed-forward at each position.

    If `parallel` is set, both read the block's input.
    """

    def __init__(self, config: BaseConfig, common: nn.Module | None = None) -> None:
        super().__init__()
        self.pre_norm, self.parallel = config.norm_position == "pre", False
        self.attention_norm = make_norm(config)
        self.attention = fill("mixer", config, UserAttention, partial(Attention, common=common))
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = fill("feed_forward", config, UserBranch, FeedForward)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | TokenSubset | None = None) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        if self.pre_norm:
            attended = x + self.dropout(self.attention(self.attention_norm(x), mask, cache))
            given = self.feed_forward_norm(x if self.parallel else attended)
            return attended + self.dropout(self.feed_forward(given, mask, cache))
        x = self.attention_norm(x + self.dropout(self.attention(x, mask, cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x, mask, cache)))


def make_block(config: BaseConfig, index: int) -> nn.Module:
    """The block of one layer, with that layer's own parts."""
    site = site_for(config)
    with building(site, layer_index=index):
        return fill("block", config.at_layer(index), UserBranch, partial(Block, common=site.common))
