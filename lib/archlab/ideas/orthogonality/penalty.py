"""The orthogonality penalty on each head's projections."""

import torch
from torch import Tensor, nn

from archlab.ideas.orthogonality import OrthogonalityTraining
from archlab.model.transformer import Attention


def violations(model: nn.Module) -> Tensor:
    """[L, 3, H]: ‖WᵀW − I‖²_F of each head's d × Dh slice of W_Q, W_K and W_V."""
    layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
    heads = torch.stack([layer.qkv.weight.unflatten(0, (3, layer.n_heads, -1)) for layer in layers])
    gram = heads @ heads.mT
    return (gram - torch.eye(gram.shape[-1], device=gram.device)).square().sum((-2, -1))


def ortho_weight(step: int, settings: OrthogonalityTraining) -> float:
    """λ(t) of step 0, 1, ..., where t is the step's number from 1."""
    warm = settings.ortho_warmup * settings.steps
    return settings.ortho_lambda * (min(1.0, (step + 1) / warm) if warm else 1.0)


def penalty(model: nn.Module, step: int, settings: OrthogonalityTraining) -> Tensor:
    return ortho_weight(step, settings) * violations(model)[:, : 3 if settings.ortho_values else 2].sum()


@torch.no_grad()
def ortho_violation(model: nn.Module) -> dict[str, float]:
    """Of each head: W_Q's and W_K's, summed."""
    layers = violations(model)[:, :2].sum(1).tolist()
    return {
        f"ortho_violation/{i}/{h}": value for i, heads in enumerate(layers) for h, value in enumerate(heads)
    }
