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
from archlab.data.splits import SPLITS, other_words, split_of, splits_in, unglued, words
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
# In a source tree, paths that may speak of a split and yet are not data.
_OF_PROGRAM = re.compile(r"(\bdocs?/.*|(^|/)[A-Z_-]+)\.(md|rst)$|\brequirements\b|config(s?/|.*\.json$)")
_PROGRAM_TESTS = ("tests", "__tests__", "testdata")
_BESIDE_TEXT = re.compile(r"\b(label|tag|target|mask|length|id|stat|count|vocab|meta|info|log)s?\b")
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
    notes = [file for file in kinds["table"] if suffix(file) == ".json"]
    if size(notes) < size(kinds["table"]) / 10:  # such as train_stats.json beside train.jsonl
        kinds["table"] = [file for file in kinds["table"] if suffix(file) != ".json"]
        kinds[""] += notes
    if column and not kinds["table"]:
        kinds["table"] = kinds.pop("text", [])  # Excel saves a TSV as .txt
    main = "table" if column else _largest(kinds)
    if main == "code":
        if not _serves_data(folder, kinds):
            return _source_tree(folder, sorted(kinds["code"] + kinds["text"], key=Path.as_posix))
        for name, its in kinds.items():
            kinds[name] = [file for file in its if name and not _is_of_program(folder, file)]
        main = _largest(kinds)
    if not (main and kinds[main]):
        if not files:
            raise ArchlabError(f"{folder} has no text files, tables, source code or token files")
        largest = sorted(kinds[main] or files, key=lambda file: -size([file]))
        doubt = "which is no table" if column else "which may not be its corpus"
        raise ArchlabError(f"{folder} is mostly {_some(folder, largest)}, {doubt}; {_SETTLE}")
    groups = _by_split(folder, _names(folder, kinds[main]))
    _check_paths(folder, groups, main == "tokens")
    others = {file for name, its in kinds.items() if name != "code" for file in its}
    if left := sorted(others.difference(*groups.values())):
        missed = set().union(*map(splits_in, _names(folder, left).values())).difference(groups)
        if missed or size(left) > size(chain(*groups.values())) / 10:
            raise ArchlabError(
                f"{folder} holds {_some(folder, left)} beside {_some(folder, groups['train'])}; {_SETTLE}"
            )
        warn(f"left out {len(left)} small file(s) of {folder.name}: {_some(folder, left)}")
    return groups


def _largest(kinds: dict[str, list[Path]]) -> str:
    return max(["text", *kinds], key=lambda x: size(kinds[x]) + len(kinds[x]))


def _names(folder: Path, files: Iterable[Path], of_folders: bool = False) -> dict[Path, str]:
    """For each, the outermost that speaks of a split, so train/the-driving-test.txt is for training."""
    parts = {file: file.relative_to(folder).parent.parts for file in files}
    if not of_folders:
        parts = {file: (*its, unpacked_name(file).stem, file.name) for file, its in parts.items()}
    spaced = unglued({*chain(*parts.values())})
    return {file: next(filter(splits_in, (spaced[x] for x in its)), "") for file, its in parts.items()}


def _is_of_program(folder: Path, file: Path) -> bool:
    return kind(file) == "code" or bool(_OF_PROGRAM.search(file.relative_to(folder).as_posix()))


def _serves_data(folder: Path, kinds: dict[str, list[Path]]) -> bool:
    """Whether the code only stands beside the corpus, as model.py does beside train.txt and test.txt."""
    code = kinds["code"]
    with_code = {"", *_names(folder, code, of_folders=True).values()}
    data = [x for x in kinds["text"] + kinds["table"] + kinds["tokens"] if not _is_of_program(folder, x)]
    named = {file: name for file, name in _names(folder, data).items() if name not in with_code}
    held_out = [file for file, name in named.items() if splits_in(name) != {"train"}]
    if 0 < len(held_out) < len(named):
        if len(code) > 10 and size(code) > 10 * size(named):  # they may be a large program's samples
            raise _unclear(folder, named)
        return True
    if texts := [x for x in held_out if kind(x) == "text" and named[x] not in _PROGRAM_TESTS]:
        raise _unclear(folder, texts)
    return False


def _source_tree(folder: Path, files: list[Path]) -> Groups:
    """A program's train.py and tests/ are no splits. Folders are, if they hold all of it between them."""
    names = _names(folder, files, of_folders=True)
    if all(names.values()) and len({*map(split_of, names.values())}) > 1:
        return _by_split(folder, names)
    named: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if names[file] not in _PROGRAM_TESTS and not _OF_PROGRAM.search(file.relative_to(folder).as_posix()):
            for split in splits_in(f"{names[file]}/{file.relative_to(folder).parent}"):
                named[split].append(file)
    if "valid" in named or len(named) > 1:
        raise _unclear(folder, named["valid"] or named["test"])
    return {"train": files}


def _by_split(folder: Path, names: dict[Path, str]) -> Groups:
    if len(names) == 1 or _are_titles(names):
        return {"train": [*names]}
    groups = {split: its for split in SPLITS if (its := [x for x in names if split_of(names[x]) == split])}
    unnamed = len(names) > sum(map(len, groups.values()))
    rests = [{other_words(names[file]) for file in its} for its in groups.values()]
    unlike = len(groups) == 2 and not rests[1] <= {(), *rests[0]}
    if "train" not in groups or unlike or (unnamed and len(groups) == 1):
        raise _unclear(folder, [file for file in names if names[file]])
    for its in groups.values():
        by_words = {words(names[file]): file for file in its}
        if not _are_sources(by_words):
            _check_alike(folder, by_words)
    return groups


def _are_titles(names: dict[Path, str]) -> bool:
    """Whether any word for a split is just part of a title, as in night-train.txt and the-acid-test.txt."""
    plain = [words(unpacked_name(file).stem) for file, name in names.items() if not name]
    named = {words(name): other_words(name) for name in {*names.values()} if name}

    def is_title(its: tuple[str, ...], rest: tuple[str, ...]) -> bool:
        if not rest or rest in plain or [*named.values()].count(rest) > 1:
            return False
        phrase = len(its) > 2 and not {"the", "a", "an", "of", "and"}.isdisjoint(rest)
        if splits_in(" ".join(its)) == {"train"}:  # but wiki_train.txt marks wiki_unseen.txt as held out
            return phrase or (len(names) <= 2 * len(plain) and not all({*rest} <= {*x} for x in plain))
        return phrase and len(plain) > 1 and {*its} - {*rest} <= {"test", "tests", "testing"}

    return all(is_title(its, rest) for its, rest in named.items())


def _are_sources(names: Collection[tuple[str, ...]]) -> bool:
    """Whether they are like train_wiki and train_books, and not like a text with its labels or its copy."""
    rests = [{*other_words(" ".join(its))} for its in names]
    nested = any(one <= other or other <= one for one, other in combinations(rests, 2))
    return not (nested or _BESIDE_TEXT.search(" ".join(chain(*names))))


def _unclear(folder: Path, files: Collection[Path]) -> ArchlabError:
    return ArchlabError(f"in {folder}, it is unclear whether {_some(folder, files)} name splits; {_SETTLE}")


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
    names = [file.relative_to(folder).as_posix() for file in files]
    return ", ".join(names if len(names) <= 3 else [*names[:3], "..."])
