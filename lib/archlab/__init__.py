"""archlab: does this transformer idea really work? `__init__.pyi` lists the public names."""

import sys
from importlib import import_module
from typing import Any

import lazy_loader

from archlab import moved
from archlab.ideas import IDEAS

__version__ = "0.1.0"
sys.meta_path.append(moved.OldPaths())
# Imported on first use, so that `archlab --help` and `judge` do not wait for torch.
_find, _, _listed = lazy_loader.attach_stub(__name__, __file__)
_of_ideas = [name for name, home in moved.TOP_LEVEL.items() if home.split(".")[1] in IDEAS]
__all__ = sorted([*_listed, *_of_ideas])


def __getattr__(name: str) -> Any:
    if name in _of_ideas:
        return getattr(import_module(f"archlab.{moved.TOP_LEVEL[name]}"), name)
    return _find(name)


def __dir__() -> list[str]:
    return __all__
