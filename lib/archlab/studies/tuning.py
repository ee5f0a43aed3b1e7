"""Learning-rate tuning: one grid for every variant, extended until each one's best is bracketed."""

import math
from collections.abc import Mapping

import pandas as pd

from archlab.errors import warn
from archlab.studies.sweeps import Sweeper
from archlab.training.train import Job

TUNING_SEED = 1_000_000
_REACH = 8  # doublings from the centre, either way


def _best(scores: Mapping[int, float]) -> int:
    """Diverged counts as worst. A tie goes to the lowest rate, so if all diverge the search moves down."""
    return min(scores, key=lambda rung: (math.inf if math.isnan(scores[rung]) else scores[rung], rung))


def tune(jobs: Mapping[str, Job], centre: float, runner: Sweeper) -> pd.DataFrame:
    """DataFrame[variant, lr, score, run_id, chosen] on validation data, over the rates centre * 2**k."""
    scores: dict[str, dict[int, float]] = {label: {} for label in jobs}
    wanted = [(label, rung) for label in jobs for rung in (-1, 0, 1)]
    tables = []
    while wanted:
        trials = [jobs[label].but(lr=centre * 2.0**rung, seed=TUNING_SEED) for label, rung in wanted]
        tables.append(runner.table(trials, [label for label, _ in wanted], "tuning"))
        for (label, rung), score in zip(wanted, tables[-1].score, strict=True):
            scores[label][rung] = score
        wanted = [
            (label, rung)
            for label, tried in scores.items()
            for rung in (_best(tried) - 1, _best(tried) + 1)
            if rung not in tried and abs(rung) <= _REACH
        ]
    chosen = {label: centre * 2.0 ** _best(tried) for label, tried in scores.items()}
    for label, tried in scores.items():
        if abs(_best(tried)) == _REACH:
            warn(f"the best lr of {label} is at the end of the grid, {chosen[label]:g}; centre `lr` there")
    table = pd.concat(tables)[["variant", "lr", "score", "run_id"]]
    table = pd.concat(table[table.variant == label].sort_values("lr") for label in jobs)
    return table.assign(chosen=table.lr == table.variant.map(chosen)).reset_index(drop=True)
