"""A language model's parts: what each costs, and what its attention looks at."""

import pandas as pd
import torch
from torch import Tensor

from archlab.model.attention.watch import kernel_calls
from archlab.model.cost import flops_by_module
from archlab.model.language_model import LanguageModel

# By the end of a module's name. Anything else with parameters is a norm.
_PARTS = {
    "embedding": "token embedding",
    "positions": "positions",
    "attention.qkv": "attention projections",
    "attention.out": "attention projections",
    "attention.kernel": "attention scores",
    "feed_forward.up": "feed-forward",
    "feed_forward.out": "feed-forward",
    "norm": "norms",
    "head": "output head",
    "lookback.out": "token embedding",
}


def breakdown(model: LanguageModel, seq_len: int | None = None) -> pd.DataFrame:
    """DataFrame[part, parameters, flops_per_token] of a forward pass. A tied weight counts once."""

    def part(module: str) -> str:
        return next((label for end, label in _PARTS.items() if module.endswith(end)), "other")

    totals = {label: [0, 0] for label in _PARTS.values()}
    for name, weight in model.named_parameters():
        totals.setdefault(part(name.rpartition(".")[0]), [0, 0])[0] += weight.numel()
    for name, flops in flops_by_module(model, seq_len or model.config.max_seq_len).items():
        if part(name) != "other":
            totals[part(name)][1] += round(flops)
    rows = [(label, *sums) for label, sums in totals.items()]
    return pd.DataFrame(rows, columns=["part", "parameters", "flops_per_token"])


@torch.no_grad()
def attention_maps(model: LanguageModel, ids: Tensor) -> Tensor:
    """ids [T] -> [layers, H, T, T]: the weight that each query (row) gives each key (column)."""
    with kernel_calls(model) as calls:
        model.features(ids[None])
    return torch.stack([kernel.weights(q, k, mask)[0] for kernel, q, k, _, mask in calls])
