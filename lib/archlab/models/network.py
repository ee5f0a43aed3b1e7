"""What every trainable network here shares: its seeded start, and its extra losses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archlab.models.attention.favor import FavorKernel
from archlab.models.config import ModelConfig
from archlab.models.depth.refinement import Refinement
from archlab.models.own.layers import Own, OwnAttention
from archlab.seeding import stream


class Network(nn.Module):
    config: ModelConfig
    token_shape: tuple[int, ...] = ()  # of the ids that stand for one token

    def initialise(self, seed: int) -> None:
        # A stream for each name: two variants with one seed start alike wherever they are alike,
        # which is what makes their scores worth pairing.
        theirs = {part for layer in self.modules() if isinstance(layer, Own) for part in layer.modules()}
        for name, layer in self.named_modules():
            if isinstance(layer, OwnAttention):
                d, std = self.config.d_model, self.config.init_std
                parts = (
                    (3 * d, stream(seed, "init", f"{name}.qkv")),
                    (d, stream(seed, "init", f"{name}.out")),
                )
                layer.start_from(
                    torch.cat([torch.empty(n, d).normal_(0, std, generator=g) for n, g in parts])
                )
            if layer in theirs:
                continue
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=self.config.init_std, generator=stream(seed, "init", name))
                if self.config.zero_init and name.endswith(".out"):
                    nn.init.zeros_(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        self.redraw(seed, 0)

    def redraw(self, seed: int, step: int) -> None:
        """Give each layer that has random features those of this training step."""
        for name, layer in self.named_modules():
            if isinstance(layer, FavorKernel):
                layer.redraw(stream(seed, "features", name, step))


@contextmanager
def auxiliary_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that fills with the `auxiliary_loss` that each call of a layer leaves. Scoring ignores these."""
    found: list[Tensor] = []

    def take(layer: Any, *_: Any) -> None:
        if layer.auxiliary_loss is not None and layer.auxiliary_loss.requires_grad:
            found.append(layer.auxiliary_loss)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Own | Refinement):
                hooks.enter_context(layer.register_forward_hook(take))
        yield found
