"""The stack of blocks: [B, T, D] -> [B, T, D]."""

from itertools import count
from typing import Any

from torch import Tensor, nn

from archlab.model.attention.masks import Mask
from archlab.model.base_config import BaseConfig
from archlab.model.block import make_block
from archlab.model.cache import Cache, TokenSubset
from archlab.model.checkpoints import Replay, keep_with_graph
from archlab.model.parts.adapters import UserBranch, UserPasses, fill
from archlab.model.parts.site import building, site_for
from archlab.model.parts.user_part import Enclosed, UserPart


def make_passes(config: BaseConfig) -> Any:
    """What runs a stack more than once, if anything does. Its stored weights are `refinement`."""
    return fill("passes", config, UserPasses)


class Stacked(nn.Module):
    """n_layers blocks, each with its own weights, run in order."""

    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        common = fill("common", config, UserPart)
        if isinstance(common, UserPart):
            self.common, common = common, common.own
        with building(site_for(config), common=common):
            self.blocks = nn.ModuleList(make_block(config, index) for index in range(config.n_layers))
        self.refinement, self._replay = make_passes(config), Replay(site_for(config).forward_pass)

    def once(self, x: Tensor, mask: Mask, cache: Cache | TokenSubset | None = None) -> Tensor:
        with self._replay.around():  # a user's passes may checkpoint it
            for block in self.blocks:
                x = block(x, mask, cache)
        return x

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        keep_with_graph(mask, x)
        return self.refinement(self.once, x, mask, cache) if self.refinement else self.once(x, mask, cache)


class LentBlock(Enclosed):
    """What `make_block()` gives a user's stack: a block that is called with x alone."""

    def __init__(self, config: BaseConfig, index: int) -> None:
        super().__init__()
        self.index, self.block, self._pass = index, make_block(config, index), site_for(config).forward_pass
        self._replay = Replay(self._pass)

    def forward(self, x: Tensor) -> Tensor:
        with self._replay.around():
            return self.block(x, self._pass.mask, self._pass.cache)


class UserStack(UserBranch):
    def __init__(self, slot: str, config: BaseConfig) -> None:
        indices = count()
        super().__init__(slot, config, make_block=lambda: LentBlock(config, next(indices)))
        self.refinement = make_passes(config)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:  # type: ignore[override]
        keep_with_graph(mask, x)
        once = super().forward
        return self.refinement(once, x, mask, cache) if self.refinement else once(x, mask, cache)


def make_stack(config: BaseConfig) -> Any:
    return fill("stack", config, UserStack, Stacked)
