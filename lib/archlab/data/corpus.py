"""A tokenized corpus: prepared once, then memory-mapped."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from filelock import FileLock
from pydantic import Field, model_validator
from torch import Tensor

from archlab.data.overlap import repeated_shares
from archlab.data.sources import SPLITS, Source, find_source
from archlab.data.tokenizers import TOKENIZERS, Tokenizer, in_whole_words
from archlab.errors import ArchlabError, unknown, warn
from archlab.files import file_hash, json_hash, runs_dir, write_atomically, writing_to
from archlab.options import Options

# Raise this when the same files would give other tokens, or the cache's layout changes.
PREPARATION = 2
FILES = ("tokenizer.json", *(f"{split}.ids" for split in SPLITS))
_MUCH_REPEATED = 0.05


class DataConfig(Options):
    tokenizer: Literal["char", "byte", "word", "bpe"] = Field("char", description="How text becomes tokens.")
    vocab_size: int | None = Field(
        None, ge=3, le=2**24, description="Largest vocabulary for word (all words if unset) or bpe (4096)."
    )
    encoding: str | None = Field(None, description="Of your text files; detected if unset.")
    text_column: str | None = Field(None, description="Of your CSV, JSON Lines or Parquet; `text` if unset.")

    @model_validator(mode="after")
    def _size_applies(self) -> Self:
        if self.vocab_size and self.tokenizer in ("char", "byte"):
            raise ValueError(f"vocab_size limits the word and bpe tokenizers; {self.tokenizer} sets its own")
        if self.vocab_size and self.tokenizer == "bpe" and self.vocab_size < 256:
            raise ValueError("bpe starts from the 256 bytes, so vocab_size must be at least 256")
        return self


@dataclass(frozen=True, repr=False)
class Corpus:
    """Token ids of three splits, with the tokenizer that was fitted on the first."""

    name: str
    origin: str
    config: DataConfig
    folder: Path
    index: dict[str, Any]  # checksums, vocabulary size, and each split's counts

    @property
    def hash(self) -> str:
        """Of the tokens and the tokenizer, so the same text saved another way is the same corpus."""
        return json_hash(self.index["sha256"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json((self.folder / "tokenizer.json").read_bytes())

    @property
    def vocab_size(self) -> int:
        return int(self.index["vocab_size"])

    def counts(self, split: str) -> dict[str, int]:
        """A split's `tokens`, UTF-8 `bytes` and `unknown` tokens."""
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return dict(self.index["splits"][split])

    def ids(self, split: str) -> Tensor:
        """[N] int32. Mapped afresh each time, so pages once read do not pile up in memory."""
        size = self.counts(split)["tokens"]
        return torch.from_file(str(self.folder / f"{split}.ids"), False, size, dtype=torch.int32)

    @property
    def train(self) -> Tensor:
        return self.ids("train")

    @property
    def valid(self) -> Tensor:
        return self.ids("valid")

    @property
    def test(self) -> Tensor:
        return self.ids("test")

    def encode(self, text: str) -> Tensor:
        return torch.from_numpy(self.tokenizer.encode(text)).long()

    def decode(self, ids: Iterable[int] | Tensor) -> str:
        return self.tokenizer.decode(ids.tolist() if isinstance(ids, Tensor) else [int(i) for i in ids])

    def __repr__(self) -> str:
        sizes = " / ".join(f"{self.counts(split)['tokens']:,}" for split in SPLITS)
        return f"Corpus({self.name!r} by {self.config.tokenizer}: {sizes} tokens, {self.vocab_size:,} types)"


def load_corpus(
    corpus: str | os.PathLike[str] = "embedded",
    tokenizer: str = "char",
    *,
    vocab_size: int | None = None,
    encoding: str | None = None,
    text_column: str | None = None,
) -> Corpus:
    """Tokenize a catalogue corpus, a text file, a table or a folder, or reopen it from the cache."""
    given = {
        "tokenizer": tokenizer,
        "vocab_size": vocab_size,
        "encoding": encoding,
        "text_column": text_column,
    }
    config = DataConfig.read(given)
    if not isinstance(corpus, str | os.PathLike):
        raise ArchlabError(f"corpus must be a name or a path, not a {type(corpus).__name__}")
    source = find_source(corpus if isinstance(corpus, str) else Path(corpus), encoding, text_column)
    key = json_hash([source.fingerprint, config.tokenizer, config.vocab_size, PREPARATION])
    folder = runs_dir() / ".tokens" / key[:16]
    index = _cached_index(folder)
    if index is None:
        with writing_to(folder), FileLock(folder / ".lock"):
            index = _cached_index(folder) or _prepare(source, config, folder)
    if repeats := [f"{x:.0%} of its {split}" for split, x in index["repeated"].items() if x > _MUCH_REPEATED]:
        warn(
            f"{source.name} repeats its training text in {' and '.join(repeats)} split, so its scores reward "
            "memorising; remove the duplicates"
        )
    return Corpus(source.name, source.origin, config, folder, index)


def _cached_index(folder: Path) -> dict[str, Any] | None:
    try:
        index: dict[str, Any] = json.loads((folder / "index.json").read_bytes())
        return index if index["sha256"] == {name: file_hash(folder / name) for name in FILES} else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _prepare(source: Source, config: DataConfig, folder: Path) -> dict[str, Any]:
    if not any(block.strip() for block in source.text("train")):
        raise ArchlabError(f"the corpus {source.name} is empty: it has no text to train on")
    tokenizer = TOKENIZERS[config.tokenizer].fit(in_whole_words(source.text("train")), config.vocab_size)
    tokenizer = tokenizer.admitting(chain(source.text("valid"), source.text("test")))
    write_atomically(folder / "tokenizer.json", tokenizer.to_json())
    splits = {split: _write_ids(source, split, tokenizer, folder) for split in SPLITS}
    unseen = splits["valid"]["unknown"] / splits["valid"]["tokens"]
    if unseen > 0.01 and not splits["train"]["unknown"]:
        warn(
            f"{unseen:.0%} of the validation tokens of {source.name} never occur in training, which distorts "
            "its scores; use tokenizer='bpe', or with words a smaller vocab_size"
        )
    sha256 = {name: file_hash(folder / name) for name in FILES}
    index: dict[str, Any] = {"vocab_size": tokenizer.vocab_size, "splits": splits, "sha256": sha256}
    held_out = {split: (source.text(split), splits[split]["bytes"]) for split in SPLITS[1:]}
    index["repeated"] = repeated_shares(source.text("train"), held_out)
    write_atomically(folder / "index.json", json.dumps(index).encode())
    return index


def _write_ids(source: Source, split: str, tokenizer: Tokenizer, folder: Path) -> dict[str, int]:
    counts = {"tokens": 0, "bytes": 0, "unknown": 0}
    draft = folder / f"{split}.tmp"
    with draft.open("wb") as file:
        for piece in in_whole_words(source.text(split)):
            ids = tokenizer.encode(piece)
            file.write(ids.astype(np.int32).tobytes())
            counts["tokens"] += len(ids)
            counts["bytes"] += len(piece.encode())
            counts["unknown"] += int((ids == tokenizer.unknown).sum())
    if counts["tokens"] < 2:
        raise ArchlabError(
            f"the corpus {source.name} is too small: its {split} split has {counts['tokens']} token(s), "
            "and it takes 2 to predict one"
        )
    draft.replace(folder / f"{split}.ids")
    return counts
