"""The one progress bar: a widget in a notebook, a line in a terminal, nothing in a pipe."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(total: int, label: str, unit: str, shown: bool = True, done: int = 0) -> Any:
    return tqdm(
        total=total, initial=done, desc=label, unit=unit, leave=False, disable=None if shown else True
    )
