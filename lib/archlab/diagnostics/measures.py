"""Measurements of a language model: where its cost lies, what it attends to, and where it succeeds."""

import copy
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.errors import ArchlabError, unknown
from archlab.model.config import KERNEL_SETTINGS, ModelConfig
from archlab.model.cost import flops_by_module
from archlab.model.transformer import Attention, LanguageModel
from archlab.model.watch import kernel_calls
from archlab.runs.run import Run
from archlab.tasks.generated import RecallTask
from archlab.training.scoring import Unchanged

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
_SCORED_TOKENS = 65536


def breakdown(model: LanguageModel, seq_len: int | None = None) -> pd.DataFrame:
    """DataFrame[part, parameters, flops_per_token] of a forward pass. A tied weight counts once."""

    def part(module: str) -> str:
        return next(
            (label for end, label in _PARTS.items() if module.replace(".own.", ".").endswith(end)), "other"
        )

    totals = {label: [0, 0] for label in _PARTS.values()}
    for name, weight in model.named_parameters():
        totals.setdefault(part(name.replace(".own.", ".").rpartition(".")[0]), [0, 0])[0] += weight.numel()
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


def with_kernel(model: LanguageModel, seed: int = 0, **settings: Any) -> LanguageModel:
    """The same weights, shared, under other kernel settings such as `attention`; in eval mode."""
    if stray := settings.keys() - set(KERNEL_SETTINGS):
        raise unknown("kernel setting", min(stray), KERNEL_SETTINGS)
    config = ModelConfig.read(model.config.model_dump() | settings)
    changed = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    changed.config = config
    for layer in (layer for layer in changed.modules() if isinstance(layer, Attention)):
        layer.swap_kernel(config)
    changed.redraw(seed, 0)
    return changed.eval()


@torch.no_grad()
def loss_by_position(model: Any, ids: Tensor, length: int) -> pd.DataFrame:
    """[position, loss] over windows of `length` tokens. A row is the mean since the row before it."""
    windows = ids[: max(_SCORED_TOKENS, length) + 1].long().unfold(0, length + 1, length)
    unchanged, batches = Unchanged(model), windows.split(max(1, 2048 // length))
    each = [F.cross_entropy(unchanged(rows[:, :-1]).mT, rows[:, 1:], reduction="none") for rows in batches]
    losses = torch.cat(each).mean(0)
    ends = sorted({0, *(length >> halvings for halvings in range(7))})
    rows = [(stop, float(losses[start:stop].mean())) for start, stop in pairwise(ends)]
    return pd.DataFrame(rows, columns=["position", "loss"])


def recall_by_distance(run: Run, split: str = "valid", bin_width: int = 8, **kernel: Any) -> pd.DataFrame:
    """DataFrame[distance, accuracy, queries]. A bin is named by the furthest distance in it.

    `kernel` is settings to swap in, as `with_kernel` takes them.
    """
    settings = run.read_settings()
    if settings.task != "recall":
        raise ArchlabError(f"run {run.id} was not trained with task='recall'")
    model = with_kernel(run.model, **kernel) if kernel else run.model
    answers = RecallTask(settings).answers(Unchanged(model), split)
    bins = -(-answers["distance"].numpy() // bin_width) * bin_width
    table = pd.DataFrame({"distance": bins, "right": answers["right"].numpy()})
    return table.groupby("distance").right.agg(accuracy="mean", queries="size").reset_index()


def repetition(ids: Sequence[int], n: int = 4) -> dict[str, float]:
    """The commonest token's share, the longest run of one token, and the share of n-grams that are new."""
    tokens = [int(token) for token in ids]
    if len(tokens) < n:
        raise ArchlabError(f"{len(tokens)} tokens are too few to hold a {n}-gram")
    grams = [tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)]
    return {
        "top_share": max(Counter(tokens).values()) / len(tokens),
        "longest_run": max(len(list(run)) for _, run in groupby(tokens)),
        "distinct_ngrams": len(set(grams)) / len(grams),
    }
