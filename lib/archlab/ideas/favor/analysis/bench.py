"""What FAVOR+ costs beside fused softmax attention."""

from collections.abc import Iterable

import pandas as pd

from archlab.bench.measuring import Scale
from archlab.diagnostics.resources import against_fused, kernel_cost
from archlab.ideas.favor.kernel import FavorKernel


def attention_cost(
    lengths: Iterable[int],
    n_heads: int = 4,
    head_dim: int = 32,
    n_features: int = 128,
    *,
    repeats: int = 5,
    device: str = "auto",
) -> pd.DataFrame:
    """`kernel_cost` of FAVOR+."""
    return kernel_cost(
        {"FAVOR+": FavorKernel(head_dim, n_features)}, lengths, n_heads, head_dim, repeats, device
    )


def attention(scale: Scale) -> pd.DataFrame:
    """FAVOR+ beside torch's fused causal attention, forward and backward: H=4, head width 32, M=128."""
    return against_fused(attention_cost([2048, 4096, 8192], repeats=scale.steps(9)))
