"""What a parser knows of words and labels, and sentences as its arrays."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, Self

import numpy as np

from archlab.files import read_json
from archlab.tasks.parsing.conllu import DEPREL, FEATS, FORM, UPOS, XPOS, Sentence
from archlab.training.config import IGNORED

# Each field of a word, and how often training hides it so that unseen values are no surprise.
FORM_FIELDS = {"word": 0.3, "prefix": 0.3, "suffix": 0.3, "ending": 0.1, "shape": 0.1}
TAG_FIELDS = {"upos": 0.05, "xpos": 0.1, "feats": 0.1}
_TAG_COLUMNS = {"UPOS": UPOS, "XPOS": XPOS, "FEATS": FEATS}
_SEEN = 2  # times, for a value to get an embedding of its own


@lru_cache(maxsize=1 << 16)
def _form_fields(form: str) -> tuple[str, ...]:
    form = unicodedata.normalize("NFC", form)
    word, shape = form.casefold(), (kind for kind, _ in groupby(map(unicodedata.category, form)))
    return word, word[:3], word[-3:], word[-1:], "".join(shape)[:8]


def _fields(word: list[str], tags: bool) -> tuple[str, ...]:
    return _form_fields(word[FORM]) + ((word[UPOS], word[XPOS], word[FEATS]) if tags else ())


def _fingerprint(sentence: Sentence) -> str:
    text = unicodedata.normalize("NFC", "\t".join(sentence.column(FORM)))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def relation(label: str) -> str:
    """The universal part of a label. The official scorer ignores subtypes such as the poss of nmod:poss."""
    return label.partition(":")[0]


@dataclass(frozen=True)
class Trees:
    """Sentences end to end, a row a word."""

    lengths: np.ndarray
    ids: np.ndarray  # [words, fields]
    heads: np.ndarray  # 0 where there is no tree
    labels: np.ndarray  # IGNORED for one that training never saw
    relations: np.ndarray  # as text
    punctuation: np.ndarray
    shared: int  # sentences that are also in the training data

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


class Lexicon:
    """Fitted on training sentences, and stored with a run where a language model's tokenizer would be."""

    kind = "treebank"

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.labels, self.tags = state, state["labels"], state["tags"]
        self.dropout = list((FORM_FIELDS | (TAG_FIELDS if self.tags else {})).values())
        self.root = len(self.dropout)  # the ids before it are the fields' unknowns
        self.vocab_size = self.root + 1 + sum(map(len, state["values"]))

    @classmethod
    def fit(cls, sentences: Sequence[Sentence], tags: bool) -> Self:
        words = [word for sentence in sentences for word in sentence.words]
        tags = tags and cls.any_tags(sentences)
        counts = map(Counter, zip(*(_fields(word, tags) for word in words), strict=True))
        return cls(
            {
                "tags": tags,
                "values": [sorted(value for value, n in seen.items() if n >= _SEEN) for seen in counts],
                "labels": sorted({word[DEPREL] for word in words}),
                "root_labels": sorted({s.words[s.heads.index(0)][DEPREL] for s in sentences}),
                "arc_labels": sorted(
                    {w[DEPREL] for s in sentences for w, h in zip(s.words, s.heads, strict=True) if h}
                ),
                "sentences": sorted(set(map(_fingerprint, sentences))),
            }
        )

    @staticmethod
    def any_tags(sentences: Sequence[Sentence]) -> bool:
        return any(word[c] != "_" for s in sentences for word in s.words for c in _TAG_COLUMNS.values())

    def lacking(self, sentences: Sequence[Sentence]) -> list[str]:
        """The tag columns that training had and these sentences leave empty."""
        learned = zip(_TAG_COLUMNS.items(), self.state["values"][len(FORM_FIELDS) :], strict=False)
        return [
            name
            for (name, column), values in learned
            if set(values) - {"_"} and all(word[column] == "_" for s in sentences for word in s.words)
        ]

    def to_json(self) -> bytes:
        return json.dumps({"kind": self.kind, "state": self.state}).encode()

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        return cls(read_json(content)["state"])

    def encode(self, sentences: Sequence[Sentence], trees: bool = True) -> Trees:
        numbers = iter(range(self.root + 1, self.vocab_size))
        known = [{value: next(numbers) for value in values} for values in self.state["values"]]
        words = [word for sentence in sentences for word in sentence.words]
        columns = zip(*(_fields(word, self.tags) for word in words), strict=True)
        ids = [[known[field].get(value, field) for value in column] for field, column in enumerate(columns)]
        labels, trained_on = {label: i for i, label in enumerate(self.labels)}, set(self.state["sentences"])
        return Trees(
            np.array([len(sentence.words) for sentence in sentences]),
            np.array(ids, np.int32).T,
            np.array(
                [head for sentence in sentences for head in sentence.heads] if trees else [0] * len(words)
            ),
            np.array([labels.get(word[DEPREL], IGNORED) for word in words]),
            np.array([relation(word[DEPREL]) for word in words]),
            np.array([word[UPOS] == "PUNCT" or relation(word[DEPREL]) == "punct" for word in words]),
            sum(_fingerprint(sentence) in trained_on for sentence in sentences),
        )
