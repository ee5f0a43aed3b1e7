"""Tuning: one grid of learning rates for every variant, extended until each one's best is bracketed.

With a grid of options, each point gets such a search, and variants with fewer points get as many trials.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from archlab.errors import warn
from archlab.studies.sweeps import Sweeper
from archlab.training.train import Job

TUNING_SEED = 1_000_000
_REACH = 8  # doublings from the centre, either way


def in_words(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _rank(score: float) -> float:
    return math.inf if math.isnan(score) else score


@dataclass(eq=False)
class Search:
    """One variant at one point of the grid. `trials` has a score and a run for each rate centre * 2**rung."""

    label: str
    point: dict[str, Any]
    job: Job
    trials: dict[float, tuple[float, str]] = field(default_factory=dict)

    @property
    def best(self) -> float:
        """Diverged counts as worst. A tie goes to the lowest rate, so if all diverge it moves down."""
        return min(self.trials, key=lambda rung: (_rank(self.trials[rung][0]), rung))

    def to_bracket(self) -> list[float]:
        wanted = (self.best - 1, self.best + 1) if self.trials else (-1, 0, 1)
        return [rung for rung in wanted if rung not in self.trials and abs(rung) <= _REACH]

    def finer(self, count: int) -> list[float]:
        """Rates between the best one's neighbours: halves of a doubling, then quarters, and so on."""
        offsets = (
            sign * odd / 2**depth
            for depth in itertools.count(1)
            for odd in range(1, 2**depth, 2)
            for sign in (-1, 1)
        )
        return [self.best + offset for offset in itertools.islice(offsets, count)]


def _winners(searches: list[Search]) -> dict[str, Search]:
    ranked = sorted(searches, key=lambda search: _rank(search.trials[search.best][0]))
    labels = dict.fromkeys(search.label for search in searches)
    return {label: next(search for search in ranked if search.label == label) for label in labels}


def tune(jobs: Mapping[str, Job], centre: float, runner: Sweeper) -> pd.DataFrame:
    """The learning rate alone."""
    return carry_out([Search(label, {}, job) for label, job in jobs.items()], centre, runner)[0]


def carry_out(
    searches: list[Search], centre: float, runner: Sweeper
) -> tuple[pd.DataFrame, dict[str, Search]]:
    """DataFrame[variant, lr, score, run_id, chosen] on validation data, and each variant's best search."""

    def run(wanted: list[tuple[Search, float]]) -> None:
        jobs = [search.job.but(lr=centre * 2.0**rung, seed=TUNING_SEED) for search, rung in wanted]
        table = runner.table(jobs, [search.label for search, _ in wanted], "tuning")
        for (search, rung), score, run_id in zip(wanted, table.score, table.run_id, strict=True):
            search.trials[rung] = score, run_id

    while wanted := [(search, rung) for search in searches for rung in search.to_bracket()]:
        run(wanted)
    winners, gridded = _winners(searches), any(search.point for search in searches)
    for label, search in winners.items():
        if abs(search.best) == _REACH:
            rate = centre * 2.0**search.best
            warn(f"the best lr of {label} is at the end of the grid, {rate:g}; centre `lr` there")
    spent = {label: sum(len(s.trials) for s in searches if s.label == label) for label in winners}
    owed = [(s, rung) for label, s in winners.items() for rung in s.finer(max(spent.values()) - spent[label])]
    if gridded and owed:
        run(owed)
    rows = [
        {"variant": s.label, "lr": centre * 2.0**rung, "score": score, "run_id": run_id}
        | {"chosen": s is winners[s.label] and rung == s.best}
        | ({"options": in_words(s.point)} if gridded else {})
        for s in searches
        for rung, (score, run_id) in sorted(s.trials.items())
    ]
    return pd.DataFrame(rows), winners
