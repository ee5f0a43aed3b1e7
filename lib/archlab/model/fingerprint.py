"""A hash of what a class does: the same in every process, and different after any edit that could matter.

A class from a notebook cell has no source to read, and its pickle differs between kernels. So this follows
bytecode, constants, defaults, closures and the globals that the code names. Packages count by version.
"""

import copyreg
import dis
import hashlib
import importlib.util
import inspect
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

import archlab
from archlab.errors import ArchlabError
from archlab.model.slots import name_of

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes)
_STANDARD, _CACHED = Path(inspect.__file__).parent, type(lru_cache(print))
# Python fills these in itself, some only once a class has been copied.
_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__annotate_func__"}
_BOOKKEEPING |= {"__annotations_cache__", "__firstlineno__", "__slotnames__", "__static_attributes__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "_abc_impl"}


def is_installed(name: str | None, members: Mapping[str, Any] = {}) -> bool:
    """Whether a module is Python's, archlab's or a package's, and so not the user's to edit."""
    package = (name or "").partition(".")[0]
    homes = [members, *(vars(sys.modules[key]) for key in (name, package) if key in sys.modules)]
    file = next((home["__file__"] for home in homes if home.get("__file__")), None)
    if package in ("archlab", "__main__"):
        return package == "archlab"
    return package in sys.stdlib_module_names if file is None else is_installed_file(file)


@cache
def is_installed_file(name: str) -> bool:
    file = Path(name)
    packaged = bool({"site-packages", "dist-packages"} & {*file.parts}) or file.suffix in (".so", ".pyd")
    return packaged or file.is_relative_to(_STANDARD) or any(file in _installed_in(x) for x in file.parents)


@cache
def _installed_in(folder: Path) -> set[Path]:
    """What `pip install --target` put there. A checkout's own metadata names no installer."""
    found = (x for x in metadata.distributions(path=[str(folder)]) if x.read_text("INSTALLER"))
    return {folder / file for package in found for file in package.files or ()}


def is_cached_function(value: Any) -> bool:
    return isinstance(value, _CACHED)


def compiled_from(value: Any) -> Any:
    """The function inside one that `torch.compile` made. None for anything else."""
    made = isinstance(value, FunctionType) and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return vars(value).get("_torchdynamo_orig_callable") if made else None


class Fingerprint:
    """`digest` of a class, a function or a module, and what it reaches."""

    def __init__(self, kind: Any) -> None:
        self.definitions: list[Any] = []  # the user's classes and functions
        self.classes: list[type] = []  # anyone's
        self.imported: set[str] = set()  # the user's modules that a function imports as it runs
        self.modules: list[ModuleType] = []  # the user's, that count whole
        self.wears = False  # whether use changes it: it reaches a cache, or a layer that is built already
        self._hash = hashlib.sha256()
        self._open: list[int] = []
        self._code_seen: dict[int, int] = {}
        self._in_modules = 0  # above 0 it meets things only because a module holds them, and refuses none
        try:
            self._add(kind)
        except RecursionError:
            raise ArchlabError(f"{name_of(kind)} refers to objects that are nested too deeply") from None
        self.digest = self._hash.hexdigest()[:16]

    @property
    def functions(self) -> set[tuple[str, str]]:
        """The module and the name of each of the user's, with the functions inside them."""
        found = (x for x in self.definitions if isinstance(x, FunctionType))
        return {
            (x.__globals__.get("__name__", ""), code.co_qualname)
            for x in found
            for code in nested_code(x.__code__)
        }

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
        elif plain := compiled_from(value):
            self._add(plain)
        elif isinstance(value, FunctionType) and "hooked" in vars(value):  # an optimizer's step, once used
            self._add(vars(value)["__wrapped__"])
        elif isinstance(value, torch.jit.ScriptFunction):
            self._write(re.sub(" #.*", "", str(value.inlined_graph)))  # less its files and lines
        elif isinstance(value, type | FunctionType):
            self._definition(value)
        elif isinstance(value, MethodType):
            self._add(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod) or is_cached_function(value):
            self.wears |= is_cached_function(value)
            self._add(type(value).__name__, value.__wrapped__)
        elif isinstance(value, property):
            self._add(value.fget, value.fset)
        elif isinstance(value, cached_property):
            self._add(value.func)
        elif isinstance(value, Tensor):
            self.wears |= value.requires_grad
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
        except Exception:  # a lock, an open file, or one of torch's operators
            if callable(value) and type(value).__module__ != "torch._ops" and not self._in_modules:
                raise ArchlabError(
                    f"your part calls a {type(value).__name__}, inside which an edit would go unseen; "
                    "use a plain function"
                ) from None
            recipe = str(value) if type(value).__module__ == "torch._ops" else ()
        parts = [recipe] if isinstance(recipe, str) else recipe
        self._add(type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts))

    def _definition(self, value: Any) -> None:
        is_class = isinstance(value, type)
        # A decorator's wrapper borrows the name of what it wraps, so ask where its own globals are.
        home = _home(value) if is_class else value.__globals__.get("__name__")
        if is_class:
            self.classes.append(value)
        if id(value) in self._code_seen:
            self._write("again", self._code_seen[id(value)])
        elif is_installed(home, {} if is_class else value.__globals__):
            self._installed(home, value.__qualname__)
            if not is_class and "<locals>" in value.__code__.co_qualname:  # it may hold the user's function
                self._add(*map(_as_configured, _closure(value)))
        else:
            self._code_seen[id(value)] = len(self._code_seen)
            self.definitions.append(value)
            self._class(value) if is_class else self._function(value)

    def _installed(self, module: str, name: str = "") -> None:
        """archlab's own names count without their module, so that they can move."""
        self._write(
            "archlab" if module.startswith("archlab.") else module,
            name,
            version(module),
            _local_build(module),
        )

    def _class(self, kind: type) -> None:
        self._add(kind.__name__, type(kind), kind.__bases__, class_members(kind))

    def _function(self, function: FunctionType) -> None:
        codes, outer = list(nested_code(function.__code__)), function.__globals__
        for code in codes:
            text, constants = outline(code)
            self._write(text)
            self._add(*constants)
        self._add(function.__defaults__, function.__kwdefaults__)
        # The same name may be a global in one place, and belong to an enclosing function in another.
        values = {name: outer[name] for code in codes for name in globals_read(code) if name in outer}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                values[name] = cell.cell_contents
        names = tuple(name for code in codes for name in code.co_names)
        texts = [x for code in codes for x in outline(code)[1] if isinstance(x, str)]
        texts += [x for x in (*values.values(), *(function.__defaults__ or ())) if isinstance(x, str)]
        if not self._in_modules:
            self._refuse_lookups(function, values)
            by_name = {"import_module", "__import__"} & {*names} or {"sys", "modules"} <= {*names}
            self._note_imports(function, texts if by_name else [])
        if any(value is archlab for value in values.values()):  # as in `archlab.Attention`
            steps = [x for code in codes for x in dis.get_instructions(code)]
            named = (after.argval for one, after in pairwise(steps) if values.get(str(one.argval)) is archlab)
            self.classes += [x for name in named if isinstance(x := getattr(archlab, str(name), None), type)]
        for value in (*(values[name] for name in sorted(values)), *vars(function).values()):
            self._module(value, (*names, *texts)) if isinstance(value, ModuleType) else self._add(value)

    def _refuse_lookups(self, function: FunctionType, values: Mapping[str, Any]) -> None:
        named = {name for code in nested_code(function.__code__) for name in globals_read(code)}
        if hidden := {"globals", "eval", "exec"} & named - values.keys():
            raise ArchlabError(
                f"{function.__qualname__} uses {min(hidden)}(), behind which an edit would go unseen; "
                "name what it calls, or look that up in a dict"
            )

    def _note_imports(self, function: FunctionType, texts: list[str]) -> None:
        """`texts` may be names of modules too, and count if such a module is loaded."""
        for name in (name for code in nested_code(function.__code__) for name in imports(code)):
            with suppress(ImportError):  # it may be optional, or a name inside a module
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                if is_installed(importlib.import_module(name).__name__):
                    self._installed(name)
                texts = [*texts, name]
        if "__main__" in texts:
            raise ArchlabError(
                f"{function.__qualname__} looks a name up in its own script or notebook, where an edit would "
                "go unseen; name what it calls, or look that up in a dict"
            )
        self.imported |= {x for x in {*texts} & sys.modules.keys() if not is_installed(x)}

    def _module(self, module: ModuleType, attributes: tuple[str, ...]) -> None:
        """One of the user's counts whole, as it is loaded, since any of its names may be looked up."""
        if is_installed(module.__name__, vars(module)):
            return self._installed(module.__name__)
        if id(module) in self._code_seen:
            self._write("again", self._code_seen[id(module)])
            return None
        self._code_seen[id(module)] = len(self._code_seen)
        self.modules.append(module)
        self._in_modules += 1
        for name, value in sorted(vars(module).items()):
            if not isinstance(value, ModuleType):
                if not name.startswith(("__", "@")):
                    self._add(name, value)
            # A package gains an attribute whenever anything imports one of its modules.
            elif name in attributes or value.__name__ != f"{module.__name__}.{name}":
                self._module(value, attributes)
        self._in_modules -= 1
        return None


def class_members(kind: type) -> list[tuple[str, Any]]:
    return sorted((name, member) for name, member in vars(kind).items() if name not in _BOOKKEEPING)


def _home(kind: type) -> str:
    """A class that `exec` or `type` made may claim one of Python's modules, where it is not to be found."""
    claimed = kind.__module__
    written = any(isinstance(member, FunctionType) for member in vars(kind).values())
    found = hasattr(sys.modules.get(claimed), kind.__qualname__.partition(".")[0])
    return "" if written and not found and claimed in sys.stdlib_module_names else claimed


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _as_configured(value: Any) -> Any:
    """As a decorator, autocast notes what came before it on each call, which is no edit."""
    if not isinstance(value, torch.autocast):
        return value
    return {name: item for name, item in vars(value).items() if not name.startswith("prev")}


@cache
def _local_build(module: str) -> list[str]:
    """pip's hashes of a package that came from a folder or from git, whose version may never change."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in ("archlab", "torch") or not file:
        return []
    folder = Path(file).parents[Path(file).stem == "__init__"]
    records = (x.with_name("RECORD").read_text("utf-8") for x in folder.glob("*.dist-info/direct_url.json"))
    lines = (line for record in records for line in record.splitlines())
    return sorted(x for x in lines if x.startswith((f"{package}/", f"{package}.py")) and ".pyc," not in x)


def version(module: str) -> str:
    package = module.partition(".")[0]
    if package in ("archlab", "torch") or package not in sys.modules:  # a run's id has those two already
        return ""
    return str(vars(sys.modules[package]).get("__version__", ""))


# Python compiles `F.relu(x)` in one way if `F` is imported in the same file, and in another in a cell. It
# also reads a name in one way from a module, and in another from an enclosing function.
_SILENT = {"PUSH_NULL", "NOP", "EXTENDED_ARG", "COPY_FREE_VARS", "MAKE_CELL", "LOAD_CLOSURE"}
_ALIKE = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_DEREF": "LOAD_GLOBAL"}
_HAS_CLOSURE = 8  # a flag of MAKE_FUNCTION


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(4096)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(4096)
def outline(code: CodeType) -> tuple[str, list[Any]]:
    """What it does, as text, and the constants that it uses. Neither depends on where it was compiled."""
    steps = _steps(code)
    kept = [
        step
        for before, step in zip([steps[0], *steps], steps, strict=False)
        if step.opname not in _SILENT and (before.opname, step.opname) != ("LOAD_CLOSURE", "BUILD_TUPLE")
    ]
    offsets, constants, lines = [step.offset for step in kept], [], []
    for step in kept:
        argument = step.argval
        if step.opcode in dis.hasconst:
            constant, argument = code.co_consts[step.arg or 0], None
            constants += [] if isinstance(constant, CodeType) else [constant]
        elif step.opcode in (*dis.hasjrel, *dis.hasjabs):
            argument = bisect_left(offsets, argument)
        elif step.opname == "MAKE_FUNCTION":
            argument = (step.arg or 0) & ~_HAS_CLOSURE
        elif not isinstance(argument, str):
            argument = step.argrepr or step.arg
        lines.append((_ALIKE.get(step.opname, step.opname), argument))
    handlers: Any = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    caught = [[bisect_left(offsets, offset) for offset in entry[:3]] for entry in handlers]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_argcount
    return repr((arguments, lines, caught)), constants


def globals_read(code: CodeType) -> list[str]:
    return [step.argval for step in _steps(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


def imports(code: CodeType) -> Iterator[str]:
    """The modules that it imports, with a relative one's dots, and `module.name` for each name from one."""
    steps = [step for step in _steps(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield (module := "." * level.argval + step.argval)
            yield from (f"{module}{'.' * bool(step.argval)}{name}" for name in names.argval or ())
