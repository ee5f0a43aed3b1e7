from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, then the mode that the model was in. Generated weights are made only once."""
    layers: list[Any] = list(model.modules())
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        model.eval()
        for layer in layers:
            if hasattr(type(layer), "holding_weights"):
                stack.enter_context(layer.holding_weights())
        yield
