"""Which code a stored result came from, so that other code never passes it off as its own."""

import hashlib
from pathlib import Path
from typing import Any

import torch

# Raise this whenever the same settings would train to other weights. tests/training/test_numerics.py
# holds the losses that go with it.
NUMERICS = 1
# The digest of the released training code; the same test prints it. A release that keeps NUMERICS
# keeps its users' runs, while someone who edits the model in their checkout gets new ones.
RELEASED = "42a9c666bbb4649a"


def digest(*patterns: str) -> str:
    """Of the package's source files that match, whatever their line ends."""
    package = Path(__file__).parents[1]
    files = sorted((path for pattern in patterns for path in package.glob(pattern)), key=Path.as_posix)
    return hashlib.sha256("".join(path.read_text("utf-8") for path in files).encode()).hexdigest()[:16]


# Taken on import, so that it describes the code that is running and not what is on disk later.
RUNNING = digest(
    "seeding.py",
    "models/**/*.py",
    "training/fast/*.py",
    *(f"data/{name}.py" for name in ("generated", "lexicon")),
    *(f"training/{name}.py" for name in ("language", "generated", "parsing", "loop", "muon", "optimizers")),
    *(f"training/{name}.py" for name in ("rules", "feedback", "penalties", "monitor")),
)


def numerics() -> dict[str, Any]:
    edited = {} if RUNNING == RELEASED else {"edited": RUNNING}
    return {"numerics": NUMERICS, "torch": torch.__version__.partition("+")[0], **edited}
