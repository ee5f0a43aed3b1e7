from torch import Tensor, nn

from archlab.models.attention.layer import make_router
from archlab.models.attention.masks import Mask
from archlab.models.block import Block
from archlab.models.cache import Awake, Cache
from archlab.models.config import ModelConfig
from archlab.models.depth.refinement import Refinement


def make_refinement(config: ModelConfig) -> Refinement | None:
    if not config.refines:
        return None
    alpha = float(not config.rezero) if config.outer_residual else None
    halting = config.halting, config.halt_threshold, config.ponder_penalty
    return Refinement(config.d_model, config.inner_iters, alpha, *halting)


class Stacked(nn.Module):
    """n_layers blocks, each with its own weights, run in order: once, or again and again to refine."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        router = make_router(config) if config.share_router else None
        self.blocks = nn.ModuleList(Block(config, router) for _ in range(config.n_layers))
        self.refinement = make_refinement(config)

    def once(self, x: Tensor, mask: Mask, cache: Cache | Awake | None = None) -> Tensor:
        for block in self.blocks:
            x = block(x, mask, cache)
        return x

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        return self.refinement(self.once, x, mask, cache) if self.refinement else self.once(x, mask, cache)
