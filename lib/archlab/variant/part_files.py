"""A user's class or function from `FILE.py:Name`."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from archlab.data.text import TextFile
from archlab.errors import ArchlabError, unknown
from archlab.files import file_hash, user_path
from archlab.model.fingerprint import is_installed
from archlab.variant.watching import Watch

_LONGEST = 1 << 24
_loaded: dict[Path, tuple[ModuleType, dict[Path, str]]] = {}  # each with the files that it was made from


def part_in_file(reference: str, others: Iterable[str] = ()) -> Any:
    """`others` are further names to suggest, if this one is not there."""
    file, _, name = reference.rpartition(":")
    found = {key: value for key, value in vars(module_in_file(file)).items() if callable(value)}
    if name not in found:
        raise unknown(f"class or function in {Path(file).name}:", name, [*found, *others])
    return found[name]


def module_in_file(file: str) -> ModuleType:
    """The file is run, like any import, and again whenever it or anything that it read has changed."""
    path = user_path(file).absolute()
    if not path.is_file():
        raise ArchlabError(f"no Python file at {path}")
    if path.stat().st_size > _LONGEST:
        raise ArchlabError(f"{file} is over {_LONGEST >> 20} MiB, too large for a part's source")
    if path not in _loaded or not all(f.is_file() and file_hash(f) == x for f, x in _loaded[path][1].items()):
        _loaded[path] = _run(path)
    return _loaded[path][0]


def _run(path: Path) -> tuple[ModuleType, dict[Path, str]]:
    source, watch = "".join(TextFile(path)), Watch()
    module = ModuleType(f"_layers_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    before, files, no_bytecode = set(sys.modules), [path], sys.dont_write_bytecode
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # cached bytecode misses a second edit within a second
    importlib.invalidate_caches()
    try:
        watch.run(lambda: exec(compile(source, path, "exec"), vars(module)))
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise ArchlabError(f"{path.name} fails{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = no_bytecode
        # Its helpers stay its own: another folder may have a module of the same name.
        for name in [name for name in sys.modules.keys() - before if not is_installed(name)]:
            top = path.parent / name.partition(".")[0]
            if top.is_dir() or top.with_suffix(".py").is_file():
                files += [Path(file) for file in [vars(sys.modules.pop(name)).get("__file__")] if file]
    read = {Path(file): found for file, found in watch.files.items() if found}
    return module, read | {file: file_hash(file) for file in files}
