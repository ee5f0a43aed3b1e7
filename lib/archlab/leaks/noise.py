"""Freezing a model's random draws, so that they cannot fall on other tokens from one pass to the next.

Draws are dealt out in order, so dropout inside an expert moves once a later token goes elsewhere. That is no
leak. But noise can also open a real one, as a random link to a later token does. So it is frozen in several
ways, and an honest model stands still under every one.
"""

import inspect
import traceback
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from archlab.seeding import seeded

_TINY = 1e-6
# The lowest and the highest that each kind of draw is frozen at.
_ENDS = {"bernoulli": (0, 1), "randn": (-1, 1), "normal": (-1, 1), "exponential": (0.1, 2)}
_ENDS |= dict.fromkeys(("rand", "uniform"), (_TINY, 1 - _TINY))  # type: ignore[arg-type]


class FrozenNoise(TorchDispatchMode):
    """Gives every token the same draw: a low one on the `low` lines of code, and a high one elsewhere."""

    def __init__(self, low: Container[Any] = ()) -> None:
        super().__init__()
        self._low = low
        self.lines: dict[Any, None] = {}  # on which it has met a draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_").removesuffix("_like")
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if name == "rrelu_with_noise":
            return func(*args[:2], 0.2, 0.2, *args[4:], **kwargs)
        with seeded("frozen", device=args[0].device if args and isinstance(args[0], Tensor) else None):
            result = func(*args, **kwargs)
        if name not in (*_ENDS, "randint", "native_dropout"):
            return result
        self.lines[line := _drawing_line()] = None
        high = line not in self._low
        if name == "native_dropout":
            return args[0] * high, result[1].fill_(high)
        *least, most = [x for x in args if isinstance(x, int)] or [0]
        ends = _ENDS.get(name, (sum(least), most - 1))
        return result.fill_(ends[high])


def _drawing_line() -> tuple[str, int]:
    frames = traceback.walk_stack(inspect.currentframe())
    ours = "torch.", "archlab.leaks.", "archlab.training.fast"
    return next(
        (x.f_code.co_filename, n) for x, n in frames if not x.f_globals.get("__name__", "").startswith(ours)
    )
