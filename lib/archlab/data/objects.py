"""Text that comes as an object: any iterable of strings or of rows, or a Hugging Face dataset.

It is written into the run store once, and from then on is a folder of JSON Lines like any other. So a
generator can be read many times, and a run can find its text again another day.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from archlab.data import layout, sources
from archlab.data.splits import SPLITS, other_words, split_of
from archlab.data.tables import texts_of
from archlab.data.text import suffix
from archlab.errors import ArchlabError, first_line
from archlab.files import file_hash, json_hash, move, runs_dir, writing_to

FOLDER = ".texts"  # in the run store
_PREFIX = "hf:"
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(:[^/]+)?")
# By id, each one that can be read only once, and its folder. Holding it keeps its id from being reused.
_used_up: dict[int, tuple[Any, Path | None]] = {}


def is_dataset_name(corpus: object) -> bool:
    """`hf:NAME`, or `OWNER/NAME` where that cannot be a path."""
    if not isinstance(corpus, str) or os.path.exists(corpus):
        return False
    found = _HUB_NAME.fullmatch(corpus)
    as_path = not found or (
        not found[2] and (os.path.exists(found[1]) or suffix(Path(corpus)) in layout.SUFFIXES)
    )
    return corpus.startswith(_PREFIX) or not as_path


def _load_dataset(corpus: str) -> Any:
    name, _, subset = corpus.removeprefix(_PREFIX).partition(":")
    no_file = f"there is no file or folder {corpus}, and"
    try:
        import datasets
    except ImportError:
        raise ArchlabError(f"{no_file} a Hugging Face dataset needs `pip install datasets`") from None
    try:
        builder = datasets.load_dataset_builder(name, subset or None)
        if not (size := builder.info.dataset_size or _size_of_files(builder)):
            return builder.as_streaming_dataset()  # which is read no further than the limit
        if size <= sources.MAX_BYTES:
            builder.download_and_prepare()
            return builder.as_dataset()
    except Exception as error:  # its errors come from several libraries
        raise ArchlabError(f"{no_file} loading it from Hugging Face failed: {first_line(error)}") from None
    raise ArchlabError(
        f"{name} holds more than the limit of {sources.MAX_BYTES >> 30} GiB; pass a part "
        "of it, such as load_dataset(name, split='train', streaming=True).take(100_000)"
    )


def _size_of_files(builder: Any) -> int:
    """As far as the limit, or 0 if it is not known."""
    import fsspec  # it comes with datasets

    total = 0
    for url in chain(*(builder.config.data_files or {}).values()):
        system, path = fsspec.url_to_fs(url)
        if (size := system.size(path)) is None:
            return 0
        if (total := total + size) > sources.MAX_BYTES:
            break
    return total


def in_this_store(path: Path) -> Path:
    """A stored text's folder is named by its hash, so it is found again wherever the store has moved."""
    here = runs_dir().joinpath(*path.parts[-3:])
    return here if path.parts[-3:-2] == (FOLDER,) and here.is_dir() else path


def stored_text(corpus: Any, column: str | None) -> Path:
    """The folder that holds it."""
    if id(corpus) in _used_up:
        if (kept := _used_up[id(corpus)][1]) and kept.exists():
            return kept
        raise ArchlabError("this corpus can be read only once, and some of it has been; make it again")
    name = corpus.removeprefix(_PREFIX) if isinstance(corpus, str) else None
    parts = _by_split(_load_dataset(corpus) if name is not None else corpus)
    name = name or getattr(getattr(parts["train"], "info", None), "dataset_name", None)
    name = re.sub(r"[^\w-]+", "-", name).strip("-")[-60:] if isinstance(name, str) else "given-text"
    root = runs_dir() / FOLDER
    if once := any(isinstance(rows, Iterator) for rows in parts.values()):
        _used_up[id(corpus)] = corpus, None
    with writing_to(root), tempfile.TemporaryDirectory(dir=root) as scratch:
        files = [_write(rows, column, Path(scratch, f"{split}.jsonl"), name) for split, rows in parts.items()]
        folder = root / json_hash({file.name: file_hash(file) for file in files})[:16] / name
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            move(file, folder / file.name)
    if once:
        _used_up[id(corpus)] = corpus, folder
    return folder


def _by_split(corpus: Any) -> dict[str, Any]:
    """A split that is none of the three, such as `unsupervised`, is not read."""
    if not isinstance(corpus, Mapping) or len(corpus) == 1:
        return {"train": next(iter(corpus.values())) if isinstance(corpus, Mapping) else corpus}
    parts = {}
    for split in SPLITS:
        keys = [key for key in corpus if split_of(str(key)) == split]
        keys = [key for key in keys if not other_words(str(key))] or keys
        if len(keys) > 1:
            raise ArchlabError(
                f"{' and '.join(map(str, keys))} could each be the corpus's {split} split; "
                "pass those you want, as in {'train': dataset[...], 'valid': dataset[...]}"
            )
        if keys:
            parts[split] = corpus[keys[0]]
    if "train" not in parts:
        raise ArchlabError(f"the corpus has no `train` split, only {', '.join(map(str, corpus)) or 'none'}")
    return parts


def _rows(rows: Any) -> Iterable[Any]:
    if isinstance(rows, pd.DataFrame | pd.Series):
        rows = rows.astype(object).where(rows.notna(), None)
        return rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
    listed = [rows] if isinstance(rows, str | os.PathLike) else rows if isinstance(rows, list | tuple) else ()
    if listed and all(isinstance(row, str | os.PathLike) and _is_file(row) for row in listed):
        raise ArchlabError(
            "the corpus lists files, not their text; pass their folder, and name them in train_files"
        )
    if isinstance(rows, bytes | Set) or not isinstance(rows, Iterable):
        raise ArchlabError(
            f"corpus must be a name, a path, a dataset or strings in order, not a {type(rows).__name__}"
        )
    return listed or rows


def _numbered(rows: Any) -> Iterator[tuple[str, Any]]:
    try:
        yield from ((f"row {number}", row) for number, row in enumerate(_rows(rows), 1))
    except OSError as error:  # which is no fault of the store's
        raise ArchlabError(f"reading the corpus failed: {error}") from error


def _is_file(name: str | os.PathLike[str]) -> bool:
    return bool(Path(name).suffix) and os.path.isfile(name)


def _write(rows: Any, column: str | None, path: Path, name: str) -> Path:
    size = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for text in texts_of(name, _numbered(rows), column):
            size += file.write(json.dumps({column or "text": text}, ensure_ascii=False) + "\n")
            if size > sources.MAX_BYTES:
                raise ArchlabError(f"{name} is longer than the limit of {sources.MAX_BYTES >> 30} GiB")
    return path
