"""An ablation: every value of an option, or every combination of an idea's pieces, as one study."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from archlab.errors import ArchlabError
from archlab.model.slots import name_of
from archlab.runs.job import CorpusLike
from archlab.studies import grids
from archlab.studies.compare import compare
from archlab.studies.entrants import named_by, read_variants
from archlab.studies.study import Study
from archlab.studies.wording import in_words
from archlab.variant import registry
from archlab.variant.built_in import TWINS, VARIANTS
from archlab.variant.protocols import USUAL_PROTOCOL
from archlab.variant.settings import Settings
from archlab.variant.variant import Variant

_MOST_PIECES = 5
Keywords = dict[str, Any]
Cases = dict[str, tuple[Keywords, dict[str, str]]]  # by label: its spec, and what it has of each factor


def _by_values(name: Any, values: Any, shared: Keywords) -> Cases:
    if not isinstance(name, str):
        raise ArchlabError("values are tried on one variant; give its name, not a list")
    variant, grid = registry.look_up(name).with_keywords({}, shared), grids.read_values("grid", values)
    points = [point for point, _ in grids.spread(variant, grid, grids.settings_in(grid, [variant]))]
    if idle := grid.keys() - {key for point in points for key in point}:
        raise ArchlabError(f"{min(idle)} has no effect on {name}, so there is nothing to vary")
    if twice := grid.keys() & shared.keys():
        raise ArchlabError(f"{min(twice)} is varied and is also set; give it once")
    return {
        in_words(point): (
            {"variant": name} | grids.as_keywords(point, variant),
            {key: name_of(x) if callable(x) else str(x) for key, x in point.items()},
        )
        for point in points
    }


def _pieces(variant: Variant, base: str, tuned: bool) -> dict[str, Keywords]:
    """What a variant adds to `base`: each part with its options, its `layers`, and each setting."""
    usual, its = (Settings.read(VARIANTS[name]) for name in (base, variant.base))
    found = {name: {name: x} for name, x in its if x != getattr(usual, name) and name != "diagnostics_every"}
    for name, value in variant.keywords.items():
        others = [x for x in variant.parts if (x.slot if x.layer is None else "layers") != name]
        found[name] = {name: value, "options": variant.without(others).options}
    return {name: x for name, x in found.items() if name != "options" and not (tuned and name == "lr")}


def _together(pieces: Iterable[tuple[str, Keywords]]) -> Keywords:
    joined: Keywords = {"options": {}}
    for name, keywords in pieces:
        if clash := [key for key, x in keywords.items() if key != "options" and joined.get(key, x) != x]:
            raise ArchlabError(f"{name} cannot be combined with the others, since two of them set {clash[0]}")
        joined |= keywords | {"options": {**joined["options"], **keywords.get("options", {})}}
    return joined


def _of_variants(names: Any, tuned: bool) -> dict[str, Keywords]:
    """Each of several variants as one piece."""
    if isinstance(names, Mapping):
        raise ArchlabError("ablate combines variants by name; register each with its settings, and list them")
    variants = [registry.look_up(name) for name in read_variants(names) if name != "baseline"]
    for one, other in itertools.permutations(variants, 2):
        if clash := [
            key for key, x in one.options.items() if other.takes(key) and other.options.get(key) != x
        ]:
            raise ArchlabError(
                f"{one.name} and {other.name} cannot be combined, since both take the option {clash[0]}"
            )
    return {variant.name: _together(_pieces(variant, "baseline", tuned).items()) for variant in variants}


def _stands(spec: Keywords, shared: Keywords) -> bool:
    """Whether a combination can be built, and each of its settings does something."""
    try:
        return not named_by(spec, shared).with_keywords(spec, shared).idle.keys() & spec.keys()
    except ArchlabError:
        return False


def _by_pieces(variants: Any, shared: Keywords, tuned: bool) -> Cases:
    if isinstance(variants, str):
        variant = registry.look_up(variants)
        base = variant.base if variant.keywords else TWINS.get(variant.base, "baseline")
        pieces = _pieces(variant, base, tuned)
    else:
        base, pieces = "baseline", _of_variants(variants, tuned)
    if not 2 <= len(pieces) <= _MOST_PIECES:
        raise ArchlabError(
            f"an ablation combines from 2 to {_MOST_PIECES} pieces, and this has {len(pieces)} "
            f"({', '.join(pieces) or 'none'}); to try the values of an option, give them too"
        )
    subsets = (x for size in range(len(pieces) + 1) for x in itertools.combinations(pieces, size))
    specs = {
        subset: {"variant": base} | _together((name, pieces[name]) for name in subset) for subset in subsets
    }
    return {
        " + ".join(subset) or base: (spec, {name: "on" if name in subset else "off" for name in pieces})
        for subset, spec in specs.items()
        # Some of one variant's settings mean nothing without another, such as a window with no kernel.
        if len(subset) in (0, len(pieces)) or not isinstance(variants, str) or _stands(spec, shared)
    }


def ablate(
    variant: str | Sequence[str],
    values: Mapping[str, Iterable[Any]] | None = None,
    corpus: CorpusLike | None = None,
    **arguments: Any,
) -> Study:
    """Find which value, or which piece, does the work. `arguments` are those of `compare`.

    The study's table has a column for each thing that was varied, and judges each case against the best.

    archlab.ablate("mine", {"window": [4, 16, 64]})  # every value of an option or a setting
    archlab.ablate("mine")  # every combination of the parts and settings that it was registered with
    archlab.ablate(["mine", "other"])  # every combination of these variants
    """
    if "ladder" in arguments:
        raise ArchlabError("an ablation is at one size, so it takes no ladder")
    of_study = inspect.signature(compare).parameters.keys() - {"protocol"}
    shared = {"protocol": USUAL_PROTOCOL} | {name: x for name, x in arguments.items() if name not in of_study}
    if values is None:
        cases = _by_pieces(variant, shared, arguments.get("tune", True))
    else:
        cases = _by_values(variant, values, shared)
    study: Study = compare({label: spec for label, (spec, _) in cases.items()}, corpus, **arguments)
    return replace(study, factors=pd.DataFrame([its for _, its in cases.values()], index=[*cases]))
