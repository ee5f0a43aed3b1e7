"""The files of a user's modules and packages, found by reading their imports. Nothing here runs them."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from archlab.model.fingerprint import is_installed, is_installed_file

_SCALARS = (bool, int, float, str, type(None))
_UNSET, _WORKED_OUT = object(), object()
# The plain values that a part has `read` and that were set from outside, by paths like `.SIZES['gate']`.
Changes = Iterator[tuple[str, Any]]


class Home(NamedTuple):
    """A file of the user's, and the folder from which it is imported."""

    root: Path
    file: Path

    @property
    def name(self) -> str:
        return ".".join(self.file.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")

    @property
    def package(self) -> str:
        return ".".join(self.file.parent.relative_to(self.root).parts)


def home_of(members: Mapping[str, Any]) -> Home | None:
    """Of a module's names. A cell, a script and an installed module have none."""
    name, file = str(members.get("__name__")), Path(members.get("__file__") or "").absolute()
    if name in ("__main__", "<run_path>") or is_installed(name, members):
        return None
    packages = [*filter(None, (members.get("__package__") or "").split("."))]
    if file.suffix != ".py" or not file.is_file() or len(packages) >= len(file.parents):
        return None
    home = Home(file.parents[len(packages)], file)
    return home if all(map(str.isidentifier, home.name.split("."))) else None


def imported_by(node: ast.AST, package: str = "") -> Iterator[str]:
    """The names of the modules that it may import, in any function too."""
    for one in ast.walk(node):
        if isinstance(one, ast.Import):
            yield from (alias.name for alias in one.names)
        elif isinstance(one, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside any package
                module = resolve_name("." * one.level + (one.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in one.names)


def find(name: str, near: Sequence[Path] = ()) -> list[Home]:
    """The user's files that importing `name` runs. The folders that are `near` are tried first."""
    top, *_ = parts = name.split(".")
    if top in ("archlab", "__main__", *sys.stdlib_module_names):
        return []
    if is_installed(top) and not any((root / top / "__init__.py").is_file() for root in near):
        return []
    loaded = (home_of(vars(sys.modules[key])) for key in (name, top) if key in sys.modules)
    for root in (*near, *(home.root for home in loaded if home), *(Path(x).absolute() for x in sys.path)):
        steps = (root.joinpath(*parts[: n + 1]) for n in range(len(parts)))
        files = [x for step in steps for x in (step / "__init__.py", step.with_suffix(".py")) if x.is_file()]
        if files:
            return [Home(root, file) for file in files if not is_installed_file(str(file))]
    return []


def near(home: Home) -> list[Path]:
    """Where its imports may be: beside it or its package, or at the root of its repository."""
    marks = (".git", "pyproject.toml", "setup.py")
    return [home.root, *[x for x in home.file.parents if any((x / mark).exists() for mark in marks)][:1]]


def gather(homes: Iterable[Home]) -> dict[str, str]:
    """The text of these files and of all that they import, by path from the root.

    An export is for other people, so nothing else of a package is taken: it may hold settings or keys.
    """
    texts = {home: _text(home.file) for home in _with_imports(homes)}
    return {x.file.relative_to(x.root).as_posix(): text for x, text in texts.items() if text is not None}


def changed_in_file(home: Home, members: Mapping[str, Any], read: Collection[str]) -> Changes:
    """A name that the file itself sets twice may have come from the environment, so its value stays here."""
    tree = _tree(_text(home.file))
    stored = (x for x in ast.walk(tree) if isinstance(getattr(x, "ctx", None), ast.Store))
    set_here = Counter(re.split(r"[.\[]", ast.unparse(x))[0] for x in stored)
    for name, before in _written(tree).items():
        if name in members and set_here[name] == 1 and name in read:
            yield from _changes(f".{name}", before, members[name], read)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and isinstance(found := members.get(node.name), type):
            yield from ((f".{node.name}{path}", x) for path, x in changed_in_class(node, found, read))


def changed_in_class(node: ast.ClassDef, found: type, read: Collection[str]) -> Changes:
    written = _written(node)
    for name, now in vars(found).items():
        if name in read and not name.startswith("__"):
            yield from _changes(f".{name}", written.get(name, _UNSET), now, read)


def _written(scope: ast.Module | ast.ClassDef) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for node in scope.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets, value = node.targets if isinstance(node, ast.Assign) else [node.target], _WORKED_OUT
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
            written |= {x.id: value for x in targets if isinstance(x, ast.Name)}
    return written


def _changes(path: str, before: Any, now: Any, read: Collection[str]) -> Changes:
    """Of a dict, only the keys that the part names. It may keep a password under another."""
    if type(before) is type(now) is dict:
        for key in (key for key in now if key in read):
            yield from _changes(f"{path}[{key!r}]", before.get(key, _UNSET), now[key], read)
    elif before is not _WORKED_OUT and _is_plain(now) and repr(now) != repr(before):
        yield path, now


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _SCALARS


def _text(file: Path) -> str | None:
    """It is written out as UTF-8, so it must not go on claiming another encoding."""
    with suppress(OSError, SyntaxError, ValueError):
        return re.sub(
            r"\A((?:.*\n)??[ \t]*#.*?coding[:=][ \t]*)[-\w.]+", r"\1utf-8", decode_source(file.read_bytes())
        )
    return None


@lru_cache(256)
def _tree(text: str | None) -> ast.Module:
    with suppress(SyntaxError, ValueError):
        return ast.parse(text or "")
    return ast.Module([], [])


def _with_imports(homes: Iterable[Home]) -> list[Home]:
    found = [*dict.fromkeys(homes)]
    for home in found:  # which grows
        roots, names = near(home), imported_by(_tree(_text(home.file)), home.package)
        for name in dict.fromkeys([home.name, *names]):
            found += [x for x in find(name, roots) if x not in found]
    return found
