"""The one progress bar: a widget in a notebook, a line in a terminal, nothing in a pipe."""

import sys
import threading
from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):
    _lock = threading.RLock()  # tqdm's own is a system semaphore, which a killed worker would leak


def progress_bar(total: int, label: str, unit: str, shown: bool = True, done: int = 0) -> Any:
    return _Bar(
        total=total, initial=done, desc=label, unit=unit, leave=False, disable=None if shown else True
    )


def say(words: str) -> None:
    """A line about what is coming, kept out of any output that a script reads."""
    if words:
        _Bar.write(words, file=sys.stderr)
