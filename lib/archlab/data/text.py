"""Reading a text file as people really save it, a block at a time."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import chardet
import pyarrow as pa

from archlab.errors import ArchlabError, first_line, warn

BLOCK = 1 << 20
_SAMPLE = 1 << 15
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_DOCUMENTS = {
    b"PAR1\x15": "Parquet (which must be named .parquet)",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive or office document",
    b"{\\rtf": "rich text",
}
# Any other code page must be named, since the same bytes are letters in many of them.
_READ_UNASKED = re.compile("utf-16|utf-32|iso2022.*|cp1252")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_GARBLED_UTF8 = re.compile("[ÂÃÄÅ][\xa1-\xbf]|â€")


class TextFile:
    """Iterates over a file's text in blocks of whole lines, with `\\n` line ends and no byte-order mark."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._stated = path, encoding

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        with self.path.open("rb") as file:
            start = file.peek(4)
            packed = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
            yield io.BufferedReader(pa.CompressedInputStream(file, packed)) if packed else file

    @cached_property
    def _detected(self) -> str:
        """From the first stretch that is more than plain ASCII."""
        with self._open() as file:
            start = file.peek(8)
            if kind := next((kind for magic, kind in _DOCUMENTS.items() if start.startswith(magic)), None):
                raise ArchlabError(f"{self.path} is {kind}, not plain text; save or unpack it as text first")
            stretches = iter(lambda: file.read(_SAMPLE) + file.readline(_SAMPLE), b"")
            sample = next((x for x in stretches if not x.isascii() or b"\x1b$" in x), b"")
        # ISO-8859-15 has the letters of Windows-1252 in the same places, and is far rarer.
        guess = chardet.detect(
            sample, prefer_superset=True, compat_names=False, exclude_encodings=["iso8859-15"]
        )
        found = guess["encoding"] or "binary"
        if found == "cp1252":
            warn(f"{self.path.name} is not UTF-8 and is read as Windows-1252; set `encoding` if it is not")
        return found

    def __iter__(self) -> Iterator[str]:
        try:
            encoding = self._stated or (
                self._detected if _READ_UNASKED.fullmatch(self._detected) else "utf-8"
            )
            with self._open() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
                line = 1
                for number, block in enumerate(iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")):
                    self._check(block, encoding, line)
                    yield block if number else block.removeprefix("\ufeff")
                    line += block.count("\n")
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise ArchlabError(f"{self.path} is not valid {encoding} ({reason}); set `encoding`") from None
        except LookupError:
            raise ArchlabError(f"unknown text encoding {self._stated!r}") from None
        except (OSError, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise ArchlabError(f"cannot read {self.path}: {reason}") from None

    def _check(self, block: str, encoding: str, first: int) -> None:
        guessed = encoding == "cp1252" and not self._stated
        if not (bad := _NOT_TEXT.search(block) or (guessed and _GARBLED_UTF8.search(block))):
            return
        line = first + block.count("\n", 0, bad.start())
        if "\0" in block:
            raise ArchlabError(
                f"{self.path} is a binary file, not text: it has a zero byte near line {line} "
                "(if it is UTF-16 with no byte-order mark, set encoding='utf-16-le')"
            )
        if bad.re is _GARBLED_UTF8:
            raise ArchlabError(
                f"{self.path} mixes UTF-8, as on line {line}, with other bytes; save it as UTF-8"
            )
        other = not self._stated and self._detected not in (encoding, "binary")
        raise ArchlabError(
            f"{self.path} is not valid {encoding.upper()} at line {line}; save it as UTF-8, or set `encoding`"
            + (f" (it may be {self._detected!r})" if other else "")
        )


def with_tidy_end(blocks: Iterable[str]) -> Iterator[str]:
    """Any text ends in exactly one newline, however its editor left it."""
    held, any_text = "", False
    for block in blocks:
        if body := block.rstrip("\n"):
            yield held + body
            held, any_text = "", True
        held += block[len(body) :]
    if any_text:
        yield "\n"


def unpacked_name(path: Path) -> Path:
    return Path(re.sub(r"(?i)\.(gz|zstd?)$", "", path.name))


def suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()
