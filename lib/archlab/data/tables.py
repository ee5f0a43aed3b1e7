"""The text column of a CSV, JSON Lines or Parquet file, read as a text file with a row on each line."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from archlab.data.text import BLOCK, TextFile, with_tidy_end
from archlab.errors import ArchlabError

SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}
LONGEST_ROW = 64 << 20  # characters
_QUOTED = re.compile('"(?:[^"]|"")*+"')
_BAD_CHARACTER = re.compile("[\0\ud800-\udfff]")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TableFile:
    """Iterates like a `TextFile`. An empty cell is an empty line, and no row gets a second line end."""

    def __init__(self, path: Path, encoding: str | None, column: str | None, *, tidy_end: bool) -> None:
        self.path, self._column, self._tidy_end = path, column, tidy_end
        self._text = TextFile(path, encoding, tidy_end=False, compose=False)

    def __iter__(self) -> Iterator[str]:
        return with_tidy_end(self._blocks()) if self._tidy_end else self._blocks()

    def _blocks(self) -> Iterator[str]:
        readers = {".csv": self._csv, ".tsv": self._csv, ".txt": self._csv, ".parquet": self._parquet}
        held, size = [], 0
        for place, cell in readers.get(suffix(self.path), self._json_lines)():
            cell = "" if cell is None or cell != cell else cell  # NaN is pandas' empty cell
            if not isinstance(cell, str):
                raise ArchlabError(
                    f"{self.path}, {place}: the text column holds {type(cell).__name__} values, not text"
                )
            if bad := _BAD_CHARACTER.search(cell):
                raise ArchlabError(
                    f"{self.path}, {place}: U+{ord(bad[0]):04X} is not a character of any text"
                )
            held.append(cell.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n")
            if (size := size + len(cell) + 1) > BLOCK:
                yield unicodedata.normalize("NFC", "".join(held))
                held, size = [], 0
        yield unicodedata.normalize("NFC", "".join(held))

    def _find(self, names: Sequence[str]) -> list[int]:
        def plain(name: str) -> str:
            return unicodedata.normalize("NFC", name).strip().casefold()

        wanted = self._column or "text"
        exact = [index for index, name in enumerate(names) if name == wanted]
        return exact or [index for index, name in enumerate(names) if plain(name) == plain(wanted)]

    def _choose(self, names: Sequence[str], surely_names: bool = True) -> int:
        """The column that was asked for; otherwise `text`, or the only one."""
        found = self._find(names) or [0] * (len(names) == 1 and surely_names and not self._column)
        if len(found) == 1:
            return found[0]
        fault = "more than one column" if self._find(names) else "no column"
        named = [repr(name[:30]) for name in names if name]
        listed = ", ".join(named[:8]) + (", ..." if len(named) > 8 else "")
        raise ArchlabError(
            f"{self.path} has {fault} named {self._column or 'text'!r}; "
            f"set text_column to one of {listed or '(none)'}, or start the table with its header"
        )

    def _lines(self) -> Iterator[str]:
        """Cut at line ends alone: `splitlines` would also cut at separators that are part of the text."""
        rest = ""
        for block in self._text:
            *whole, rest = (rest + block).split("\n")
            yield from (line + "\n" for line in whole)
            if len(rest) > LONGEST_ROW:
                raise ArchlabError(
                    f"{self.path} has a row of over {LONGEST_ROW:,} characters, which is the limit"
                )
        yield from [rest] * bool(rest)

    def _csv(self) -> Iterator[tuple[str, Any]]:
        lines, skipped = self._lines(), 0
        header, marks = "", ["\t", ",", ";"] if suffix(self.path) != ".csv" else [",", ";", "\t"]
        for header in lines:
            if hint := re.fullmatch("sep=(.)\n", header):  # Excel's
                marks = [hint[1]]
            elif header.strip():
                break
            skipped += 1
        if not header.strip():
            return
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        heads = {mark: next(csv.reader([header.rstrip("\n")], delimiter=mark)) for mark in marks}
        mark = max(marks, key=lambda mark: (bool(self._find(heads[mark])), len(heads[mark])))
        spaced = 0 < header.count(mark) == header.count(f"{mark} ")
        bare = mark == "\t" and len(heads[mark]) > 1 and self._quotes_are_text(len(heads[mark]))
        quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        rows = csv.reader(
            itertools.chain([header], lines),
            delimiter=mark,
            quoting=quoting,
            skipinitialspace=spaced,
            strict=True,
        )
        start = skipped + 1
        try:
            names = next(rows)
            index, start = self._choose(names, surely_names=False), skipped + rows.line_num + 1
            for row in rows:
                row = [] if len(row) == 1 < len(names) and not row[0].strip() else row
                if row and (any(row[len(names) :]) or len(row) < len(names)):
                    raise csv.Error(f"{len(row)} cell(s) under a header of {len(names)}")
                if row or len(names) == 1:
                    yield f"line {start}", row[index] if row else ""
                start = skipped + rows.line_num + 1
        except csv.Error as error:
            raise ArchlabError(
                f"{self.path}, line {start}: {error}; text that holds {mark!r}, a quote or a line end "
                "must be in quotes, with its own quotes doubled"
            ) from None

    def _quotes_are_text(self, columns: int) -> bool:
        """Many TSV files quote nothing. In those each line is a whole row, and some quote opens no cell."""
        stray = False
        for line in filter(str.strip, self._lines()):
            if len(cells := line.removesuffix("\n").split("\t")) != columns:
                return False
            stray = stray or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
        return stray

    def _json_lines(self) -> Iterator[tuple[str, Any]]:
        key = None
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply")
                raise ArchlabError(
                    f"{self.path}, line {number} is not JSON ({reason}); each line should be one object"
                ) from None
            if isinstance(row, dict):
                names = list(row)
                if key is None:
                    key = names[self._choose(names)]
                if key not in row:
                    raise ArchlabError(f"{self.path}, line {number} has no {key!r}")
                row = row[key]
            elif not isinstance(row, str):
                raise ArchlabError(
                    f"{self.path}, line {number} is not an object; JSON Lines has one on each line"
                )
            yield f"line {number}", row

    def _parquet(self) -> Iterator[tuple[str, Any]]:
        try:
            import pyarrow as pa
            from pyarrow import parquet
        except ImportError:
            raise ArchlabError(f"reading {self.path.name} needs pyarrow: run pip install pyarrow") from None
        try:
            with self.path.open("rb") as raw, parquet.ParquetFile(raw) as file:
                name = file.schema_arrow.names[self._choose(file.schema_arrow.names)]
                batches: Iterable[Any] = file.iter_batches(1024, columns=[name])
                cells = itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
                yield from ((f"row {number}", cell) for number, cell in enumerate(cells, 1))
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise ArchlabError(
                f"{self.path} is not a whole Parquet file: {str(error).splitlines()[0]}"
            ) from None
