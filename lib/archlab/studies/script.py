"""A study's request as Python source, with the user's own code, so that it can be read and repeated."""

import __future__

import ast
import inspect
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import partial
from itertools import chain, count
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from archlab.files import visible
from archlab.model.fingerprint import globals_read, is_installed, nested_code
from archlab.studies import source_files
from archlab.studies.source_files import Home, home_of
from archlab.studies.source_text import as_read, definition, functions_of, is_relative, reach, submodules
from archlab.variant import registry
from archlab.variant.built_in import VARIANTS
from archlab.variant.part_files import part_in_file
from archlab.variant.variant import Variant

_LARGEST_TENSOR = 4096  # numbers that are written out
_FUTURE = "from __future__ import annotations"


@dataclass
class Script:
    """All of it is text, so it is saved with a study, and is never run by archlab."""

    lines: dict[str, str] = field(default_factory=dict)  # the statement that defines each name
    variants: dict[str, str] = field(default_factory=dict)  # each label's settings
    arguments: dict[str, str] = field(default_factory=dict)  # the others of `compare`
    modules: dict[str, str] = field(default_factory=dict)  # the user's files that it imports, by their paths
    missing: list[str] = field(default_factory=list)  # the names of what could not be written out

    def add(self, specs: Mapping[str, Mapping[str, Any]], arguments: Mapping[str, Any]) -> "Script":
        writer = _Writer(self)
        for label, spec in specs.items():
            self.variants[label] = writer.literal(writer.with_plain_variant(spec))
        self.arguments |= {
            name: writer.literal(x) for name, x in writer.with_plain_variant(arguments).items()
        }
        return self

    def carry(self, homes: Iterable[Home]) -> bool:
        """Take these files along, with all that they import, unless it has others of the same names."""
        files = source_files.gather(homes)
        if fits := all(self.modules.get(name, text) == text for name, text in files.items()):
            self.modules |= files
        return fits

    def lacks(self, name: str) -> None:
        self.missing += [name] * (name not in self.missing)

    @property
    def sources(self) -> dict[str, str]:
        """`modules`, by their paths in an export. No name from a stored file can lead out of that folder."""
        steps = {
            name: filter(None, (x.strip(". ") for x in re.split(r"[/\\:]", name))) for name in self.modules
        }
        return {"/".join(["source", *steps[name]]): text for name, text in self.modules.items()}

    def text(self, start: str = "archlab.compare(", heading: str = "", notes: Sequence[str] = ()) -> str:
        """A program with the request in a call that has this `start`. The `notes` are comments above it."""
        opening = [heading, "\n".join(f"# {visible(note)}".rstrip() for note in notes)]
        variants = "".join(f"        {label!r}: {spec},\n" for label, spec in self.variants.items())
        arguments = "".join(f"    {name}={value},\n" for name, value in self.arguments.items())
        call = f"study = {start}\n    {{\n{variants}    }},\n{arguments})\nprint(study)"
        return self._around([*filter(None, opening)], call)

    def definitions(self, heading: str) -> str:
        """A module that gives each argument's value to its name."""
        return self._around(
            [heading], "\n".join(f"{name} = {value}" for name, value in self.arguments.items())
        )

    def _around(self, opening: list[str], call: str) -> str:
        opening += [f"# Define {name} here: its source could not be found." for name in self.missing]
        imports = sorted(
            {"import archlab", *(x for x in self.lines.values() if x.startswith(("import ", "from ")))}
        )
        body = [line for line in self.lines.values() if line not in imports]
        if _FUTURE in imports:  # which only a docstring and comments may come before
            imports.remove(_FUTURE)
            opening.append(_FUTURE)
        if self.modules:
            path = 'sys.path.insert(0, str(Path(__file__).with_name("source")))'
            opening.append(f"import sys\nfrom pathlib import Path\n\n{path}")
        return "\n\n".join([*opening, "\n".join(imports), *body, call]) + "\n"


class _Writer:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._open: dict[int, str] = {}  # what is being written, in case it refers to itself
        self._read: set[str] = set()  # the names and the keys in the code that it has met so far

    def _declare(self, wanted: str, statement: Callable[[str], str], kind: str = "") -> str:
        """Write `statement(name)`, under another name if `wanted` stands for something else already."""
        for name in chain([wanted], (f"{wanted}_{n}" for n in count(2))):
            if self.script.lines.setdefault(kind + name, text := statement(name)) == text:
                break
        return name

    def _import(self, line: str) -> None:
        self.script.lines[line] = line

    def with_plain_variant(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Its variant is registered first, if it is the user's, under a name that needs no other file."""
        name = spec.get("variant", "baseline")
        if name in VARIANTS or name in registry.GALLERY.keys() - registry.REGISTERED.keys():
            return dict(spec)
        own = name.removesuffix(registry.TWIN)
        return {**spec, "variant": self._registered(registry.look_up(own)) + name.removeprefix(own)}

    def _registered(self, variant: Variant) -> str:
        """The name under which the script registers it, after any variant that it is built on."""
        start = self._registered(variant.origin) if variant.origin else variant.base
        base = {} if start == "baseline" else {"base": start}
        # Beside its part, `register` would take a setting for that part's option of the same name.
        inherited = variant.origin.keywords if variant.origin else {}
        own = {key: x for key, x in variant.keywords.items() if inherited.get(key, ...) != x}
        first = {key: x for key, x in variant.changes.items() if key in variant.arguments and key in own}
        rest = {key: x for key, x in own.items() if key not in first or callable(x)}

        def statement(name: str) -> str:
            calls = [base | first, {"base": name} | rest] if first else [base | rest]
            return "\n".join(f"archlab.register({name!r}, {self._keywords(call)})" for call in calls)

        return self._declare(variant.name.replace(".py:", " "), statement, "variant ")

    def _keywords(self, keywords: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={self.literal(value)}" for name, value in keywords.items())

    def literal(self, value: Any) -> str:
        """An expression for `value`. What it needs is written above it."""
        if isinstance(value, str) and ".py:" in value and os.path.isfile(value.rpartition(":")[0]):
            value = part_in_file(value)
        if isinstance(value, os.PathLike):
            value = os.path.abspath(value)
        if isinstance(value, Tensor) and value.numel() <= _LARGEST_TENSOR:
            self._import("import torch")
            return f"torch.tensor({self.literal(value.tolist())}, dtype={value.dtype})"
        if type(value).__module__ == "numpy" and _is_data(value):
            self._import("import numpy")
            return (
                f"numpy.array({self.literal(value.tolist())})" if value.ndim else self.literal(value.item())
            )
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, str | bytes | int | float | range | None):
            return repr(value)
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self.literal(k)}: {self.literal(x)}' for k, x in value.items())}}}"
        if isinstance(value, list | tuple | set):
            items = f"[{', '.join(map(self.literal, value))}]"
            return (
                items
                if isinstance(value, list)
                else f"{'set' if isinstance(value, set) else 'tuple'}({items})"
            )
        if isinstance(value, partial):
            self._import("from functools import partial")
            given = [*map(self.literal, (value.func, *value.args)), self._keywords(value.keywords)]
            return f"partial({', '.join(filter(None, given))})"
        name = getattr(value, "__name__", type(value).__name__).rpartition(".")[2]
        return self._bind(name if name.isidentifier() else "function", value)

    def _bind(self, wanted: str, value: Any, user: Mapping[str, Any] = {}) -> str:
        """Write what defines `value`, and return its name, which is `wanted` if that is free.

        Code from a package is imported. Other code is written out, and is imported only if it cannot be,
        from its own file or from that of its `user`, which are the names of a module that refers to it.
        """
        own, home = getattr(value, "__name__", ""), getattr(value, "__module__", None)
        if id(value) in self._open:
            return self._open[id(value)]
        if isinstance(value, ModuleType):
            own = self._module(value)
            return self._declare(wanted, lambda x: f"import {own}" + f" as {x}" * (x != own))
        if own and is_installed(home) and getattr(sys.modules.get(home or ""), own, None) is value:
            return self._declare(wanted, lambda x: f"from {home} import {own}" + f" as {x}" * (x != own))
        functions = functions_of(value) if own else []
        found = definition(value) if own else None
        edited = not found and any(os.path.isfile(x.__code__.co_filename) for x in functions)
        homes = [x.__globals__ for x in functions] + [getattr(sys.modules.get(home or ""), "__dict__", {})]
        homes = [] if edited or _is_data(value) else homes
        packaged = [x for x in homes if x.get("__package__") and _is_in_package(x)]
        if name := self._from(wanted, value, homes if found and is_relative(found[1]) else packaged):
            return name
        if found:
            self._open[id(value)] = wanted
            name = self._define(wanted, value, *found)
            del self._open[id(value)]
            return name
        if type(value) is type and not (functions or is_dataclass(value)):  # so all that it has is attributes
            members = {key: x for key, x in vars(value).items() if not key.startswith("_")}
            text = f"type({own!r}, {self.literal(value.__bases__)}, {self.literal(members)})"
        elif _is_data(value):
            text = self.literal(value)
        elif homes and (name := self._from(wanted, value, [*homes, user])):
            return name
        elif is_dataclass(value) and not isinstance(value, type):
            given = {x.name: getattr(value, x.name) for x in fields(value) if x.init}
            text = f"{self.literal(type(value))}({self._keywords(given)})"
        elif is_dataclass(value) and all(x.__code__.co_filename == "<string>" for x in functions):
            return self._declare(wanted, self._dataclass(value))
        else:
            self.script.lacks(wanted)
            return wanted
        return self._declare(wanted, lambda x: f"{x} = {text}")

    def _dataclass(self, value: Any) -> Callable[[str], str]:
        """One in a cell that has no method of its own, by which its text could be found."""
        self._import("import dataclasses")
        members = {key: x for key, x in vars(value).items() if not key.startswith("_")}
        lines = []
        for one in fields(value):
            members.pop(one.name, None)
            given = {key: getattr(one, key) for key in ("default", "default_factory", "init", "kw_only")}
            keywords = self._keywords({key: x for key, x in given.items() if x is not MISSING})
            lines.append(f"{one.name}: object = dataclasses.field({keywords})")
        lines += [f"{key} = {self.literal(x)}" for key, x in members.items()]
        bases = ", ".join(self.literal(x) for x in value.__bases__ if x is not object)
        start = f"@dataclasses.dataclass(frozen={value.__dataclass_params__.frozen})\nclass "
        return lambda name: "\n    ".join([f"{start}{name}({bases}):", *(lines or ["pass"])])

    def _from(self, wanted: str, value: Any, modules: Sequence[Mapping[str, Any]]) -> str:
        """Import it from the first of these modules that holds it and can go with the script, if any."""
        for members in modules:
            own, home = next((key for key, x in members.items() if x is value), ""), home_of(members)
            if own and home and self._carry(value, home):
                line = f"from {home.name} import {own}"
                return self._declare(wanted, lambda x: line + f" as {x}" * (x != own))  # noqa: B023
        return ""

    def _module(self, module: ModuleType) -> str:
        """The name to import it by. If it is the user's, its files go with the script."""
        if is_installed(module.__name__, vars(module)):
            return module.__name__
        if (home := home_of(vars(module))) and self._carry(module, home):
            return home.name
        is_folder = hasattr(module, "__path__") and not vars(module).get("__file__")  # with no __init__.py
        if not is_folder:
            self.script.lacks(module.__name__)
        return module.__name__

    def _carry(self, value: Any, home: Home) -> bool:
        """Take along the files that `value` reaches, and any constant of theirs that was set from outside."""
        reached, read = reach(value)
        self._read |= read
        modules = {its: x for x in {id(x): x for x in reached}.values() if (its := home_of(x))}
        if not self.script.carry([home, *modules]):
            return False
        for its, members in modules.items():
            for path, now in source_files.changed_in_file(its, members, self._read):
                self._import(f"import {its.name}")
                self._import(f"sys.modules[{its.name!r}]{path} = {self.literal(now)}")
        return True

    def _define(self, wanted: str, value: Any, text: str, node: ast.AST) -> str:
        known: dict[str, Any] = {}
        self._read |= reach(value)[1]
        for function in functions_of(value):
            if function.__code__.co_flags & __future__.annotations.compiler_flag:
                self._import(_FUTURE)
            known |= function.__globals__
            with suppress(ValueError):  # an empty cell
                known |= inspect.getclosurevars(function).nonlocals
        names = [x for x in ast.walk(node) if isinstance(x, ast.Name)]
        local = {x.id for x in names if isinstance(x.ctx, ast.Store)}
        local |= {x.arg for x in ast.walk(node) if isinstance(x, ast.arg)}
        local -= {
            x for f in functions_of(value) for code in nested_code(f.__code__) for x in globals_read(code)
        }
        used = (x.id for x in names if x.id in known and x.id not in local and known[x.id] is not value)
        user = functions_of(value)[0].__globals__
        bound = {
            name: self._bind(name, as_read(known[name], name, node), user) for name in dict.fromkeys(used)
        }
        for module in submodules(node, {name: known[name] for name in bound}):
            self._import(f"import {self._module(module)}")
        near = source_files.near(home) if (home := home_of(user)) else []
        inside = [x for name in source_files.imported_by(node) for x in source_files.find(name, near)]
        if not self.script.carry(inside) or is_relative(node):
            self.script.lacks(f"the modules that {wanted} imports")
        renamed = ", ".join(f"{name}={its}" for name, its in bound.items() if name != its)
        own = "function" if isinstance(node, ast.Lambda) else value.__name__
        text = f"function = {text}" if isinstance(node, ast.Lambda) else text
        if isinstance(node, ast.ClassDef):
            changes = source_files.changed_in_class(node, value, self._read)
            text += "".join(f"\n{own}{path} = {self.literal(now)}" for path, now in changes)

        def statement(name: str) -> str:
            if name == own and not renamed:
                return text
            # A function of its own lets the text keep the names that it was written with.
            body = textwrap.indent(f"{text}\nreturn {own}", "    ")
            return f"def make_{name}({renamed}):\n{body}\n\n{name} = make_{name}()"

        return self._declare(wanted, statement)


def _is_in_package(members: Mapping[str, Any]) -> bool:
    """A plain folder of modules is none."""
    return bool((home := home_of(members)) and home.file.with_name("__init__.py").is_file())


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() <= _LARGEST_TENSOR
    kinds = str | bytes | int | float | range | Mapping | list | tuple | set | partial | os.PathLike | None
    return isinstance(value, kinds | np.generic) or (
        isinstance(value, np.ndarray) and value.size <= _LARGEST_TENSOR
    )
