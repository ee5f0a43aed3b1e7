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
from archlab.model.slots import name_of
from archlab.runs.train import Job
from archlab.studies.seeds import TUNING_SEED
from archlab.studies.sweeps import Sweeper

_REACH, _WIDE_REACH = 8, 24  # doublings from the centre, either way
# A whole model or an optimizer may want any rate at all, so its search starts wide, in strides of 8 times.
_STRIDE, _WIDE_START = 3, range(-9, 7, 3)


def in_words(point: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={name_of(value) if callable(value) else value}" for name, value in point.items()
    )


def _rank(score: float) -> float:
    return math.inf if math.isnan(score) else score


@dataclass(eq=False)
class Search:
    """One variant at one point of the grid. `trials` has a score and a run for each rate centre * 2**rung."""

    label: str
    point: dict[str, Any]
    job: Job
    fixed: bool = False  # at the job's own rate, which was registered with the variant
    trials: dict[float, tuple[float, str]] = field(default_factory=dict)
    wide: bool = False  # even with no model or optimizer of the user's
    caveats: list[str] = field(default_factory=list)  # found along the way, for its variant's verdict

    def note(self, caveat: str) -> None:
        """It is given as a warning too, while there is time to mend it."""
        self.caveats.append(caveat)
        warn(f"{self.label}: {caveat}")

    @property
    def best(self) -> float:
        """Diverged counts as worst. A tie goes to the lowest rate, so if all diverge it moves down."""
        return min(self.trials, key=lambda rung: (_rank(self.trials[rung][0]), rung))

    @property
    def reach(self) -> int:
        return _WIDE_REACH if self.wide or self.job.settings.user_parts("model", "optimizer") else _REACH

    def rate(self, centre: float, rung: float) -> float:
        return self.job.settings.lr if self.fixed else centre * 2.0**rung

    def to_bracket(self) -> list[float]:
        wide = self.reach == _WIDE_REACH
        if self.fixed or not self.trials:
            first = [0] if self.fixed else _WIDE_START if wide else (-1, 0, 1)
            return [rung for rung in first if rung not in self.trials]
        for step in (_STRIDE, 1) if wide and self.best % _STRIDE == 0 else (1,):
            near = (self.best - step, self.best + step)
            if wanted := [rung for rung in near if rung not in self.trials and abs(rung) <= self.reach]:
                return wanted
        return []

    def finer(self, count: int) -> list[float]:
        """Rates between the best one's neighbours: halves of a doubling, then quarters, and so on."""
        offsets = (
            sign * odd / 2**depth
            for depth in itertools.count(1)
            for odd in range(1, 2**depth, 2)
            for sign in (-1, 1)
        )
        return [self.best + offset for offset in itertools.islice(offsets, 0 if self.fixed else count)]


def _winners(searches: list[Search]) -> dict[str, Search]:
    ranked = sorted(searches, key=lambda search: _rank(search.trials[search.best][0]))
    labels = dict.fromkeys(search.label for search in searches)
    return {label: next(search for search in ranked if search.label == label) for label in labels}


def untuned() -> pd.DataFrame:
    return pd.DataFrame(columns=["variant", "lr", "score", "run_id", "chosen"])


def tune(jobs: Mapping[str, Job], centre: float, runner: Sweeper) -> pd.DataFrame:
    """The learning rate alone."""
    return carry_out([Search(label, {}, job) for label, job in jobs.items()], centre, runner)[0]


def carry_out(
    searches: list[Search], centre: float, runner: Sweeper
) -> tuple[pd.DataFrame, dict[str, Search]]:
    """DataFrame[variant, lr, score, run_id, chosen] on validation data, and each variant's best search."""

    def run(wanted: list[tuple[Search, float]]) -> None:
        jobs = [search.job.but(lr=search.rate(centre, rung), seed=TUNING_SEED) for search, rung in wanted]
        table = runner.table(jobs, [search.label for search, _ in wanted], "tuning")
        for (search, rung), score, run_id in zip(wanted, table.score, table.run_id, strict=True):
            search.trials[rung] = score, run_id

    while wanted := [(search, rung) for search in searches for rung in search.to_bracket()]:
        run(wanted)
    winners, gridded = _winners(searches), any(search.point for search in searches)
    for search in (search for search in winners.values() if abs(search.best) == search.reach):
        search.note(
            f"its best lr is at the end of the grid, {centre * 2.0**search.best:g}; centre `lr` there"
        )
    spent = {label: sum(len(s.trials) for s in searches if s.label == label) for label in winners}
    owed = [(s, rung) for label, s in winners.items() for rung in s.finer(max(spent.values()) - spent[label])]
    if gridded and owed:
        run(owed)
    rows = [
        {"variant": s.label, "lr": s.rate(centre, rung), "score": score, "run_id": run_id}
        | {"chosen": s is winners[s.label] and rung == s.best}
        | ({"options": in_words(s.point)} if gridded else {})
        for s in searches
        for rung, (score, run_id) in sorted(s.trials.items())
    ]
    return pd.DataFrame(rows), winners
