from torch import Tensor, nn

from archlab.models.attention.masks import Mask
from archlab.models.block import Block
from archlab.models.cache import Cache
from archlab.models.config import ModelConfig


class Stacked(nn.Module):
    """The ordinary scheme: n_layers blocks, each with its own weights, run once in order."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        for block in self.blocks:
            x = block(x, mask, cache)
        return x
