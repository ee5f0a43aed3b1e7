"""The built-in attention and feed-forward, as parts to subclass or to hold.

Inside a model that archlab builds, they follow its recipe. Anywhere else they have `classic`'s settings.
"""

from typing import Any

from torch import Tensor

from archlab.model import transformer
from archlab.model.base_config import BaseConfig
from archlab.model.config import ModelConfig
from archlab.model.forward_pass import Mask, Replay
from archlab.model.parts import build_for, current_build


def _recipe(**sizes: Any) -> BaseConfig:
    build = current_build()
    return (build.config if build else ModelConfig.read({})).model_copy(update=sizes)


class Attention(transformer.Attention):
    """The baseline's attention: `forward(x)` is `self.out(self.attend(*self.heads(x)))`."""

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__(config := _recipe(d_model=d_model, n_heads=n_heads))
        self._pass = build_for(config).forward_pass
        self._replay = Replay(self._pass)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """[B, T, D] -> q, k and v, each [B, T, H, Dh], which `heads` then normalises and rotates."""
        return super()._project(x)

    def _project(self, x: Tensor, subset: Any = None) -> tuple[Tensor, ...]:
        return self.project(x)

    def heads(self, x: Tensor, context: Any = None, start: int = 0, subset: Any = None) -> tuple[Tensor, ...]:
        return super().heads(x, context, start or self._pass.start, subset)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """q, k and v [B, H, T, Dh] -> [B, T, D]. With no `mask` (True = hidden), it is the model's own."""
        with self._replay.around():
            usual = mask is None or mask is self._pass.dense_mask  # which the kernel is faster with
            hidden = self._biased(self._pass.mask if usual else Mask(custom=mask), q)
            cache = self._pass.cache
            mixed = self.kernel.step(q, k, v, hidden, cache.slot()) if cache else self.kernel(q, k, v, hidden)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """[B, T, D] -> [B, T, D]."""
        q, k, v = self.heads(x)
        return self.out(self.attend(q, k, v, mask))


class FeedForward(transformer.FeedForward):
    """The baseline's feed-forward: `forward(x)` is `self.out(self.activation(self.up(x)))`."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__(_recipe(d_model=d_model, d_ff=d_ff))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)
