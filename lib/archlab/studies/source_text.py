"""The text of a user's class or function, from its file or its cell, and what that text refers to."""

import ast
import inspect
import linecache
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from archlab.errors import ArchlabError
from archlab.model.fingerprint import Fingerprint, is_installed, nested_code
from archlab.variant.edits import same_code


def functions_of(value: Any) -> list[FunctionType]:
    """The function itself, or the methods that a class's own body defines."""
    members = vars(value).values() if isinstance(value, type) else [value]
    inner = (inspect.unwrap(getattr(x, "fget", None) or getattr(x, "func", x)) for x in members)
    return [
        x
        for x in inner
        if isinstance(x, FunctionType) and not is_installed(x.__globals__.get("__name__"), x.__globals__)
    ]


def definition(value: Any) -> tuple[str, ast.AST] | None:
    """Its text, from its file or its cell, if that is still what was run."""
    for code in (function.__code__ for function in functions_of(value)):
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename)
        with suppress(SyntaxError, ValueError):
            now = nested_code(compile(tree := ast.parse("".join(lines)), "", "exec"))
            if not any(x.co_name == code.co_name and same_code(x, code) for x in now):
                return None
            nodes: list[Any] = list(ast.walk(tree))
            for node in reversed(nodes):
                if isinstance(node, ast.Lambda):
                    if value.__name__ == "<lambda>" and _spans(node, code):
                        return ast.unparse(node), node
                elif isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                    first = min(x.lineno for x in (node, *node.decorator_list))
                    if first <= code.co_firstlineno <= (last := node.end_lineno or first):
                        return textwrap.dedent("".join(lines[first - 1 : last])).rstrip(), node
    return None


def reach(value: Any) -> tuple[list[Mapping[str, Any]], set[str]]:
    """The names of each module that it reaches, and the names and the strings in the code that it reaches."""
    with suppress(ArchlabError):  # which is reported when the part is used
        found = Fingerprint(value)
        functions = [x for x in found.definitions if isinstance(x, FunctionType)]
        codes = (code for function in functions for code in nested_code(function.__code__))
        read = {x for code in codes for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}
        return [*(x.__globals__ for x in functions), *map(vars, found.modules)], read
    return [], set()


def as_read(value: Any, name: str, node: ast.AST) -> Any:
    """A dict that `node` reads only by named keys keeps those and its numbers. Others may be secret."""
    if type(value) is not dict:
        return value
    text = ast.unparse(node)
    keys = re.findall(rf"\b{name}(?:\[|\.get\()'(\w+)'[],)]", text)
    if len(keys) < len(re.findall(rf"\b{name}\b", text)):
        return value
    return {key: x for key, x in value.items() if key in keys or isinstance(x, int | float | None)}


def is_relative(node: ast.AST) -> bool:
    """Whether it has an import that works only inside its package."""
    return any(isinstance(x, ast.ImportFrom) and x.level for x in ast.walk(node))


def submodules(node: ast.AST, known: Mapping[str, Any]) -> Iterator[ModuleType]:
    """Those of the user's that it reaches as `package.module`, which importing the package may not load."""
    for path in (ast.unparse(x).split(".") for x in ast.walk(node) if isinstance(x, ast.Attribute)):
        found = known.get(path[0])
        for name in path[1:]:
            found = vars(found).get(name) if isinstance(found, ModuleType) else None
        if isinstance(found, ModuleType) and not is_installed(found.__name__, vars(found)):
            yield found


def _spans(node: ast.Lambda, code: CodeType) -> bool:
    """Whether all of a function comes from inside this lambda, since a line may have several."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    places = [(line or 0, column or 0) for line, _, column, last in code.co_positions() if last]
    return bool(places) and all(start <= place <= end for place in places)
