"""A study that tunes and judges with the same runs, and adds more until its verdicts are settled."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pandas as pd
import torch

from archlab.errors import warn
from archlab.files import runs_dir
from archlab.progress import say
from archlab.runs.run import load_run
from archlab.runs.train import Job
from archlab.studies import optimum, timing, tuning
from archlab.studies.seeds import TUNING_SEED
from archlab.studies.sequential import LOOKS, Arm, Design, leader
from archlab.studies.statistics import Rule
from archlab.studies.study import Study
from archlab.studies.sweeps import Sweeper
from archlab.training import hardware

# What a run's recorded time leaves out: its scoring, and the audit and the workers' start.
_OVERHEAD, _START_MINUTES = 1.1, 0.3
_SCOUT_STEPS, _SCOUT_TOKENS = 0.1, 8192  # a share of the run's steps, and the tokens that score it


@dataclass(frozen=True, repr=False, eq=False)
class AdaptiveStudy(Study):
    """Its `runs` differ in learning rate as well as in seed. `table` has each variant at its best rate."""

    _design: Design = field(kw_only=True)

    def _arms(self, runs: pd.DataFrame) -> dict[str, Arm]:
        return {
            str(label): Arm(
                rungs=[round(math.log2(lr / rows.lr.iloc[0]), 6) for lr in rows.lr], scores=[*rows.score]
            )
            for label, rows in runs.groupby("variant", sort=False)
        }

    def _judged(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        return self._design.judge(self._arms(runs), control)

    def among_all_pairs(self, control: str) -> pd.DataFrame:
        family = self._design.family * math.ceil(len(self._jobs) / 2)
        return replace(self._design, family=family).judge(self._arms(self.runs), control)

    def _means(self) -> pd.DataFrame:
        return self._design.means(self._arms(self.runs), self.baseline)

    def _trials(self) -> list[tuple[str, Job]]:
        rows = self.runs[["variant", "seed", "lr"]].itertuples(index=False, name=None)
        return [(label, self.jobs[label].but(seed=seed, lr=lr)) for label, seed, lr in rows]

    def confirm(self, seeds: int | None = None, **where: Any) -> Study:
        """Five fresh seeds, or as many as `seeds`, at the chosen rates and on test data. They are paired."""
        fixed = Study(**{one.name: getattr(self, one.name) for one in fields(Study)})
        return fixed.confirm(5 if seeds is None else seeds, **where)

    @property
    def sample(self) -> str:
        fewest, most = self.runs.variant.value_counts().agg(["min", "max"])
        return f"{fewest}{f' to {most}' * (most > fewest)} runs of each variant"

    @property
    def way_on(self) -> str:
        rows = self.table[self.table.verdict == "inconclusive"].dropna(subset="difference")
        if self._design.runs or not (rows.seeds < LOOKS[-1]).any():
            return ""
        budget = self._design.minutes + _START_MINUTES
        return f"To add to these runs, ask again with more minutes than the {budget:g} that each variant had."

    @property
    def method(self) -> str:
        tuned = "each at its best learning rate" if len(self.tuning) else "at fixed learning rates"
        covered = ["the seeds", *["the tuning"] * bool(len(self.tuning)), "the number of comparisons"]
        return f"{tuned}; intervals and p allow for {', '.join(covered)} and the stopping rule"


def _rate(job: Job, rung: float) -> float:
    return float(job.settings.lr * 2.0**rung)


def _needs_scouting(job: Job) -> bool:
    """Whether its best rate may be far from its recipe's."""
    return job.settings.optimizer == "sgd" or bool(job.settings.user_parts("model", "optimizer"))


def _shortened(job: Job) -> Job:
    return job.but(steps=math.ceil(job.settings.steps * _SCOUT_STEPS), score_tokens=_SCOUT_TOKENS)


def _seeds(listed: Sequence[int]) -> Iterator[int]:
    yield from listed
    yield from (seed for seed in range(TUNING_SEED) if seed not in listed)


class Experiment:
    """Trains the arms of a `Design`. There is an arm for each search: a variant at one point of the grid."""

    def __init__(
        self,
        searches: Sequence[tuning.Search],
        pairs: Sequence[tuple[str, str]],
        rule: Rule,
        minutes: float,
        seeds: Sequence[int],
        tune: bool,
        runner: Sweeper,
    ) -> None:
        self.pairs, self.seeds, self.runner = pairs, seeds, runner
        self.searches = {Arm(tune): search for search in searches}
        self.rows: dict[Arm, list[dict[Any, Any]]] = {arm: [] for arm in self.searches}
        self.arms = {
            s.label: [arm for arm, x in self.searches.items() if x.label == s.label] for s in searches
        }
        # A look adds few runs to each variant, so more workers than that would stand idle.
        self.workers = min(runner.executor.at_once(searches[0].job), 2 * len(searches))
        # Any point of a grid may win, so each counts as a comparison.
        by_control = {control: 0 for _, control in pairs}
        for label, control in pairs:
            by_control[control] += len(self.arms[label]) * len(self.arms[control])
        self.design = Design(rule, max(by_control.values()), minutes - _START_MINUTES, len(seeds) or None)

    def _job(self, arm: Arm, rung: float, index: int) -> Job:
        job, seed = self.searches[arm].job, next(itertools.islice(_seeds(self.seeds), index, None))
        return job.but(lr=_rate(job, rung), seed=seed)

    def _minutes(self, seconds: float) -> float:
        return _OVERHEAD * seconds / 60 / self.workers

    def _stored(self, arm: Arm) -> int:
        """How many of an arm's first runs are in the store."""
        known, first = Arm(arm.tuned), self._first_runs(arm)
        while rungs := known.wanted(first, [first]):
            for rung in rungs:
                if (run := self._job(arm, rung, len(known)).stored(runs_dir())) is None:
                    return len(known)
                scored = run.has_score(self.runner.split)
                known.rungs.append(rung)
                known.scores.append(
                    self.runner.row(self.searches[arm].label, run)["score"] if scored else run.val_loss
                )
        return len(known)

    def _first_runs(self, arm: Arm) -> int:
        return self.design.first_runs(any(self.searches[arm].label == control for _, control in self.pairs))

    def _outlook(self, scouts: Sequence[Arm]) -> str:
        """How long it should take, from a few steps timed now. Empty if the first runs are all stored."""
        owed = {arm: left for arm in self.searches if (left := self._first_runs(arm) - self._stored(arm)) > 0}
        if not owed:
            return ""
        jobs = {str(index): self.searches[arm].job for index, arm in enumerate(owed)}
        with hardware.threads(1 if self.workers > 1 else torch.get_num_threads()):
            timed = timing.step_seconds(jobs, timed=3).values()
        each = zip((n + (arm in scouts) for arm, n in owed.items()), jobs.values(), timed, strict=True)
        least = _START_MINUTES + sum(self._minutes(n * job.settings.steps * step) for n, job, step in each)
        counts = (f"{n} of {self.searches[arm].label}" for arm, n in owed.items())
        words = f"Expect about {least:.1f} minutes for the first runs ({', '.join(counts)})."
        if self.design.runs:
            return words
        limit = self.design.minutes + _START_MINUTES
        return (
            f"{words} A variant whose verdict is still open then gets more, up to {limit:g} minutes in all."
        )

    def _scout(self, arms: Sequence[Arm]) -> None:
        """Start each at the best rate of a wide search with short runs, which cost about one long one."""
        for arm in arms:
            search = self.searches[arm]
            short = tuning.Search(search.label, {}, _shortened(search.job), wide=True)
            trials, _ = tuning.carry_out([short], search.job.settings.lr, self.runner)
            search.job = search.job.but(lr=_rate(search.job, short.best))
            arm.scouting = self._minutes(sum(load_run(run_id).train_seconds for run_id in trials.run_id))

    def _train(self, wanted: list[tuple[Arm, float]]) -> None:
        places = {arm: itertools.count(len(arm)) for arm, _ in wanted}
        jobs = [self._job(arm, rung, next(places[arm])) for arm, rung in wanted]
        table = self.runner.table(jobs, [self.searches[arm].label for arm, _ in wanted])
        for (arm, rung), row in zip(wanted, table.to_dict("records"), strict=True):
            arm.rungs.append(rung)
            arm.scores.append(row["score"])
            arm.minutes.append(self._minutes(row["train_seconds"]))
            self.rows[arm].append(row)

    def run(self, announce: bool) -> tuple[pd.DataFrame, pd.DataFrame, Mapping[str, tuning.Search]]:
        """The leaders' runs, the table of tuning, and each variant's leading search at its best rate."""
        far = {
            arm: search.job
            for arm, search in self.searches.items()
            if arm.tuned and _needs_scouting(search.job)
        }
        new = [
            arm for arm, job in far.items() if not _shortened(job).but(seed=TUNING_SEED).stored(runs_dir())
        ]
        self._scout([arm for arm in far if arm not in new])
        if announce:
            say(self._outlook(scouts=new))
        self._scout(new)
        self.design.play(self.arms, self.pairs, self._train)
        leaders, trials = {label: leader(arms) for label, arms in self.arms.items()}, []
        gridded = any(search.point for search in self.searches.values())
        for arm, search in self.searches.items():
            best = min(arm.rungs, key=lambda rung: abs(rung - arm.best.rung))
            search.job, leads = search.job.but(lr=_rate(search.job, best)), arm is leaders[search.label]
            if leads and arm.tuned and optimum.open_side(arm.rungs, arm.scores):
                search.note(f"its best lr is at the end of the search, {search.job.settings.lr:g}")
            if leads and arm.diverged:
                warn(f"{arm.diverged} of {len(arm)} runs of {search.label} diverged")
            trials += [
                {name: row[name] for name in ("variant", "lr", "score", "run_id")}
                | {"chosen": leads and index == arm.rungs.index(best)}
                | ({"options": tuning.in_words(search.point)} if gridded else {})
                for index, row in enumerate(self.rows[arm] * arm.tuned)
            ]
        runs = pd.DataFrame([row for arm in leaders.values() for row in self.rows[arm]])
        tuned = pd.DataFrame(trials) if trials else tuning.untuned()
        return runs, tuned, {label: self.searches[arm] for label, arm in leaders.items()}
