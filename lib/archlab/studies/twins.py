"""Twins. A variant's twin is the plain model that follows it in every setting but its idea."""

from collections.abc import Mapping
from typing import Any

from archlab.plugins import ideas
from archlab.studies.lineup import SCALE, Specs, recipe_of, unchecked_settings, variant_of
from archlab.variant import registry
from archlab.variant.built_in import FAMILIES, TWINS, VARIANTS
from archlab.variant.idle import OF_OPTIMIZERS
from archlab.variant.settings import Settings, with_parts

Spec = Mapping[str, Any]


def with_twins(listed: Specs, shared: Spec, tuned: bool = True) -> tuple[Specs, dict[str, str]]:
    """The specs with any missing twins, and the label of each variant's twin."""
    twins, specs = {}, dict(listed)
    for label, spec in listed.items():
        if not (found := _twin(spec, shared)):
            continue
        wanted, name = found
        rate = wanted.pop("lr", None)
        others = {
            o: its for o, its in specs.items() if o != label and variant_of(its, shared) == wanted["variant"]
        }
        alike = [o for o, its in others.items() if _as_trained(its, shared) == _as_trained(wanted, shared)]
        if rate and not tuned:  # then the twin follows that too, unless the user has chosen one for it
            wanted["lr"] = rate
            alike = [
                o
                for o in alike
                if unchecked_settings(specs[o], shared).lr == rate or "lr" in listed.get(o, ())
            ]
        else:
            alike = [o for o in alike if o in listed or "lr" not in specs[o]]
        new = name if name and name not in specs else f"{wanted['variant']} for {label}"
        twins[label] = wanted["variant"] if wanted["variant"] in alike else next(iter(alike), new)
        specs.setdefault(twins[label], wanted)
    return specs, twins


def _twin(spec: Spec, shared: Spec) -> tuple[dict[str, Any], str] | None:
    """The spec of a variant's twin, and its label, unless that would hide how it was changed."""
    variant = variant_of(spec, shared)
    named = registry.recipe(variant)
    recipe, given = with_parts(named, spec)
    options = {
        "layers",
        "parts",
        *(filter(recipe.takes, OF_OPTIMIZERS) if "optimizer" in recipe.parts else ()),
    }
    given = {k: x for k, x in given.items() if k in (*Settings.model_fields, "size") and k not in options}
    task = {"task": recipe.parts["task"]} if "task" in recipe.parts else {}
    task |= {k: x for k, x in {**recipe.options, **spec}.items() if task and recipe.without_idea().takes(k)}
    if named.has_idea and recipe == named:
        twin, follows = registry.twin(variant), given
    elif recipe.has_idea or recipe.base in TWINS:
        registered = {k: x for k, x in recipe.changes.items() if k not in shared}
        twin, follows = recipe.base if recipe.has_idea else TWINS[recipe.base], registered | given | task
    else:
        return None
    if not recipe.has_idea:
        follows = {name: x for name, x in follows.items() if not _is_the_idea(recipe.base, name, x)}
    idle = unchecked_settings({"variant": twin, **follows}, shared).idle()
    follows = {name: x for name, x in follows.items() if name not in idle}
    changed = follows.keys() - {"lr"}
    plain = not (changed if recipe.has_idea else recipe.changes and changed & {*SCALE})
    return {"variant": twin, **follows}, str(twin) if plain else ""


def _is_the_idea(variant: str, setting: str, value: Any) -> bool:
    """Whether a setting belongs to a built-in variant's family, or is one that its recipe changes."""
    family = [idea for idea in ideas().values() if idea.family == FAMILIES[variant]]
    ours = any(setting in idea.settings or value in idea.choices.get(setting, ()) for idea in family)
    return ours or VARIANTS[variant].get(setting) != VARIANTS[TWINS[variant]].get(setting)


def _as_trained(spec: Spec, shared: Spec) -> tuple[Any, ...]:
    recipe, settings = recipe_of(spec, shared)[0], unchecked_settings(spec, shared)
    skipped = {*settings.idle(), "lr"}
    values = {k: repr(None if k in skipped else getattr(settings, k)) for k in Settings.model_fields}
    options = {
        k: repr(x)
        for k, x in {**recipe.options, **spec, **spec.get("options", {})}.items()
        if recipe.takes(k)
    }
    return values, dict(recipe.parts), [*recipe.layers], options
