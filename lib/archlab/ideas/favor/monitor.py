"""How close a kernel's attention is to softmax's, beside uniform attention as the control."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.ideas.favor.kernel import FavorKernel
from archlab.model.forward_pass import Mask
from archlab.model.transformer import SoftmaxKernel
from archlab.model.watch import sampled_calls


@torch.no_grad()
def fidelity(kernel: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> dict[str, Tensor]:
    """For each head [H], averaged over the batch: AttnSim, the output's relative error, and q and k's RMS.

    AttnSim is the cosine of the flattened T x S matrices. Uniform attention gets the same two scores.
    """
    exact = SoftmaxKernel().weights(q, k, mask)
    wanted, scores = (exact @ v).flatten(2), {}
    rivals = {"": kernel.weights(q, k, mask), "uniform_": SoftmaxKernel().weights(0 * q, 0 * k, mask)}
    for name, weights in rivals.items():
        scores[f"{name}attn_sim"] = F.cosine_similarity(weights.flatten(2), exact.flatten(2), -1)
        scores[f"{name}output_error"] = ((weights @ v).flatten(2) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    scores["qk_scale"] = (q.square().mean((2, 3)) * k.square().mean((2, 3))) ** 0.25
    return {name: score.mean(0) for name, score in scores.items()}


def by_layer(model: Any, batch: tuple[Tensor, ...]) -> dict[str, float]:
    """Each layer's `fidelity`, as a mean over its heads."""
    return {
        f"{name}/{layer}": float(heads.mean())
        for layer, call in enumerate(sampled_calls(model, batch[0]))
        if isinstance(call[0], FavorKernel)
        for name, heads in fidelity(*call).items()
    }
