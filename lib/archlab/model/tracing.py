"""Learning about a user's parts from a throwaway copy of the model, so that nothing runs on the real one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.checkpoint import CheckpointFunction

from archlab.errors import ArchlabError
from archlab.model.code import changed
from archlab.model.copying import uncompiled
from archlab.model.parts import PartModule, user_parts
from archlab.model.start import Traced
from archlab.seeding import seeded

BRANCHES = ("mixer", "feed_forward", "block", "model")  # the slots that hold output projections
_throwaway, _tracing = ContextVar("throwaway", default=False), ContextVar("tracing", default=False)
_known: dict[str, Traced] = {}


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def throwaway() -> Any:
    """A model that is built inside gets a copy of the user's code, so that no class or global notices it."""
    return _switched_on(_throwaway)


def is_throwaway() -> bool:
    return _throwaway.get()


def forget() -> None:
    """A file that a part reads may have changed its layers."""
    _known.clear()


def traced(key: str, make: Callable[[], Any]) -> Traced:
    """Of the network that `make` builds, once for each `key`."""
    if _tracing.get():
        return Traced()
    if key not in _known:
        with throwaway(), _switched_on(_tracing), torch.inference_mode(False), torch.enable_grad():
            try:
                _known[key] = _trace(make(), torch.device("cpu"))
            except ArchlabError:  # the part may run only on an accelerator
                if not (device := torch.accelerator.current_accelerator(check_available=True)):
                    raise
                _known[key] = _trace(make(), device)
    return _known[key]


def _trace(model: Any, device: torch.device) -> Traced:
    found, parts = Traced(changes_code=changed(model.code)), user_parts(model)
    lazy = [(part, *named) for part in parts for named in part.theirs() if _is_lazy(named[1])]
    branches = [
        x for x in parts if x.part.slot == "model" or (x.part.slot in BRANCHES and x.config.zero_init)
    ]
    if not lazy and not branches:
        return found

    def note_input(part: PartModule, name: str, _: nn.Module, given: Any, named: Any) -> None:
        inputs = torch.utils._pytree.tree_map_only(Tensor, lambda x: x.detach().cpu(), (given, named))
        found.lazy_inputs.setdefault(part.place, {}).setdefault(name, inputs)

    for part, name, module in lazy:
        module.register_forward_pre_hook(partial(note_input, part, name), with_kwargs=True)
    calls = _calls(model.to(device), branches, device)
    for part, name, module in lazy:
        if _is_lazy(module):
            raise part.fault(f"never calls its lazy layer {name}, whose size is therefore unknown,")
    last = {part: _last_layers(part, output, found) for part, (_, output) in calls.items()}
    for layer in (layer for layers in last.values() for layer in layers.values()):
        for weight in layer.parameters():
            nn.init.zeros_(weight)
    for part, (x, output) in _calls(model, branches, device).items():
        # Of two zeroed layers that multiply each other, or of a router, no gradient would ever open one.
        weights = [layer.weight for layer in last[part].values()]
        pull = torch.arange(output.numel(), device=device).cos().view_as(output).to(output.dtype)
        pulls = torch.autograd.grad(output, weights, pull, True, allow_unused=True) if weights else ()
        opened = {
            name for name, grad in zip(last[part], pulls, strict=True) if grad is not None and grad.any()
        }
        found.outputs[part.place] = _with_siblings(part, opened)
        added = output - x if part.part.slot == "block" else output
        if part.part.slot != "model" and (added.any() or (weights and not opened)):
            found.loud.add(part.place)
    return found


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _calls(model: Any, parts: list[PartModule], device: torch.device) -> dict[Any, tuple[Tensor, Tensor]]:
    """Each part's first input and output in one pass of training, on random tokens."""
    calls: dict[Any, tuple[Tensor, Tensor]] = {}

    def note(part: nn.Module, given: Any, output: Tensor) -> None:
        calls.setdefault(part, (given[0], output))

    with ExitStack() as hooks, seeded("traced", device=device, libraries=True), uncompiled():
        # A reentrant checkpoint would hide its layers from the graph, as compiling does.
        hooks.enter_context(patch.object(CheckpointFunction, "apply", lambda run, _, *given: run(*given)))
        for part in parts:
            hooks.enter_context(part.register_forward_hook(note))
        shape = 2, model.config.max_seq_len, *model.token_shape
        model.train().rehearse(torch.randint(model.vocab_size, shape, device=device))
    return calls


def _last_layers(part: PartModule, output: Tensor, found: Traced) -> dict[str, nn.Linear]:
    """The linear layers that reach the output through no other matrix, but for a whole model's head."""
    linear = {x.weight: (name, x) for name, x in part.theirs() if isinstance(x, nn.Linear)}
    last: dict[str, nn.Linear] = {}
    seen, nodes = set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        earlier = [before for before, _ in node.next_functions]
        weights = [weight for weight in map(_matrix_behind, earlier) if weight is not None]
        layers = dict(linear[weight] for weight in weights if weight in linear)
        if part.part.slot == "model" and weights and not found.heads and part.vocab_size <= len(weights[0]):
            found.heads |= {*layers} or {""}
            weights, layers = [], {}
        wide = {name: x for name, x in layers.items() if part.part.slot == "model" or _fits(x, output)}
        last |= {name: layer for name, layer in wide.items() if name not in part.kept | found.heads}
        if not weights:
            nodes += earlier
    return last


def _fits(layer: nn.Linear, output: Tensor) -> bool:
    return layer.out_features == output.shape[-1]


def _matrix_behind(node: Any) -> Tensor | None:
    """The parameter that this operand is a view or a cast of, if it has more than one row."""
    while node is not None and len(node.next_functions) == 1 and "Embedding" not in node.name():
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    return weight if weight is not None and weight.squeeze().ndim > 1 else None


def _with_siblings(part: PartModule, names: set[str]) -> set[str]:
    """With the same layer of any expert in a list that these tokens did not happen to reach."""
    modules, found = dict(part.theirs()), set(names)
    for name in names:
        steps = name.split(".")
        for depth in range(len(steps)):
            holder = modules.get(".".join(steps[:depth]))
            if isinstance(holder, nn.ModuleList) and steps[depth + 1 :]:
                alike = (i for i, x in enumerate(holder) if type(x) is type(holder[int(steps[depth])]))
                found |= {".".join([*steps[:depth], str(i), *steps[depth + 1 :]]) for i in alike}
    return found
