"""The settings that say how a corpus is read."""

import difflib
import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from archlab.data.splits import SPLITS
from archlab.data.tokenizers import TOKENIZERS
from archlab.options import Options


class DataConfig(Options):
    tokenizer: str = Field(
        "char", description="char, byte, word, bpe, or a pretrained one: its Hugging Face name or its path."
    )
    vocab_size: int | None = Field(
        None, ge=3, le=2**24, description="Largest vocabulary for word (all words if unset) or bpe (4096)."
    )
    encoding: str | None = Field(None, description="Of your text files; detected if unset.")
    text_column: str | None = Field(None, description="Of your CSV, JSON Lines or Parquet; `text` if unset.")
    train_files: str | None = Field(
        None, description="Glob patterns in the corpus's folder, such as train*.bin."
    )
    valid_files: str | None = Field(None, description="The same for the validation split.")
    test_files: str | None = Field(None, description="The same for the test split.")
    dtype: Literal["uint8", "uint16", "uint32", "int32", "uint64", "int64"] | None = Field(
        None, description="Of the ids in token files that have no header."
    )

    @field_validator("train_files", "valid_files", "test_files", mode="before")
    @classmethod
    def _joined(cls, patterns: Any) -> Any:
        several = patterns if isinstance(patterns, list | tuple) else [patterns]
        return (
            ",".join(map(str, several))
            if all(isinstance(x, str | os.PathLike) for x in several)
            else patterns
        )

    @field_validator("dtype", mode="before")
    @classmethod
    def _named(cls, dtype: Any) -> Any:
        """numpy's and torch's own will do."""
        name = dtype and str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        if name and "float" in name:
            raise ValueError("is the type of the ids in token files; a model's is set by `precision`")
        return name

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _no_slip(cls, name: Any) -> Any:
        named = isinstance(name, str) and name not in TOKENIZERS
        if isinstance(name, os.PathLike) or (named and os.path.exists(name)):
            return os.path.abspath(name)
        if named:
            near = difflib.get_close_matches(name.lower(), [*TOKENIZERS, "character"], n=1, cutoff=0.7)
            if near or not name:
                raise ValueError(f"should be {', '.join(map(repr, TOKENIZERS))} or a pretrained tokenizer")
        return name

    @model_validator(mode="after")
    def _size_applies(self) -> Self:
        if self.vocab_size and self.tokenizer not in ("word", "bpe"):
            raise ValueError(f"vocab_size limits the word and bpe tokenizers; {self.tokenizer} sets its own")
        if self.vocab_size and self.tokenizer == "bpe" and self.vocab_size < 256:
            raise ValueError("bpe starts from the 256 bytes, so vocab_size must be at least 256")
        return self

    @model_validator(mode="after")
    def _something_to_train_on(self) -> Self:
        if self.train_files is None and self.patterns():
            raise ValueError("valid_files and test_files need train_files too")
        return self

    def patterns(self) -> dict[str, str]:
        """By split, where they were given."""
        return {split: its for split in SPLITS if (its := getattr(self, f"{split}_files")) is not None}
