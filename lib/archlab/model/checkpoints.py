"""Gradient checkpointing, under which torch runs a stretch of the forward pass again during backward."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from archlab.errors import ArchlabError
from archlab.model.attention.masks import Mask
from archlab.model.parts.site import ForwardPass


def checkpoint_region() -> Any:
    """Inside a checkpoint that is not reentrant, an object that lives as long as its graph. Else None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[1]


def is_reentrant() -> bool:
    """Whether this is the `forward` of an autograd Function, which is how that kind of checkpoint runs."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def keep_with_graph(mask: Mask, x: Tensor) -> None:
    """A reentrant checkpoint leaves nothing else by which to tell that its pass may still be repeated."""
    node: Any = None if torch.compiler.is_compiling() else x.grad_fn
    if node:
        node.metadata["mask"] = mask


def _copied(shared: dict[Any, Any]) -> dict[Any, Any]:
    """With its own containers, and no hold on the graph."""
    return tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), shared)


@dataclass
class _Region:
    """The calls that one checkpoint made."""

    began: int  # autograd numbers its nodes in order
    calls: list[tuple[Mask, dict[Any, Any]]] = field(default_factory=list)
    repeated: Counter[int] = field(default_factory=Counter)  # by each backward pass


class Replay:
    """Shows a call that a checkpoint repeats the mask and `shared` that it had the first time.

    A checkpoint keeps its arguments, but these two travel beside them, and later layers and passes move on.
    """

    def __init__(self, forward_pass: ForwardPass) -> None:
        self._pass, self._regions = forward_pass, WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self._pass,)

    def around(self) -> Any:
        """The context for a call. Compiled code has what it needs in its graph."""
        return nullcontext() if torch.compiler.is_compiling() else self._around()

    @contextmanager
    def _around(self) -> Iterator[None]:
        now = self._pass
        if node := torch._C._current_autograd_node():
            latest = now.mask, now.shared
            now.mask, now.shared = self._first_time(node) or latest
            try:
                yield
            finally:
                now.mask, now.shared = latest
            return
        reentrant = is_reentrant()
        if holder := now.mask if reentrant else checkpoint_region():  # the record goes when this does
            began = torch.autograd._get_sequence_nr() - reentrant  # that kind makes its one node first
            region = self._regions.setdefault(holder, _Region(began))
            region.calls.append((replace(now.mask), _copied(now.shared)))
        yield
        if reentrant and any(map(torch.is_tensor, tree_leaves(now.shared))):
            raise ArchlabError(
                "a reentrant checkpoint passes no gradient through `shared`; give it use_reentrant=False"
            )

    def _first_time(self, node: Any) -> tuple[Mask, dict[Any, Any]] | None:
        """`node` is the one whose backward needs the call, so it belongs to the last region before it."""
        earlier = [region for region in self._regions.values() if region.began <= node._sequence_nr()]
        if not earlier:
            return None
        region, task = max(earlier, key=lambda region: region.began), torch._C._current_graph_task_id()
        mask, shared = region.calls[region.repeated[task] % len(region.calls)]
        region.repeated[task] += 1
        return mask, _copied(shared)
