"""Where archlab keeps things, and how it writes them without ever leaving half a file."""

import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from archlab.errors import ArchlabError, brief

_PAUSES = [0.01 * 2**n for n in range(10)]  # seconds
_DEEPEST_JSON = 100  # levels; whatever walks deeper data may run out of stack
# Control characters, line separators, marks that reorder text, and what is no character at all.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Path's own method raises on a name such as `~draft.txt`."""
    if not isinstance(path, str | os.PathLike):
        raise ArchlabError(f"{brief(path)} should be a path")
    return Path(os.path.expanduser(path))


def workbook_root() -> Path | None:
    """The nearest folder, from here upwards, that holds `notebooks/` with a numbered notebook in it."""
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if any(f.glob("notebooks/[0-9][0-9]_*.ipynb"))), None)


def packaged_workbook() -> Path:
    """The copy that setup.py puts in a wheel, or else the checkout."""
    package = Path(__file__).parent
    return package / "_bundled" if (package / "_bundled").is_dir() else package.parents[1]


def _folder(variable: str, default: str) -> Path:
    root = workbook_root()
    if chosen := os.environ.get(variable):
        # Relative to the workbook, so a notebook in notebooks/ and a shell above it agree.
        return ((root or Path.cwd()) / user_path(chosen)).resolve()
    return (root / "data" if root else platformdirs.user_data_path("archlab")) / default


def data_dir() -> Path:
    return _folder("ARCHLAB_DATA", "")


def runs_dir() -> Path:
    return _folder("ARCHLAB_RUNS", "runs")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Create `folder`, and report a full disk or a read-only place as the user's to mend."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ArchlabError(f"cannot write to {folder}: {error.strerror or error}") from error


def move(source: Path, target: Path) -> None:
    """Rename over `target`. Windows refuses while a reader or a virus scanner has either open, so wait."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Write to the yielded path. A reader of `path` sees the old file or the whole new one, come what may."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    with writing_to(path.parent):
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            move(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(content)


def file_hash(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def read_json(content: bytes | str) -> Any:
    """As `json.loads`, but absurd nesting is a ValueError, like any other fault in the text."""
    with suppress(RecursionError):
        level = [value := json.loads(content)]
        for _ in range(_DEEPEST_JSON):
            holders = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
            if not (level := [item for holder in holders for item in holder]):
                return value
    raise ValueError(f"it is nested more than {_DEEPEST_JSON} levels deep")


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def visible(text: object, keep: str = "") -> str:
    """With each character that cannot be shown, but those in `keep`, written as Python escapes it."""
    return _UNSEEN.sub(lambda x: x[0] if x[0] in keep else ascii(x[0])[1:-1], str(text))


def as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula; the apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and re.match("'*[-=+@\t\r]", value) else value


def torchrun_rank() -> int | None:
    """Which of torchrun's processes this is. Other launchers set RANK too, for programs that share no run."""
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def written_figures(root: Path) -> Path:
    """Where notebooks write. Under torchrun each process runs them, and all but the first write aside."""
    return root / "figures" / (f"executed/process-{rank}" if (rank := torchrun_rank()) else "")
