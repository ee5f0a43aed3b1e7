"""What FAVOR+ costs beside fused softmax attention."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.bench.scale import Scale
from archlab.diagnostics.resources import measured_device, peak_mib
from archlab.ideas.favor.kernel import FavorKernel
from archlab.models.attention.masks import Mask
from archlab.seeding import stream


def attention_cost(
    lengths: Iterable[int],
    n_heads: int = 4,
    head_dim: int = 32,
    n_features: int = 128,
    *,
    repeats: int = 5,
    device: str = "auto",
) -> pd.DataFrame:
    """DataFrame[kernel, length, ms, mib, device] of one causal forward and backward pass, in fp32.

    The kernels take turns, so that they meet the same machine; `ms` is the median.
    """
    place, rows = torch.device(measured_device(device)), []
    favor = FavorKernel(head_dim, n_features).to(place)
    kernels: dict[str, Callable[..., Tensor]] = {
        "fused softmax": partial(F.scaled_dot_product_attention, is_causal=True),
        "FAVOR+": lambda *qkv: favor(*qkv, Mask(causal=True)),
    }
    for length in lengths:
        drawn = torch.randn(3, 1, n_heads, length, head_dim, generator=stream("attention cost"))
        qkv = [x.to(place).requires_grad_() for x in drawn]
        passes = {name: partial(_both_ways, kernel, qkv) for name, kernel in kernels.items()}
        turns = [{name: work() for name, work in passes.items()} for _ in range(1 + repeats)][1:]
        for name, work in passes.items():
            rows.append((name, length, 1000 * median(turn[name] for turn in turns), peak_mib(work, place)))
    return pd.DataFrame(rows, columns=["kernel", "length", "ms", "mib"]).assign(device=place.type)


def _both_ways(kernel: Callable[..., Tensor], qkv: list[Tensor]) -> float:
    began = time.perf_counter()
    gradients = torch.autograd.grad(kernel(*qkv).sum(), qkv)
    gradients[0][0, 0, 0, 0].item()  # waits for a GPU
    return time.perf_counter() - began


def attention(scale: Scale) -> pd.DataFrame:
    """FAVOR+ beside torch's fused causal attention, forward and backward: H=4, head width 32, M=128."""
    table = attention_cost([2048, 4096, 8192], repeats=scale.steps(9))
    fused = table[table.kernel == "fused softmax"].set_index("length").ms
    return table.assign(
        speedup=table.length.map(fused) / table.ms, kib_per_token=1024 * table.mib / table.length
    )
