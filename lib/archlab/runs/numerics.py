"""Which code a stored result came from, so that other code never passes it off as its own."""

from pathlib import Path
from typing import Any

import torch

from archlab import plugins


def digest(*patterns: str) -> str:
    return plugins.digest(Path(__file__).parents[1], *patterns)


# Taken on import, so that they describe the code that is running and not what is on disk later.
_FOLDERS = ("model", "training", "tasks", "leaks")
CORE = digest("seeding.py", "training/fast/*.c", *(f"{folder}/**/*.py" for folder in _FOLDERS))
IDEAS = {name: digest(f"ideas/{name}/*.py") for name in plugins.ideas()}  # its analysis/ trains nothing


def numerics(settings: Any = None) -> dict[str, Any]:
    """With `settings`, an idea counts only if it acts on that training, or if a user's part may call it."""
    used = IDEAS if settings is None or settings.parts else plugins.acting(settings)
    ideas = {f"idea {name}": IDEAS[name] for name in used}
    return {"numerics": CORE, "torch": torch.__version__.partition("+")[0], **ideas}
