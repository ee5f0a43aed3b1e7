"""Refusing to train code that the user has since edited, in a cell or in a file."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from archlab.errors import ArchlabError
from archlab.model.fingerprint import Fingerprint, nested_code, outline

HELD: dict[str, list[Any]] = defaultdict(list)  # all that each name's parts have ever reached
_FIRST_SEEN: dict[tuple[int, str], tuple[Any, bytes]] = {}  # a file's source, by its import and a fingerprint


def reached(variant: Any) -> list[Any]:
    """The user's classes and functions that a variant's parts refer to."""
    with suppress(ArchlabError):  # which is reported when that variant is used
        return [x for _, part in variant.filled() for x in Fingerprint(part).definitions]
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


def same_code(one: CodeType, other: CodeType) -> bool:
    """Whether two functions do the same, wherever each was compiled."""
    return _outline(one) == _outline(other)


@lru_cache(64)
def _statements(source: bytes) -> dict[str, str]:
    """The top-level statements of a file that give each name its value."""
    found: dict[str, str] = defaultdict(str)
    for node in ast.parse(source).body:
        stored = (x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
        for name in [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else stored:
            found[name] += ast.dump(node)
    return dict(found)


def _edited(
    module: dict[str, Any], source: bytes, functions: list[FunctionType], digest: str
) -> Iterator[str]:
    """The names that these functions use, and that the module's file now defines otherwise."""
    for function in functions:
        its = function.__globals__ is module and function.__code__.co_filename == module["__file__"]
        if its and _outline(function.__code__) not in _outlines(source):
            yield function.__name__
    # A constant leaves no trace of its source, so the file is compared with what it was for this same code.
    _, before = _FIRST_SEEN.setdefault((id(module["__spec__"]), digest), (module["__spec__"], source))
    used = {name for x in functions for code in nested_code(x.__code__) for name in code.co_names}
    used |= {x.__qualname__.partition(".")[0] for x in functions}
    yield from (x for x in sorted(used) if _statements(before).get(x) != _statements(source).get(x))


def refuse_unloaded(parts: Iterable[Any]) -> None:
    """Python imports a file once, so it would go on running what the file held before an edit."""
    fingerprints = [*map(Fingerprint, parts)]
    fingerprints += [Fingerprint(sys.modules[name]) for one in fingerprints for name in sorted(one.imported)]
    functions = [x for one in fingerprints for x in one.definitions if isinstance(x, FunctionType)]
    homes = [*(x.__globals__ for x in functions), *(vars(x) for one in fingerprints for x in one.modules)]
    for module in {id(home): home for home in homes}.values():
        as_written = type(module.get("__loader__")) is SourceFileLoader
        if as_written and module["__name__"] != "__main__":  # a script may be edited while it runs
            file, digest = Path(module["__file__"]), "".join(one.digest for one in fingerprints)
            with suppress(OSError, SyntaxError, ValueError):
                for name in _edited(module, file.read_bytes(), functions, digest):
                    raise ArchlabError(
                        f"{name} in {file.name} was edited after it was imported; reload that module, or "
                        "restart Python"
                    )
