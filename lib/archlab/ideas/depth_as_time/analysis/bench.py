"""What each way of sharing a block costs."""

import pandas as pd

from archlab.bench.measuring import Scale, step_times


def depth(scale: Scale) -> pd.DataFrame:
    """A step of each depth scheme beside baseline's, at d=128, L=6."""
    names = ("baseline", "tied", "time-indexed", "time-indexed-ssm", "neural-ode")
    return step_times(scale, {name: {} for name in names}, n_layers=6)
