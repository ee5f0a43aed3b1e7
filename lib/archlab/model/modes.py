"""Using a model without changing it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from archlab.model.parts.copying import copier
from archlab.seeding import seeded, stream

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
