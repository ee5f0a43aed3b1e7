"""Using a model without changing it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from archlab.errors import ArchlabError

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
    # deepcopy refuses tensors that are part of a graph, such as an attention map kept for plotting.
    held = (value for layer in model.modules() for value in (*vars(layer).values(), *layer._buffers.values()))
    memo = {
        id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and value.grad_fn
    }
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise ArchlabError(f"this works on a copy, and the model cannot be copied: {error}") from error
