"""Which code a stored result came from, so that other code never passes it off as its own."""

from pathlib import Path
from typing import Any

import torch

from archlab import plugins
from archlab.models.parts.slots import SLOTS


def digest(*patterns: str) -> str:
    return plugins.digest(Path(__file__).parents[1], *patterns)


# Taken on import, so that they describe the code that is running and not what is on disk later.
CORE = digest("seeding.py", *(f"{folder}/**/*.py" for folder in ("models", "training", "tasks", "leaks")))
IDEAS = {name: digest(f"ideas/{name}/*.py") for name in plugins.ideas()}  # its analysis/ trains nothing


def numerics(settings: Any = None) -> dict[str, Any]:
    """With `settings`, an idea counts only if it acts on that training, or if a user's part may call it."""
    slots, every = SLOTS.keys() - {"monitor"}, settings is None or settings.user_parts()
    used = (name for name in IDEAS if every or any(name in plugins.filling(x, settings) for x in slots))
    ideas = {f"idea {name}": IDEAS[name] for name in used}
    return {"numerics": CORE, "torch": torch.__version__.partition("+")[0], **ideas}
