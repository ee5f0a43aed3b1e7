"""From a name or a path to the text of three splits."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from archlab.data import catalogue, tables
from archlab.data.tables import TableFile, suffix
from archlab.data.text import TextFile
from archlab.errors import ArchlabError, unknown, warn
from archlab.files import file_hash, json_hash, user_path

SPLITS = ("train", "valid", "test")
MAX_BYTES = 8 << 30
_SPLIT_WORDS = dict(train="train", valid="valid", validation="valid", val="valid", dev="valid", test="test")  # noqa: C408
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".tex", ".tokens", ".raw"}
_IF_ASKED = {*tables.SUFFIXES, ".json", ".txt"}  # read as tables once a column is named; Excel's TSV is .txt
_ABOUT = ("readme", "license", "licence")  # beside tables, these are about the data


@dataclass
class Source:
    name: str  # for captions; never a whole path
    origin: str  # finds the corpus again
    fingerprint: str  # changes when any of the files does
    parts: list[list[Iterable[str]]]  # documents: one list to cut 90/5/5, or one list a split

    def _blocks(self, part: int) -> Iterator[str]:
        size = 0
        for block in chain(*self.parts[part]):
            if (size := size + len(block)) > MAX_BYTES:
                raise ArchlabError(f"{self.name} unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            yield block

    @cached_property
    def _cuts(self) -> list[int]:
        length = sum(map(len, self._blocks(0)))
        return [0, length * 90 // 100, length * 95 // 100, length]

    def text(self, split: str) -> Iterator[str]:
        index = SPLITS.index(split)
        if len(self.parts) == len(SPLITS):
            yield from self._blocks(index)
            return
        start, stop = self._cuts[index : index + 2]
        for block in self._blocks(0):
            if stop <= 0:
                return
            if start < len(block):
                yield block[max(start, 0) : stop]
            start, stop = start - len(block), stop - len(block)


def find_source(corpus: str | Path, encoding: str | None = None, column: str | None = None) -> Source:
    """A catalogue name wins over a file of that name; `./name` or a Path asks for the file."""
    if column and isinstance(corpus, str) and corpus in (catalogue.EMBEDDED, *catalogue.CATALOGUE):
        raise ArchlabError(f"text_column names a column of your own table, and {corpus} is running text")
    if corpus == catalogue.EMBEDDED:
        text = catalogue.embedded_text()
        return Source(catalogue.EMBEDDED, catalogue.EMBEDDED, json_hash(text), [[[text]]])
    own = not (isinstance(corpus, str) and corpus in catalogue.CATALOGUE)
    try:
        if not own:
            name = origin = str(corpus)
            groups = [[path] for path in catalogue.fetch(name)]
        else:
            path = _existing(corpus)
            name, origin, groups = path.name, str(path), _own_files(path, column)
        hashes = [[file_hash(file) for file in group] for group in groups]
    except OSError as error:
        raise ArchlabError(f"cannot read {error.filename}: {error.strerror}") from None
    # Named splits keep their blank last lines, so that counts match the published ones.
    tidy_end = len(groups) == 1

    def reader(file: Path) -> Iterable[str]:
        if column or suffix(file) in tables.SUFFIXES:
            return TableFile(file, encoding, column, tidy_end=tidy_end)
        return TextFile(file, encoding, tidy_end=tidy_end, compose=own)

    kinds = [suffix(file) for file in chain(*groups)]
    fingerprint = json_hash([hashes, kinds, encoding, column, own])
    return Source(name, origin, fingerprint, [list(map(reader, group)) for group in groups])


def _existing(corpus: str | Path) -> Path:
    path = user_path(corpus)
    if str(corpus) and (path.is_file() or path.is_dir()):
        return path.absolute().resolve() if path.name in ("", "..") else path.absolute()
    if path.suffix or len(path.parts) > 1:
        raise ArchlabError(f"no text file or folder at {path.absolute()}")
    raise unknown("corpus", str(corpus), [catalogue.EMBEDDED, *catalogue.CATALOGUE])


def split_of(name: str) -> str:
    """The one split that a file's name speaks of, or ""."""
    splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else ""


def _own_files(path: Path, column: str | None) -> list[list[Path]]:
    files = _files_in(path, column) if path.is_dir() else [path]
    if column and suffix(files[0]) not in _IF_ASKED:
        raise ArchlabError(
            f"text_column needs a table ({', '.join(sorted(tables.SUFFIXES))}), and {path} is not"
        )
    if suffix(files[0]) == ".json" and not column:
        warn(f"{path.name} is read as plain text, braces and all; if it is JSON Lines, set text_column")
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise ArchlabError(f"{path} holds {size / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")
    if len(files) > 1:
        named: dict[str, list[Path]] = {split: [] for split in SPLITS}
        for file in files:
            if split := split_of(file.relative_to(path).as_posix()):
                named[split].append(file)
        if all(named.values()):
            _warn_skipped(path, sorted(set(files).difference(*named.values())), "in no one split")
            return list(named.values())
        if named["train"] and (held_out := named["valid"] or named["test"]):
            raise ArchlabError(
                f"{path} has a training file and {held_out[0].name}, but splits come in threes (train, valid "
                f"and test); add the third, or pass the training text alone to cut it 90/5/5"
            )
        words = {word for file in files for word in re.findall("[a-z]+", file.name.lower())}
        if words & {"train", "training"} and words & {*_SPLIT_WORDS, "testing", "eval", "evaluation"} - {
            "train"
        }:
            warn(f"{path.name} is joined and cut 90/5/5; for splits, name them train, valid and test")
    return [files]


def _files_in(folder: Path, column: str | None) -> list[Path]:
    """Its text files, or its tables if those are what it holds or `column` asks for them."""

    def visible(file: Path) -> bool:
        return not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)

    found = sorted((f for f in folder.rglob("*") if f.is_file() and visible(f)), key=Path.as_posix)
    chosen = [file for file in found if suffix(file) in _TEXT_SUFFIXES]
    tabular = [file for file in found if suffix(file) in tables.SUFFIXES]
    tabular = tabular or [file for file in found if column and suffix(file) == ".json"]
    reason = "not named as text" + " (text_column reads the tables instead)" * bool(tabular)
    if tabular and (column or all(file.name.lower().startswith(_ABOUT) for file in chosen)):
        chosen, reason = tabular, "not tables"
    if not chosen:
        suffixes = ", ".join(sorted(_TEXT_SUFFIXES | tables.SUFFIXES))
        raise ArchlabError(f"{folder} has no text files (looked for {suffixes})")
    _warn_skipped(folder, sorted(set(found).difference(chosen)), reason)
    return chosen


def _warn_skipped(folder: Path, files: list[Path], reason: str) -> None:
    if files:
        some = ", ".join(file.name for file in files[:3]) + (", ..." if len(files) > 3 else "")
        warn(f"left out {len(files)} file(s) of {folder.name}, {reason}: {some}")
