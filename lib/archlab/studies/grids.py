"""A grid of options and settings, and each variant's points of it."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from archlab.data.corpus import DataConfig
from archlab.errors import ArchlabError, brief, unknown
from archlab.model.slots import SLOTS, name_of
from archlab.variant.settings import Settings
from archlab.variant.variant import Variant

Grid = Mapping[str, list[Any]]
Point = dict[str, Any]
MAX_POINTS = 256
# What a ladder can climb.
SCALE = ("size", "d_model", "n_heads", "n_layers", "d_ff", "max_seq_len", "steps", "batch_size", "grad_accum")
# Scores under two values of these cannot be ranked.
_MEASURE = {*DataConfig.model_fields, "task", "recall_pairs", "sort_items", "causal", "max_seq_len", "seed"}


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
        shown = {repr(x): name_of(x) for x in lists[name] if callable(x)}.values()
        if len({*shown}) < len(shown):
            raise ArchlabError(
                f"two parts for {name} in the {what} have one name, so no table could tell them apart; "
                "name each, or vary an option of one part"
            )
    return lists


def settings_in(grid: Grid, variants: Sequence[Variant]) -> set[str]:
    """The names that are settings, and so are for every variant. The others are only some parts' options."""
    if (size := math.prod(map(len, grid.values()))) > MAX_POINTS:
        raise ArchlabError(f"the grid has {size:,} points; the limit is {MAX_POINTS}")
    found = set()
    for name, values in grid.items():
        is_option = any(variant.takes(name, flat=True) for variant in variants)
        if is_option and not _could_be_the_setting(name, values):
            continue
        if name not in (*Settings.model_fields, *SLOTS):
            options = (option for variant in variants for option in variant.arguments)
            raise unknown("name in the grid:", name, [*Settings.model_fields, *options])
        if name == "lr" or name in _MEASURE:
            reason = "is tuned at every point already" if name == "lr" else "changes what a score means"
            raise ArchlabError(f"{name} {reason}, so it cannot be in the grid")
        found.add(name)
    return found


def _could_be_the_setting(option: str, values: list[Any]) -> bool:
    """A part's `steps` or `norm` may mean something else, which must not resize or break the others."""
    if option not in Settings.model_fields or option in (*SCALE, *_MEASURE, "lr", "layers", "parts"):
        return False
    try:
        for value in values:
            Settings.check_names({option: value})
            TypeAdapter(Settings.model_fields[option].rebuild_annotation()).validate_python(value)
    except (ArchlabError, ValidationError):
        return False
    return True


def as_keywords(point: Point, variant: Variant) -> dict[str, Any]:
    """A name that is both an option of the variant's part and a setting is the option."""
    options = {name: value for name, value in point.items() if variant.takes(name, flat=True)}
    settings = {name: value for name, value in point.items() if name not in options}
    return settings | ({"options": options} if options else {})


def spread(variant: Variant, grid: Grid, settings: set[str]) -> list[tuple[Point, Variant]]:
    """The variant at each distinct point. A point has only the names that act on the variant there."""
    names = [name for name in grid if name in settings or variant.takes(name, flat=True)]
    found: dict[str, tuple[Point, Variant]] = {}
    for values in itertools.product(*(grid[name] for name in names)):
        keywords = as_keywords(point := dict(zip(names, values, strict=True)), variant)
        placed = variant.with_keywords(keywords) if keywords else variant
        acting = {name: x for name, x in point.items() if name not in keywords.keys() & placed.idle.keys()}
        found.setdefault(repr(acting), (acting, placed))
    return [*found.values()]
