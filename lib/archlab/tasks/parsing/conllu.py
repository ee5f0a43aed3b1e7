"""CoNLL-U in and out. Lines are kept as they came, so that annotating changes two columns and no more."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from archlab.data.text import TextFile
from archlab.errors import ArchlabError
from archlab.files import user_path

FORM, UPOS, XPOS, FEATS, HEAD, DEPREL = 1, 3, 4, 5, 6, 7
MAX_WORDS = 5000  # in a sentence; time and memory grow with its square
_LONGEST_NAME = 215  # bytes; a draft's name is 38 longer, and file systems allow 255
MAX_BYTES = 1 << 30
_NUMBER, _NOT_A_WORD = re.compile("[0-9]{1,9}"), re.compile("[0-9]+[-.][0-9]+")


@dataclass
class Sentence:
    """`words` are the syntactic words. Comments, multi-word tokens and empty nodes are only in `lines`."""

    lines: list[str] = field(default_factory=list)
    words: list[list[str]] = field(default_factory=list)  # ten columns each
    places: list[int] = field(default_factory=list)  # of each word in `lines`
    first_line: int = 1

    def column(self, index: int) -> list[str]:
        return [word[index] for word in self.words]

    @property
    def heads(self) -> list[int]:
        return [int(word[HEAD]) for word in self.words]

    def text(self, heads: Sequence[int], labels: Sequence[str]) -> str:
        """The sentence with this tree, and the blank line that ends it."""
        lines = list(self.lines)
        for place, word, head, label in zip(self.places, self.words, heads, labels, strict=True):
            lines[place] = "\t".join([*word[:HEAD], str(head), label, *word[DEPREL + 1 :]])
        return "\n".join(lines) + "\n\n"


def conllu_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArchlabError(f"give the path of one CoNLL-U file, not a {type(path).__name__}")
    found = user_path(path).absolute()
    if "\n" in str(found) or any(len(os.fsencode(part)) > _LONGEST_NAME for part in found.parts):
        raise ArchlabError(f"{str(path)[:40]!r}... is not a usable path; give a file's name, not its text")
    return found


def read_conllu(path: Path, trees: bool, encoding: str | None = None) -> list[Sentence]:
    """With `trees`, every sentence must have a valid one. A block of comments alone has no words."""
    if not path.is_file():
        raise ArchlabError(f"there is no file {path}")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ArchlabError(f"{path} holds {size / 2**30:.1f} GiB; the limit for CoNLL-U is 1 GiB")
    text = "".join(TextFile(path, encoding))
    sentences = list(parse_conllu(text, str(path), trees))
    if not any(sentence.words for sentence in sentences):
        raise ArchlabError(f"{path} has no sentences")
    return sentences


def parse_conllu(text: str, name: str, trees: bool) -> Iterator[Sentence]:
    def fault(number: int, what: str) -> ArchlabError:
        return ArchlabError(f"{name}, line {number}: {what}")

    sentence = Sentence()
    # Not splitlines, which also cuts at characters that a form may hold.
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.lstrip("\ufeff ")  # files that were joined keep their byte-order marks
        if not line.strip():
            if trees and (problem := _tree_problem(sentence)):
                raise fault(sentence.first_line + sentence.places[problem[0]], problem[1])
            if sentence.lines:
                yield sentence
            sentence = Sentence(first_line=number + 1)
            continue
        if line.startswith("#"):
            sentence.lines.append(line)
            continue
        columns = line.rstrip(" \t").split("\t")
        if len(columns) != 10:
            hint = "; columns are parted by tabs, not spaces" * (len(columns) == 1 and " " in line)
            raise fault(number, f"a CoNLL-U line has 10 columns, and this has {len(columns)}{hint}")
        if "" in columns:
            raise fault(number, f"column {columns.index('') + 1} is empty; write _ for no value")
        if not _NOT_A_WORD.fullmatch(columns[0]):
            if columns[0] != str(expected := len(sentence.words) + 1):
                hint = "; is a blank line missing before it?" * (columns[0] == "1")
                raise fault(number, f"the ID should be {expected}, not {columns[0][:20]!r}{hint}")
            if expected > MAX_WORDS:
                raise fault(number, f"a sentence may have at most {MAX_WORDS:,} words")
            sentence.words.append(columns)
            sentence.places.append(len(sentence.lines))
        sentence.lines.append("\t".join(columns))


def _tree_problem(sentence: Sentence) -> tuple[int, str] | None:
    """The index of the word at fault, and the fault."""
    for index, (head, label) in enumerate(word[HEAD : DEPREL + 1] for word in sentence.words):
        if "_" in (head, label):
            return index, "training and scoring need a HEAD and a DEPREL for each word, and this has _"
        if not (_NUMBER.fullmatch(head) and int(head) <= len(sentence.words)):
            return index, f"the HEAD {head[:20]!r} should be a number from 0 to {len(sentence.words)}"
    heads, rooted = [0, *sentence.heads], {0}
    if len(roots := [word for word, head in enumerate(heads) if head == 0]) > 2:
        return roots[2] - 1, "this is the sentence's second root"
    for word in range(1, len(heads)):
        walked = set()
        while word not in rooted:
            if word in walked:
                return word - 1, "this word is on a cycle of heads, so the sentence is not a tree"
            walked.add(word)
            word = heads[word]
        rooted |= walked
    return None
