"""Settings that would not do what they seem to. A comparison of one would mislead, so each gets a warning."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from archlab.models.config import ModelConfig
from archlab.models.parts.slots import name_of, parameters, positional, unset_arguments
from archlab.runs.own_parts import option_names
from archlab.runs.recipe import Recipe

OF_OPTIMIZERS = ("momentum", "beta1", "beta2")
_SIZES = ("d_model", "n_heads", "n_layers", "d_ff", "max_seq_len", "layer_index")
# What people call each size. Another name, with a default, is probably an option that stands in its place.
_CALLED = {
    "n_heads": "head|^h$",
    "head_dim": "dim|width|size|^d",
    "d_ff": "ff|hid|inner|inter|dim|width|size|feat",
}
_AROUND_A_MODEL = {*_SIZES, "causal", "init_std", "zero_init", "layer", "parts", "layers"}


def unheeded(
    variant: str, recipe: Recipe, settings: Any, usual: Any, options: Collection[str]
) -> Iterator[str]:
    """`usual` is the settings of the recipe's base, and `options` the names of those that were given."""
    idle = {name: f"with {switch}={getattr(settings, switch)!r}" for name, switch in settings.idle().items()}
    inside = {"optimizer": OF_OPTIMIZERS, "model": ModelConfig.model_fields.keys() - _AROUND_A_MODEL}
    for slot in inside.keys() & recipe.parts.keys():
        if "config" not in positional(part := recipe.parts[slot], slot):
            unasked = {*inside[slot]} - {*unset_arguments(part, slot, options)}
            idle |= dict.fromkeys(sorted(unasked), f"unless {name_of(part)} asks for it, with no default")
    for name, reason in idle.items():
        if getattr(settings, name) != getattr(usual, name):
            yield f"{name} has no effect on {variant} {reason}"
    if len(settings.layers or ()) > settings.n_layers:
        yield f"{variant} lists {len(settings.layers)} layers, more than n_layers={settings.n_layers}"
    sizes = settings.model_dump(include={*_SIZES}) | {"d_ff": settings.ff_width}
    for slot, part in recipe.filled():
        for name, one in option_names(slot, part).items():
            if (
                name in _SIZES
                and name not in options
                and one.default not in (one.empty, None, sizes.get(name))
            ):
                yield f"{name_of(part)} keeps its default {name}={one.default!r}, not the model's"
        for size, one in zip(positional(part, slot), parameters(part), strict=False):
            if type(one.default) in (int, float) and not re.search(_CALLED.get(size, ""), one.name, re.I):
                yield (
                    f"{name_of(part)} gets {size} as its `{one.name}`, since sizes go by position; "
                    "if that is an option, put it after the sizes or after a `*`"
                )
