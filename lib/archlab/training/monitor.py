"""What `diagnostics_every` adds to a run's history, in columns named `measure/layer[/head]`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.models.attention.geometric import GeometricKernel
from archlab.models.attention.similarity import fidelity, kernel_calls
from archlab.models.depth.trace import traced
from archlab.seeding import seeded
from archlab.training.penalties import violations
from archlab.training.rules import Batch, Blockwise, Rule

_WRITTEN_WEIGHTS = 1 << 16  # written-out attention weights of one layer, which limits the rows used
_LONGEST = 256  # tokens of a row, or measuring would make linear attention quadratic


@torch.no_grad()
def ortho_violation(model: Any) -> dict[str, float]:
    """Of each head: W_Q's and W_K's, summed."""
    layers = violations(model)[:, :2].sum(1).tolist()
    return {
        f"ortho_violation/{i}/{h}": value for i, heads in enumerate(layers) for h, value in enumerate(heads)
    }


@torch.no_grad()
def kernels(model: Any, ids: Tensor) -> dict[str, float]:
    """On ids [B, T]: the geometry of each curved head, or else each layer's `fidelity`, a mean over heads."""
    ids = ids[:, :_LONGEST]
    rows = max(1, _WRITTEN_WEIGHTS // (model.config.n_heads * ids.shape[1] ** 2))
    with kernel_calls(model) as calls:
        model.features(ids[:rows])
    row: dict[str, float] = {}
    for layer, (kernel, q, k, v, mask) in enumerate(calls):
        if isinstance(kernel, GeometricKernel):
            for name, heads in kernel.describe(q, k, mask).items():
                row |= {f"{name}/{layer}/{head}": value for head, value in enumerate(heads.tolist())}
        else:
            row |= {f"{name}/{layer}": float(x.mean()) for name, x in fidelity(kernel, q, k, v, mask).items()}
    return row


@torch.no_grad()
def inner_loop(model: Any, batch: Batch) -> dict[str, float]:
    """α, and for each pass from 0 its statistics and the `inner_loss` if it had been the last."""
    with traced(model) as passes:
        model.features(batch[0][:, :_LONGEST])
    alpha = model.stack.refinement.alpha
    row = {} if alpha is None else {"alpha": float(alpha)}
    for stats in passes:
        logits, index = model.head(model.norm(stats.pop("output"))), stats.pop("inner_step") - 1
        stats["inner_loss"] = float(F.cross_entropy(logits.flatten(0, 1), batch[1][:, :_LONGEST].flatten()))
        row |= {f"{name}/{index}": value for name, value in stats.items() if not math.isnan(value)}
    return row


def gradient_quality(model: Any, rule: Rule, batch: Batch) -> dict[str, float]:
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
