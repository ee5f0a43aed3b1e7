"""The three splits: the names they go by, and where a missing one comes from."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

SPLITS = ("train", "valid", "test")
_NAMES = {
    "train": "train training trn",
    "valid": "valid validation validate val vld dev eval evals evaluation evaluations heldout holdout",
    "test": "test tests testing tst devtest",
}
_WORDS = {word: split for split, its in _NAMES.items() for word in its.split()}
_GLUED = re.compile(r"(..+?)({0})|({0})(...+)".format("|".join(sorted(_WORDS, key=len, reverse=True))))


class Cut(NamedTuple):
    """A stretch of one of the parts that were given, in percent of its length."""

    part: str
    start: int = 0
    stop: int = 100


def cuts(parts: Collection[str]) -> dict[str, Cut]:
    """By split. Held-out text is never trained on, and test text is never explored on."""
    if "valid" in parts and "test" in parts:
        return {split: Cut(split) for split in SPLITS}
    if "valid" in parts:
        return {"train": Cut("train"), "valid": Cut("valid", 0, 50), "test": Cut("valid", 50)}
    if "test" in parts:
        return {"train": Cut("train", 0, 95), "valid": Cut("train", 95), "test": Cut("test")}
    return {"train": Cut("train", 0, 90), "valid": Cut("train", 90, 95), "test": Cut("train", 95)}


def words(name: str) -> tuple[str, ...]:
    """Without numbers, or any hash such as Hugging Face puts in the name of a shard."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\b[0-9a-f]{12,}\b", "", name)).lower()
    name = re.sub(r"(h[eo]ld)[ _-]out", r"\1out", name)
    return tuple(re.findall(r"[^\W\d_]+", re.sub(f"({'|'.join(_WORDS)})(set|data)s?", r"\1 \2", name)))


def unglued(names: Collection[str]) -> dict[str, str]:
    """Each name, with `wikitest` as `wiki test` if the others show that it is no word like `contest`."""
    every = {name: words(name) for name in names}
    glued = {
        word: (found[1] or found[4], found[2] or found[3])
        for word in set().union(*every.values()).difference(_WORDS)
        if (found := _GLUED.fullmatch(word))
    }
    uses = defaultdict(set, {its[0]: {""} for its in every.values() if len(its) == 1})
    for rest, word in glued.values():
        uses[rest].add(_WORDS[word])
    # Few words end in "train" but for "strain" and its kin.
    trains = any(re.search("[^s]train$", word) for word in glued)
    apart = {x: f"{rest} {word}" for x, (rest, word) in glued.items() if trains or len(uses[rest]) > 1}
    return {
        name: " ".join(apart.get(word, word) for word in its) if apart.keys() & its else name
        for name, its in every.items()
    }


def splits_in(name: str) -> set[str]:
    return {_WORDS[word] for word in words(name) if word in _WORDS}


def split_of(name: str) -> str:
    """The one split that a name speaks of, or ""."""
    return min(found) if len(found := splits_in(name)) == 1 else ""


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in (*_WORDS, "set", "data"))
