"""Character, byte, word and BPE tokenizers. Each is fitted on training text and saved as JSON."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Self

import numpy as np
import tokenizers

from archlab.errors import ArchlabError
from archlab.files import read_json

EOS, UNK = "<eos>", "<unk>"
REPLACEMENT = "\ufffd"
_LONG_WORD = re.compile(r"([^\W_]{256}|[\W_]{256})")
# Every byte that UTF-8 uses, both cases of letters, accents, and runs of white space.
_ANY_TEXT = unicodedata.normalize(
    "NFC", "".join(map(chr, [*range(1, 0x801), *range(0x1000, 0x11000, 0x1000)])) + "a  b \n\n\tc"
)


class Tokenizer(ABC):
    kind: ClassVar[str]
    vocab_size: int
    unknown: int | None = None  # the id that stands for anything unseen in training
    splits_characters = False  # whether a token may end inside one

    def __init__(self, state: Any) -> None:
        self.state = state

    @classmethod
    def fit(cls, text: Iterable[str], vocab_size: int | None) -> Self:
        return cls(None)

    @abstractmethod
    def encode(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        """The UTF-8 bytes of text that each token of a row stands for. An unknown one stands for none."""
        return np.where(ids == self.unknown, 0, self._sizes[ids])

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([len(self.decode([i]).encode()) for i in range(self.vocab_size)], np.int32)

    def spells(self, text: str, ids: np.ndarray) -> bool:
        """Whether the ids lose nothing of the text, but for a space that some add or drop at its ends."""
        same = self.decode(ids.tolist()).strip(" ") == text.strip(" ")
        return (
            same
            and abs(int(self.sizes(ids).sum()) - len(text.encode())) <= 2
            and not (ids == self.unknown).any()
        )

    def spells_any_text(self) -> bool:
        """If so, its tokens tell how long their text was. An unknown token must be looked for besides."""
        return self.spells(_ANY_TEXT, self.encode(_ANY_TEXT))

    def admitting(self, held_out: Iterable[str]) -> Self:
        """This tokenizer, able to encode `held_out` without having learned from it."""
        return self

    def to_json(self) -> bytes:
        return json.dumps({"kind": self.kind, "state": self.state}).encode()

    @staticmethod
    def from_json(content: bytes) -> "Tokenizer":
        stored = read_json(content)
        return (TOKENIZERS | {Numbers.kind: Numbers})[stored["kind"]](stored["state"])


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self._symbols = state["characters"] + REPLACEMENT * state["unknown"]
        self.vocab_size = len(self._symbols)
        self.unknown = self.vocab_size - 1 if state["unknown"] else None
        codes = [ord(character) for character in state["characters"]]
        self._ids = np.full(max(codes, default=0) + 2, -1 if self.unknown is None else self.unknown, np.int32)
        self._ids[codes] = np.arange(len(codes))

    @classmethod
    def fit(cls, text: Iterable[str], vocab_size: int | None) -> Self:
        seen: set[str] = set()
        for block in text:
            seen.update(block)
        return cls({"characters": "".join(sorted(seen)), "unknown": False})

    def admitting(self, held_out: Iterable[str]) -> Self:
        known = set(self.state["characters"])
        return type(self)(self.state | {"unknown": not all(map(known.issuperset, held_out))})

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
        if (ids < 0).any():
            unseen = "".join(sorted(set(text) - set(self._symbols)))
            raise ArchlabError(f"the characters {unseen!r} never occur in this model's training text")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._symbols[i] for i in ids)

    def spells(self, text: str, ids: np.ndarray) -> bool:
        return not (ids == self.unknown).any()

    def spells_any_text(self) -> bool:
        return True


class ByteTokenizer(Tokenizer):
    kind = "byte"
    splits_characters = True
    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        return np.ones(ids.shape, np.int32)


class WordTokenizer(Tokenizer):
    """Words between white space, and <eos> for each line end: WikiText's convention."""

    kind = "word"
    unknown = 1

    def __init__(self, state: list[str]) -> None:
        super().__init__(state)
        self.vocab_size = len(state)
        self._ids = {word: i for i, word in enumerate(state)}

    @staticmethod
    def _words(text: str) -> list[str]:
        return text.replace("\n", f" {EOS} ").split()

    @classmethod
    def fit(cls, text: Iterable[str], vocab_size: int | None) -> Self:
        counts: Counter[str] = Counter()
        for block in text:
            counts.update(cls._words(block))
        words = sorted(counts.keys() - {EOS, UNK}, key=lambda word: (-counts[word], word))
        return cls([EOS, UNK, *words][:vocab_size])

    def encode(self, text: str) -> np.ndarray:
        return np.fromiter(map(self._ids.get, self._words(text), repeat(self.unknown)), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return re.sub(" ?\n ?", "\n", " ".join(self.state[i] if i else "\n" for i in ids))

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        """A word that follows another also stands for the space between them."""
        sizes = super().sizes(ids)
        sizes[..., 1:] += (ids[..., 1:] > self.unknown) & (ids[..., :-1] > 0)
        return sizes


class BpeTokenizer(Tokenizer):
    """Byte-level byte-pair encoding, so any text survives the round trip. It holds pretrained ones too."""

    kind = "bpe"
    splits_characters = True
    DEFAULT_SIZE = 4096

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self._model = tokenizers.Tokenizer.from_str(json.dumps(state))
        self.vocab_size = max(self._model.get_vocab().values()) + 1
        self._byte_level = '"ByteLevel"' in json.dumps([state.get("pre_tokenizer"), state.get("decoder")])
        if self._byte_level and not state.get("decoder"):  # it is often saved without one
            self._model.decoder = tokenizers.decoders.ByteLevel()
        unknown = state["model"].get("unk_token")
        self.unknown = self._model.token_to_id(unknown) if unknown else state["model"].get("unk_id")

    @classmethod
    def fit(cls, text: Iterable[str], vocab_size: int | None) -> Self:
        model = tokenizers.Tokenizer(tokenizers.models.BPE())
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size or cls.DEFAULT_SIZE,
            min_frequency=2,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        # A merge takes time that grows with the square of a word's length, and DNA is all one word.
        model.train_from_iterator((part for piece in text for part in _LONG_WORD.split(piece)), trainer)
        return cls(json.loads(model.to_str()))

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._model.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._model.decode(list(ids), skip_special_tokens=False))

    @cached_property
    def _sizes(self) -> np.ndarray:
        """A token may be part of a character, and may lose its space at the start of a text."""
        sizes, added = np.zeros(self.vocab_size, np.int32), self._model.get_added_tokens_decoder()
        before = self.encode("a").tolist()
        for token, i in self._model.get_vocab().items():
            if self._byte_level:
                sizes[i] = len(token.encode() if i in added else token)
            elif self.state["model"].get("byte_fallback") and re.fullmatch("<0x..>", token):
                sizes[i] = 1
            else:
                sizes[i] = len(self.decode([*before, i]).encode()) - len(self.decode(before).encode())
        return sizes


class Numbers(Tokenizer):
    """For tokens whose meaning is not known. Text is their ids, with spaces between them."""

    kind = "numbers"

    def __init__(self, state: int) -> None:
        super().__init__(state)
        self.vocab_size = state

    def encode(self, text: str) -> np.ndarray:
        words = text.split()
        if not words or not all(word.isdecimal() and int(word) < self.vocab_size for word in words):
            raise ArchlabError(f"this run's prompt is token ids below {self.vocab_size}, such as '1 0 1'")
        return np.array([*map(int, words)])

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        """What is usual for characters or for pieces of words. It only sets how long a repeat must be."""
        return np.full(ids.shape, 1 if self.vocab_size <= 512 else 4, np.int32)

    def spells_any_text(self) -> bool:
        return False


TOKENIZERS: dict[str, type[Tokenizer]] = {
    tokenizer.kind: tokenizer for tokenizer in (CharTokenizer, ByteTokenizer, WordTokenizer, BpeTokenizer)
}
_PIECE = 1 << 16
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def in_whole_words(text: Iterable[str]) -> Iterator[str]:
    """Cut text again where words end, so encoding piece by piece equals encoding it all at once."""
    held = ""
    for block in text:
        held += block
        start = 0
        while len(held) - start > _PIECE:
            found = _LAST_WORD_END.match(held, start, start + _PIECE)
            stop = found.end() if found else start + _PIECE
            yield held[start:stop]
            start = stop
        held = held[start:]
    if held:
        yield held
