"""The line of a user's part at which a leak begins.

Two passes whose inputs differ only where they must not be seen are recorded, operation by operation. From the
logits, the walk goes back through values that differ where they should not, to the first that does.
"""

import inspect
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from archlab.leaks.probe import Path, Probe, change
from archlab.model.blame import Line, fault, is_users
from archlab.model.parts import PartModule, PositionsPart, user_parts

_ROUNDING = 1e-5
_CALLS = PartModule.call.__code__, PositionsPart.forward.__code__


@dataclass(eq=False)
class _Value:
    key: Any  # the same in both passes
    tensor: Tensor
    made_from: list["_Value"]
    part: PartModule | None
    line: Line | None


class _Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[Any, _Value] = {}
        self.latest: dict[Tensor, _Value] = {}
        self._calls: Counter[Any] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [
            self.latest[x] for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x in self.latest
        ]
        part, line = _caller()
        for made in tree_leaves(args[0] if func is Tensor.__setitem__ else result):
            if isinstance(made, Tensor) and made.layout == torch.strided:
                self._calls[place := (line, getattr(func, "__name__", ""))] += 1
                value = _Value((*place, self._calls[place]), made.detach().clone(), given, part, line)
                self.by_key[value.key] = self.latest[made] = value
        return result


def _caller() -> tuple[PartModule | None, Line | None]:
    """The innermost of the user's parts that is running, and the user's line inside it."""
    line = None
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in _CALLS and (part := frame.f_locals["self"]).by_user:
            return part, line
        line = line or (Line(frame.f_code, number) if is_users(frame) else None)
    return None, None


def _protected(x: Tensor, shape: torch.Size, cut: int | None, row: int | None) -> Tensor | None:
    """The part of x that belongs to the tokens that were left alone, if its shape shows that."""
    rows, length = shape
    x = x.unflatten(0, shape) if x.ndim and len(x) == rows * length else x
    if row is not None:
        return x[row] if x.ndim > 1 and len(x) == rows else None
    axes = [axis for axis, size in enumerate(x.shape) if size == length]
    return x[tuple(slice(cut if axis in axes else None) for axis in range(x.ndim))] if axes else None


def leak_source(
    probe: Probe, ids: Tensor, other: Tensor, path: Path, cut: int | None = None, row: int | None = None
) -> str:
    """Words to end a finding with. The inputs are the same before `cut`, or in `row`."""
    if not user_parts(probe.model):
        return ""
    with _Tape() as changed:
        probe.logits(other, path)
    with _Tape() as tape:
        logits = probe.logits(ids, path)

    def suspicion(value: _Value) -> tuple[bool, bool]:
        """Whether it differs where it should not, and whether it differs with no axis to tell where."""
        pair: Any = value.tensor, getattr(changed.by_key.get(value.key), "tensor", None)
        if pair[1] is None or pair[0].shape != pair[1].shape:
            return False, True
        before, after = (_protected(x, ids.shape, cut, row) for x in pair)
        if before is None or after is None:
            return False, not torch.equal(*pair)
        before, after = (x.abs() if x.is_complex() else x.float().clamp(-1e9, 1e9) for x in (before, after))
        return change(before, after) > _ROUNDING, False

    value = tape.latest.get(logits)
    while (
        value
        and any(suspicion(worst := max(value.made_from, key=suspicion, default=value)))
        and worst is not value
    ):
        value = worst
    if value is None or value.part is None:
        names = dict.fromkeys(f"the {x.part.slot} {x.part.name}" for x in user_parts(probe.model))
        return f"; look in {' and '.join(names)}"
    return f"; {fault(value.part.part.slot, value.part.part.name, 'leaks', value.line)}"
