"""What each learning rule costs."""

from typing import Any

import pandas as pd

from archlab.bench.measuring import Scale, step_times
from archlab.diagnostics.resources import training_memory


def feedback(scale: Scale) -> pd.DataFrame:
    """Time and peak memory of each learning rule, at 6 layers and at 2."""
    variants: dict[str, dict[str, Any]] = {"favor-ortho": {}}
    variants["favor-ortho, checkpointed"] = {"variant": "favor-ortho", "learning_rule": "checkpointed"}
    variants |= {name: {} for name in ("okadfa-hybrid", "okadfa", "favor-twin", "dfa-fitted", "favor-local")}
    tables = []
    for depth in (6, 2):
        table = step_times(scale, variants, n_layers=depth)
        mib = pd.Series(
            training_memory(
                **{"variant": label} | changes,
                corpus=scale.characters,
                n_layers=depth,
            )
            for label, changes in variants.items()
        )
        tables.append(table.assign(n_layers=depth, mib=mib, memory_ratio=mib / mib[0]))
    return pd.concat(tables, ignore_index=True)
