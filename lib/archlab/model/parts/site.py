"""What the parts of one model share: while it is being built, and during each pass through it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from archlab.model.attention.masks import Mask
from archlab.model.base_config import BaseConfig
from archlab.model.cache import Cache
from archlab.model.parts.code import load
from archlab.model.parts.slots import NETWORK_SLOTS

Place = tuple[str, int, int]  # a slot, a layer, and which of that layer's parts in that slot


class ForwardPass:
    """The pass that is under way. A copy of a model starts with an empty one."""

    def __init__(self) -> None:
        self.begin(Mask(causal=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardPass, ()

    @property
    def start(self) -> int:
        """How many tokens came before those of this pass."""
        return self.cache.length if self.cache else 0

    def begin(self, mask: Mask, cache: Cache | None = None) -> None:
        self.mask, self.cache = mask, cache
        self.dense_mask: Tensor | None = None  # the same, as it was last handed to a part
        self.shared: dict[Any, Any] = {}

    def end(self, length: int) -> None:
        if self.cache:
            self.cache.advance(length)
        self.cache = None


@dataclass
class Survey:
    """What a throwaway copy of a model showed of the user's parts. Modules are named from the part down."""

    changes_code: bool = False  # building it changes a class or a global
    lazy_inputs: dict[Place, dict[str, tuple[Any, dict[str, Any]]]] = field(default_factory=dict)
    outputs: dict[Place, set[str]] = field(default_factory=dict)  # the output projections
    heads: set[str] = field(default_factory=set)  # of a whole model, the layers that give its logits
    loud: set[Place] = field(default_factory=set)  # branches whose output does not start at 0 all the same


@dataclass(frozen=True)
class Site:
    """Where a part is being built."""

    config: BaseConfig
    code: dict[str, Any]  # the user's classes and functions, loaded once for the whole model
    vocab_size: int = 0
    seed: int = 0
    survey: Survey = field(default_factory=Survey)
    forward_pass: ForwardPass = field(default_factory=ForwardPass)
    built: Counter[tuple[str, int]] = field(default_factory=Counter)
    layer_index: int = 0
    common: Any = None  # what the `common` slot built

    def next_place(self, slot: str) -> Place:
        self.built[slot, self.layer_index] += 1
        return slot, self.layer_index, self.built[slot, self.layer_index] - 1


_site: ContextVar[Site | None] = ContextVar("site", default=None)


def current_site() -> Site | None:
    return _site.get()


def site_for(config: BaseConfig) -> Site:
    """The current one, or a new one for a layer that is built outside any model."""
    return _site.get() or Site(config, load(config.user_parts(*NETWORK_SLOTS)))


@contextmanager
def building(site: Site, **changes: Any) -> Iterator[None]:
    token = _site.set(replace(site, **changes))
    try:
        yield
    finally:
        _site.reset(token)
