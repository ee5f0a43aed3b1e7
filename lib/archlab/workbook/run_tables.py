"""Tables with a row for each run, as `sweep` and `study.runs` give them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from archlab.diagnostics.history import logged
from archlab.runs.run import load_run
from archlab.studies.statistics import judge
from archlab.studies.sweeps import sweep

SCORES = ["variant", "seed", "lr", "status", "score", "perplexity", "parameters", "flops_per_token"]


def sweep_seeds(
    variants: Mapping[str, Mapping[str, Any]], seeds: int | Iterable[int], **shared: Any
) -> pd.DataFrame:
    """`sweep` each of {label: settings} with each seed, untuned. The `variant` column has the labels."""
    seeds = list(seeds) if isinstance(seeds, Iterable) else list(range(seeds))
    runs = sweep([{**settings, "seed": seed} for seed in seeds for settings in variants.values()], **shared)
    return runs.assign(variant=list(variants) * len(seeds))


def by_seed(runs: pd.DataFrame, measure: str = "score") -> pd.DataFrame:
    """A row for each seed and a column for each variant."""
    return runs.pivot(index="seed", columns="variant", values=measure)


def against_first(runs: pd.DataFrame) -> pd.DataFrame:
    """`judge`'s verdicts against the first variant, after a row for that control."""
    control = runs.variant.iloc[0]
    return pd.concat([pd.DataFrame({"variant": [control], "verdict": "control"}), judge(runs, control)])


def diagnostics(
    runs: pd.DataFrame, *measures: str, keep: Sequence[str] = ("variant", "seed")
) -> pd.DataFrame:
    """DataFrame[step, layer, (head,) *measures, *keep]: what each run logged as it trained."""
    tables = []
    for run in runs.to_dict("records"):
        table = logged(load_run(run["run_id"]).history, *measures)
        tables.append(table.assign(**{name: run[name] for name in keep}))
    return pd.concat(tables, ignore_index=True)
