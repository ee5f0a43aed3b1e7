"""Who takes part in a comparison: the variants as they were asked for."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from archlab.errors import ArchlabError, brief
from archlab.model.slots import name_of
from archlab.variant import protocols, registry
from archlab.variant.built_in import SIZES
from archlab.variant.idle import MAY_BE_IDLE, idle_among, refuse_idle
from archlab.variant.recipe import Recipe
from archlab.variant.settings import Settings, settings_of, with_parts

Specs = dict[str, Mapping[str, Any]]
MAX_POINTS, _MOST_LISTED = 256, 100_000
# What a ladder can climb.
SCALE = ("size", "d_model", "n_heads", "n_layers", "d_ff", "max_seq_len", "steps", "batch_size", "grad_accum")


def listed(given: Iterable[Any]) -> list[Any]:
    """Of variants or runs, which may be a generator that never ends."""
    if len(found := [*itertools.islice(given, _MOST_LISTED + 1)]) > _MOST_LISTED:
        raise ArchlabError(f"a study or a sweep takes at most {_MOST_LISTED:,} variants or runs")
    return found


def read_variants(variants: Any) -> Specs:
    if isinstance(variants, Mapping):
        specs = dict(variants)
    else:
        names = listed(
            variants if isinstance(variants, Iterable) and not isinstance(variants, str) else [variants]
        )
        specs = {name: {"variant": name} for name in (x if isinstance(x, str) else brief(x) for x in names)}
        if len(specs) < len(names):
            raise ArchlabError("a variant is listed twice; to repeat one, give labels: {'a': {}, 'b': {}}")
    if not all(isinstance(label, str) and isinstance(spec, Mapping) for label, spec in specs.items()):
        raise ArchlabError("give variants as a list of names, or as {label: {setting: value}}")
    if broken := [label for label in specs if re.search("[\ud800-\udfff]", label)]:
        raise ArchlabError(f"the label {broken[0]!r} holds bytes that are no text; choose another")
    return {
        label: {"variant": label, **spec} if registry.is_variant(label) else spec
        for label, spec in specs.items()
    }


def variant_of(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> Any:
    return spec.get("variant", shared.get("variant", "baseline"))


def _offered(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A study's `optimizer="adamw"` is for the variants that have no optimizer of their own, and so on."""
    own = registry.recipe(variant_of(spec, shared)).displaced_by(shared) - {"task"}
    return {name: value for name, value in shared.items() if name not in own}


def shared_with(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a study's settings that are for this variant, which leaves out any that it has no use for."""
    idle = idle_in(spec, shared, shared)
    return {name: value for name, value in _offered(spec, shared).items() if name not in idle}


def recipe_of(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """A variant's recipe, with any parts that the study gives it, and its other keywords."""
    given = {name: x for name, x in {**_offered(spec, shared), **spec}.items() if name != "variant"}
    return with_parts(registry.recipe(variant_of(spec, shared)), given)


def _read(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> tuple[Recipe, Settings]:
    """Without the options that are for other variants."""
    recipe, given = recipe_of(spec, shared)
    options = given.pop("options", None)
    known = (*Settings.model_fields, "size", "protocol")
    given = {name: x for name, x in given.items() if name in known or recipe.takes(name, known)}
    if isinstance(options, Mapping):
        given["options"] = {name: x for name, x in options.items() if recipe.takes(name)}
    return recipe, settings_of(variant_of(spec, shared), recipe, given)


def idle_in(spec: Mapping[str, Any], shared: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """Which of the `given` settings do nothing in a variant. `read_jobs` reports any other fault."""
    with suppress(ArchlabError):
        if (names := MAY_BE_IDLE & given.keys()) and (names := names & recipe_of(spec, shared)[1].keys()):
            return {*idle_among(names, *_read(spec, shared))}
    return set()


def refuse_idle_in_all(
    specs: Sequence[Mapping[str, Any]], shared: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Settings that are `given` to several variants, or to several points of a grid, must act on one."""
    for spec in specs:
        given = {name: given[name] for name in idle_in(spec, shared, given)}
    for spec in specs if given else ():
        refuse_idle(variant_of(spec, shared), given, *_read(spec, shared))


def as_setting(name: str, value: Any) -> Any:
    """A value in its setting's own type. The shell gives every one as text."""
    return TypeAdapter(Settings.model_fields[name].rebuild_annotation()).validate_python(value)


def unchecked_settings(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> Settings:
    """What a variant would be trained with, but for its parts. `read_jobs` reports any fault in them."""
    recipe, given = recipe_of(spec, shared)
    values: Any = dict(SIZES.get(str(given.get("size")), {}))
    for name in given.keys() & Settings.model_fields.keys():
        with suppress(ValidationError):
            values[name] = as_setting(name, given[name])
    values = protocols.under(None if recipe.takes("protocol") else given.get("protocol"), recipe, values)
    layers = [{name: x for name, x in entry.items() if isinstance(x, str)} for entry in recipe.layers]
    return Settings.model_construct(**values | {"layers": layers or None})


def refuse_overridden(specs: Specs, shared: Mapping[str, Any]) -> None:
    """A setting for all beats a registered variant's own, which may be the very thing that it tests."""
    shared = SIZES.get(str(shared.get("size")), {}) | dict(shared)
    for label, spec in specs.items():
        recipe = registry.recipe(variant_of(spec, shared))
        own = {**recipe.changes, **recipe.parts} | ({"layers": [*recipe.layers]} if recipe.layers else {})
        for name, value in own.items():
            given = shared.get(name, value)
            if name not in spec and repr(given) != repr(value) and (callable(given) or not callable(value)):
                words = name_of(value) if callable(value) else "others" if name == "layers" else repr(value)
                raise ArchlabError(
                    f"{label} was registered with {name}={words}, and this study gives all variants another; "
                    f"register it without, or set {name} for each variant, as in {{label: {{{name!r}: ...}}}}"
                )


def read_values(what: str, given: Any) -> dict[str, list[Any]]:
    """A grid or a ladder."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ArchlabError(
            f"{what}={brief(given)}: should be a dict of names and lists, such as {{'steps': [100, 200]}}"
        )
    lists = {}
    for name, values in given.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise ArchlabError(f"the {what} takes a list of values for {name}, not {brief(values)}")
        taken = itertools.islice(values, MAX_POINTS + 1)
        lists[name] = [value.item() if hasattr(value, "item") else value for value in taken]
        if not 0 < len(lists[name]) <= MAX_POINTS:
            raise ArchlabError(f"the {what} takes from 1 to {MAX_POINTS} values for {name}")
    return lists
