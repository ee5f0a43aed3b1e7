"""What a variant's name stands for: a built-in one, one that was registered, or a class in a file."""

import difflib
import inspect
import json
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from archlab.errors import ArchlabError, unknown, warn
from archlab.models.config import ModelConfig
from archlab.models.own.code import capture
from archlab.models.own.fingerprint import Fingerprint
from archlab.models.own.layers import named_arguments, unset_arguments
from archlab.training.layer_files import class_in_file
from archlab.training.variants import FOR_MIXERS, TWINS, VARIANTS

TWIN = "-twin"
_CALLS = {
    "kernel": ("(n_heads, head_dim)", "q, k, v, mask"),
    "mixer": ("(d_model, n_heads)", "x"),
}


@dataclass(frozen=True)
class Recipe:
    """A built-in variant, changes to its settings, and perhaps a user's layer with its options."""

    base: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    kind: str = ""  # kernel or mixer
    layer: type | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return VARIANTS[self.base] | dict(self.changes)

    def with_layer(self, kind: str, layer: Any) -> "Recipe":
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            what = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
            raise ArchlabError(f"{kind}= takes a subclass of nn.Module (the class, not called), not {what}")
        built, called = _CALLS[kind]
        if not _takes(layer.forward, 1 + len(called.split()), "mask" * (kind == "mixer")):
            raise ArchlabError(f"a {kind} has forward(self, {called}), and {layer.__name__} does not")
        try:
            inspect.signature(layer).bind_partial(1, 1)
        except TypeError:
            raise ArchlabError(
                f"a {kind} is built as {layer.__name__}{built}; give it that __init__"
            ) from None
        base = "mixer-twin" if (kind, self.base) == ("mixer", "baseline") else self.base
        needed = FOR_MIXERS if kind == "mixer" and base != "mixer-twin" else {}
        return Recipe(base, {**needed, **self.changes}, kind, layer)

    def takes(self, name: str, settings: Collection[str]) -> bool:
        """Whether `name` is an option of the layer. One with `**options` takes no setting, even misspelt."""
        arguments = named_arguments(self.layer).values() if self.layer else ()
        if name in self.options or any(one.name == name and one.kind != one.VAR_KEYWORD for one in arguments):
            return True
        any_name = any(one.kind == one.VAR_KEYWORD for one in arguments)
        return any_name and not difflib.get_close_matches(name, [*settings, "size"], cutoff=0.8)

    def describe(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The `layer` setting, of the code as it is now."""
        assert self.layer is not None
        options, name = {**self.options, **options}, self.layer.__name__
        for key, argument in named_arguments(self.layer).items():
            if key in options and repr(options[key]) == repr(argument.default):
                del options[key]  # the same run as if it were not given
        for key in unset_arguments(self.layer, options):
            if key not in (*ModelConfig.model_fields, "head_dim"):
                hint = "; torch's own generator is seeded for each run" * (key == "seed")
                raise ArchlabError(f"{name} needs its option {key}; give it a value or a default{hint}")
        for key, value in options.items():
            try:
                options[key] = json.loads(json.dumps(value, allow_nan=False, default=lambda x: x.item()))
            except (ValueError, TypeError, AttributeError, RuntimeError):
                raise ArchlabError(
                    f"the option {key} is stored with each run, so it should be a finite number, text, a "
                    f"switch or a list of them, not a {type(value).__name__}; anything else can be a default"
                ) from None
        masked = self.kind == "mixer" and "mask" in inspect.signature(self.layer.forward).parameters  # type: ignore[attr-defined]
        code = capture(self.layer).fingerprint
        return {"kind": self.kind, "name": name, "code": code, "options": options, "masked": masked}


def _takes(function: Any, count: int, optional: str) -> bool:
    signature = inspect.signature(function)
    try:
        signature.bind(*range(count), **{name: None for name in signature.parameters if name == optional})
    except TypeError:
        return False
    return function is not nn.Module.forward


REGISTERED: dict[str, Recipe] = {}


def names() -> list[str]:
    return [*VARIANTS, *REGISTERED]


def is_variant(name: str) -> bool:
    own = REGISTERED.get(name.removesuffix(TWIN))
    return name in names() or ".py:" in name or bool(own and own.layer)


def recipe(name: Any) -> Recipe:
    if not isinstance(name, str) or not is_variant(name):
        if str(name).endswith(".py"):
            raise ArchlabError(f"name a class in that file too, as in {name}:MyKernel")
        raise unknown("variant", name, names())
    if name in names():
        _warn_if_redefined(name)
        return REGISTERED.get(name) or Recipe(name)
    if name.endswith(TWIN):
        return replace(recipe(name.removesuffix(TWIN)), kind="", layer=None, options={})
    layer = class_in_file(name)
    kind = "kernel" if _takes(getattr(layer, "forward", print), 5, "") else "mixer"
    if kind == "mixer" and not _takes(getattr(layer, "forward", print), 2, "mask"):
        raise ArchlabError(
            f"{name} has neither a kernel's forward(self, q, k, v, mask) nor a mixer's (self, x)"
        )
    return Recipe("baseline").with_layer(kind, layer)


def _warn_if_redefined(name: str) -> None:
    old = REGISTERED[name].layer if name in REGISTERED else None
    new = getattr(sys.modules.get(old.__module__), old.__qualname__, old) if old else None
    if old and isinstance(new, type) and all(new is not found.layer for found in REGISTERED.values()):
        with suppress(ArchlabError):
            if Fingerprint(new).digest != Fingerprint(old).digest:
                warn(
                    f"{old.__name__} was edited after {name!r} was registered; register it again to use that"
                )


def twin(name: Any) -> str | None:
    """The plain model that differs from a variant only by its idea."""
    found = recipe(name)
    if found.layer is None:
        return TWINS.get(found.base)
    return name + TWIN if found.changes else found.base


def capture_all() -> None:
    """Note each registered class as it is now, since a stored run may be waiting for that code."""
    for found in REGISTERED.values():
        if found.layer:
            with suppress(ArchlabError):
                capture(found.layer)
