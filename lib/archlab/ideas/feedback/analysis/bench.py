"""What each learning rule costs."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from archlab.bench.measuring import Scale, step_times
from archlab.diagnostics.resources import training_memory
from archlab.runs.job import Job
from archlab.studies.timing import step_seconds


def rule_costs(
    rules: Mapping[str, dict[str, Any]], variant: str, corpus: Any = None, *, timed: int, **settings: Any
) -> pd.DataFrame:
    """A step's time and the peak memory under each of {label: settings}. They take `timed` steps in turn."""
    jobs = {name: Job.read(variant, corpus, settings | rule) for name, rule in rules.items()}
    rows = []
    for name, seconds in step_seconds(jobs, timed).items():
        mib = training_memory(variant, corpus, **settings | rules[name])
        rows.append({"rule": name, "ms a step": 1000 * seconds, "peak MiB": mib})
    return pd.DataFrame(rows)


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
