"""How near a learning rule's gradients are to backprop's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from archlab.ideas.feedback.rule import Blockwise
from archlab.seeding import seeded
from archlab.training.loop import Batch


def gradient_quality(model: Any, rule: Blockwise, batch: Batch) -> dict[str, float]:
    """The rule's gradient against backprop's on one batch and one draw of dropout, block by block.

    A block whose true gradient is zero has no scores, and one that gets no gradient has a cosine of 0.
    """
    # Checkpointed, so that measuring does not spend the memory that feedback saves.
    truth = Blockwise(model, rule.settings.model_copy(update={"learning_rule": "checkpointed"}))
    gradients = []
    for way in (rule, truth):
        with _gradients_apart(model), seeded("gradient quality", device=batch[0].device):
            way.backward(model, batch)
            gradients.append([[_gradient(weight) for weight in b.parameters()] for b in model.stack.blocks])
    row = {}
    for layer, pair in enumerate(zip(*gradients, strict=True)):
        ours, true = (torch.cat(parts).cpu().double() for parts in pair)
        size, true_size = float(ours.norm()), float(true.norm())
        if true_size:
            row[f"grad_error/{layer}"] = float((ours - true).norm()) / true_size
            row[f"grad_cosine/{layer}"] = float(ours @ true) / (size * true_size) if size else 0.0
            row[f"grad_ratio/{layer}"] = size / true_size
    return row


def _gradient(weight: Tensor) -> Tensor:
    return (torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()


@contextmanager
def _gradients_apart(model: Any) -> Iterator[None]:
    """Start from no gradients, and put the step's own back afterwards: a callback may read them."""
    kept = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    try:
        yield
    finally:
        for weight, gradient in zip(model.parameters(), kept, strict=True):
            weight.grad = gradient
