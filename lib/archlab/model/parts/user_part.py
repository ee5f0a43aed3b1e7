"""A user's part inside a model: built by its slot's rule, checked on each call, and saved whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archlab.model.attention.masks import Mask
from archlab.model.base_config import BaseConfig
from archlab.model.parts import attributes
from archlab.model.parts.blame import PartError, blamed, fault, line_of
from archlab.model.parts.site import building, site_for
from archlab.model.parts.slots import SLOTS, asked, construct
from archlab.model.parts.start import UsualStart, deal, matrices
from archlab.seeding import seeded

_ATTRIBUTES = "attributes"  # in a state_dict, only where some have changed since the part was built


class Enclosed(nn.Module):
    """A module that looks after itself, even where a user's part holds it."""


class UserPart(Enclosed):
    """Holds the user's object as `own`. A subclass for each slot fits it into the model."""

    _here: Tensor

    def __init__(self, slot: str, config: BaseConfig, **more: Any) -> None:
        super().__init__()
        site, part = site_for(config), config.own(slot)
        assert part is not None
        self.part, self.config, self.place = part, config, site.next_place(slot)
        self.forward_pass, self.vocab_size = site.forward_pass, site.vocab_size
        self.auxiliary_loss: Tensor | None = None
        self.calls = 0
        self.inert_loss = False  # whether its last call left an auxiliary loss that has no gradient
        self._counted: list[dict[str, Any]] = []  # the places in which its last call left such losses
        self.lost_state = False  # whether the weights last loaded came with state that could not be put back
        self.register_buffer("_here", torch.empty(0), persistent=False)  # it moves with the model
        more |= {"vocab_size": site.vocab_size, "layer_index": site.layer_index, "common": site.common}
        # Its draws leave the rest of the model as its twin's starts.
        with seeded(site.seed, "part", *self.place, libraries=True):
            code = site.code[part.code]
            with building(site, config=config), self.blamed("cannot be built", code, "__init__"):
                with UsualStart() as usual:
                    self.own: Any = construct(code, slot, config, part.options, **more)
                    for name, given in site.survey.lazy_inputs.get(self.place, {}).items():
                        (lazy := self.own.get_submodule(name))._infer_parameters(lazy, *given)
                if SLOTS[slot].built is not None and not isinstance(self.own, nn.Module):
                    raise TypeError(f"it should give an nn.Module, not a {type(self.own).__name__}")
            self._start(usual, site.survey.outputs.get(self.place, set()))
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


def user_parts(model: nn.Module) -> list[UserPart]:
    return [module for module in model.modules() if isinstance(module, UserPart)]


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
