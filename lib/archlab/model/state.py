"""State that torch does not save, such as `self.t += 1` or an optimizer's numbers, as plain data.

A snapshot is a tree of lists, text, numbers and tensors. It is put back over the object that it came from, or
over one that was built alike, so opening it creates no class and runs no code.
"""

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

_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_TORCHS_OWN = {*vars(nn.Module()), "auxiliary_loss"}
_ITERATOR = "<iterator>"
_GENERATORS = (random.Random, np.random.RandomState)


def _left(value: Any) -> list[str]:
    """What cannot be written down stays as it is. Its name shows whether it is still the same thing."""
    return ["left", _ITERATOR if isinstance(value, Iterator) else getattr(value, "__qualname__", "")]


def _is_left(snapshot: Any) -> bool:
    return isinstance(snapshot, list) and snapshot[0] == "left"


class Snapshots:
    """Takes snapshots and puts them back. `weights` are saved elsewhere, and are referred to by name."""

    def __init__(self, weights: Mapping[str, Tensor] = {}, device: torch.device | None = None) -> None:
        self._weights, self._names = weights, {id(weight): name for name, weight in weights.items()}
        self._device = device  # for the tensors that were not on the CPU
        self.lossy = False  # whether it has met something that it could not put back

    def take(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._names:
            return ["weight", self._names[id(value)]]
        ours = type(value).__module__.startswith("archlab.")
        if (
            ours
            or id(value) in within
            or isinstance(value, nn.Parameter | nn.UninitializedBuffer | ModuleType)
        ):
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
        if isinstance(value, _GENERATORS):
            return ["other generator", self.take(value.__getstate__(), within)]
        if isinstance(value, dict):
            pairs = ([self.take(key, within), self.take(item, within)] for key, item in value.items())
            return ["dict", [pair for pair in pairs if not _is_left(pair[0])]]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self.take(item, within) for item in value], getattr(value, "maxlen", None)]
        if hasattr(value, "__dict__") and not callable(value):
            return ["object", self.take(vars(value), within)]
        return _left(value)

    def put(self, snapshot: Any, old: Any = None) -> Any:
        """The value that was taken. A list, dict or object that is there already is changed in place."""
        if not isinstance(snapshot, list):
            return snapshot
        kind, content = snapshot[:2]
        if kind == "weight":
            return self._weights[content]
        if kind == "tensor":
            if same(content, old):  # which may be shared with another layer, or be a view of a weight
                return old
            return content.to("cpu" if snapshot[2] else self._device or content.device, copy=True)
        if kind == "array":
            return content.numpy().copy()[()]
        if kind == "generator":
            return (old or torch.Generator()).set_state(content)
        if kind == "dict":
            old = old if isinstance(old, dict) else {}
            keyed = ((self.put(key), item) for key, item in content)
            new = {key: self.put(item, old.get(key)) for key, item in keyed}
            old.clear()
            old.update(new)
        elif kind in _COLLECTIONS:
            before = [*old] if isinstance(old, list | tuple | deque) else []
            items = [self.put(item, before[i] if i < len(before) else None) for i, item in enumerate(content)]
            if not isinstance(old, list | deque):  # a named tuple has `_make`
                return (
                    deque(items, snapshot[2])
                    if kind == "deque"
                    else getattr(old, "_make", _COLLECTIONS[kind])(items)
                )
            old.clear()
            old.extend(items)
        elif kind == "numpy generator" and old is not None:
            old.bit_generator.state = self.put(content)
        elif kind == "other generator" and old is not None:
            old.__setstate__(self.put(content))
        elif kind == "object" and hasattr(old, "__dict__"):
            self.put(content, vars(old))
        else:  # it was made, or replaced, during training
            self.lossy |= kind != "left" or content == _ITERATOR or (bool(content) and snapshot != _left(old))
        return old

    def of_modules(self, modules: Iterable[tuple[str, nn.Module]], buffers: bool = False) -> dict[str, Any]:
        """What torch does not save of the modules that it did not write, by path. Perhaps all buffers too."""
        return {
            f"{path}:{name}": self.take(holder[name])
            for path, module in modules
            for name, holder in (*_plain(module), *((x, module._buffers) for x in module._buffers if buffers))
        }

    def into_modules(self, snapshot: Mapping[str, Any], modules: Iterable[tuple[str, nn.Module]]) -> None:
        """An attribute that the snapshot lacks was made later, and is removed."""
        by_path = dict(modules)
        for path, module in by_path.items():
            for name in [name for name, _ in _plain(module) if f"{path}:{name}" not in snapshot]:
                delattr(module, name)
        for key, taken in snapshot.items():
            path, _, name = key.rpartition(":")
            if (owner := by_path.get(path)) is not None:
                holder: dict[str, Any] = owner._buffers if name in owner._buffers else vars(owner)
                value = self.put(taken, holder.get(name))
                if name in holder or value is not None or taken is None:
                    holder[name] = value


def _plain(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    if not type(module).__module__.startswith(("torch.", "archlab.")):
        yield from ((name, vars(module)) for name in vars(module) if name not in _TORCHS_OWN)
        yield from ((name, module._buffers) for name in sorted(module._non_persistent_buffers_set))


def switches(model: nn.Module) -> dict[str, Any]:
    """What a user's code may turn anywhere: which weights learn, and the numbers in torch's layers."""
    found: dict[str, Any] = {f"{name}:requires_grad": x.requires_grad for name, x in model.named_parameters()}
    for path, module in (
        (path, x) for path, x in model.named_modules() if type(x).__module__.startswith("torch.")
    ):
        plain = (
            name for name, x in vars(module).items() if type(x) in _ATOMS[1:] and name not in _TORCHS_OWN
        )
        found |= {f"{path}:{name}": vars(module)[name] for name in plain}
    return found


def set_switches(model: nn.Module, values: Mapping[str, Any]) -> None:
    owners = dict(model.named_modules()) | dict(model.named_parameters())
    for key, value in values.items():
        path, _, name = key.rpartition(":")
        setattr(owners[path], name, value)


def holds_iterator(snapshot: Any) -> bool:
    """Whose place cannot be seen, so that it may have moved."""
    return any(map(holds_iterator, snapshot)) if isinstance(snapshot, list) else same(snapshot, _ITERATOR)


def same(a: Any, b: Any) -> bool:
    """Of two snapshots."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.layout) == (b.dtype, b.layout) and torch.equal(a.cpu(), b.cpu())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and bool(a == b)


def to_tensor(snapshot: Any) -> Tensor:
    """As bytes, which safetensors can hold: JSON, with the snapshot's own tensors beside it."""
    tensors: dict[str, Tensor] = {}

    def set_apart(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = tensor.cpu().contiguous()
        return {"tensor": name}

    tensors["tree"] = _bytes(json.dumps(snapshot, default=set_apart).encode())
    return _bytes(safetensors.torch.save(tensors))


def from_tensor(stored: Tensor) -> Any:
    tensors = safetensors.torch.load(stored.cpu().numpy().tobytes())
    tree = tensors["tree"].numpy().tobytes()
    return json.loads(
        tree, object_hook=lambda found: tensors[found["tensor"]] if "tensor" in found else found
    )


def _bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
