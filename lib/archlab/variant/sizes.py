"""Refusing a part that would not be built at the size that it seems to be."""

import re
from collections.abc import Collection
from typing import Any

from archlab.errors import ArchlabError
from archlab.model.slots import SLOTS, name_of, parameters, positional
from archlab.variant.own_parts import option_names
from archlab.variant.recipe import Recipe

# The words from which people make a name for each size, as in `num_heads` or `hidden_dim`.
_COUNT, _WIDTH = "n num nb count", "d dim dims dimension size width n num features channels units"
_WORDS = {
    "d_model": f"{_WIDTH} model embed embd embedding emb hidden in input normalized shape c",
    "n_heads": f"{_COUNT} h head heads nhead nheads attention attn",
    "head_dim": f"{_WIDTH} head headdim h dh k dk",
    "d_ff": f"{_WIDTH} ff dff ffn mlp hidden hid h inner inter intermediate feed forward feedforward",
    "n_layers": f"{_COUNT} layer layers depth blocks hidden",
    "vocab_size": f"{_COUNT} vocab vocabulary v size token tokens classes embeddings",
    "lr": "lr learning rate step size eta alpha",
}


def check_sizes(variant: str, recipe: Recipe, settings: Any, options: Collection[str]) -> None:
    """`options` are the names of those that were given."""
    if len(settings.layers or ()) > settings.n_layers:
        raise ArchlabError(
            f"{variant} lists {len(settings.layers)} layers, more than n_layers={settings.n_layers}, so the "
            "last would be left out; shorten the list, or raise n_layers"
        )
    sizes = settings.model_dump(include={"d_model", "n_heads", "n_layers", "max_seq_len"})
    sizes |= {"d_ff": settings.ff_width, "layer_index": None}
    for slot, part in recipe.filled():
        _check_positions(slot, part)
        chosen = {*options, *getattr(part, "keywords", ())}
        for name, one in option_names(slot, part).items():
            if name not in sizes.keys() - chosen or one.default in (one.empty, None, sizes[name]):
                continue
            if name != "max_seq_len" or one.default < sizes[name]:  # room to spare does no harm
                raise ArchlabError(
                    f"{name_of(part)} would keep its default {name}={one.default!r}, not get the model's; "
                    f"remove the default, or choose a value with options={{{name!r}: ...}}"
                )


def _check_positions(slot: str, part: Any) -> None:
    """An argument that has a default, and not a size's name, is an option in a size's place."""
    for size, one in zip(positional(part, slot), parameters(part), strict=False):
        if one.default is one.empty or size not in _WORDS or not SLOTS[slot].built:
            continue
        words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", one.name)}
        if not words <= {*_WORDS[size].split()}:
            raise ArchlabError(
                f"{name_of(part)} gets {size} as its `{one.name}`, since sizes go by position; if that is an "
                f"option, put it after the sizes or after a `*`, and if it is {size}, remove its default"
            )
