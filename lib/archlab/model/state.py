"""State that torch does not save, such as `self.t += 1` or an optimizer's numbers, as plain data.

A snapshot is a number, text or None as it is, or else `[kind, content]`. It is put back over an object that
was built alike, in place, so what two layers shared they still share, and opening it runs no code.
Whatever is not data, such as a function, stays as it was built. `unsaved` tells if that would lose anything.
"""

import io
import json
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

REMEDY = "keep numbers, tensors, lists and dicts on `self`, and make anything else in __init__"
_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_TORCHS_OWN = {*vars(nn.Module()), "auxiliary_loss"}
_ITERATOR = "<iterator>"


class Snapshots:
    """Takes snapshots and puts them back. `weights` are saved elsewhere, and are referred to by name."""

    def __init__(self, weights: Mapping[str, Tensor] = {}, device: torch.device | None = None) -> None:
        self._weights, self._names = weights, {id(weight): name for name, weight in weights.items()}
        self._device = device  # for the tensors that were not on the CPU

    def take(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """`within` has the ids of all that holds the value, so that a cycle ends."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._names:
            return ["weight", self._names[id(value)]]
        not_state = isinstance(value, nn.Parameter | nn.UninitializedBuffer | ModuleType | io.IOBase)
        if not_state or id(value) in within or type(value).__module__.startswith("archlab."):
            return ["left", ""]
        within = (*within, id(value))
        if isinstance(value, Tensor):
            return ["tensor", value.detach().to_dense().clone(), value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return ["array", torch.from_numpy(np.array(value))]
        if isinstance(value, torch.Generator):
            return ["generator", value.get_state()]
        if isinstance(value, np.random.Generator):
            return ["numpy generator", self.take(value.bit_generator.state, within)]
        if isinstance(value, random.Random | np.random.RandomState):
            return ["other generator", self.take(value.__getstate__(), within)]
        if isinstance(value, dict):
            pairs = ([self.take(key, within), self.take(item, within)] for key, item in value.items())
            return ["dict", [pair for pair in pairs if _kind(pair[0]) != "left"]]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self.take(item, within) for item in value], getattr(value, "maxlen", None)]
        if hasattr(value, "__dict__") and not callable(value):  # such as an optimizer that another one holds
            return ["object", self.take(vars(value), within)]
        return ["left", _ITERATOR if isinstance(value, Iterator) else getattr(value, "__qualname__", "")]

    def put(self, snapshot: Any, old: Any = None) -> Any:
        """The value that was taken. A list, dict or object that is there already is changed in place."""
        match snapshot:
            case ["weight", name]:
                return self._weights[name]
            case ["tensor", tensor, on_cpu]:
                if same(tensor, old):  # which may be shared with another layer, or be a view of a weight
                    return old
                return tensor.to("cpu" if on_cpu else self._device or tensor.device, copy=True)
            case ["array", tensor]:
                return tensor.numpy().copy()[()]
            case ["generator", content]:
                return (old or torch.Generator()).set_state(content)
            case ["dict", pairs]:
                old = old if isinstance(old, dict) else {}
                keyed = ((self.put(key), item) for key, item in pairs)
                new = {key: self.put(item, old.get(key)) for key, item in keyed}
                old.clear()
                old.update(new)
            case [kind, items, longest] if kind in _COLLECTIONS:
                return self._put_items(kind, items, longest, old)
            case ["numpy generator", content] if old is not None:
                old.bit_generator.state = self.put(content)
            case ["other generator", content] if old is not None:
                old.__setstate__(self.put(content))
            case ["object", content] if hasattr(old, "__dict__"):
                self.put(content, vars(old))
        return old if isinstance(snapshot, list) else snapshot

    def _put_items(self, kind: str, items: list[Any], longest: int | None, old: Any) -> Any:
        before = dict(enumerate(old)) if isinstance(old, list | tuple | deque) else {}
        values = [self.put(item, before.get(index)) for index, item in enumerate(items)]
        if isinstance(old, list | deque):
            old.clear()
            old.extend(values)
            return old
        if kind == "deque":
            return deque(values, longest)
        return getattr(old, "_make", _COLLECTIONS[kind])(values)  # a named tuple has `_make`

    def of_modules(self, modules: Iterable[tuple[str, nn.Module]], buffers: bool = False) -> dict[str, Any]:
        """By `path:name`, what no state_dict has of the modules that a user wrote. Perhaps buffers too."""
        found: dict[str, Any] = {}
        for path, module in modules:
            values = _attributes(module) | (module._buffers if buffers else {})
            found |= {f"{path}:{name}": self.take(value) for name, value in values.items()}
        return found

    def into_modules(self, snapshots: Mapping[str, Any], modules: Iterable[tuple[str, nn.Module]]) -> None:
        """An attribute that has no snapshot was made later, and is removed."""
        by_path = dict(modules)
        for path, module in by_path.items():
            for name in _attributes(module):
                if f"{path}:{name}" not in snapshots:
                    delattr(module, name)
        for key, snapshot in snapshots.items():
            path, _, name = key.rpartition(":")
            if (owner := by_path.get(path)) is not None:
                holder: dict[str, Any] = owner._buffers if name in owner._buffers else vars(owner)
                value = self.put(snapshot, holder.get(name))
                if name in holder or value is not None or snapshot is None:
                    holder[name] = value


def _attributes(module: nn.Module) -> dict[str, Any]:
    if type(module).__module__.startswith(("torch.", "archlab.")):
        return {}
    found = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
    return found | {name: module._buffers[name] for name in sorted(module._non_persistent_buffers_set)}


def _kind(snapshot: Any) -> str:
    return snapshot[0] if isinstance(snapshot, list) else "atom"


def unsaved(now: Mapping[str, Any], as_built: Mapping[str, Any]) -> str | None:
    """The name of an attribute whose snapshot could not be put back over the attribute as it was built."""
    for name, snapshot in now.items():
        needed = set(_not_data(snapshot))
        if any(what == _ITERATOR for _, what in needed) or not needed <= set(_not_data(as_built.get(name))):
            return name.rpartition(":")[2]
    return None


def _not_data(snapshot: Any, place: str = "") -> Iterator[tuple[str, str]]:
    """Where a snapshot has something that `put` must find there already, and what that is."""
    match snapshot:
        case ["left", name] if name:
            yield place, name
        case ["numpy generator" | "other generator" as kind, _]:
            yield place, kind
        case ["object", content]:
            yield place, "object"
            yield from _not_data(content, place)
        case ["dict", pairs]:
            for key, item in pairs:
                yield from _not_data(item, f"{place}/{key}")
        case [kind, items, _] if kind in _COLLECTIONS:
            for index, item in enumerate(items):
                yield from _not_data(item, f"{place}/{index}")


def same(a: Any, b: Any) -> bool:
    """Of two snapshots."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.layout) == (b.dtype, b.layout) and torch.equal(a.cpu(), b.cpu())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and bool(a == b)


def switches(model: nn.Module) -> dict[str, Any]:
    """What a user's code may turn anywhere: which weights learn, and numbers such as a dropout's `p`."""
    found: dict[str, Any] = {f"{name}:requires_grad": x.requires_grad for name, x in model.named_parameters()}
    for path, module in model.named_modules():
        if type(module).__module__.startswith("torch."):
            for name, value in vars(module).items():
                if type(value) in (bool, int, float, str) and name not in _TORCHS_OWN:
                    found[f"{path}:{name}"] = value
    return found


def set_switches(model: nn.Module, values: Mapping[str, Any]) -> None:
    owners = dict(model.named_modules()) | dict(model.named_parameters())
    for key, value in values.items():
        path, _, name = key.rpartition(":")
        setattr(owners[path], name, value)


def to_tensor(snapshots: Any) -> Tensor:
    """As bytes, which safetensors can hold: JSON, with the snapshots' own tensors beside it."""
    tensors: dict[str, Tensor] = {}

    def set_apart(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = tensor.cpu().contiguous()
        return {"tensor": name}

    tensors["tree"] = _bytes(json.dumps(snapshots, default=set_apart).encode())
    return _bytes(safetensors.torch.save(tensors))


def from_tensor(stored: Tensor) -> Any:
    tensors = safetensors.torch.load(stored.cpu().numpy().tobytes())
    tree = tensors["tree"].numpy().tobytes()
    return json.loads(
        tree, object_hook=lambda found: tensors[found["tensor"]] if "tensor" in found else found
    )


def _bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
