"""The `.bin` files of nanoGPT and llm.c: token ids that are mapped into memory where they lie."""

import hashlib
import io
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from archlab.data import splits
from archlab.data.hub import pretrained_tokenizer
from archlab.data.tokenizers import CharTokenizer, Tokenizer
from archlab.errors import ArchlabError

# llm.c starts a file with 256 int32s: one of these numbers, a version, and the count of tokens.
_MAGIC, _HEADER_BYTES = (20240520, 20240801), 1024
_HELD_OUT = 1 << 20  # tokens at most, in a split that is cut from a file, so that scoring stays quick
_BLOCK, _SAMPLE_BYTES, _LARGEST_ID = 1 << 22, 1 << 16, 2**24
_LARGEST_USUAL_ID = 2**20  # of a tokenizer that is not known
_BESIDE = ("tokenizer.json", "meta.pkl")


class Piece(NamedTuple):
    path: str
    offset: int  # in bytes
    length: int  # in tokens
    width: int  # of one id, in bytes


class Tokens:
    """Pieces of files, read as one row of ids. An index, a slice or a tensor of places gives int32s."""

    def __init__(self, pieces: Sequence[Sequence[Any]]) -> None:
        self.pieces = [Piece(*piece) for piece in pieces]
        self._starts = np.cumsum([0, *(piece.length for piece in self.pieces)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Tensor:
        places = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if places.size and not -len(self) <= places.min() <= places.max() < len(self):
            raise IndexError(f"there are only {len(self):,} tokens")
        flat = places.ravel() % len(self)
        found, owners = np.empty(flat.shape, np.int32), self._starts.searchsorted(flat, "right") - 1
        for owner in np.unique(owners):
            found[owners == owner] = _mapped(self.pieces[owner])[flat[owners == owner] - self._starts[owner]]
        return torch.from_numpy(found.reshape(places.shape))

    def between(self, start: int, stop: int) -> "Tokens":
        pieces = []
        for (path, offset, length, width), begins in zip(self.pieces, self._starts.tolist(), strict=False):
            first, last = max(start - begins, 0), min(stop - begins, length)
            if last > first:
                pieces.append(Piece(path, offset + first * width, last - first, width))
        return Tokens(pieces)

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), _BLOCK):
            yield from map(_mapped, self.between(start, start + _BLOCK).pieces)


def _mapped(piece: Piece) -> np.ndarray:
    """Afresh each time, so pages once read do not pile up in memory."""
    try:
        return np.memmap(piece.path, f"<u{piece.width}", "r", piece.offset, (piece.length,))
    except (OSError, ValueError):
        raise ArchlabError(
            f"the token file {piece.path} is missing or cut short; on a cluster, every worker must see it"
        ) from None


def _start(file: Path) -> bytes:
    with file.open("rb") as raw:
        return raw.read(_SAMPLE_BYTES)


def is_text(file: Path) -> bool:
    text = _start(file).decode(errors="replace")[:-1]
    return bool(text) and "\ufffd" not in text and "".join(text.split()).isprintable()


def _piece(file: Path, dtype: str | None, tokenizer: Tokenizer | None) -> Piece:
    start, size = _start(file), file.stat().st_size
    if start.startswith(
        (b"PK\x03\x04", b"\x80\x02\x8a\x0a", b"\x93NUMPY", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")
    ):
        raise ArchlabError(f"{file} is a checkpoint, an array or an archive, not a plain file of token ids")
    stated = np.dtype(dtype).itemsize if dtype else None
    magic, _, count = (int.from_bytes(start[at : at + 4], "little") for at in (0, 4, 8))
    if magic in _MAGIC:
        for width in [stated] if stated else (2, 4) if magic == _MAGIC[0] else (4,):
            if size == _HEADER_BYTES + count * width:
                return Piece(str(file), _HEADER_BYTES, count, width)
        as_stated = f" for dtype={dtype!r}" if dtype else ""
        raise ArchlabError(
            f"{file} should hold {count:,} tokens by its header, and has another size{as_stated}"
        )
    if size % (stated or 2):
        raise ArchlabError(
            f"{file} has an odd number of bytes for {dtype or 'uint16'} ids, "
            "so it is cut short or needs another dtype"
        )
    width = stated or _width(file, start, tokenizer)
    return Piece(str(file), 0, size // width, width)


def _width(file: Path, start: bytes, tokenizer: Tokenizer | None) -> int:
    """The upper half of an id is nearly always less than its lower half, where neighbouring ids are alike."""
    for width in (8, 4):
        if start and file.stat().st_size % width == 0:
            lower, upper = np.frombuffer(start, f"<u{width // 2}").reshape(-1, 2).T
            if (lower > upper).sum() > 4 * (lower < upper).sum():
                if _are_surely_ids(np.frombuffer(start, f"<u{width}"), tokenizer):
                    return width
                break
    else:
        lower, upper = np.frombuffer(start, "u1").reshape(-1, 2).T
        if tokenizer or lower.sum() >= 1.1 * upper.sum():
            return 2
    raise ArchlabError(f"the width of the ids in {file} is unclear; set dtype, as in dtype='uint32'")


def _are_surely_ids(ids: np.ndarray, tokenizer: Tokenizer | None) -> bool:
    """Or else they may be pairs of narrower ones, such as a key and a small value."""
    if tokenizer:
        return bool(ids.max() < tokenizer.vocab_size)
    # A vocabulary gives its common tokens the low ids, and passes 16 bits only when it has used them up.
    low = ids[ids < 2**16]
    used_up = len(low) > len(ids) / 2 and low.max() > 0.95 * 2**16
    return bool(ids.max() < _LARGEST_USUAL_ID and (used_up or len(low) >= 0.99 * len(ids)))


def cut_tokens(
    groups: dict[str, list[Path]], dtype: str | None, tokenizer: Tokenizer | None
) -> dict[str, Tokens]:
    """By split."""
    parts = {part: Tokens([_piece(x, dtype, tokenizer) for x in its]) for part, its in groups.items()}
    pieces = {
        piece.width: piece
        for its in parts.values()
        for piece in its.pieces
        if piece.length and not piece.offset
    }
    if len(pieces) > 1:
        names = " and ".join(piece.path for piece in pieces.values())
        raise ArchlabError(f"{names} seem to hold ids of different widths; set dtype, as in dtype='uint16'")
    cuts, found = splits.cuts(parts), {}
    for split, (part, *shares) in cuts.items():
        whole = parts[part]
        # Each stretch that is held out is measured back from the end, and has its limit.
        each = _HELD_OUT / (5 if part == "train" else 50)
        start, stop = (max(len(whole) * x // 100, len(whole) - round((100 - x) * each)) for x in shares)
        found[split] = whole.between(0 if split == "train" or shares == [0, 100] else start, stop)
    return found


class _PlainData(pickle.Unpickler):
    """Reads numbers, text, lists and dicts. A pickle can run code only through the names that it imports."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def tokenizer_beside(path: Path) -> Tokenizer | None:
    """None where there is none, or a `meta.pkl` that lists no characters."""
    folder = path if path.is_dir() else path.parent
    if not (file := next((folder / name for name in _BESIDE if (folder / name).is_file()), None)):
        return None
    if file.suffix == ".json":
        return pretrained_tokenizer(file)
    try:
        symbols = _PlainData(io.BytesIO(file.read_bytes())).load().get("itos", ())
        characters = "".join(symbols[index] for index in range(len(symbols)))
    except Exception as error:  # a damaged pickle may raise anything
        raise ArchlabError(f"cannot read {file}: {error}; move it away") from None
    is_by_character = characters and len(characters) == len(symbols)
    return CharTokenizer({"characters": characters, "unknown": False}) if is_by_character else None


def checksum(name: str, tokens: Tokens, tokenizer: Tokenizer | None) -> tuple[str, int]:
    """Of the ids as int32s, with the largest of them."""
    digest, largest = hashlib.sha256(), 0
    for block in tokens.blocks():
        digest.update(block.astype("<i4").data)
        largest = max(largest, int(block.max()))
    if largest >= (size := tokenizer.vocab_size if tokenizer else _LARGEST_ID):
        whose = "its tokenizer has" if tokenizer else "the limit is"
        raise ArchlabError(
            f"{name} holds the token id {largest:,}, and {whose} {size:,} tokens; is dtype right?"
        )
    return digest.hexdigest(), largest


def made_by(tokenizer: Tokenizer, tokens: Tokens) -> bool:
    """Whether it gives these ids again for their text, but for a few where documents meet."""
    ids = tokens[:_SAMPLE_BYTES].tolist()
    again = tokenizer.encode(tokenizer.decode(ids)).tolist()
    return (Counter(ids) - Counter(again)).total() <= 4 + len(ids) / 20
