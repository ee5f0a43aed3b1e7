"""Copying a user's objects together with their code, so that a copy shares no class attribute or global.

`copy.deepcopy` would not do. It shares classes and functions, so a copy's `lambda x: self.layer(x)` would
still call the original.
"""

import copy
import copyreg
import inspect
import io
import marshal
import operator
import pickle
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from archlab.errors import ArchlabError
from archlab.model.fingerprint import compiled_from, is_cached_function, is_installed
from archlab.seeding import seeded, stream

T = TypeVar("T")
_REGISTRY = threading.Lock()  # cloudpickle has one list of the modules that it writes out


class Shared(dict[str, Any]):
    """A dict that a model's copies share with it."""


class _Call:
    """Unpickles as the result of a call, which is made once however often this is met."""

    def __init__(self, function: Callable[..., Any], *given: Any) -> None:
        self._recipe = function, given

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _Pickler(cloudpickle.Pickler):
    """Writes the user's classes, functions and modules out, where pickle would only name them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._modules: dict[int, _Call] = {}

    def _module_of(self, members: dict[str, Any]) -> _Call:
        """One for each set of globals, so that a module and its functions go on sharing theirs."""
        names = {key: members[key] for key in ("__name__", "__file__", "__package__") if key in members}
        return self._modules.setdefault(id(members), _Call(_filled, _Call(ModuleType, ""), names))

    def reducer_override(self, value: Any) -> Any:
        if is_cached_function(value):  # pickle would look for it by name
            return _cached, (value.__wrapped__,)
        if isinstance(value, CodeType):  # with its file's name, so that an error can quote the line
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if plain := compiled_from(value):
            return operator.call, (inspect.getclosurevars(value).nonlocals.get("self", _same), plain)
        if isinstance(value, ModuleType) and not is_installed(value.__name__, vars(value)):
            members = {key: x for key, x in vars(value).items() if key == "__path__" or key[:2] != "__"}
            return _same, (self._module_of(vars(value)),), members, None, None, _filled
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        if not isinstance(recipe := self._written_out(value), tuple):
            return recipe
        make, given, *state = recipe
        if isinstance(value, FunctionType):
            return make, (given[0], _Call(vars, self._module_of(value.__globals__)), *given[2:]), *state
        # With its tracking id, loading a class would overwrite the live one and freeze its globals.
        given = (None if isinstance(x, str) and re.fullmatch("[0-9a-f]{32}", x) else x for x in given)
        return make, tuple(given), *state

    def _written_out(self, definition: Any) -> Any:
        home = sys.modules.get(definition.__module__)
        with _REGISTRY:
            listed = cloudpickle.list_registry_pickle_by_value()
            if home is None or home.__name__ in listed or is_installed(definition.__module__):
                return super().reducer_override(definition)
            cloudpickle.register_pickle_by_value(home)
            try:
                return super().reducer_override(definition)
            finally:
                cloudpickle.unregister_pickle_by_value(home)


def _same(value: T) -> T:
    return value


def _cached(function: Any) -> Any:
    return lru_cache(function)


def _filled(holder: T, members: dict[str, Any]) -> T:
    vars(holder).update(members)
    return holder


def pickled(value: Any) -> bytes:
    """For `pickle.loads` in a process that may lack the user's modules, or hold older ones."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _held(index: int) -> Any:
    """Stands in a pickle for one of the objects that a `_LocalPickler` kept out of it."""


class _LocalPickler(_Pickler):
    """For a copy in this process. Tensors stay on their device, and a lock or an open file is shared."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.held: list[Any] = []

    def _hold(self, value: Any) -> tuple[Any, ...]:
        self.held.append(value)
        return _held, (len(self.held) - 1,)

    def reducer_override(self, value: Any) -> Any:
        if value is _held:
            return NotImplemented
        if plain := compiled_from(value):
            return _same, (plain,)
        if isinstance(value, nn.Parameter) and vars(value):  # marks on it, which `deepcopy` would drop
            return *self._hold(value), vars(value), None, None, _filled
        if (
            isinstance(value, Tensor | torch.jit.ScriptModule | Shared)
            or _is_ours(value)
            or is_cached_function(value)
        ):
            return self._hold(value)
        if (recipe := super().reducer_override(value)) is not NotImplemented:
            return recipe
        if isinstance(value, type | FunctionType) or type(value) in self.dispatch_table:
            return NotImplemented
        try:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            if isinstance(value, nn.Module):  # one with a parametrised weight refuses
                return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
            return self._hold(value)


def _is_ours(value: Any) -> bool:
    """A hook that archlab has put on a model reports to whoever put it there, from a copy too."""
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("archlab.")


class _LocalUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, held: list[Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._held = held

    def find_class(self, module: str, name: str) -> Any:
        ours = (module, name) == (__name__, _held.__name__)
        return self._held.__getitem__ if ours else super().find_class(module, name)


def _twin(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, Tensor) and value.grad_fn:  # such as an attention map that was kept for plotting
        return value.detach().clone()
    return copy.deepcopy(value, memo) if isinstance(value, Tensor | torch.jit.ScriptModule) else value


def copier(model: T) -> Callable[[], T]:
    """A function that makes a new copy of the model each time. The model must not change meanwhile."""
    pickler = _LocalPickler(buffer := io.BytesIO())
    try:
        pickler.dump(model)
    except Exception as error:
        raise ArchlabError(f"this works on a copy, and the model cannot be copied: {error}") from error

    def another() -> T:
        memo: dict[int, Any] = {}
        made: T = _LocalUnpickler(buffer.getvalue(), [_twin(x, memo) for x in pickler.held]).load()
        return made

    return another


def uncompiled() -> AbstractContextManager[Any]:
    """Inside, what `torch.compile` wrapped runs as it was written. Each copy would be compiled afresh."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


M = TypeVar("M", bound=nn.Module)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, then the mode that the model was in.

    A layer with a `while_evaluating()` context may keep what it would otherwise work out on every call.
    """
    layers: list[Any] = list(model.modules())
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        model.eval()
        for layer in layers:
            if hasattr(type(layer), "while_evaluating"):
                stack.enter_context(layer.while_evaluating())
        yield


def private_copy(model: M) -> M:
    return copier(model)()


def fresh_copies(model: M) -> Callable[[], M]:
    """A function that gives the model as it is now, again and again, whatever a call did to the last one."""
    if getattr(model, "code", None):
        return copier(model)
    only = private_copy(model)  # archlab's own layers keep nothing from a call
    return lambda: only


@torch.no_grad()
def behave_alike(model: Any, stored: Any) -> bool:
    """Whether they have the same weights, and the same outputs, which a hook or a switch would change."""
    shape = 2, stored.config.max_seq_len, *stored.token_shape
    ids, found = torch.randint(stored.vocab_size, shape, generator=stream("alike")), []
    for one in (private_copy(model).cpu().eval(), stored):
        with seeded("alike", libraries=True):
            found.append([x for x in tree_leaves((one.state_dict(), one(ids))) if isinstance(x, Tensor)])
    return len(found[0]) == len(found[1]) and all(map(torch.equal, *found))
