"""The token cache. A corpus is gone through once, and its index notes all that scoring needs to know."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from archlab.data import token_files
from archlab.data.config import DataConfig
from archlab.data.overlap import find_repeats
from archlab.data.sources import Source
from archlab.data.splits import SPLITS
from archlab.data.token_files import Tokens
from archlab.data.tokenizers import TOKENIZERS, Numbers, Tokenizer, in_whole_words
from archlab.errors import ArchlabError, warn
from archlab.files import file_hash, json_hash, move, read_json, runs_dir, write_atomically, writing_to

FOLDER, INDEX = ".tokens", "index.json"
# Raise this when the same files would give other tokens, or the cache's layout changes.
_VERSION = 5
FILES = ("tokenizer.json", *(f"{split}.ids" for split in SPLITS))
# The vocabulary's size, the files' checksums, and by split: counts, repeats and whether it is lossless.
Index = dict[str, Any]


def prepared(key: list[Any], prepare: Callable[[Path], Index]) -> tuple[Path, Index]:
    """The folder and index that are cached under `key`. If they are missing or damaged, `prepare` runs."""
    folder = runs_dir() / FOLDER / json_hash([*key, _VERSION])[:16]
    if (index := intact_index(folder)) is None:
        with writing_to(folder), FileLock(folder / ".lock"):
            if (index := intact_index(folder)) is None:  # another process may have been quicker
                index = prepare(folder)
                write_atomically(folder / INDEX, json.dumps(index).encode())
    return folder, index


def intact_index(folder: Path) -> Index | None:
    """None unless every file matches its checksum."""
    try:
        index: Index = read_json((folder / INDEX).read_bytes())
        return index if all(index["sha256"][x] == file_hash(folder / x) for x in files_of(index)) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def entries() -> Iterator[tuple[Path, Index]]:
    """Each folder of the cache whose index can be read. Its other files are not checked."""
    for path in sorted((runs_dir() / FOLDER).glob(f"*/{INDEX}")):
        with suppress(OSError, ValueError):
            yield path.parent, read_json(path.read_bytes())


def files_of(index: Index) -> tuple[str, ...]:
    """A user's token files stay where they lie, so the cache has only their tokenizer."""
    return FILES[:1] if "pieces" in index else FILES


def corpus_hash(index: Index) -> str:
    """Of the tokens, the tokenizer and how they are scored, however the text was saved."""
    scoring = {
        "repeats": {split: spans for split in SPLITS if (spans := index["repeats"].get(split))},
        "lossy": [split for split in SPLITS if not index["lossless"][split]],
        "token files": "pieces" in index,
    }
    return json_hash(index["sha256"] | {name: value for name, value in scoring.items() if value})


def of_text(source: Source, config: DataConfig, pretrained: Tokenizer | None, folder: Path) -> Index:
    if not any(block.strip() for block in source.text("train")):
        raise ArchlabError(f"the corpus {source.name} is empty: it has no text to train on")
    text = in_whole_words(source.text("train"))
    tokenizer = pretrained or TOKENIZERS[config.tokenizer].fit(text, config.vocab_size)
    tokenizer = tokenizer.admitting(chain(source.text("valid"), source.text("test")))
    write_atomically(folder / "tokenizer.json", tokenizer.to_json())
    index: Index = {"vocab_size": tokenizer.vocab_size, "splits": {}, "lossless": {}}
    for split in SPLITS:
        index["splits"][split], index["lossless"][split] = _write_ids(source, split, tokenizer, folder)
    index["sha256"] = {name: file_hash(folder / name) for name in FILES}
    return index | {"repeats": find_repeats(written_tokens(index, folder), tokenizer)}


def _write_ids(source: Source, split: str, tokenizer: Tokenizer, folder: Path) -> tuple[dict[str, int], bool]:
    """Returns the split's counts, and whether its tokens lose none of it."""
    counts, lossless = {"tokens": 0, "bytes": 0, "unknown": 0}, True
    draft = folder / f"{split}.tmp"
    with draft.open("wb") as file:
        for piece in in_whole_words(source.text(split)):
            ids = tokenizer.encode(piece)
            file.write(ids.astype(np.int32).tobytes())
            counts["tokens"] += len(ids)
            counts["bytes"] += len(piece.encode())
            counts["unknown"] += int((ids == tokenizer.unknown).sum())
            lossless = lossless and tokenizer.spells(piece, ids)
    _check_size(source.name, split, counts["tokens"])
    move(draft, folder / f"{split}.ids")
    return counts, lossless


def written_tokens(index: Index, folder: Path) -> dict[str, Tokens]:
    return {x: Tokens([(str(folder / f"{x}.ids"), 0, index["splits"][x]["tokens"], 4)]) for x in SPLITS}


def of_tokens(name: str, tokens: dict[str, Tokens], known: Tokenizer | None, folder: Path) -> Index:
    """Their text is not at hand, so its length is known only from a tokenizer that cannot lose any."""
    for split, its in tokens.items():
        _check_size(name, split, len(its))
    sums = {f"{split}.ids": token_files.checksum(name, its, known) for split, its in tokens.items()}
    tokenizer = known or Numbers(max(2, *(largest + 1 for _, largest in sums.values())))
    if known is None:
        warn(
            f"the tokenizer of {name} is not known, so there is no text to generate and no bits per byte; "
            "name it, as in tokenizer='gpt2'"
        )
    elif not (fits := token_files.made_by(known, tokens["train"])):
        warn(f"the tokenizer of {name} would cut their text into other tokens, so there are no bits per byte")
    write_atomically(folder / "tokenizer.json", tokenizer.to_json())
    index: Index = {"vocab_size": tokenizer.vocab_size, "splits": {}, "lossless": {}}
    spelt = known is not None and fits and known.spells_any_text()
    for split, its in tokens.items():
        unknown = 0
        if tokenizer.unknown is not None:
            unknown = sum(int((block == tokenizer.unknown).sum()) for block in its.blocks())
        index["lossless"][split] = lossless = spelt and not unknown
        size = sum(int(tokenizer.sizes(x).sum()) for x in its.blocks()) if lossless else 0
        index["splits"][split] = {"tokens": len(its), "bytes": size, "unknown": unknown}
    index["sha256"] = {file: digest for file, (digest, _) in sums.items()}
    index["sha256"]["tokenizer.json"] = file_hash(folder / "tokenizer.json")
    pieces = {split: its.pieces for split, its in tokens.items()}
    return index | {"pieces": pieces, "repeats": find_repeats(tokens, tokenizer)}


def _check_size(name: str, split: str, tokens: int) -> None:
    if tokens < 2:
        raise ArchlabError(
            f"the corpus {name} is too small: its {split} split has {tokens} token(s), "
            "and it takes 2 to predict one"
        )
