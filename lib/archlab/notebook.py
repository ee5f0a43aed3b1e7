"""How results reach a notebook's reader, from code that knows nothing of drawing."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# Work that runs in the background sets this, since its output would land in whichever cell ran last.
SHOWN_BY: ContextVar[Callable[[Any], None] | None] = ContextVar("shown_by", default=None)


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def show(result: Any) -> None:
    """Display it, if anyone can see it."""
    if shown_by := SHOWN_BY.get():
        shown_by(result)
    elif in_notebook():
        sys.modules["IPython"].display.display(result)
