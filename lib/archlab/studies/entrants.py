"""Who takes part in a comparison: the variants, their twins, each one's points of a grid, and the seeds."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from archlab.data.corpus import DataConfig
from archlab.errors import ArchlabError, unknown, warn
from archlab.models.own.layers import named_arguments
from archlab.studies.tuning import TUNING_SEED
from archlab.training import registry
from archlab.training.settings import Settings

Specs = dict[str, Mapping[str, Any]]
_MAX_SEEDS, _MAX_POINTS = 10_000, 256
# A built-in variant's twin follows it in these, and a ladder climbs them.
SCALE = ("size", "d_model", "n_heads", "n_layers", "d_ff", "max_seq_len", "steps", "batch_size", "grad_accum")
# Scores under two values of these cannot be ranked.
_MEASURE = {*DataConfig.model_fields, "task", "recall_pairs", "sort_items", "causal", "max_seq_len", "seed"}


def read_variants(variants: Any) -> Specs:
    if isinstance(variants, Mapping):
        specs = dict(variants)
    else:
        names = (
            list(variants) if isinstance(variants, Iterable) and not isinstance(variants, str) else [variants]
        )
        specs = {name: {"variant": name} for name in map(str, names)}
        if len(specs) < len(names):
            raise ArchlabError("a variant is listed twice; to repeat one, give labels: {'a': {}, 'b': {}}")
    if not all(isinstance(label, str) and isinstance(spec, Mapping) for label, spec in specs.items()):
        raise ArchlabError("give variants as a list of names, or as {label: {setting: value}}")
    return {
        label: {"variant": label, **spec} if registry.is_variant(label) else spec
        for label, spec in specs.items()
    }


def variant_of(spec: Mapping[str, Any], shared: Mapping[str, Any]) -> Any:
    return spec.get("variant", shared.get("variant", "baseline"))


def warn_of_overridden(specs: Specs, shared: Mapping[str, Any]) -> None:
    """A setting for all beats a registered variant's own, which may be the very thing that it tests."""
    for label, spec in specs.items():
        for name, value in registry.recipe(variant_of(spec, shared)).changes.items():
            if name not in (*spec, "lr") and repr(shared.get(name, value)) != repr(value):
                warn(
                    f"{label} was registered with {name}={value!r}, and this study gives all variants another"
                )


def with_twins(listed: Specs, shared: Mapping[str, Any]) -> tuple[Specs, dict[str, str]]:
    """The specs with any missing twins, and the label of each variant's twin."""
    twins, specs = {}, dict(listed)
    for label, spec in listed.items():
        if not (twin := registry.twin(variant_of(spec, shared))):
            continue
        recipe = registry.recipe(variant_of(spec, shared))
        own = recipe.layer  # then its twin differs by the layer and no more
        follows = (Settings.model_fields.keys() | {"size"}) - {"lr"} if own else SCALE
        registered = {} if own else {name: x for name, x in recipe.changes.items() if name not in shared}
        wanted = {"variant": twin} | {
            name: x for name, x in (registered | dict(spec)).items() if name in follows
        }
        apart = len(wanted) > 1 and bool(own or registered)
        same = [o for o, its in specs.items() if {"variant": variant_of(its, shared), **its} == wanted]
        same += [twin] * (twin in listed and not apart)
        taken = twin in specs or apart
        twins[label] = same[0] if same else f"{twin} for {label}" if taken else twin
        specs.setdefault(twins[label], wanted)
    for label in set(twins.values()):
        # A shared setting of the idea itself, such as n_features, is not the twin's to take or warn of.
        spec, recipe = dict(specs[label]), registry.recipe(variant_of(specs[label], shared))
        idle = _idle(recipe, {**shared, **spec}) & shared.keys()
        usual = Settings.model_construct(**recipe.settings)
        specs[label] = {name: getattr(usual, name) for name in idle} | spec
    return specs, twins


def _idle(recipe: registry.Recipe, given: Mapping[str, Any]) -> set[str]:
    return set(Settings.model_construct(**(recipe.settings | dict(given))).idle())


def read_values(what: str, given: Any) -> dict[str, list[Any]]:
    """A grid or a ladder."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ArchlabError(
            f"{what}={given!r}: should be a dict of names and lists, such as {{'steps': [100, 200]}}"
        )
    lists = {}
    for name, values in given.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise ArchlabError(f"the {what} takes a list of values for {name}, not {values!r}")
        taken = itertools.islice(values, _MAX_POINTS + 1)
        lists[name] = [value.item() if hasattr(value, "item") else value for value in taken]
        if not 0 < len(lists[name]) <= _MAX_POINTS:
            raise ArchlabError(f"the {what} takes from 1 to {_MAX_POINTS} values for {name}")
    return lists


def grid_points(grid: Any, specs: Specs, shared: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """For each variant, the combinations of those of the grid's names that act on it."""
    values = {} if grid is None else read_values("grid", grid)
    if (size := math.prod(map(len, values.values()))) > _MAX_POINTS:
        raise ArchlabError(f"the grid has {size:,} points; the limit is {_MAX_POINTS}")
    recipes = {label: registry.recipe(variant_of(spec, shared)) for label, spec in specs.items()}
    takers: dict[str, list[str]] = {}
    for name in values:
        takers[name] = [label for label in specs if recipes[label].takes(name, Settings.model_fields)]
        if name in shared or any(name in spec for spec in specs.values()):
            raise ArchlabError(f"{name} is in the grid and is also set; give it once")
        if takers[name]:
            continue
        if name not in Settings.model_fields:
            own = (
                key for recipe in recipes.values() if recipe.layer for key in named_arguments(recipe.layer)
            )
            raise unknown("name in the grid:", name, [*Settings.model_fields, *own])
        if name == "lr" or name in _MEASURE:
            reason = "is tuned at every point already" if name == "lr" else "changes what a score means"
            raise ArchlabError(f"{name} {reason}, so it cannot be in the grid")
        for label, spec in specs.items():  # the grid itself may switch the setting on
            if any(name not in _idle(recipes[label], {**shared, **spec, **x}) for x in _combinations(values)):
                takers[name].append(label)
        if not takers[name]:
            raise ArchlabError(f"{name} has no effect on any of the variants, so a grid cannot choose it")
    return {label: _combinations({n: values[n] for n in values if label in takers[n]}) for label in specs}


def _combinations(values: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    points = (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))
    return list({repr(point): point for point in points}.values())


def at_point(spec: Mapping[str, Any], point: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A name that is both an option of the layer and a setting is the option."""
    recipe = registry.recipe(variant_of(spec, shared))
    options = {name: value for name, value in point.items() if recipe.takes(name, Settings.model_fields)}
    rest = {name: value for name, value in point.items() if name not in options}
    return {**spec, **rest} | ({"options": {**spec.get("options", {}), **options}} if options else {})


def read_seeds(seeds: Any) -> list[int]:
    try:
        chosen = [s.__index__() for s in seeds] if isinstance(seeds, Iterable) else range(seeds)
    except (TypeError, AttributeError):
        raise ArchlabError(f"seeds={seeds!r}: should be a count or a list of whole numbers") from None
    if not 2 <= len(chosen) <= _MAX_SEEDS or len(set(chosen)) < len(chosen):
        raise ArchlabError(f"seeds={seeds!r}: a verdict takes from 2 to {_MAX_SEEDS:,} different seeds")
    if not all(0 <= seed < TUNING_SEED for seed in chosen):
        raise ArchlabError(f"seeds must be from 0 to {TUNING_SEED - 1:,}; the rest tune and confirm")
    return list(chosen)
