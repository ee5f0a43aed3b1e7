"""What a comparison found, and what can be asked of it afterwards."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from archlab.diagnostics.audit import Report
from archlab.diagnostics.inside import Inside, differing_tokens
from archlab.errors import ArchlabError, unknown, warn
from archlab.runs.run import Run, check_length, load_run
from archlab.runs.train import Job
from archlab.studies import caveats, shelf, timing, wording
from archlab.studies.audits import TRAINED, with_finding
from archlab.studies.knockout import knock_out
from archlab.studies.plan import Plan, revived
from archlab.studies.second_look import SECOND_LOOK, tested_before
from archlab.studies.seeds import CONFIRMING_SEEDS, read_seeds
from archlab.studies.statistics import judge, means
from archlab.studies.sweeps import Sweeper, sweeper
from archlab.studies.tried import Tried, identity, tried_against
from archlab.studies.tuning import in_words
from archlab.tasks.selection import MEASURES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from archlab.studies.report_card import ReportCard


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """What `compare` found. `runs` has a row a run, `table` a row a variant."""

    runs: pd.DataFrame
    tuning: pd.DataFrame
    audits: dict[str, Report]
    baseline: str
    corpus: str
    split: str
    margin: float
    level: float
    _jobs: dict[str, Job]
    _where: dict[str, Any]
    twins: dict[str, str] = field(default_factory=dict)  # the label of each variant's twin
    chosen: dict[str, dict[str, Any]] = field(default_factory=dict)  # each variant's point of the grid
    score_length: int | None = None  # of the windows scored, if not the length trained on
    _notes: dict[str, list[str]] = field(default_factory=dict)  # the caveats that were known before training
    protocol: str | None = None
    record: str = ""  # how often such verdicts have agreed with known results
    _ratios: dict[str, timing.Ratio] = field(default_factory=dict)  # by which equal time was shared out
    left_out: str = ""  # a sentence on any held-out text that was not scored
    plan: Plan | None = None  # what was asked for
    id: str = ""  # under which it is saved, for `load_study`; another view of a study has none
    _measured: dict[str, Any] = field(default_factory=dict)  # step times and gains, which are saved with it

    def _judged(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        return judge(runs, control, self.margin, level=self.level)

    def _means(self) -> pd.DataFrame:
        return means(self.runs, self.level)

    def _trials(self) -> list[tuple[str, Job]]:
        return _paired(self.jobs, self.seeds)

    @cached_property
    def table(self) -> pd.DataFrame:
        verdicts = self._judged(self.runs, self.baseline)
        costs = self.runs.groupby("variant", as_index=False).agg(
            parameters=("parameters", "first"),
            flops_per_token=("flops_per_token", "first"),
            train_seconds=("train_seconds", "median"),
        )
        costs.insert(1, "lr", [self._jobs[label].settings.lr for label in costs.variant])
        table = self._means()
        table = table.merge(verdicts.drop(columns=["seeds", "diverged"]), how="left").merge(costs)
        table = table.fillna({"verdict": "control"})
        for name in ("steps", "d_model"):
            table[name] = [getattr(self._jobs[label].settings, name) for label in table.variant]
        if (per_nat := (self.runs.bits_per_byte / self.runs.score).dropna()).size:
            table.insert(table.columns.get_loc("sd") + 1, "bits_per_byte", table["mean"] * per_nat.iloc[0])
        if self._ratios:
            ratios = pd.DataFrame(list(self._ratios.values()), list(self._ratios), dtype=float)
            table = table.join(ratios.drop(columns="load"), "variant")
        if any(self.chosen.values()):
            table["options"] = [in_words(self.chosen[label]) for label in table.variant]
        if set(self.twins.values()) - {self.baseline}:
            table = table.merge(
                pd.concat(map(self._against_twin, sorted(set(self.twins.values())))), how="left"
            )
        notes = {label: [*its] for label, its in self._notes.items()}
        for label, note in (
            *caveats.of_audit(table, self.audited),
            *caveats.of_twins(table, self.twins, self._jobs),
            *caveats.of_verdicts(table, self.margin),
            *caveats.of_timings(self._ratios),
        ):
            notes.setdefault(label, []).append(note)
        if any(notes.values()):
            table["caveat"] = ["; and ".join(notes.get(label, ())) for label in table.variant]
        measures = self.runs.groupby("variant")[MEASURES[self._jobs[self.baseline].settings.task]].mean()
        return table.join(measures, "variant")

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before trusting the verdicts. Variants with one caveat share a sentence."""
        labels: dict[str, list[str]] = {}
        for label, note in zip(self.table.variant, self.table.get("caveat", ()), strict=False):
            labels.setdefault(note, []).append(label)
        for label, report in self.audits.items():
            if self._jobs[label].settings.user_parts() and TRAINED[0] not in {*report.checks.check}:
                labels.setdefault("it was audited only before it was trained; compare it again", []).append(
                    label
                )
        return [f"Caveat on {', '.join(its)}: {note}." for note, its in labels.items() if note]

    @property
    def audited(self) -> bool:
        """Whether a model that fails the audit is refused, as it is unless `compare` got `audit=False`."""
        return self.plan is None or self.plan.audit

    @property
    def way_on(self) -> str:
        """How to settle an open verdict. Only a study that adds runs by rule can do so at its error rate."""
        return ""

    def _against_twin(self, twin: str) -> pd.DataFrame:
        family = [twin, *(label for label, its in self.twins.items() if its == twin)]
        judged = self._judged(self.runs[self.runs.variant.isin(family)], twin)
        judged = judged.set_index("variant")[["difference", "ci_low", "ci_high", "p_holm", "verdict"]]
        return judged.add_prefix("twin_").reset_index().assign(twin=twin)

    def against(self, control: str) -> "Study":
        """The same runs, judged against another of their variants."""
        if control not in self._jobs:
            raise unknown("control", control, self._jobs)
        return replace(self, baseline=control, id=self.id * (control == self.baseline))

    def among_all_pairs(self, control: str) -> pd.DataFrame:
        """`judge`'s table against a control that was picked for its score, so corrected for every pair."""
        level = 1 - (1 - self.level) * 2 / len(self._jobs)
        return judge(self.runs, control, self.margin, level=min(level, 0.9999))

    def at_best_rates(self) -> pd.DataFrame:
        """Those of `runs` that have their variant's chosen learning rate."""
        return self.runs[self.runs.lr == [self._jobs[label].settings.lr for label in self.runs.variant]]

    @property
    def jobs(self) -> Mapping[str, Job]:
        """What each variant was trained as, at its chosen rate."""
        return self._ready

    @cached_property
    def _ready(self) -> dict[str, Job]:
        """A study that was reopened finds its corpus, and any code of the user's, only when it needs them."""
        return {label: revived(job) for label, job in self._jobs.items()}

    def step_seconds(self) -> pd.Series:
        """For each row of `table`, a training step timed now, on this machine, with the variants in turn."""
        self._keep("step_seconds", timing.step_seconds(self.jobs, timed=10))
        return self.table.variant.map(self._measured["step_seconds"])

    def _keep(self, name: str, value: Any) -> None:
        self._measured[name] = value
        shelf.note(self.id, self._measured)

    @property
    def timed_table(self) -> pd.DataFrame:
        """`table` with `seconds`: a run's steps, at the pace of one timing of all the variants side by side.

        That is made once and saved. It is blank if this machine cannot build the models.
        """
        if "step_seconds" not in self._measured and self._where["cluster"] is None:
            with suppress(ArchlabError):
                self.step_seconds()
        each = self.table.variant.map(self._measured.get("step_seconds", {})).astype(float)
        return self.table.assign(seconds=each * self.table.steps)

    @property
    def summary(self) -> list[str]:
        """The verdicts, then their caveats."""
        return [*self.verdicts, *self.caveats, *filter(None, [wording.too_small(self), self.left_out])]

    @property
    def verdicts(self) -> list[str]:
        """Each verdict as a sentence. Once `gain` has run, it gives a difference's worth in tokens."""
        return wording.verdicts(self.timed_table, self, self._measured.get(self._gain_name, {}))

    @property
    def standing(self) -> str:
        """The scale, the learning rates, and whether the result was confirmed."""
        return wording.standing(self)

    @property
    def _gain_name(self) -> str:
        return f"gain over {self.baseline} at {self.score_length}"

    def at_length(self, length: int) -> "Study":
        """The same runs, scored in windows of `length` tokens. Nothing is trained again."""
        for job in self.jobs.values():
            check_length(length, job.settings, job.corpus)
        with self._sweeper(self.split) as runner:
            runner, trials = runner.at_length(length), self._trials()
            if [job.id for _, job in trials] == [*self.runs.run_id]:
                runs = _train_all(trials, runner)
            else:  # they were trained by another version of archlab or of torch
                stored = zip(self.runs.variant, map(load_run, self.runs.run_id), strict=True)
                runs = pd.DataFrame([runner.row(*pair) for pair in stored])
        other = replace(self, runs=runs, score_length=int(length), id="")
        again = self.split == "test" and length != (
            self.score_length or self.jobs[self.baseline].settings.max_seq_len
        )
        return other._noting(SECOND_LOOK, self._jobs.keys() - {self.baseline}) if again else other

    def _sweeper(self, split: str, **where: Any) -> AbstractContextManager[Sweeper]:
        return sweeper(**self._where | where, split=split, audit=self.audited)

    def _noting(self, note: str, labels: Iterable[str]) -> "Study":
        notes = {label: [*dict.fromkeys([*self._notes.get(label, ()), note])] for label in labels}
        return replace(self, _notes=self._notes | notes)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Every setting of each variant as it was trained, but the seed."""
        return {label: job.settings.model_dump(exclude={"seed"}) for label, job in self._jobs.items()}

    @property
    def scope(self) -> str:
        """What was scored, for a title or a caption."""
        length = f", in windows of {self.score_length} tokens" if self.score_length else ""
        return (
            f"{self.corpus}, {self.split} split, {self.sample}{length}"
            + f", {self.protocol} protocol" * bool(self.protocol)
        )

    @property
    def sample(self) -> str:
        return f"{len(self.seeds)} seeds"

    @property
    def method(self) -> str:
        """How the differences were found, for a caption."""
        return "paired by seed; p is Holm-corrected"

    @property
    def seeds(self) -> list[int]:
        return [int(seed) for seed in self.runs.seed.unique()]

    def confirm(self, seeds: int | None = None, **where: Any) -> "Study":
        """The same comparison at the same rates, with fresh seeds, on test data. Do it once, at the end.

        The number of `seeds`, `workers`, `cluster` and `progress` are the study's own unless given.
        """
        if stray := where.keys() - self._where.keys():
            raise unknown("argument", min(stray), self._where)
        place: dict[str, Any] = {"workers": None, "cluster": None} if where.keys() - {"progress"} else {}
        own = [seed % CONFIRMING_SEEDS for seed in self.seeds]
        fresh = [seed + CONFIRMING_SEEDS for seed in read_seeds(own if seeds is None else seeds)]
        if self.split == "test" and fresh == self.seeds:
            return self
        with self._sweeper("test", **place | where) as runner:
            runs = train_seeds(self.jobs, fresh, runner.at_length(self.score_length))
        times = {name: x for name, x in self._measured.items() if name == "step_seconds"}
        audits = {label: with_finding(report, TRAINED) for label, report in self.audits.items()}
        confirmed = replace(self, runs=runs, audits=audits, split="test", _measured=times)
        return shelf.saved(confirmed._noting(SECOND_LOOK, tested_before(confirmed)))

    def extend(self, variants: Any = (), seeds: int | None = None, **more: Any) -> "Study":
        """This study with further `variants`, or more `seeds` in all. Only the new runs are trained.

        `more` is `workers`, `cluster` or `progress`, or a part that a reopened study gave to every variant.
        """
        from archlab.studies.saved import extended

        return extended(self, variants, seeds, more)

    def tried(self) -> "Tried":
        """Every idea that a saved study has judged against this one's control, allowing for their number."""
        assert self.plan is not None
        control, tuned = self.plan.baseline, bool(len(self.tuning))
        return tried_against(identity(self._jobs[control], tuned), control, self.plan.length, self.level)

    def inside(self, variant: str, text: str | None = None) -> "Inside":
        """A look inside the first of a variant's runs."""
        return Inside(self.runs_of(variant)[0], text)

    def runs_of(self, variant: str) -> list[Run]:
        """Those that finished, at its best rate."""
        if variant not in self._jobs:
            raise unknown("variant", variant, self._jobs)
        rows = self.at_best_rates().query("variant == @variant and status == 'finished'")
        if rows.empty:
            raise ArchlabError(f"every run of {variant} diverged, so there is no model to look at")
        return [*map(load_run, rows.run_id)]

    def knock_out(
        self, variant: str, name: str | None = None, head: int | None = None, value: float = 0.0
    ) -> pd.DataFrame:
        """The change in loss, over seeds, when an activation or a parameter is set to `value`.

        `name` is one of `inside(variant).names`, and `head` narrows it to one head. With neither, each
        head of each layer is knocked out in turn.
        """
        return knock_out(self.runs_of(variant), name, head, value, self.level)

    def differences(self, variant: str, control: str | None = None) -> pd.DataFrame:
        """Validation tokens, with those on which `variant` gains most over the control first."""
        return differing_tokens(self.runs_of(variant), self.runs_of(control or self.baseline))

    def plot(self) -> "Figure":
        """Each variant's difference from the baseline, with its interval and verdict."""
        from archlab.display.plots import verdicts
        from archlab.display.theme import captioned

        figure = verdicts(self.table, self.margin, self.level)
        return captioned(figure, " ".join([self.standing, *self.caveats, self.record]).strip())

    def gain(self) -> pd.DataFrame:
        """For each variant, how many times the tokens, and the time, the control needs to match it.

        This trains the control at a quarter, half and twice the length, once for all your studies.
        """
        from archlab.studies.lengths import gain

        table = gain(self)
        self._keep(
            self._gain_name, {x.variant: x.tokens for x in table.itertuples() if 0 < x.tokens < math.inf}
        )
        return table

    def forecast(self, times: float = 4.0) -> pd.DataFrame:
        """Each difference in a run `times` as long, from its trend over a quarter, half and all of this."""
        from archlab.studies.lengths import forecast

        return forecast(self, times)

    def report_card(self, probes: Sequence[str] | None = None, steps: int = 400) -> "ReportCard":
        """What the loss does not show: recall, copying, length, rate and generation, or those named.

        The first two train a small model of each variant for `steps` steps, several times.
        """
        from archlab.studies.report_card import report_card

        return report_card(self, probes, steps)

    def train(self, trials: Sequence[tuple[str, Job]], split: str | None = None) -> pd.DataFrame:
        """A row for each further run. It is scored as this study's runs were, or else on `split`."""
        with self._sweeper(split or self.split) as runner:
            scored = runner if split else runner.at_length(self.score_length)
            return scored.table([job for _, job in trials], [label for label, _ in trials])

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write figures (PNG, PDF, SVG), the table (CSV, Markdown, LaTeX) and a report. Returns its path."""
        from archlab.studies.export import export_study

        return export_study(self, folder)

    def _repr_html_(self) -> str:
        from archlab.display import cards

        return cards.study(self, wording.too_small(self))

    def __repr__(self) -> str:
        columns = ["variant", "lr", "mean", *["bits_per_byte"] * ("bits_per_byte" in self.table)]
        columns += ["difference", "ci_low", "ci_high", "p_holm", "verdict"]
        columns += ["detectable", "diverged", "parameters", "flops_per_token", "train_seconds"]
        columns += [name for name in ("options", "accuracy") if name in self.table]
        columns += ["twin", "twin_difference", "twin_verdict"] * ("twin" in self.table)
        columns += [name for name in ("steps", "d_model") if self.table[name].nunique() > 1]
        columns += [name for name in self.table if str(name).startswith("time_ratio")]
        body = self.table[columns].to_string(index=False, na_rep="", float_format="{:.4g}".format)
        return "\n".join(
            filter(
                None,
                [
                    f"Loss in nats on {self.scope}, margin {self.margin:g}",
                    body,
                    self.way_on,
                    *self.caveats,
                    wording.too_small(self),
                    self.left_out,
                    self.record,
                ],
            )
        )


def _paired(jobs: Mapping[str, Job], seeds: Sequence[int]) -> list[tuple[str, Job]]:
    # Seed by seed, so that a drift in the machine's speed falls on every variant alike.
    return [(label, job.but(seed=seed)) for seed in seeds for label, job in jobs.items()]


def train_seeds(jobs: Mapping[str, Job], seeds: Sequence[int], runner: Sweeper) -> pd.DataFrame:
    return _train_all(_paired(jobs, seeds), runner)


def _train_all(trials: Sequence[tuple[str, Job]], runner: Sweeper) -> pd.DataFrame:
    runs = runner.table([job for _, job in trials], [label for label, _ in trials], "seeds")
    for label, count in runs[runs.status == "diverged"].variant.value_counts().items():
        warn(f"{count} of {(runs.variant == label).sum()} runs of {label} diverged")
    return runs
