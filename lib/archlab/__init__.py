"""archlab: does this transformer idea really work? `__init__.pyi` lists the public names."""

from importlib import import_module
from typing import Any

import lazy_loader

from archlab.ideas import IDEAS, PUBLIC

__version__ = "0.1.0"
# Imported on first use, so that `archlab --help` and `judge` do not wait for torch.
_find, _, _listed = lazy_loader.attach_stub(__name__, __file__)
_of_ideas = [name for name, home in PUBLIC.items() if home.partition(".")[0] in IDEAS]
__all__ = sorted([*_listed, *_of_ideas])


def __getattr__(name: str) -> Any:
    if name in _of_ideas:
        return getattr(import_module(f"archlab.ideas.{PUBLIC[name]}"), name)
    return _find(name)


def __dir__() -> list[str]:
    return __all__
