"""Errors in a user's part, told with its slot, its name and the user's own line."""

import dis
import inspect
import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from archlab.errors import ArchlabError
from archlab.model.fingerprint import is_installed


class PartError(ArchlabError):
    """It already names a part, so a part around that one passes it on."""


class Line(NamedTuple):
    code: CodeType
    number: int

    def __str__(self) -> str:
        return f"at line {self.number}, in {self.code.co_name}"

    @property
    def quoted(self) -> str:
        file = self.code.co_filename
        text = linecache.getline(file, self.number).strip()
        in_file = file.endswith(".py") and "ipykernel" not in file  # a cell's file has no name worth giving
        return ": ".join(filter(None, [Path(file).name if in_file else "", text and f"`{text}`"]))


def is_users(frame: FrameType) -> bool:
    return not is_installed(frame.f_globals.get("__name__"), frame.f_globals)


def line_of(part: Any, method: str = "forward", returning: bool = False) -> Line | None:
    """Where the user's function, or a class's `method`, is defined; or its only `return`."""
    function = inspect.unwrap(getattr(part, method, None) or getattr(part, "func", part))
    code = getattr(function, "__code__", None)
    if code is None or is_installed(function.__globals__.get("__name__"), function.__globals__):
        return None
    steps = (step for step in dis.get_instructions(code) if step.opname.startswith("RETURN_"))
    returns = {step.positions.lineno or 0 for step in steps if step.positions}
    return Line(code, returns.pop() if returning and len(returns) == 1 else code.co_firstlineno)


def fault(slot: str, name: str, what: str, line: Line | None, reason: str = "") -> PartError:
    where = "; ".join(filter(None, [f"in the {slot} slot", line.quoted if line else ""]))
    return PartError(f"{name} {what}{f' {line}' if line else ''}{f': {reason}' if reason else ''} ({where})")


@contextmanager
def blamed(slot: str, name: str, what: str, part: Any = None, method: str = "forward") -> Iterator[None]:
    """Turn any error inside into one line. `part` gives the line if the user's code was not reached."""
    try:
        yield
    except PartError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [Line(frame.f_code, number) for frame, number in frames if is_users(frame)]
        kind = "" if isinstance(error, ArchlabError) else f"{type(error).__name__}: "
        reason = f"{kind}{str(error).strip()}".partition("\n")[0]
        raise fault(slot, name, what, lines[-1] if lines else line_of(part, method), reason) from error
