"""From a table's rows to their text: which column holds it, and how a conversation is written out."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from archlab.errors import ArchlabError

_CHATS, _CONTENTS = ("messages", "conversations"), ("content", "value", "text", "parts")
_LISTS = (list, tuple, np.ndarray)
_BAD_CHARACTER = re.compile("[\0\ud800-\udfff]")
_FIRST_ROWS = 1000  # whose keys are a table's columns

Rows = Iterable[tuple[str, Any]]  # where each row is, and the row: a mapping, or the cell itself


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def columns_named(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if _plain(name) == _plain(wanted)]


def choose_column(table: object, names: Sequence[str], column: str | None) -> int:
    """The column that was asked for; otherwise `text`, a conversation, or the only one."""
    found = columns_named(column or "text", names)
    if not found and not column:
        found = [i for chat in _CHATS for i in columns_named(chat, names)][:1] or [0] * (len(names) == 1)
    if len(found) == 1:
        return found[0]
    raise no_column(table, names, column)


def no_column(table: object, names: Sequence[str], column: str | None) -> ArchlabError:
    found = columns_named(column or "text", names)
    named = [repr(name[:30]) for name in names if name]
    listed = ", ".join(named[:8]) + (", ..." if len(named) > 8 else "")
    return ArchlabError(
        f"{table} has {'more than one column' if found else 'no column'} named {column or 'text'!r}; "
        f"set text_column to one of {listed or '(none)'}, or start the table with its header"
    )


def texts_of(table: object, rows: Rows, column: str | None) -> Iterator[str]:
    """One for each row. A row that leaves the text out is empty, unless it may hold it under another name."""
    rest = iter(rows)
    first = list(islice(rest, _FIRST_ROWS))
    key, usual = None, set()
    for place, row in chain(first, rest):
        where = f"{table}, {place}"
        if isinstance(row, Mapping):
            if key is None:
                records = [row, *(x for _, x in first if isinstance(x, Mapping))]
                names = [*dict.fromkeys(chain(*records))]
                key = names[choose_column(table, [*map(str, names)], column)]
                usual = {name for record in records if key in record for name in record}
                alone = len(names) == 1 and not columns_named(column or "text", [str(key)])
            if (alone or key not in row) and (others := row.keys() - usual):
                lack = "has other columns than the first rows" if key in row else f"has no {key!r}"
                raise ArchlabError(f"{where} {lack}; is its text in {min(map(str, others))!r}?")
            row = row.get(key)
        text = _text_of(row, where)
        if bad := _BAD_CHARACTER.search(text):
            raise ArchlabError(f"{where}: U+{ord(bad[0]):04X} is not a character of any text")
        yield text


def _text_of(cell: Any, where: str) -> str:
    """A conversation gives a line `role: content` for each turn."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and cell != cell):  # NaN is pandas' empty cell
        return ""
    if isinstance(cell, _LISTS) and all(map(_is_turn, cell)):
        return "".join(f"{turn.get('role', turn.get('from'))}: {_said(turn, where)}\n" for turn in cell)
    raise ArchlabError(f"{where}: the text column holds {type(cell).__name__} values, not text")


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and ("role" in turn or {"from", "value"} <= turn.keys())


def _said(turn: Mapping[str, Any], where: str) -> str:
    if not turn.keys() & {*_CONTENTS, "tool_calls", "function_call"}:
        raise ArchlabError(f"{where}: a turn has no `content`, only {', '.join(map(str, turn))}")
    content = next((turn[key] for key in _CONTENTS if turn.get(key) is not None), None)
    if isinstance(content, _LISTS):  # pieces, of which some may be pictures
        pieces = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in content)
        return "\n".join(_text_of(piece, where) for piece in pieces if piece is not None)
    return _text_of(content, where)
