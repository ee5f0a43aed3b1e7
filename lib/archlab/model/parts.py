"""Building a part for a slot, and calling it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model import state as attributes
from archlab.model.base_config import BaseConfig
from archlab.model.blame import PartError, blamed, fault, line_of
from archlab.model.code import load
from archlab.model.forward_pass import Cache, ForwardPass, Mask, TokenSubset, unwrap, with_earlier
from archlab.model.positions import Rotary
from archlab.model.slots import NETWORK_SLOTS, SLOTS, asked, construct, underlying
from archlab.model.start import UsualStart, deal, matrices
from archlab.plugins import provided
from archlab.seeding import seeded

Place = tuple[str, int, int]  # a slot, a layer, and which of that layer's parts in that slot


@dataclass
class Traced:
    """What a throwaway copy of a model showed of the user's parts. Modules are named from the part down."""

    changes_code: bool = False  # building it changes a class or a global
    lazy_inputs: dict[Place, dict[str, tuple[Any, dict[str, Any]]]] = field(default_factory=dict)
    outputs: dict[Place, set[str]] = field(default_factory=dict)  # the output projections
    heads: set[str] = field(default_factory=set)  # of a whole model, the layers that give its logits
    loud: set[Place] = field(default_factory=set)  # branches whose output does not start at 0 all the same


@dataclass(frozen=True)
class Build:
    """Where a part is being built."""

    config: BaseConfig
    code: dict[str, Any]  # the user's classes and functions, loaded once for the whole model
    vocab_size: int = 0
    seed: int = 0
    traced: Traced = field(default_factory=Traced)
    forward_pass: ForwardPass = field(default_factory=ForwardPass)
    built: Counter[tuple[str, int]] = field(default_factory=Counter)
    layer_index: int = 0
    common: Any = None  # what the `common` slot built

    def next_place(self, slot: str) -> Place:
        self.built[slot, self.layer_index] += 1
        return slot, self.layer_index, self.built[slot, self.layer_index] - 1


_build: ContextVar[Build | None] = ContextVar("build", default=None)


def current_build() -> Build | None:
    return _build.get()


def build_for(config: BaseConfig) -> Build:
    """The current one, or a new one for a layer that is built outside any model."""
    return _build.get() or Build(config, load(config.user_parts(*NETWORK_SLOTS)))


@contextmanager
def building(build: Build, **changes: Any) -> Iterator[None]:
    token = _build.set(replace(build, **changes))
    try:
        yield
    finally:
        _build.reset(token)


_ATTRIBUTES = "attributes"  # in a state_dict, only where some have changed since the part was built


class Enclosed(nn.Module):
    """A module that looks after itself, even where a user's part holds it."""


class PartModule(Enclosed):
    """Holds the user's object as `own`. A subclass for each slot fits it into the model."""

    _here: Tensor

    def __init__(self, slot: str, config: BaseConfig, **more: Any) -> None:
        super().__init__()
        build, part = build_for(config), config.own(slot)
        assert part is not None
        self.part, self.config, self.place = part, config, build.next_place(slot)
        self.forward_pass, self.vocab_size = build.forward_pass, build.vocab_size
        self.auxiliary_loss: Tensor | None = None
        self.calls = 0
        self.inert_loss = False  # whether its last call left an auxiliary loss that has no gradient
        self._counted: list[dict[str, Any]] = []  # the places in which its last call left such losses
        self.lost_state = False  # whether the weights last loaded came with state that could not be put back
        self.register_buffer("_here", torch.empty(0), persistent=False)  # it moves with the model
        more |= {"vocab_size": build.vocab_size, "layer_index": build.layer_index, "common": build.common}
        # Its draws leave the rest of the model as its twin's starts.
        with seeded(build.seed, "part", *self.place, libraries=True):
            code = build.code[part.code]
            with building(build, config=config), self.blamed("cannot be built", code, "__init__"):
                with UsualStart() as usual:
                    self.own: Any = construct(code, slot, config, part.options, **more)
                    for name, given in build.traced.lazy_inputs.get(self.place, {}).items():
                        (lazy := self.own.get_submodule(name))._infer_parameters(lazy, *given)
                if SLOTS[slot].built is not None and not isinstance(self.own, nn.Module):
                    raise TypeError(f"it should give an nn.Module, not a {type(self.own).__name__}")
            self._start(usual, build.traced.outputs.get(self.place, set()))
        self.asks = asked(getattr(self.own, "forward", self.own), slot)
        self.keeps_cache = callable(getattr(self.own, "forward_cached", None))
        self._as_built = attributes.Snapshots().of_modules(self.theirs())

    def theirs(self) -> Iterator[tuple[str, nn.Module]]:
        """The modules that the user built, by name, without any other part that lies among them."""
        inner: list[str] = []
        for name, module in self.own.named_modules() if isinstance(self.own, nn.Module) else ():
            if not name.startswith(tuple(inner)):
                if isinstance(module, Enclosed):
                    inner.append(f"{name}." if name else "")
                else:
                    yield name, module

    def _start(self, usual: UsualStart, outputs: set[str]) -> None:
        modules = dict(self.theirs())
        found = matrices(modules.items(), tables=self.part.slot == "model")
        self.kept = {name for name, x in found.items() if not (nn.parameter.is_lazy(x) or usual.untouched(x))}
        ours = {name: x for name, x in found.items() if name not in self.kept and not nn.parameter.is_lazy(x)}
        for name, weight in ours.items():
            nn.init.normal_(weight, std=self.config.init_std)
            if name in outputs and self.config.zero_init:
                nn.init.zeros_(weight)
        self._paired = [name for name in ours if not (name in outputs and self.config.zero_init)]
        for layer in modules.values():
            if isinstance(layer, nn.Linear) and usual.untouched(layer.bias):
                nn.init.zeros_(layer.bias)

    def pair_with_control(self, name: str, seed: int) -> None:
        found = matrices(self.theirs(), tables=True)
        weights = dict.fromkeys(found[key] for key in self._paired)  # a tied weight once
        deal(weights, self.part.slot, name, self.config, self.vocab_size, seed)

    def blamed(self, what: str, code: Any = None, method: str = "forward") -> Any:
        return blamed(self.part.slot, self.part.name, what, code or self.own, method)

    def fault(self, what: str, method: str = "forward", returning: bool = False) -> PartError:
        return fault(self.part.slot, self.part.name, what, line_of(self.own, method, returning))

    def offers(self, name: str, mask: Mask, like: Tensor) -> Any:
        """The value of something that a call may ask for."""
        if name == "mask":
            length = like.shape[1]
            self.forward_pass.dense_mask = mask.dense(length, self.forward_pass.start + length, like.device)
            return self.forward_pass.dense_mask
        return self.forward_pass.shared

    def call(self, *given: Any, mask: Mask | None = None, **named: Any) -> Any:
        """Call the user's object with what it asks for, and gather the auxiliary losses that it leaves."""
        like = next(x for x in given if isinstance(x, Tensor))
        mask, self.calls = mask or self.forward_pass.mask, self.calls + 1
        own, method, asks, more = self.own, "forward", self.asks, {}
        if self.keeps_cache and (cache := self.forward_pass.cache):
            own, method = self.own.forward_cached, "forward_cached"
            asks, more = asked(own, self.part.slot), {"state": cache.slot()}
        wanted = {name: named[name] if name in named else self.offers(name, mask, like) for name in asks}
        with self.gathering_losses(), self.blamed("fails", method=method):
            return own(*given, **wanted, **more)

    @contextmanager
    def gathering_losses(self) -> Iterator[None]:
        """Around a call. A layer that it passes by, such as an expert with no tokens, then has none."""
        while self._counted:
            holder = self._counted.pop()
            holder["auxiliary_loss"] = torch.zeros((), device=self._here.device)
        yield
        losses = []
        for _, module in self.theirs():
            if (loss := getattr(module, "auxiliary_loss", None)) is not None:
                if not isinstance(loss, Tensor | int | float) or torch.as_tensor(loss).numel() != 1:
                    raise self.fault("should leave one number as its auxiliary_loss")
                losses.append(torch.as_tensor(loss, device=self._here.device).reshape(()))
                if not hasattr(type(module), "auxiliary_loss") or "auxiliary_loss" in vars(module):
                    holder = module._buffers if "auxiliary_loss" in module._buffers else vars(module)
                    holder["auxiliary_loss"] = losses[-1].detach()  # for a monitor to read
                    self._counted.append(holder)
        self.inert_loss = self.training and any(not x.requires_grad and bool(x != 0) for x in losses)
        self.auxiliary_loss = torch.stack(losses).sum() if losses else None

    def shaped(self, output: Any, shape: Any, method: str = "forward") -> Tensor:
        if not isinstance(output, Tensor) or output.shape != shape:
            found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise self.fault(f"should return a tensor {list(shape)}, not {found},", method, returning=True)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"auxiliary_loss": None}  # a tensor in a graph cannot be copied

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A tensor that training left in a plain attribute moves with the model."""
        moved, take, device = super()._apply(fn, recurse), attributes.Snapshots().take, self._here.device
        for path, module in self.theirs():
            for name, value in vars(module).items():
                elsewhere = isinstance(value, Tensor) and value.device != device
                if elsewhere and not attributes.same(take(value), self._as_built.get(f"{path}:{name}")):
                    vars(module)[name] = value.to(device)
        return moved

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        now, before = attributes.Snapshots().of_modules(self.theirs()), self._as_built
        kept = {k for k in before if k in now and attributes.same(now[k], before[k])}
        if changed := {k: x for k, x in now.items() if k not in kept or attributes.holds_iterator(x)}:
            destination[prefix + _ATTRIBUTES] = attributes.to_tensor(changed)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        stored = state_dict.pop(prefix + _ATTRIBUTES, None)
        device = self._here.device
        if stored is not None or self.calls:
            changed = {} if stored is None else attributes.from_tensor(stored)
            snapshots = attributes.Snapshots(device=device)
            snapshots.into_modules(self._as_built | changed, self.theirs())
            self.lost_state = snapshots.lossy and stored is not None
        for path, module in self.theirs():  # a buffer may have been filled in, or have grown, during training
            for name, buffer in module._buffers.items():
                found = state_dict.get(".".join(filter(None, [f"{prefix}own", path, name])))
                if found is not None and (buffer is None or buffer.shape != found.shape):
                    module._buffers[name] = torch.empty_like(found, device=device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def user_parts(model: nn.Module) -> list[PartModule]:
    return [module for module in model.modules() if isinstance(module, PartModule)]


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Put the parts' attributes and buffers back afterwards, so that measuring does not change training."""
    modules = [(f"{i}.{name}", x) for i, part in enumerate(user_parts(model)) for name, x in part.theirs()]
    snapshots = attributes.Snapshots()
    before = snapshots.of_modules(modules, buffers=True)
    try:
        yield
    finally:
        snapshots.into_modules(before, modules)


def fill(
    slot: str,
    config: BaseConfig,
    adapter: type[PartModule],
    usual: Callable[[Any], Any] | None = None,
    **more: Any,
) -> Any:
    """The user's part for a slot inside its `adapter`, or else an idea's, or else the `usual` one or None."""
    if config.own(slot):
        return adapter(slot, config)
    for part in provided(slot, config):
        return construct(part, slot, config, **more)
    return usual(config) if usual else None


class UserPositions(PartModule):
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
    kind = underlying(build_for(config).code[part.code])
    lacking = isinstance(kind, type) and not any(hasattr(kind, method) for method in methods)
    return None if lacking else UserPositions("positions", config)


class InLayer(PartModule):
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


class UserLoss(PartModule):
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
