"""Bringing the fingerprints that an earlier release stored up to date, as they are read."""

import dis
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from archlab import moved
from archlab.errors import ArchlabError
from archlab.models.parts.bytecode import globals_read, nested_code
from archlab.models.parts.code import KNOWN, capture, code_of
from archlab.models.parts.fingerprint import Fingerprint, class_members, is_installed, version
from archlab.runs import registry
from archlab.runs.recipe import recorded_parts
from archlab.runs.settings import Settings


def with_todays_fingerprints(settings: Settings, given: Sequence[Any] = ()) -> Settings:
    """Stored settings, with today's fingerprint for each part that is registered or `given`."""
    if settings.user_parts():
        registry.capture_all()
        capture(*given)
    if all(code_of([part]) for part in settings.user_parts()):
        return settings
    today, values = {}, settings.model_dump()
    for digest, part in (pair for code in KNOWN.values() for pair in (code.live or {}).items()):
        with suppress(ArchlabError):
            if Fingerprint(part).digest == digest:
                today[_FirstFingerprint(part).digest] = digest
    for part in recorded_parts(values):
        part["code"] = today.get(part["code"], part["code"])
    return Settings.read(values)


class _FirstFingerprint(Fingerprint):
    """As the first releases took it: of the bytecode as it stands, and of a module's file."""

    def _installed(self, module: str, name: str = "") -> None:
        self._write(*moved.first_name(module, name), version(module))

    def _class(self, kind: type) -> None:
        self._add(kind.__name__, kind.__bases__, class_members(kind))

    def _function(self, function: FunctionType) -> None:
        codes = list(nested_code(function.__code__))
        for code in codes:
            self._write(code.co_code, code.co_names, code.co_varnames, code.co_exceptiontable)
            self._write(code.co_argcount, code.co_kwonlyargcount)
            self._add(*(constant for constant in code.co_consts if not isinstance(constant, CodeType)))
        self._add(function.__defaults__, function.__kwdefaults__)
        for step in (x for code in codes for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"):
            package = step.argval.partition(".")[0]
            if package and package not in sys.modules and importlib.util.find_spec(package):
                importlib.import_module(package)
            self._write(version(package))
        named = dict.fromkeys(name for code in codes for name in globals_read(code))
        values = [function.__globals__[name] for name in named if name in function.__globals__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                values.append(cell.cell_contents)
        attributes = tuple(name for code in codes for name in code.co_names)
        for value in (*values, *vars(function).values()):
            self._module(value, attributes) if isinstance(value, ModuleType) else self._add(value)

    def _module(self, module: ModuleType, attributes: tuple[str, ...]) -> None:
        if is_installed(module.__name__, vars(module)):
            self._write(moved.first_module(module.__name__), version(module.__name__))
            return
        with suppress(OSError):
            self._write(Path(vars(module).get("__file__") or "").read_bytes().splitlines())
        for name, value in sorted(vars(module).items()):
            if isinstance(value, ModuleType) and name in attributes:
                self._module(value, tuple(other for other in attributes if other != name))
            elif name in attributes or not (attributes or name.startswith("__")):
                self._add(name, value)
