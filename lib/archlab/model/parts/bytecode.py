"""Reading a function's bytecode, for a function from a notebook cell has no other source."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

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
