"""What a variant's name stands for: a built-in one, one that was registered, or something in a file."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from archlab.errors import ArchlabError, unknown
from archlab.model.code import capture
from archlab.model.slots import SLOTS
from archlab.plugins import find, ideas
from archlab.variant.built_in import TWINS, VARIANTS
from archlab.variant.edits import refuse_outdated
from archlab.variant.own_parts import guess_slot
from archlab.variant.part_files import module_in_file, part_in_file
from archlab.variant.recipe import Recipe

TWIN = "-twin"
REGISTERED: dict[str, Recipe] = {}
GALLERY = {name: folder for folder, idea in ideas().items() for name in idea.gallery}


def names() -> list[str]:
    return [*dict.fromkeys([*VARIANTS, *GALLERY, *REGISTERED])]


@cache
def _from_gallery(name: str) -> Recipe:
    folder = GALLERY[name]
    given = ideas()[folder].gallery[name]
    parts = {slot: find(folder, x) for slot, x in given.items() if isinstance(x, str) and ":" in x}
    made, changes = Recipe("baseline").taking(given | parts, given.keys() - parts.keys())
    return replace(made, changes=changes)


def registered_rate(name: str) -> float | None:
    """The `lr` that a user gave their variant. One in the gallery only says that its best is far off."""
    return None if name in GALLERY.keys() - REGISTERED.keys() else recipe(name).changes.get("lr")


def is_variant(name: str) -> bool:
    own = REGISTERED.get(name.removesuffix(TWIN))
    return name in names() or ".py:" in name or bool(own and own.has_idea)


def recipe(name: Any) -> Recipe:
    if not isinstance(name, str) or not is_variant(name):
        if str(name).endswith(".py"):
            raise ArchlabError(f"name a class in that file too, as in {name}:MyKernel")
        raise unknown("variant", name, names())
    if name in names():
        if name in REGISTERED:
            refuse_outdated(name, REGISTERED)
        return REGISTERED.get(name) or (_from_gallery(name) if name in GALLERY else Recipe(name))
    return recipe(name.removesuffix(TWIN)).without_idea() if name.endswith(TWIN) else _in_file(name)


def _registered_as(file: str, name: str) -> Recipe | None:
    """By a file as it runs. It keeps its own list, since another file may use the same names."""
    before, module = dict(REGISTERED), module_in_file(file)
    new = {key: found for key, found in REGISTERED.items() if before.get(key) is not found}
    own: dict[str, Recipe] = vars(module).setdefault("__registered__", new)
    return None if isinstance(vars(module).get(name), type) else own.get(name)


def _in_file(reference: str) -> Recipe:
    """`SLOT=FILE.py:Name`, a name that the file registers, or a part whose signature shows its slot."""
    slot, _, rest = reference.partition("=")
    if (slot := slot.replace("-", "_")) in SLOTS:
        return Recipe("baseline").taking({slot: rest}, ())[0]
    file, _, name = reference.rpartition(":")
    if registered := _registered_as(file, name):
        return registered
    slot, sure = guess_slot(part := part_in_file(reference, REGISTERED))
    if not slot:
        raise ArchlabError(
            f"{reference} has neither a kernel's forward(self, q, k, v, mask) nor another slot's signs; "
            f"say which slot it fills, as in norm={reference}"
        )
    if not sure:
        raise ArchlabError(f"{name} may be a mixer or a block; write its slot first, as in mixer={reference}")
    return Recipe("baseline").taking({slot: part}, ())[0]


def parts_in_file(reference: str) -> list[Any]:
    """The part that `FILE.py:Name` names, or all those of a variant that the file registers."""
    file, _, name = re.sub(f"^({'|'.join(SLOTS)})=", "", reference).rpartition(":")
    found = _registered_as(file, name)
    return [part for _, part in found.filled()] if found else [part_in_file(f"{file}:{name}")]


def twin(name: Any) -> str | None:
    """The plain model that differs from a variant only by its idea."""
    found = recipe(name)
    if not found.has_idea:
        return TWINS.get(found.base)
    return found.base if found.without_idea() == Recipe(found.base) else name + TWIN


def capture_all() -> None:
    """Note each registered part as it is now, since a stored run may be waiting for that code."""
    for found in (*map(_from_gallery, GALLERY), *REGISTERED.values()):
        with suppress(ArchlabError):
            capture(*(part for _, part in found.filled()))
