"""Refusing to train code that the user has since edited, in a cell or in a file."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from archlab.errors import ArchlabError
from archlab.models.parts.bytecode import nested_code, outline
from archlab.models.parts.fingerprint import Fingerprint

HELD: dict[str, list[Any]] = defaultdict(list)  # all that each name's parts have ever reached


def reached(recipe: Any) -> list[Any]:
    """The user's classes and functions that a recipe's parts refer to."""
    with suppress(ArchlabError):  # which is reported when that recipe is used
        return [x for _, part in recipe.filled() for x in Fingerprint(part).definitions]
    return []


def _defined_now(definition: Any) -> Any:
    """What its own name stands for in its module, which is itself unless it was defined again."""
    home = sys.modules.get(definition.__module__)
    with suppress(AttributeError):
        return reduce(getattr, definition.__qualname__.split("."), home)
    return definition


def refuse_outdated(name: str, registered: Mapping[str, Any]) -> None:
    """Two versions may stand side by side, if the newer is registered under a name of its own."""
    for old in (used := reached(registered[name])):
        new = _defined_now(old)
        if not isinstance(new, type | FunctionType) or new in used or new.__name__ != old.__name__:
            continue
        now = Fingerprint(new)
        beside = (x for other, x in registered.items() if old not in HELD[other])
        if (
            old in now.definitions
            or now.digest == Fingerprint(old).digest
            or any(new in reached(x) for x in beside)
        ):
            continue
        raise ArchlabError(
            f"{old.__name__} was edited after {name!r} was registered; run the code that uses it again, "
            "and then register that"
        )


@lru_cache(64)
def _outlines(source: bytes) -> set[str]:
    return {_outline(code) for code in nested_code(compile(source, "", "exec", dont_inherit=True))}


def _outline(code: CodeType) -> str:
    steps, constants = outline(code)
    return repr((steps, [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]))


def refuse_unloaded(parts: Iterable[Any]) -> None:
    """Python imports a file once, so it would go on running a function as it was before an edit."""
    fingerprints = [*map(Fingerprint, parts)]
    fingerprints += [Fingerprint(sys.modules[name]) for one in fingerprints for name in one.imported]
    for function in (x for one in fingerprints for x in one.definitions if isinstance(x, FunctionType)):
        module, file = function.__globals__, function.__code__.co_filename
        as_written = type(module.get("__loader__")) is SourceFileLoader and module.get("__file__") == file
        if as_written and module["__name__"] != "__main__":  # a script may be edited while it runs
            with suppress(OSError, SyntaxError, ValueError):
                if _outline(function.__code__) not in _outlines(Path(file).read_bytes()):
                    raise ArchlabError(
                        f"{function.__name__} in {Path(file).name} was edited after it was imported; "
                        "reload that module, or restart Python"
                    )
