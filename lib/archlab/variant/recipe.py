"""A variant before it is given a size: built-in settings, changes to them, and the user's own parts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from archlab.errors import ArchlabError, brief, unknown
from archlab.model.base_config import BY_LAYER
from archlab.model.code import capture
from archlab.model.slots import SLOTS, name_of, underlying
from archlab.variant import own_parts
from archlab.variant.baselines import FOR_MIXERS
from archlab.variant.built_in import VARIANTS
from archlab.variant.edits import refuse_unloaded
from archlab.variant.part_files import part_in_file


def _is_part(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and ".py:" in value)


def _checked(slot: str, given: Any) -> Any:
    part = part_in_file(given) if isinstance(given, str) and ".py:" in given else given
    own_parts.check(slot, part)
    return part


def _read_layers(given: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(given, list | tuple) or not given or not all(isinstance(x, Mapping) for x in given):
        raise ArchlabError(
            f"layers={brief(given)}: should be a list of dicts, such as [{{'mixer': Mine}}, {{}}]"
        )
    known = {*BY_LAYER, *(name for name, slot in SLOTS.items() if slot.by_layer)}
    entries: list[dict[str, Any]] = [{} for _ in given]
    for entry, choices in zip(entries, given, strict=True):
        for name, choice in choices.items():
            if name not in known:
                raise unknown("slot in layers:", name, known)
            named = name not in SLOTS or (
                name in BY_LAYER and isinstance(choice, str) and not _is_part(choice)
            )
            if named and not isinstance(choice, str):
                raise ArchlabError(f"{name} in layers names a built-in choice; yours goes in kernel or mixer")
            entry[name] = choice if named else _checked(name, choice)
        if hasattr(underlying(entry.get("positions")), "embed"):
            raise ArchlabError(
                f"{name_of(entry['positions'])}.embed acts before all layers, not in one of them"
            )
    return tuple(entries)


def recorded_parts(values: Mapping[str, Any]) -> list[Any]:
    """The parts in a run's own settings, which are plain data."""
    parts = values.get("parts")
    return [x for x in parts if isinstance(x, Mapping) and "code" in x] if isinstance(parts, list) else []


@dataclass(frozen=True)
class Recipe:
    base: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Any] = field(default_factory=dict)  # classes and functions, by slot
    layers: Sequence[Mapping[str, Any]] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # each goes to every part that takes it

    @property
    def settings(self) -> dict[str, Any]:
        return VARIANTS[self.base] | dict(self.changes)

    def filled(self) -> Iterator[tuple[str, Any]]:
        """Each slot that has a user's part, and that part."""
        return ((slot, x) for entry in (self.parts, *self.layers) for slot, x in entry.items() if callable(x))

    @property
    def has_idea(self) -> bool:
        """Of the user's own. A task is what an idea is tried on."""
        return bool(self.layers or self.parts.keys() - {"task"})

    def without(self, slots: Collection[str]) -> "Recipe":
        """And without the options that only those parts took."""
        kept = replace(self, parts={k: x for k, x in self.parts.items() if k not in slots}, options={})
        return replace(kept, options={name: x for name, x in self.options.items() if kept.takes(name)})

    def without_idea(self) -> "Recipe":
        return replace(self, layers=()).without(self.parts.keys() - {"task"})

    def arguments(self) -> dict[str, Any]:
        return {k: x for slot, part in self.filled() for k, x in own_parts.option_names(slot, part).items()}

    def takes(self, name: str, settings: Collection[str] = ()) -> bool:
        """Whether `name` is an option of one of the parts."""
        return name in self.options or any(own_parts.takes(*pair, name, settings) for pair in self.filled())

    def displaced_by(self, keywords: Mapping[str, Any]) -> set[str]:
        """The filled slots for which these name a built-in choice, such as `norm="layer"`."""
        named = (
            slot
            for slot in self.parts
            if isinstance(keywords.get(slot), str) and not _is_part(keywords[slot])
        )
        return {slot for slot in named if not self.takes(slot)}

    def _with_part(self, slot: str, given: Any) -> "Recipe":
        part, base, changes = _checked(slot, given), self.base, self.changes
        kept = self.without(("kernel", "mixer") if slot in ("kernel", "mixer") else (slot,))
        if slot in ("mixer", "block") and not own_parts.is_positioned(slot, part) and base != "mixer-twin":
            base, changes = (
                ("mixer-twin", changes) if base == "baseline" else (base, {**FOR_MIXERS, **changes})
            )
        return Recipe(base, changes, {**kept.parts, slot: part}, self.layers, kept.options)

    def taking(
        self, keywords: Mapping[str, Any], settings: Collection[str]
    ) -> tuple["Recipe", dict[str, Any]]:
        """This recipe with the parts and `layers` among the keywords, and the other keywords."""
        made, rest = self, dict(keywords)
        if all(_is_part(rest.get(slot)) for slot in ("kernel", "mixer")):
            raise ArchlabError(
                "a mixer replaces the whole attention layer, so give a kernel or a mixer, not both"
            )
        for slot in (slot for slot in SLOTS if slot in rest):
            # What a part's constructor names is still its option, even if a slot has that name.
            if callable(rest[slot]) or (_is_part(rest[slot]) and not made.takes(slot)):
                made = made._with_part(slot, rest.pop(slot))
        if not recorded_parts(rest) and made.displaced_by(rest):
            made = made.without(made.displaced_by(rest))
        for slot in rest.keys() & SLOTS.keys() - {*settings}:
            if not made.takes(slot) and (given := rest.pop(slot)) is not None:
                own_parts.check(slot, given)
        if rest.get("layers") is not None and not recorded_parts(rest):
            listed = isinstance(rest["layers"], list | tuple) and all(
                isinstance(x, Mapping) for x in rest["layers"]
            )
            if "layers" not in made.arguments() and (listed or not made.takes("layers")):
                made = replace(made, layers=_read_layers(rest.pop("layers")))
        return made, rest

    def recorded(self, options: Mapping[str, Any], settings: Collection[str]) -> dict[str, Any]:
        """The settings that stand for the parts, with their code as it is now."""
        filled, options = list(self.filled()), {**self.options, **options}
        refuse_unloaded(part for _, part in filled)
        codes = dict(
            zip((id(part) for _, part in filled), capture(*(part for _, part in filled)), strict=True)
        )

        places = [(None, self.parts), *enumerate(self.layers)]
        parts = [
            own_parts.record(slot, x, codes[id(x)], options, settings) | {"layer": layer}
            for layer, entry in places
            for slot, x in sorted(entry.items())
            if callable(x)
        ]
        named = [{name: x for name, x in entry.items() if isinstance(x, str)} for entry in self.layers]
        values: dict[str, Any] = {"parts": parts} if parts else {}
        return (
            values | ({"layers": named} if named else {}) | ({"task": "own"} if "task" in self.parts else {})
        )
