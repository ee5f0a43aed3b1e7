"""The one transformer block."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from archlab.models.attention.layer import Attention
from archlab.models.attention.masks import Mask
from archlab.models.attention.routing import HeadRouter
from archlab.models.cache import Awake, Cache
from archlab.models.config import ModelConfig
from archlab.models.norms import make_norm
from archlab.models.own.layers import OwnAttention
from archlab.models.state_space import StateSpace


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
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.d_model, config.ff_width, bias=config.bias and config.ff_bias)
        self.activation = Activation(config.activation)
        self.out = nn.Linear(config.ff_width, config.d_model, bias=config.bias and config.ff_bias)

    def forward(self, x: Tensor, mask: Mask | None = None, cache: Cache | Awake | None = None) -> Tensor:
        return self.out(self.activation(self.up(x)))


class Block(nn.Module):
    """Two residual branches: attention across positions, then a feed-forward at each position.

    In an ODE's step they are parallel: both read the block's input.
    """

    def __init__(self, config: ModelConfig, router: HeadRouter | None = None) -> None:
        super().__init__()
        self.pre_norm, self.parallel = config.norm_position == "pre", config.depth == "ode"
        self.attention_norm = make_norm(config)
        self.attention = OwnAttention(config) if config.has_mixer else Attention(config, router)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = StateSpace(config) if config.feed_forward == "ssm" else FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | Awake | None = None) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        if self.pre_norm:
            attended = x + self.dropout(self.attention(self.attention_norm(x), mask, cache))
            given = self.feed_forward_norm(x if self.parallel else attended)
            return attended + self.dropout(self.feed_forward(given, mask, cache))
        x = self.attention_norm(x + self.dropout(self.attention(x, mask, cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x, mask, cache)))
