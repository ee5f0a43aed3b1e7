"""A grid of options and settings to tune, and each variant's points of it."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from archlab.data.corpus import DataConfig
from archlab.errors import ArchlabError, unknown
from archlab.model.slots import SLOTS
from archlab.studies.lineup import (
    MAX_POINTS,
    SCALE,
    Specs,
    as_setting,
    idle_in,
    read_values,
    recipe_of,
    refuse_idle_in_all,
)
from archlab.variant.settings import Settings

# Scores under two values of these cannot be ranked.
_MEASURE = {*DataConfig.model_fields, "task", "recall_pairs", "sort_items", "causal", "max_seq_len", "seed"}


def grid_points(grid: Any, specs: Specs, shared: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """For each variant, the combinations of those of the grid's names that act on it.

    A name is an option for a variant whose part takes it, and for the others, the setting of that name.
    """
    values = {} if grid is None else read_values("grid", grid)
    if (size := math.prod(map(len, values.values()))) > MAX_POINTS:
        raise ArchlabError(f"the grid has {size:,} points; the limit is {MAX_POINTS}")
    recipes = {label: recipe_of(spec, shared)[0] for label, spec in specs.items()}
    takers: dict[str, list[str]] = {}
    for name in values:
        takers[name] = [label for label in specs if recipes[label].takes(name, Settings.model_fields)]
        if name in shared or any(name in spec for spec in specs.values()):
            raise ArchlabError(f"{name} is in the grid and is also set; give it once")
        if takers[name] and not _could_be_the_setting(name, values[name]):
            continue
        if name not in (*Settings.model_fields, *SLOTS):
            own = (key for recipe in recipes.values() for key in recipe.arguments())
            raise unknown("name in the grid:", name, [*Settings.model_fields, *own])
        if name == "lr" or name in _MEASURE:
            reason = "is tuned at every point already" if name == "lr" else "changes what a score means"
            raise ArchlabError(f"{name} {reason}, so it cannot be in the grid")
        takers[name] = [*specs]
    points = {}
    for label, spec in specs.items():
        every = _combinations({name: its for name, its in values.items() if label in takers[name]})
        refuse_idle_in_all([_placed(spec, point, shared) for point in every], shared, spec)
        points[label] = _distinct(_acting(spec, point, shared) for point in every)
    for name in values:
        if not any(name in point for its in points.values() for point in its):
            raise ArchlabError(f"{name} has no effect on any of the variants, so a grid cannot choose it")
    return points


def _acting(spec: Mapping[str, Any], point: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A point without the names that do nothing there. One name of the grid may switch another on."""
    idle = idle_in(_placed(spec, point, shared), shared, point)
    options = recipe_of(spec, shared)[0].takes
    return {name: x for name, x in point.items() if name not in idle or options(name, Settings.model_fields)}


def _could_be_the_setting(option: str, values: list[Any]) -> bool:
    """A part's `steps` or `norm` may mean something else, which must not resize or break the others."""
    if option not in Settings.model_fields or option in (*SCALE, *_MEASURE, "lr", "layers", "parts"):
        return False
    try:
        for value in values:
            Settings.check_names({option: value})
            as_setting(option, value)
    except (ArchlabError, ValidationError):
        return False
    return True


def _combinations(values: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def _distinct(points: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({repr(point): point for point in points}.values())


def at_point(spec: Mapping[str, Any], point: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A variant's spec at a point, without any setting of its own that is idle just there."""
    placed = _placed(spec, point, shared)
    idle = idle_in(placed, shared, spec) if point else ()
    return {name: value for name, value in placed.items() if name not in idle}


def _placed(spec: Mapping[str, Any], point: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A name that is both an option of the part and a setting is the option."""
    recipe = recipe_of(spec, shared)[0]
    options = {name: value for name, value in point.items() if recipe.takes(name, Settings.model_fields)}
    rest = {name: value for name, value in point.items() if name not in options}
    return {**spec, **rest} | ({"options": {**spec.get("options", {}), **options}} if options else {})
