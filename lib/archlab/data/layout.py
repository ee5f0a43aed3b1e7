"""Which of a folder's files are the corpus, and for which split. What the names leave open is refused."""

import glob
import mimetypes
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, combinations
from pathlib import Path

from archlab.data import tables
from archlab.data.hub import read_json
from archlab.data.splits import SPLITS, other_words, split_of, splits_in, words
from archlab.data.text import suffix, unpacked_name
from archlab.errors import ArchlabError, warn
from archlab.files import runs_dir

Groups = dict[str, list[Path]]  # by split, or all under "train"

_CODE = (
    ".py .pyi .c .h .cc .cpp .hpp .cu .cuh .cs .java .kt .scala .go .rs .swift .m .js .mjs .jsx .ts .tsx .rb "
    ".php .pl .lua .r .jl .hs .ml .lean .lisp .clj .ex .erl .dart .zig .f90 .v .sql .sh .css"
)
_KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".tex", ".tokens", ".raw"), "text"),
    **dict.fromkeys(tables.SUFFIXES, "table"),
    **dict.fromkeys(_CODE.split(), "code"),
    ".bin": "tokens",
}
SUFFIXES = set(_KINDS)
_HIDDEN = re.compile(r"\..*|__MACOSX|__pycache__|node_modules|site-packages")
# Files that are about the data, such as README_fr.md, but not a story, "licence-to-kill.txt".
_ABOUT = re.compile(
    r"readme([^a-z].*)?|(read[ _-]me|licen[cs]e|copying)([ ._-]([a-z]{2}|\d+|mit|apache))*(\.\w+)?"
    r"|(dataset_(infos?|dict)|state|tokenizer(_config)?|special_tokens_map)\.json|meta\.pkl|thumbs\.db|desktop\.ini",
    re.I,
)
_SETTLE = (
    "say which files to read with train_files, and any held-out ones with valid_files and test_files, "
    "as in train_files='train*.txt'"
)


def kind(file: Path) -> str:
    """text, table, code, tokens, or "" for any other."""
    return _KINDS.get(suffix(file), "")


def size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def data_files(folder: Path) -> list[Path]:
    """At any depth, in name order, without those that are hidden, are about the data, or cannot be text."""
    store = runs_dir() if folder in runs_dir().parents else None

    def is_data(file: Path) -> bool:
        hidden = any(map(_HIDDEN.fullmatch, file.relative_to(folder).parts)) or store in file.parents
        media = not kind(file) and re.match("image|audio|video|font", mimetypes.guess_type(file)[0] or "")
        if file.suffix == ".arrow" and (state := file.with_name("state.json")).is_file():
            # Beside a saved dataset there may also be caches, and the shards of an earlier saving.
            return not hidden and {"filename": file.name} in read_json(state).get("_data_files", ())
        return file.is_file() and not (hidden or media or _ABOUT.fullmatch(unpacked_name(file).name))

    return sorted(filter(is_data, folder.rglob("*")), key=Path.as_posix)


def matching(folder: Path, patterns: Mapping[str, str]) -> Groups:
    """By split, the files that its glob patterns match. A folder that is matched stands for its files."""
    groups = {}
    for split, its in patterns.items():
        files: set[Path] = set()
        for pattern in map(str.strip, its.split(",")):
            matches = [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]
            if glob.escape(pattern) != pattern:
                matches = [x for x in matches if not _ABOUT.fullmatch(unpacked_name(x).name)]
            if not (found := [file for x in matches for file in (data_files(x) if x.is_dir() else [x])]):
                raise ArchlabError(f"{split}_files={pattern!r} matches no file in {folder}")
            files.update(found)
        groups[split] = sorted(files, key=Path.as_posix)
    for one, other in combinations(groups, 2):
        if both := {*map(Path.resolve, groups[one])} & {*map(Path.resolve, groups[other])}:
            raise ArchlabError(f"{one}_files and {other}_files both match {min(both).name}")
    return groups


def find(folder: Path, column: str | None, tokens_first: Callable[[], bool]) -> Groups:
    """The kind of file that fills most of the folder. Tokens beside their text are read if `tokens_first`."""
    files = data_files(folder)
    kinds: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        kinds[kind(file)].append(file)
    # A text has at least a byte for each token of two, so a smaller one is not what they were made from.
    if size(kinds["text"] + kinds["table"]) >= size(kinds["tokens"]) / 2 > 0:
        for twin in ("text", "table") if tokens_first() else ("tokens",):
            del kinds[twin]
    if len(kinds["code"]) == 1:  # a script that prepares the data
        del kinds["code"]
    if column and not kinds["table"]:
        kinds["table"] = kinds.pop("text", [])  # Excel saves a TSV as .txt
    main = "table" if column else max(["text", *kinds], key=lambda x: size(kinds[x]) + len(kinds[x]))
    if not (main and kinds[main]):
        if not files:
            raise ArchlabError(f"{folder} has no text files, tables, source code or token files")
        largest = sorted(kinds[main] or files, key=lambda file: -size([file]))
        doubt = "which is no table" if column else "which may not be its corpus"
        raise ArchlabError(f"{folder} is mostly {_some(folder, largest)}, {doubt}; {_SETTLE}")
    if main == "code":
        files = sorted(kinds["code"] + kinds["text"], key=Path.as_posix)
        # A program's train.py and test/ are no splits. Only a folder for training shows that there are any.
        tops = {file: "".join(file.relative_to(folder).parent.parts[:1]) for file in files}
        split = "train" in map(split_of, tops.values())
        return _by_split(folder, tops, whole=True) if split else {"train": files}
    groups = _by_split(folder, {file: _name(folder, file) for file in kinds[main]})
    _check_paths(folder, groups, main == "tokens")
    others = {file for name, its in kinds.items() if name != "code" for file in its}
    if left := sorted(others.difference(*groups.values())):
        if size(left) > size(chain(*groups.values())) / 10 or any(splits_in(_name(folder, x)) for x in left):
            raise ArchlabError(
                f"{folder} holds {_some(folder, left)} beside {_some(folder, groups['train'])}; {_SETTLE}"
            )
        warn(f"left out {len(left)} small file(s) of {folder.name}: {_some(folder, left)}")
    return groups


def _name(folder: Path, file: Path) -> str:
    """The outermost that speaks of a split, so train/the-driving-test.txt is for training. Or else ""."""
    names = (*file.relative_to(folder).parent.parts, unpacked_name(file).stem, file.name)
    return next(filter(splits_in, names), "")


def _by_split(folder: Path, names: dict[Path, str], whole: bool = False) -> Groups:
    """Names give splits when, within each, they differ only in numbers. With `whole`, all need one."""
    if len(names) == 1 or not any(names.values()):
        return {"train": [*names]}
    groups = {split: its for split in SPLITS if (its := [x for x in names if split_of(names[x]) == split])}
    unnamed = len(names) > sum(map(len, groups.values()))
    unlike = len({other_words(names[its[0]]) for its in groups.values()}) > 1 and len(groups) < len(SPLITS)
    if "train" not in groups or unlike or (unnamed and (whole or len(groups) == 1)):
        named = [file for file in names if splits_in(names[file])]
        raise ArchlabError(
            f"in {folder}, it is unclear whether {_some(folder, named)} name splits; {_SETTLE}"
        )
    for its in groups.values():
        _check_alike(folder, {words(names[file]): file for file in its})
    return groups


def _check_paths(folder: Path, groups: Groups, tokens: bool) -> None:
    for split, files in groups.items():
        paths = {file: file.relative_to(folder).with_name(unpacked_name(file).stem) for file in files}
        if tokens:  # masks and lengths look just like them, and only their paths tell them apart
            _check_alike(folder, {words(str(path)): file for file, path in paths.items()})
        for file, path in paths.items() if len(groups) + len(files) > 2 else ():
            if any(splits_in(part) - {split} and not other_words(part) for part in path.parts):
                raise ArchlabError(f"in {folder}, {_some(folder, [file])} names two splits; {_SETTLE}")


def _check_alike(folder: Path, by_words: dict[tuple[str, ...], Path]) -> None:
    if len(by_words) > 1:
        raise ArchlabError(f"in {folder}, {_some(folder, by_words.values())} may not be one split; {_SETTLE}")


def _some(folder: Path, files: Collection[Path]) -> str:
    return ", ".join([file.relative_to(folder).as_posix() for file in files][:3]) + ", ..." * (len(files) > 3)
