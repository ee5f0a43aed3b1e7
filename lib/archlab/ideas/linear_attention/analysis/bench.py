"""What the linear kernels cost beside fused softmax attention."""

from collections.abc import Iterable

import pandas as pd

from archlab.bench.measuring import Scale
from archlab.diagnostics.resources import against_fused, kernel_cost
from archlab.ideas.linear_attention.kernels import DeltaKernel, TaylorKernel


def linear_cost(lengths: Iterable[int], repeats: int = 5) -> pd.DataFrame:
    """Of whole kernels, with their convolutions and gates."""
    kernels = {"gated delta": DeltaKernel(4, 32), "Taylor": TaylorKernel(4, 32)}
    return against_fused(kernel_cost(kernels, lengths, 4, 32, repeats))


def linear_attention(scale: Scale) -> pd.DataFrame:
    """Both linear kernels beside fused causal attention, forward and backward: H=4, head width 32."""
    return linear_cost([2048, 4096, 8192], scale.steps(9))
