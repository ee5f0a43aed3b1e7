"""A hash of what a class does: the same in every process, and different after any edit that could matter.

A class from a notebook cell has no source to read, and its pickle differs between kernels. So this follows
bytecode, constants, defaults, closures and the globals that the code names. Packages count by version.
"""

import copyreg
import dis
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from archlab.errors import ArchlabError

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes)
# Python fills these in itself, some only once a class has been copied.
_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__annotate_func__"}
_BOOKKEEPING |= {"__annotations_cache__", "__firstlineno__", "__slotnames__", "__static_attributes__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "_abc_impl"}


def _installed(module: str | None, file: str | None) -> bool:
    package = (module or "").partition(".")[0]
    places = set(Path(file or "").parts)
    if places & {"site-packages", "dist-packages"}:
        return package != "__main__"
    return package == "archlab" or package in sys.stdlib_module_names


def _is_installed(name: str | None) -> bool:
    module = sys.modules.get(name or "") or sys.modules.get((name or "").partition(".")[0])
    return _installed(name, _file(module) or _file(sys.modules.get((name or "").partition(".")[0])))


def _file(module: ModuleType | None) -> str | None:
    return vars(module).get("__file__") if module else None


def is_cached_function(value: Any) -> bool:
    return hasattr(type(value), "cache_parameters") or type(value).__name__ == "_lru_cache_wrapper"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class Fingerprint:
    """`digest` of a class, and the user's own `modules` that it reaches."""

    def __init__(self, kind: type) -> None:
        self.modules: set[str] = set()
        self._hash = hashlib.sha256()
        self._open: list[int] = []
        self._code_seen: dict[int, int] = {}
        try:
            self._add(kind)
        except RecursionError:
            raise ArchlabError(f"{kind.__name__} refers to objects that are nested too deeply") from None
        self.digest = self._hash.hexdigest()[:16]

    def _write(self, *atoms: Any) -> None:
        self._hash.update(repr(atoms).encode("utf-8", "backslashreplace"))

    def _add(self, *values: Any) -> None:
        for value in values:
            if type(value) in _ATOMS:
                self._write(value)
            elif id(value) in self._open:
                self._write("cycle", self._open.index(id(value)))
            else:
                self._open.append(id(value))
                self._add_one(value)
                self._open.pop()

    def _add_one(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._module(value, ())
        elif isinstance(value, type | FunctionType):
            self._definition(value)
        elif isinstance(value, MethodType):
            self._add(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod) or is_cached_function(value):
            self._add(type(value).__name__, value.__wrapped__)
        elif isinstance(value, property):
            self._add(value.fget, value.fset)
        elif isinstance(value, cached_property):
            self._add(value.func)
        elif isinstance(value, Tensor):
            self._write(str(value.dtype), value.shape, value.requires_grad)
            flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
            self._hash.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, set | frozenset):  # whose order changes from one process to the next
            self._add(
                "set", *sorted(value, key=lambda item: getattr(item, "__qualname__", None) or repr(item))
            )
        elif type(value) in (list, tuple, dict):
            self._add(type(value).__name__, len(value), *(value.items() if type(value) is dict else value))
        else:
            self._object(value)

    def _object(self, value: Any) -> None:
        """By the recipe that pickle would rebuild it from."""
        reduce = copyreg.dispatch_table.get(type(value))
        try:
            recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # a lock or an open file
            recipe = ()
        parts = [recipe] if isinstance(recipe, str) else recipe
        self._add(type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts))

    def _definition(self, value: Any) -> None:
        is_class = isinstance(value, type)
        # A decorator's wrapper borrows the name of what it wraps, so ask where its own globals are.
        home = value.__module__ if is_class else value.__globals__.get("__name__")
        if id(value) in self._code_seen:
            self._write("again", self._code_seen[id(value)])
        elif _is_installed(home):
            self._write(home, value.__qualname__, _version(home))
            if not is_class and "<locals>" in value.__code__.co_qualname:  # it may hold the user's function
                self._add(*_closure(value))
        else:
            self._code_seen[id(value)] = len(self._code_seen)
            self.modules.add(home)
            self._class(value) if is_class else self._function(value)

    def _class(self, kind: type) -> None:
        members = sorted((name, member) for name, member in vars(kind).items() if name not in _BOOKKEEPING)
        self._add(kind.__name__, kind.__bases__, members)

    def _function(self, function: FunctionType) -> None:
        codes = list(_nested(function.__code__))
        for code in codes:
            self._write(code.co_code, code.co_names, code.co_varnames, code.co_exceptiontable)
            self._write(code.co_argcount, code.co_kwonlyargcount)
            self._add(*(constant for constant in code.co_consts if not isinstance(constant, CodeType)))
        self._add(function.__defaults__, function.__kwdefaults__)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            self._write(_version(_imported(name, function)))
        named = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        values = [function.__globals__[name] for name in named if name in function.__globals__]
        attributes = tuple(name for code in codes for name in code.co_names)
        for value in (*values, *_closure(function), *vars(function).values()):
            self._module(value, attributes) if isinstance(value, ModuleType) else self._add(value)

    def _module(self, module: ModuleType, attributes: tuple[str, ...]) -> None:
        if _is_installed(module.__name__):
            self._write(module.__name__, _version(module.__name__))
            return
        self.modules.add(module.__name__)
        with suppress(OSError):
            self._write(Path(_file(module) or "").read_bytes().splitlines())
        # The file may have been edited since it was imported, so what is loaded counts as well.
        for name, value in sorted(vars(module).items()):
            if isinstance(value, ModuleType) and name in attributes:
                self._module(value, tuple(other for other in attributes if other != name))
            elif name in attributes or not (attributes or name.startswith("__")):
                self._add(name, value)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _version(module: str) -> str:
    package = module.partition(".")[0]
    if package in ("archlab", "torch") or package not in sys.modules:  # a run's id has those two already
        return ""
    return str(vars(sys.modules[package]).get("__version__", ""))


def _imported(name: str, function: FunctionType) -> str:
    """A module that is imported inside a function would be a worker's own, perhaps older, copy."""
    package = name.partition(".")[0]
    if package and package not in sys.modules and importlib.util.find_spec(package) is None:
        return package
    if not package or not _is_installed(importlib.import_module(package).__name__):
        raise ArchlabError(
            f"{function.__qualname__} imports your module {name or '.'} inside its body, where an edit to it "
            "would go unseen; import it at the top of the file or cell"
        )
    return package
