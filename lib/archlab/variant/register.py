"""Adding a variant of one's own."""

from dataclasses import replace
from typing import Any

from archlab.errors import ArchlabError
from archlab.variant.built_in import VARIANTS
from archlab.variant.edits import HELD, reached
from archlab.variant.idle import refuse_idle
from archlab.variant.own_parts import option_names
from archlab.variant.registry import REGISTERED, TWIN, recipe
from archlab.variant.settings import Settings, settings_of, split_options, with_parts


def register(name: str, *, base: str = "baseline", **keywords: Any) -> None:
    """Name a variant: `base`, with parts of your own, other settings, or both. A name can be used again.

        archlab.register("swiglu", feed_forward=SwiGLU)
        archlab.register("hybrid", layers=[{"mixer": DeltaNet}] * 3 + [{}])

    The slots are kernel, mixer, feed_forward, activation, norm, positions, block, model, optimizer, loss and
    task. Keywords that a part takes are its options, and the rest are settings. See docs/your-own-idea.md.
    """
    if not isinstance(name, str) or not name.strip() or ".py:" in name:
        raise ArchlabError(f"register takes a name first, such as 'mine', not {name!r}")
    if name in VARIANTS or name.endswith(TWIN):
        raise ArchlabError(f"{name!r} is kept for a built-in variant or a twin; choose another name")
    keywords = {key: x for key, x in keywords.items() if x is not None or key not in ("kernel", "mixer")}
    made, keywords = with_parts(recipe(base), keywords)
    # Here, a name that is both a part's argument and a setting is the argument, if it is optional.
    arguments = {
        key
        for slot, part in made.filled()
        for key, one in option_names(slot, part).items()
        if slot in ("kernel", "mixer") or one.default is not one.empty or key not in Settings.model_fields
    }
    declared = {key: keywords.pop(key) for key in sorted(arguments & keywords.keys() - {"options"})}
    changes, options = split_options(name, made, keywords)
    whole = replace(
        made, changes={**made.changes, **changes}, options={**made.options, **declared, **options}
    )
    refuse_idle(name, changes, made, settings_of(name, whole, {}))
    REGISTERED.pop(name, None)  # so that the last one is the latest
    REGISTERED[name] = whole
    HELD[name] += reached(whole)
