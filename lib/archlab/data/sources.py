"""From a catalogue name, or from files, to the text of three splits."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from archlab.data import catalogue, layout, splits
from archlab.data.splits import SPLITS as SPLITS
from archlab.data.tables import TableFile
from archlab.data.text import TextFile, suffix, with_tidy_end
from archlab.errors import ArchlabError
from archlab.files import file_hash, json_hash

MAX_BYTES = 8 << 30


@dataclass
class Source:
    name: str  # for captions; never a whole path
    origin: str  # finds the corpus again
    fingerprint: str  # changes when any of the files does
    parts: dict[str, list[Iterable[str]]]  # the documents of each split that was given
    compose: bool = True  # joins accents to their letters (Unicode NFC), as most systems store them
    _lengths: dict[str, int] = field(default_factory=dict)

    def _blocks(self, part: str) -> Iterator[str]:
        documents, size = self.parts[part], 0
        # Three named splits keep their blank last lines, so that counts match the published ones.
        for block in chain(*(documents if len(self.parts) == len(SPLITS) else map(with_tidy_end, documents))):
            if (size := size + len(block)) > MAX_BYTES:
                raise ArchlabError(f"{self.name} unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            yield unicodedata.normalize("NFC", block) if self.compose else block

    def text(self, split: str) -> Iterator[str]:
        part, *shares = splits.cuts(self.parts)[split]
        if shares == [0, 100]:
            yield from self._blocks(part)
            return
        if part not in self._lengths:
            self._lengths[part] = sum(map(len, self._blocks(part)))
        start, stop = (self._lengths[part] * share // 100 for share in shares)
        for block in self._blocks(part):
            if stop <= 0:
                return
            if start < len(block):
                yield block[max(start, 0) : stop]
            start, stop = start - len(block), stop - len(block)


def is_named(corpus: object) -> bool:
    """A catalogue name wins over a file of that name; `./name` or a Path asks for the file."""
    return isinstance(corpus, str) and corpus in catalogue.names()


def find_source(name: str) -> Source:
    """Of the catalogue. Its text is kept as it was published."""
    if name in catalogue.IN_PYTHON:
        text = catalogue.IN_PYTHON[name]()
        return Source(name, name, json_hash(text), {"train": [[text]]}, compose=False)
    files = dict(zip(SPLITS, catalogue.fetch(name), strict=False))
    fingerprint = json_hash([*map(file_hash, files.values())])
    return Source(
        name, name, fingerprint, {split: [TextFile(x)] for split, x in files.items()}, compose=False
    )


def own_source(path: Path, groups: layout.Groups, encoding: str | None, column: str | None) -> Source:
    """Of the files that were chosen at `path`."""
    files = [*chain(*groups.values())]
    if column and (
        plain := [x for x in files if layout.kind(x) not in ("table", "") and suffix(x) != ".txt"]
    ):
        raise ArchlabError(f"text_column needs a table, such as a CSV, and {plain[0]} is not")
    if (size := layout.size(files)) > MAX_BYTES:
        raise ArchlabError(f"{path} holds {size / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")

    def reader(file: Path) -> Iterable[str]:
        return (
            TableFile(file, encoding, column)
            if column or layout.kind(file) == "table"
            else TextFile(file, encoding)
        )

    hashes = {split: [(file_hash(file), suffix(file)) for file in its] for split, its in groups.items()}
    parts = {split: [*map(reader, its)] for split, its in groups.items()}
    return Source(path.name, str(path), json_hash([hashes, encoding, column]), parts)
