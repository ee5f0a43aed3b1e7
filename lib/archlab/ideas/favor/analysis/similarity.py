"""How well a kernel stands in for softmax: on Gaussian inputs, and on a model's own heads."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from archlab.ideas.favor import FeatureKind
from archlab.ideas.favor.kernel import FavorKernel
from archlab.ideas.favor.monitor import fidelity
from archlab.model.copying import evaluating
from archlab.model.forward_pass import Mask
from archlab.model.transformer import LanguageModel
from archlab.model.watch import kernel_calls
from archlab.seeding import stream


def gaussian_heads(scale: float, head_dim: int, length: int, seed: int = 0) -> tuple[Tensor, ...]:
    """q and k with standard deviation `scale`, and standard v; each [1, 1, T, Dh]."""
    q, k, v = torch.randn(3, 1, 1, length, head_dim, generator=stream(seed, "gaussian heads"))
    return scale * q, scale * k, v


def on_gaussians(
    scale: float,
    n_features: int,
    feature_kind: FeatureKind = "orthogonal",
    *,
    head_dim: int = 64,
    length: int = 128,
    causal: bool = True,
    seed: int = 0,
) -> dict[str, float]:
    """FAVOR+'s `fidelity` for one draw of the inputs and the features."""
    kernel = FavorKernel(head_dim, n_features, feature_kind, seed=seed)
    q, k, v = gaussian_heads(scale, head_dim, length, seed)
    scores = fidelity(kernel, q, k, v, Mask(causal))
    return {name: float(score) for name, score in scores.items()}


@torch.no_grad()
def by_head(model: LanguageModel, ids: Tensor, kernels: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """DataFrame[kernel, layer, head, *scores]: `fidelity` on the model's q, k and v for ids [B, T].

    Of the model's own kernels, or of each of {label: kernel} put in their place one layer at a time.
    """
    with evaluating(model), kernel_calls(model) as calls:
        model.features(ids.to(model.head.weight.device, torch.long))
    tables = []
    for layer, (own, q, k, v, mask) in enumerate(calls):
        for label, kernel in (kernels or {"own": own}).items():
            scores = {name: x.tolist() for name, x in fidelity(kernel.to(q.device), q, k, v, mask).items()}
            tables.append(
                pd.DataFrame({"kernel": label, "layer": layer, "head": range(q.shape[1]), **scores})
            )
    return pd.concat(tables, ignore_index=True)
