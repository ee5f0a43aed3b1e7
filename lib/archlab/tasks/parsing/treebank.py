"""From a name or from files to a treebank's splits."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from archlab.data import catalogue
from archlab.data.overlap import PASSAGE
from archlab.data.splits import SPLITS, split_of
from archlab.errors import ArchlabError, unknown
from archlab.files import read_json
from archlab.tasks.parsing.conllu import FORM, Sentence, conllu_path, parse_conllu, read_conllu
from archlab.tasks.parsing.grammar import generated_conllu
from archlab.tasks.parsing.lexicon import Lexicon, Trees

GENERATED = "generated"
PathLike = str | os.PathLike[str]
TreebankLike = PathLike | Mapping[str, PathLike | None]


@dataclass(frozen=True, repr=False, eq=False)
class Treebank:
    name: str
    origin: str  # finds it again
    tokenizer: Lexicon
    splits: dict[str, Trees]
    whole: "Treebank | None" = None  # with its repeated passages, if any were left out

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @cached_property
    def hash(self) -> str:
        """Of the words and trees, so the same treebank saved another way is the same."""
        digest = hashlib.sha256(self.tokenizer.to_json())
        for trees in self.splits.values():
            digest.update(json.dumps([np.asarray(part).tolist() for part in astuple(trees)]).encode())
        return digest.hexdigest()

    def left_out(self, split: str) -> int:
        """How many of its sentences are not scored, since they repeat the training text."""
        return len((self.whole or self).trees(split).lengths) - len(self.trees(split).lengths)

    @property
    def caveat(self) -> str:
        """A sentence on how much held-out text is left out, or "" if none is."""
        counts = " and ".join(f"{n:,} {split}" for split in self.splits if (n := self.left_out(split)))
        return f"In {self.name}, {counts} sentence(s) repeat the training text and are not scored." * bool(
            counts
        )

    def trees(self, split: str) -> Trees:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        if split not in self.splits:
            raise ArchlabError(f"the treebank {self.name} was given no {split} file")
        return self.splits[split]

    def __repr__(self) -> str:
        sizes = " / ".join(f"{len(trees.lengths):,}" for trees in self.splits.values())
        return f"Treebank({self.name!r}: {sizes} sentences)"


def load_treebank(source: TreebankLike, tags: bool = True, encoding: str | None = None) -> Treebank:
    """A catalogue name, `generated`, a CoNLL-U file, a folder of them, or {split: file}."""
    name, origin, splits = read_splits(source, encoding)
    lexicon = Lexicon.fit(splits["train"], tags)
    whole = Treebank(name, origin, lexicon, {split: lexicon.encode(its) for split, its in splits.items()})
    if origin in (GENERATED, *catalogue.TREEBANKS):  # whose scores must compare with published ones
        return whole
    known = {tuple(sentence.column(FORM)) for sentence in splits["train"]}
    trees = dict(whole.splits)
    for split in [*splits][1:]:
        if not (kept := _without_repeats(splits[split], known)):
            raise ArchlabError(f"the whole {split} split of {name} also stands in its training sentences")
        if len(kept) < len(splits[split]):
            trees[split] = lexicon.encode(kept)
    return Treebank(name, origin, lexicon, trees, whole)


def _without_repeats(sentences: list[Sentence], known: set[tuple[str, ...]]) -> list[Sentence]:
    """Known sentences stay where together they are shorter than a passage, as a "Thank you." is."""
    kept = []
    for repeated, group in groupby(sentences, lambda sentence: tuple(sentence.column(FORM)) in known):
        some = list(group)
        if not repeated or len(" ".join(form for x in some for form in x.column(FORM)).encode()) < PASSAGE:
            kept += some
    return kept


def read_splits(
    source: TreebankLike, encoding: str | None = None
) -> tuple[str, str, dict[str, list[Sentence]]]:
    """A name, an origin and each split's sentences. A lone file is cut 90/5/5, in order."""
    if source in (GENERATED, catalogue.EMBEDDED):
        return (
            GENERATED,
            GENERATED,
            _cut(GENERATED, {"train": list(parse_conllu(generated_conllu(), GENERATED, True))}),
        )
    if isinstance(source, str) and source in catalogue.TREEBANKS:
        name, origin, files = source, source, dict(zip(SPLITS, catalogue.fetch(source), strict=True))
    else:
        name, files = _own_files(source)
        origin = json.dumps({split: str(path) for split, path in files.items()})
    found = {
        split: [s for s in read_conllu(path, True, encoding) if s.words] for split, path in files.items()
    }
    return name, origin, _cut(name, found)


def _own_files(source: TreebankLike) -> tuple[str, dict[str, Path]]:
    if isinstance(source, str) and source.startswith('{"train": '):  # a stored origin
        source = read_json(source)
    if isinstance(source, Mapping):
        if stray := [key for key in source if not split_of(str(key))]:
            raise unknown("split", stray[0], SPLITS)
        files = {split_of(key): conllu_path(path) for key, path in source.items() if path}
        if len(files) < sum(map(bool, source.values())):
            raise ArchlabError(f"two of {', '.join(source)} name the same split")
        if "train" not in files:
            raise ArchlabError("a treebank needs a train file")
        if not files["train"].is_file():
            raise ArchlabError(
                f"with a dev or test file, train must be a file too, and {files['train']} is not"
            )
        return files["train"].name, {split: files[split] for split in SPLITS if split in files}
    if not isinstance(source, str | os.PathLike):
        raise ArchlabError(f"a treebank is a name, a path or {{split: path}}, not a {type(source).__name__}")
    path = conllu_path(source)
    if not path.exists() and not path.suffix and len(Path(source).parts) == 1:
        raise unknown("treebank", str(source), [GENERATED, *catalogue.TREEBANKS])
    if not path.is_dir():
        return path.name, {"train": path}
    found = sorted(f for f in path.iterdir() if re.fullmatch(r"[^.].*\.conllu(\.gz|\.zst)?", f.name, re.I))
    named = {split: [file for file in found if split_of(file.name) == split] for split in SPLITS}
    if len(found) == 1:
        return path.resolve().name, {"train": found[0]}
    if not named["train"] or sum(map(bool, named.values())) < len(found):
        raise ArchlabError(
            f"{path} should hold one .conllu file with train in its name, and at most one each with dev and "
            f"test, and no other; it has {', '.join(file.name for file in found[:6]) or 'none'}"
        )
    return path.resolve().name, {split: group[0] for split, group in named.items() if group}


def _cut(name: str, splits: dict[str, list[Sentence]]) -> dict[str, list[Sentence]]:
    """Without a validation file, the training file's last twentieth is one; a lone file also gives a test."""
    if "valid" in splits:
        return splits
    train, missing = splits["train"], [split for split in SPLITS if split not in splits]
    size = max(1, len(train) // 20)
    if (kept := len(train) - size * len(missing)) < 1:
        raise ArchlabError(
            f"{name} has {len(train)} sentence(s), too few to hold some out; add more, or a dev file"
        )
    splits = splits | {split: train[kept + i * size :][:size] for i, split in enumerate(missing)}
    return {split: splits[split] for split in SPLITS} | {"train": train[:kept]}
