"""A short convolution over the token embeddings, which tells each position what came just before it.

A large model learns that in the first moments of its training. A small one spends much of its run on it, and
so rewards any idea that finds nearby tokens sooner, far more than the idea is worth later.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.attention.masks import Mask
from archlab.model.cache import Cache


class Lookback(nn.Module):
    parameter_roles: ClassVar = {"out": "matrix"}

    def __init__(self, d_model: int, reach: int) -> None:
        super().__init__()
        self.reach, self.out = reach, nn.Linear(reach * d_model, d_model, bias=False)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        """[B, T, D] -> the same, plus a linear map of the `reach` embeddings before each."""
        state, length = cache.slot() if cache else {}, x.shape[1]
        padded = torch.cat([state["last"], x], 1) if state else F.pad(x, (0, 0, self.reach, 0))
        state["last"] = padded[:, length:]
        earlier = [padded[:, self.reach - back : -back] for back in range(1, self.reach + 1)]
        if mask.padding is not None or mask.custom is not None:
            hidden = mask.dense(length, length, x.device)
            hidden = hidden[(None,) * (4 - hidden.ndim)].any(1)  # from any head
            for back, shifted in enumerate(earlier[: length - 1], 1):
                earlier[back - 1] = shifted * ~F.pad(hidden.diagonal(-back, 1, 2), (back, 0))[..., None]
        return x + self.out(torch.cat(earlier, -1))
