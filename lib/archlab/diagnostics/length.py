"""How a language model fares as its context grows: in loss, and in the cost of generating."""

import time
from itertools import islice, pairwise
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.diagnostics.resources import peak_mib
from archlab.model.generation import Sampling, sample
from archlab.training.scoring import Unchanged

TIMED_TOKENS = 8
_SCORED_TOKENS = 65536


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


def generation_cost(model: Any, length: int) -> dict[str, float]:
    """For a token after a prompt of `length`: `milliseconds`, and the `mib` of the tensors it makes."""
    tokens = sample(model, [0] * length, Sampling.read({"max_new_tokens": 3 * TIMED_TOKENS}))
    next(tokens)  # which reads the prompt
    clock = [time.perf_counter(), *(time.perf_counter() for _ in islice(tokens, TIMED_TOKENS))]
    memory = peak_mib(lambda: next(tokens), next(model.parameters()).device)
    list(tokens)  # so that the model is left in the mode it came in
    return {"milliseconds": 1000 * float(pd.Series(clock).diff().median()), "mib": memory}
