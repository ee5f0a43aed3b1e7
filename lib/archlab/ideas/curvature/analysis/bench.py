"""What curved attention costs."""

import pandas as pd

from archlab.bench.measuring import Scale, step_times


def curvature(scale: Scale) -> pd.DataFrame:
    """A step of curved attention beside baseline's, at d=128, L=6, H=8, T=128."""
    names = ("baseline", "geometric-twin", "geometric", "geometric-flat", "geometric-zero")
    return step_times(scale, {name: {} for name in names}, n_layers=6, n_heads=8, max_seq_len=128)
