"""What fits a user's part into each slot inside a block, and the one way in which any slot is filled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.attention.masks import Mask
from archlab.model.attention.softmax import with_earlier
from archlab.model.base_config import BaseConfig
from archlab.model.cache import Cache, TokenSubset, unwrap
from archlab.model.parts.site import site_for
from archlab.model.parts.slots import construct, underlying
from archlab.model.parts.user_part import UserPart
from archlab.model.positions import Rotary
from archlab.plugins import provided


def fill(
    slot: str,
    config: BaseConfig,
    adapter: type[UserPart],
    usual: Callable[[Any], Any] | None = None,
    **more: Any,
) -> Any:
    """The user's part for a slot inside its `adapter`, or else an idea's, or else the `usual` one or None."""
    if config.own(slot):
        return adapter(slot, config)
    for part in provided(slot, config):
        return construct(part, slot, config, **more)
    return usual(config) if usual else None


class UserPositions(UserPart):
    """Has any of `embed(x)`, `rotate(q, k)` and `bias(length)`. One that it lacks changes nothing."""

    def forward(self, method: str, *given: Any) -> Any:
        self.calls += 1
        with self.gathering_losses(), self.blamed("fails", method=method):
            return getattr(self.own, method)(*given)

    def has(self, method: str) -> bool:
        return callable(getattr(self.own, method, None))

    def _in_place(self, x: Tensor) -> Tensor:
        """Behind a row of zeros for each cached token, since the user's methods count from 0."""
        return F.pad(x, (0, 0, start, 0)) if (start := self.forward_pass.start) else x

    def embed(self, x: Tensor) -> Tensor:
        if not self.has("embed"):
            return x
        x = self._in_place(x)
        return self.shaped(self("embed", x), x.shape, "embed")[:, self.forward_pass.start :]

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if not self.has("rotate"):
            return q, k
        q, k, new = (
            self._in_place(q),
            self._in_place(k),
            (..., slice(self.forward_pass.start, None), slice(None)),
        )
        turned = self("rotate", q, k)
        if not isinstance(turned, tuple | list) or len(turned) != 2:
            raise self.fault("should return the pair (q, k)", "rotate", returning=True)
        return self.shaped(turned[0], q.shape, "rotate")[new], self.shaped(turned[1], k.shape, "rotate")[new]

    def bias(self, length: int) -> Tensor | None:
        if not self.has("bias"):
            return None
        length += (start := self.forward_pass.start)
        found, shape = self("bias", length), (self.config.n_heads, length, length)
        if isinstance(found, Tensor) and found.shape in (shape[1:], (1, *shape[1:]), (1, *shape)):
            found = found.reshape(-1, length, length).expand(shape)
        return self.shaped(found, shape, "bias")[:, start:].to(self._here.device)


def user_positions(config: BaseConfig, *methods: str) -> UserPositions | None:
    """An instance of the user's positions, unless their class has none of these methods."""
    if not (part := config.own("positions")):
        return None
    kind = underlying(site_for(config).code[part.code])
    lacking = isinstance(kind, type) and not any(hasattr(kind, method) for method in methods)
    return None if lacking else UserPositions("positions", config)


class InLayer(UserPart):
    """A part whose `forward` may ask for the recipe's positions. As it is, it maps x to x's shape."""

    def __init__(self, slot: str, config: BaseConfig, **more: Any) -> None:
        super().__init__(slot, config, **more)
        wanted = {"rotate", "bias"} & {*self.asks} - ({"bias"} if slot == "kernel" else set())
        self.positions = user_positions(config, "rotate", "bias") if wanted else None
        if (
            slot in ("mixer", "block")
            and wanted == {"rotate"}
            and self.positions
            and self.positions.has("bias")
        ):
            raise self.fault(f"should ask for `bias` too, which {self.positions.part.name} has,")
        self._rotaries: dict[tuple[int, torch.device], Rotary] = {}

    def _rotate(self, *given: Tensor) -> Any:
        """`rotate(q, k) -> (q, k)`, or `rotate(q) -> q`, on [B, any heads, T, any even width]."""
        if self.positions:
            turned = self.positions.rotate(given[0], given[-1])[: len(given)]
        elif self.config.positions == "rotary" and not self.config.own("positions"):
            turned = tuple(self._rotary(x)(x.contiguous(), self.forward_pass.start) for x in given)
        else:
            turned = given
        return turned if len(turned) > 1 else turned[0]

    def _rotary(self, x: Tensor) -> Rotary:
        if (key := (x.shape[-1], x.device)) not in self._rotaries:
            with torch.inference_mode(False):
                made = Rotary(x.shape[-1], self.config.max_seq_len, self.config.rotary_base)
                self._rotaries[key] = made.to(x.device)
        return self._rotaries[key]

    def offers(self, name: str, mask: Mask, like: Tensor) -> Any:
        if name == "rotate":
            return self._rotate
        if name == "bias":
            return self.positions.bias(like.shape[1]) if self.positions else mask.bias
        return super().offers(name, mask, like)

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        return self.shaped(self.call(x, *more), x.shape)


class UserKernel(InLayer):
    @property
    def takes_bias(self) -> bool:
        return "bias" in self.asks

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:  # type: ignore[override]
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]."""
        earlier = self.forward_pass.start * self.keeps_cache
        hidden = mask.dense(q.shape[-2], earlier + k.shape[-2], q.device)
        # Copies where needed, so that `.view` works on them.
        return self.shaped(
            self.call(q.contiguous(), k.contiguous(), v.contiguous(), hidden, mask=mask), q.shape
        )

    def step(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, state: dict[str, Any]) -> Tensor:
        """The new queries with all the keys and values so far, unless it keeps a state of its own."""
        return self(q, *((k, v) if self.keeps_cache else with_earlier(k, v, state)), mask)


class UserBranch(InLayer):
    """A feed-forward, a block, or anything else that maps a whole sequence [B, T, D] to another."""

    def forward(self, x: Tensor, mask: Mask, cache: Cache | TokenSubset | None = None) -> Tensor:  # type: ignore[override]
        mixes, hides = (
            self.part.slot in ("mixer", "block"),
            mask.padding is not None or mask.custom is not None,
        )
        if mixes and hides and "mask" not in self.asks:
            raise self.fault("cannot hide tokens, since its forward has no `mask` argument,")
        subset, _ = unwrap(cache)
        x, self.forward_pass.mask = subset.spread(x) if subset else x, mask
        output = self.shaped(self.call(x), x.shape)
        return subset.gather(output) if subset else output


class UserAttention(UserBranch):
    """A mixer. The audit knows attention by its class's name."""


class UserPasses(InLayer):
    def forward(self, stack: Any, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:  # type: ignore[override]
        return self.shaped(self.call(partial(stack, mask=mask, cache=cache), x, mask=mask), x.shape)


class UserLoss(UserPart):
    def forward(self, logits: Tensor, targets: Tensor, hidden: Tensor | None) -> Tensor:
        """The plain cross-entropy, with no gradient. `auxiliary_loss` makes it up to the user's."""
        if hidden is None and "hidden" in self.asks:
            raise self.fault("asks for `hidden`, which a whole model of your own does not give,")
        logits, targets = (
            logits.to(torch.promote_types(logits.dtype, torch.float32)),
            targets.long().contiguous(),
        )
        plain = nn.functional.cross_entropy(logits.detach().flatten(0, 1), targets.flatten())
        if isinstance(self.own, nn.CrossEntropyLoss) or underlying(self.own) is nn.functional.cross_entropy:
            logits, targets = logits.flatten(0, 1), targets.flatten()  # these take classes on the second axis
        loss = self.shaped(self.call(logits, targets, hidden=hidden), ())
        if logits.requires_grad and not loss.requires_grad:
            raise self.fault("returns a loss with no gradient", returning=True)
        self.auxiliary_loss = loss - plain + (0 if self.auxiliary_loss is None else self.auxiliary_loss)
        return plain
