"""What routing and refinement cost."""

import pandas as pd

from archlab.bench.measuring import Scale, step_times


def routing(scale: Scale) -> pd.DataFrame:
    """A step of Pointer-over-Heads beside its twin's, at the default size."""
    return step_times(scale, {name: {} for name in ("poh-twin", "poh", "poh-topk", "poh-refine", "poh-full")})
