"""The text column of a CSV, JSON, Parquet or Arrow file, read as a text file with a row on each line."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from archlab.data.text import BLOCK, TextFile, suffix
from archlab.errors import ArchlabError, first_line

_JSON, _COLUMNAR = {".jsonl", ".ndjson", ".json"}, {".parquet", ".arrow"}
SUFFIXES = {".csv", ".tsv", *_JSON, *_COLUMNAR}
LONGEST_ROW = 64 << 20  # characters
_LONGEST_ARRAY = 256  # blocks of text
_TITLE_LINES = 20  # that may stand above a header
_BATCH = 1024  # rows
_QUOTED = re.compile('"(?:[^"]|"")*+"')
_CHATS, _CONTENTS = ("messages", "conversations"), ("content", "value", "text", "parts")
_LISTS = (list, tuple, np.ndarray)
_BAD_CHARACTER = re.compile("[\0\ud800-\udfff]")
_FIRST_ROWS = 1000  # whose keys are a table's columns

Rows = Iterable[tuple[str, Any]]  # where each row is, and the row: a mapping, or the cell itself


class TableFile:
    """Iterates like a `TextFile`. An empty cell is an empty line, and no row gets a second line end."""

    def __init__(self, path: Path, encoding: str | None, column: str | None) -> None:
        self._text, self._column = TextFile(path, encoding), column

    def __iter__(self) -> Iterator[str]:
        path, held, size = self._text.path, [], 0
        if suffix(path) in _COLUMNAR:
            rows = _columnar_rows(path, self._column)
        else:
            rows = _json_rows(self._text) if suffix(path) in _JSON else _csv_rows(self._text, self._column)
        for text in texts_of(path, rows, self._column):
            held.append(text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n")
            if (size := size + len(text) + 1) > BLOCK:
                yield "".join(held)
                held, size = [], 0
        yield "".join(held)


class _Lines(io.TextIOBase):
    """A file that counts the lines read from it, so that an error can name one."""

    def __init__(self, text: TextFile) -> None:
        self.number, self._lines = 0, self._cut(text)

    @staticmethod
    def _cut(text: TextFile) -> Iterator[str]:
        rest = ""
        for block in text:
            *whole, rest = (rest + block).split("\n")
            yield from (line + "\n" for line in whole)
            if len(rest) > LONGEST_ROW:
                raise ArchlabError(f"{text.path} has a row of over {LONGEST_ROW:,} characters, the limit")
        yield rest

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = next(self._lines, "")
        self.number += bool(line)
        return line


def _columnar_rows(path: Path, column: str | None) -> Rows:
    try:
        with path.open("rb") as raw:
            if suffix(path) == ".parquet":
                file = parquet.ParquetFile(raw)
                name = file.schema_arrow.names[_choose_column(path, file.schema_arrow.names, column)]
                batches = file.iter_batches(_BATCH, columns=[name])
            else:
                batches = pa.ipc.open_stream(raw)
                name = batches.schema.names[_choose_column(path, batches.schema.names, column)]
            cells = chain.from_iterable(batch.column(name).to_pylist() for batch in batches)
            yield from ((f"row {number}", {name: cell}) for number, cell in enumerate(cells, 1))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ArchlabError(
            f"{path} is not a whole {suffix(path)[1:].title()} file: {first_line(error)}"
        ) from None


def _json_rows(text: TextFile) -> Rows:
    """JSON Lines, or one array. pandas' parser drops broken characters and refuses long whole numbers."""
    lines = _Lines(text)
    array = next(filter(str.strip, _Lines(text)), "").lstrip().startswith("[")
    try:
        if array:
            if len(blocks := list(islice(text, _LONGEST_ARRAY + 1))) > _LONGEST_ARRAY:
                raise ArchlabError(f"{text.path} is one JSON array, too long to hold; save it as JSON Lines")
            rows: Rows = ((f"record {n}", row) for n, row in enumerate(json.loads("".join(blocks)), 1))
        else:
            rows = ((f"line {lines.number}", json.loads(line)) for line in lines if line.strip())
        for place, row in rows:
            if not isinstance(row, dict | str):
                raise ArchlabError(f"{text.path}, {place} is not an object")
            yield place, row
    except (ValueError, RecursionError) as error:
        line = lines.number or getattr(error, "lineno", 1)
        raise ArchlabError(
            f"{text.path}, line {line} is not JSON ({getattr(error, 'msg', None) or first_line(error)}); "
            "each line should be one object, or the whole file one array of them"
        ) from None


def _header(text: TextFile, column: str | None) -> tuple[int, str, list[str]]:
    """The first line that names the column: its index, its separator and its cells."""
    marks = ",;\t|" if suffix(text.path) == ".csv" else "\t,;|"
    top = enumerate(islice(_Lines(text), _TITLE_LINES + 1))
    cells = {(at, x): next(csv.reader([line.rstrip("\n")], delimiter=x)) for at, line in top for x in marks}
    if named := [key for key in cells if _columns_named(column or "text", cells[key])]:
        # A title may be "Text", so a wider line wins if the next one fits under it.
        widths = {key: len(its) for key, its in cells.items()}
        fitting = [
            (at, x) for at, x in named if at == named[0][0] or widths[at, x] == widths.get((at + 1, x))
        ]
        at, mark = max(fitting, key=widths.__getitem__)
        # A cell of data may say "text" too. Then the true header, as wide and with no number, is above it.
        above = ([*filter(str.strip, cells[index, mark])] for index in range(at))
        if not any(len(x) >= max(2, widths[at, mark]) and not re.search(r"\b\d", " ".join(x)) for x in above):
            return at, mark, cells[at, mark]
    raise _no_column(text.path, max((cells[0, x] for x in marks), key=len), column)


def _quotes_nothing(lines: Iterable[str], width: int) -> bool:
    """Many TSV files are so. Each line is then a row as it stands, and some quote opens no quoted cell."""
    stray = False
    for cells in (line.removesuffix("\n").split("\t") for line in lines if line.strip()):
        if len(cells) < width or any(cells[width:]):
            return False
        stray = stray or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return stray


def _csv_rows(text: TextFile, column: str | None) -> Rows:
    if not any(map(str.strip, text)):
        return
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    at, mark, names = _header(text, column)
    index, width, lines = _choose_column(text.path, names, column), len(names), _Lines(text)
    bare = mark == "\t" and width > 1 and _quotes_nothing(islice(_Lines(text), at, None), width)
    for _ in range(at):
        lines.readline()
    options: dict[str, Any] = {
        "sep": mark,
        "names": range(2 * width + 8),  # with room for empty cells to spare
        "quoting": csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        "skipinitialspace": width > 1 and all(name.startswith(" ") for name in names[1:]),
        "engine": "python",  # the other one passes over stray quotes and missing cells
    }
    advice = f"text that holds {mark!r}, a quote or a line end must be in quotes, with its own quotes doubled"
    try:
        frames = pd.read_csv(
            lines, dtype=object, na_filter=False, skip_blank_lines=False, chunksize=_BATCH, **options
        )
        rows = chain.from_iterable(frame.to_numpy().tolist() for frame in frames)
        for number, row in enumerate(islice(rows, 1, None), 1):
            cells = [cell for cell in row if cell is not None]
            if width > 1 and not "".join(cells).strip():
                continue
            if any(cells[width:]) or 0 < len(cells) < width:
                raise ArchlabError(
                    f"{text.path}, row {number}: {len(cells)} cell(s) under a header of {width}; {advice}"
                )
            yield f"row {number}", row[index]
    except (pd.errors.ParserError, csv.Error) as error:
        raise ArchlabError(f"{text.path}, by line {lines.number}: {first_line(error)}; {advice}") from None


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _columns_named(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if _plain(name) == _plain(wanted)]


def _choose_column(table: object, names: Sequence[str], column: str | None) -> int:
    """The column that was asked for; otherwise `text`, a conversation, or the only one."""
    found = _columns_named(column or "text", names)
    if not found and not column:
        chats = [index for chat in _CHATS for index in _columns_named(chat, names)]
        found = chats[:1] if chats else [*range(len(names))]
    if len(found) == 1:
        return found[0]
    raise _no_column(table, names, column)


def _no_column(table: object, names: Sequence[str], column: str | None) -> ArchlabError:
    found = _columns_named(column or "text", names)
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
                key = names[_choose_column(table, [*map(str, names)], column)]
                usual = {name for record in records if key in record for name in record}
                alone = len(names) == 1 and not _columns_named(column or "text", [str(key)])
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
