"""What it costs to fill a slot, measured on built-in parts that are written again as a user would."""

import pandas as pd
import torch
from torch import Tensor, nn

from archlab.bench.scale import Scale
from archlab.bench.steps import step_times


class PlainFeedForward(nn.Sequential):
    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))


class PlainNorm(nn.Module):
    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(d_model))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.gain


def slots(scale: Scale) -> pd.DataFrame:
    """A step with the feed-forward, or the norm, in plain torch, beside baseline's at the default size."""
    parts = {"feed_forward": PlainFeedForward, "norm": PlainNorm}
    filled = {slot: {"variant": "baseline", slot: part} for slot, part in parts.items()}
    return step_times(scale, {"baseline": {}, **filled})
