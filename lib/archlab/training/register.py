"""Adding a variant of one's own."""

from dataclasses import replace
from typing import Any

from torch import nn

from archlab.errors import ArchlabError
from archlab.models.own.layers import named_arguments
from archlab.training.registry import REGISTERED, TWIN, recipe
from archlab.training.settings import settings_of, split_options
from archlab.training.variants import VARIANTS


def register(
    name: str,
    *,
    kernel: type[nn.Module] | None = None,
    mixer: type[nn.Module] | None = None,
    base: str = "baseline",
    **keywords: Any,
) -> None:
    """Name a variant: `base`, with a layer of your own, other settings, or both. A name can be used again.

    A kernel is `Kernel(n_heads, head_dim, **options)(q, k, v, mask) -> [B, H, T, Dh]`, where the mask is
    True for hidden. A mixer replaces all of attention: `Mixer(d_model, n_heads, **options)(x) -> [B, T, D]`.
    Keywords that the class takes are its options, and the rest are settings. See docs/variants.md.
    """
    if not isinstance(name, str) or not name.strip() or ".py:" in name:
        raise ArchlabError(f"register takes a name first, such as 'mine', not {name!r}")
    if name in VARIANTS or name.endswith(TWIN):
        raise ArchlabError(f"{name!r} is kept for a built-in variant or a twin; choose another name")
    if kernel is not None and mixer is not None:
        raise ArchlabError(
            "a mixer replaces the whole attention layer, so give a kernel or a mixer, not both"
        )
    made = recipe(base)
    if kernel is not None or mixer is not None:
        made = made.with_layer("mixer" if kernel is None else "kernel", kernel or mixer)
    # Here, a name that is both an argument of the class and a setting is the argument.
    arguments = named_arguments(made.layer).keys() - {"options"} if made.layer else set()
    declared = {key: keywords.pop(key) for key in sorted(arguments & keywords.keys())}
    changes, options = split_options(name, made, keywords)
    made = replace(made, changes={**made.changes, **changes}, options={**made.options, **declared, **options})
    settings_of(name, made, {})
    REGISTERED[name] = made
