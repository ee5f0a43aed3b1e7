"""What every trainable network here shares: its seeded start, and its extra losses."""

from torch import Tensor, nn

from archlab.models.attention.favor import FavorKernel
from archlab.models.config import ModelConfig
from archlab.seeding import stream


class Network(nn.Module):
    config: ModelConfig
    token_shape: tuple[int, ...] = ()  # of the ids that stand for one token

    def initialise(self, seed: int) -> None:
        # A stream for each name: two variants with one seed start alike wherever they are alike,
        # which is what makes their scores worth pairing.
        for name, layer in self.named_modules():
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


def auxiliary_losses(model: nn.Module) -> list[Tensor]:
    """What layers left in their `auxiliary_loss` on the last call. Training adds these; scoring does not."""
    left = (layer.__dict__.get("auxiliary_loss") for layer in model.modules())
    return [loss for loss in left if loss is not None]
