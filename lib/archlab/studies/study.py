"""A study: what a comparison found, and what can be asked of it afterwards."""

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
from archlab.files import runs_dir
from archlab.model.code import capture
from archlab.runs.job import Job
from archlab.runs.run import Run, check_length, load_run
from archlab.runs.store import RunFolder
from archlab.studies import caveats, engine, gain, history, saved, timing, wording
from archlab.studies.audits import TRAINED, with_finding
from archlab.studies.entrants import Entrant, read_variants
from archlab.studies.knockout import knock_out
from archlab.studies.report_card import ReportCard, report_card
from archlab.studies.request import (
    CONFIRMING_SEEDS,
    USUAL_SEEDS,
    Request,
    Result,
    read_seeds,
    revived,
    with_note,
)
from archlab.studies.rule import LOOKS
from archlab.studies.sweeps import Sweeper, sweeper
from archlab.tasks.selection import MEASURES
from archlab.variant.protocols import Belief

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURED = ["difference", "ci_low", "ci_high"]
_HERE = {"workers": None, "cluster": None, "progress": True}


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """What `compare` found. `runs` has a row a run, and `table` a row a variant."""

    request: Request
    result: Result
    where: dict[str, Any]  # `workers`, `cluster` and `progress`, for any further runs
    id: str = ""  # under which it is saved, for `load_study`; another view of a study has none
    measured: dict[str, Any] = field(default_factory=dict)  # step times and gains, which are saved with it
    saved_table: pd.DataFrame | None = None  # of a reopened study, whose numbers a later rule must not change
    factors: pd.DataFrame | None = None  # of an ablation: a row for each case, a column for each thing varied
    folder: Path | None = None  # of the export that it was opened from

    @classmethod
    def carry_out(cls, request: Request, where: dict[str, Any], retime: bool = False) -> "Study":
        return cls(*engine.carry_out(request, where, retime), where)._saved()

    def _saved(self) -> "Study":
        study_id, measured = saved.finish(self.request, self.result, self.table)
        if self.measured:
            saved.add_measured(study_id, measured | self.measured)
        return replace(self, id=study_id, measured=measured | self.measured)

    def _with(self, **changes: Any) -> "Study":
        """With another result, which is judged afresh and is not saved."""
        return replace(self, result=replace(self.result, **changes), id="", saved_table=None)

    # What was trained

    @property
    def runs(self) -> pd.DataFrame:
        return self.result.runs

    @property
    def tuning(self) -> pd.DataFrame:
        return self.result.tuning

    @property
    def audits(self) -> dict[str, Report]:
        return self.result.audits

    @property
    def baseline(self) -> str:
        return self.result.baseline

    @property
    def twins(self) -> dict[str, str]:
        return self.request.twins

    @property
    def split(self) -> str:
        return self.result.split

    @property
    def score_length(self) -> int | None:
        return self.result.score_length

    @property
    def margin(self) -> float:
        return self.request.margin

    @property
    def level(self) -> float:
        return self.request.level

    @property
    def protocol(self) -> str | None:
        return self.request.protocol

    @property
    def record(self) -> str:
        """How often such verdicts have agreed with published results."""
        return self.result.record

    @property
    def corpus(self) -> str:
        return self._control.corpus.name

    @property
    def seeds(self) -> list[int]:
        return [int(seed) for seed in self.runs.seed.unique()]

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Every setting of each variant as it was trained, but the seed."""
        return {label: job.settings.model_dump(exclude={"seed"}) for label, job in self.result.jobs.items()}

    @cached_property
    def jobs(self) -> Mapping[str, Job]:
        """Each variant at its chosen rate. A reopened study finds its corpus and code only now."""
        return {label: revived(job) for label, job in self.result.jobs.items()}

    @property
    def _control(self) -> Job:
        return self.result.jobs[self.baseline]

    @property
    def study(self) -> "Study":
        """An ablation's runs as a plain study."""
        return replace(self, factors=None)

    def at_best_rates(self) -> pd.DataFrame:
        """Those of `runs` within half a doubling of their variant's chosen learning rate, nearest first."""
        chosen = [self.result.jobs[label].settings.lr for label in self.runs.variant]
        away = (self.runs.lr / chosen).map(math.log2).abs().round(6)
        return self.runs.loc[away[away <= 0.5].sort_values(kind="stable").index]

    def runs_of(self, variant: str) -> list[Run]:
        """Those that finished, at or near its best rate."""
        if variant not in self.result.jobs:
            raise unknown("variant", variant, self.result.jobs)
        rows = self.at_best_rates().query("variant == @variant and status == 'finished'")
        if rows.empty:
            raise ArchlabError(f"every run of {variant} diverged, so there is no model to look at")
        self.need_weights(rows.run_id)
        return [*map(load_run, rows.run_id)]

    def need_weights(self, run_ids: Iterable[str]) -> None:
        """Refuse to go on if the store lacks one of these runs, and say how to get it."""
        if not (lost := self.lost_runs(run_ids)):
            return
        if self.folder:
            raise ArchlabError(
                f"this needs the weights of run {lost[0]}, and an export holds none; its repeat.py trains "
                "the runs again on this machine, and saves a study that has them"
            )
        raise ArchlabError(
            f"run {lost[0]} of this study is missing or damaged; "
            f"load_study({self.id or 'ID'!r}, resume=True) (--resume) trains it again"
        )

    def lost_runs(self, among: Iterable[str] | None = None) -> list[str]:
        """The ids of those that the store no longer holds whole."""
        run_ids = self.runs.run_id if among is None else among
        return [run_id for run_id in run_ids if not RunFolder(runs_dir() / run_id).is_sound()]

    # The verdicts

    @cached_property
    def table(self) -> pd.DataFrame:
        rule, runs = self.result.rule, self.runs
        verdicts = rule.judge(runs, self.baseline).drop(columns=["seeds", "diverged"])
        table = rule.means(runs, self.baseline).merge(verdicts, how="left").fillna({"verdict": "control"})
        table = table.merge(self._costs())
        if (per_nat := (runs.bits_per_byte / runs.score).dropna()).size:
            table.insert(table.columns.get_loc("sd") + 1, "bits_per_byte", table["mean"] * per_nat.iloc[0])
        if set(self.twins.values()) - {self.baseline}:
            against_twins = pd.concat(map(self._against_twin, sorted(set(self.twins.values()))))
            table = table.merge(against_twins, how="left")
        if self.saved_table is not None:
            table.update(self.saved_table.set_index("variant").loc[table.variant].reset_index())
        if scale := self.result.at_scale:
            own = table.filter(_MEASURED)
            if "twin" in table:  # which alone differs from it by its idea
                own = own.where(table.twin.isna(), table[[f"twin_{x}" for x in _MEASURED]].to_numpy(), axis=0)
            own = own.where(own.difference.abs() <= scale.largest, axis=0)
            table["scale_low"], table["scale_high"] = scale.range(*(own[name] for name in _MEASURED))
        if any(notes := caveats.of_table(table, self.request, self.result)):
            table["caveat"] = notes
        table = table.join(runs.groupby("variant")[MEASURES[self._control.settings.task]].mean(), "variant")
        return table if self.factors is None else self._with_factors(table, self.factors)

    def _costs(self) -> pd.DataFrame:
        """What each variant was trained as, and what that cost."""
        jobs, ratios, chosen = self.result.jobs, self.result.ratios, self.result.chosen
        costs = self.runs.groupby("variant", as_index=False).agg(
            parameters=("parameters", "first"),
            flops_per_token=("flops_per_token", "first"),
            train_seconds=("train_seconds", "median"),
        )
        costs.insert(1, "lr", [jobs[label].settings.lr for label in costs.variant])
        for name in ("steps", "d_model"):
            costs[name] = [getattr(jobs[label].settings, name) for label in costs.variant]
        if ratios:
            timed = pd.DataFrame([*ratios.values()], [*ratios], dtype=float)
            costs = costs.join(timed.drop(columns="load"), "variant")
        if any(chosen.values()):
            costs["options"] = [wording.in_words(chosen[label]) for label in costs.variant]
        return costs

    def _against_twin(self, twin: str) -> pd.DataFrame:
        family = [twin, *(label for label, its in self.twins.items() if its == twin)]
        judged = self.result.rule.judge(self.runs[self.runs.variant.isin(family)], twin)
        judged = judged.set_index("variant")[["difference", "ci_low", "ci_high", "p_holm", "verdict"]]
        return judged.add_prefix("twin_").reset_index().assign(twin=twin)

    def _with_factors(self, table: pd.DataFrame, factors: pd.DataFrame) -> pd.DataFrame:
        """An ablation also judges each case against the one with the lowest loss."""
        cases = table[table.variant.isin([*factors.index, self.baseline])]
        best = cases.sort_values("mean").variant.iloc[0]
        behind = self.result.rule.among_all_pairs(len(table)).judge(self.runs, best).set_index("variant")
        table = table.assign(
            behind_best=table.variant.map(behind.difference),
            against_best=table.variant.map(behind.verdict).fillna("best"),
        )
        # A factor that shares a name with a result, such as `steps`, already has its column.
        for place, name in enumerate(factors.columns.difference(table.columns, sort=False), 1):
            table.insert(place, name, table.variant.map(factors[name]).fillna(""))
        return table

    @property
    def _effects(self) -> dict[str, str]:
        """By label, each verdict of better or worse, in words. That against a twin stands for its variant."""
        found = {}
        for row in self.table.to_dict("records"):
            control = self.twins.get(row["variant"], self.baseline)
            verdict = row["verdict"] if control == self.baseline else row["twin_verdict"]
            if verdict in ("better", "worse") and row["variant"] != self.baseline:
                found[row["variant"]] = f"{verdict} than {control}"
        return found

    @property
    def _explored_name(self) -> str:
        return f"explored against {self.baseline} at {self.score_length}"

    @property
    def confirmed(self) -> list[str]:
        """The variants that were better, or worse, on validation data and at a first look at test data."""
        explored = self.measured.get(self._explored_name, {}) if self.split == "test" else {}
        again = (label for label, effect in self._effects.items() if explored.get(label) == effect)
        return [label for label in again if history.SECOND_LOOK not in self.result.notes.get(label, ())]

    def step_seconds(self) -> pd.Series:
        """For each row of `table`, a training step timed now, on this machine, with the variants in turn."""
        self._keep("step_seconds", timing.step_seconds(self.jobs, timed=10))
        return self.table.variant.map(self.measured["step_seconds"])

    def _keep(self, name: str, value: Any) -> None:
        self.measured[name] = value
        saved.add_measured(self.id, self.measured)

    @property
    def timed_table(self) -> pd.DataFrame:
        """`table` with `seconds`: a run's steps, at the pace of one timing of all the variants side by side.

        That is made once and saved. It is blank if this machine cannot build the models.
        """
        if "step_seconds" not in self.measured and self.where["cluster"] is None:
            with suppress(ArchlabError):
                self.step_seconds()
        each = self.table.variant.map(self.measured.get("step_seconds", {})).astype(float)
        return self.table.assign(seconds=each * self.table.steps)

    # In words

    @property
    def summary(self) -> list[str]:
        """The verdicts, then their caveats, a sentence each. It times a few steps once, for `timed_table`."""
        return [*self.verdicts, *self.caveats, *filter(None, [self.too_small, self.result.left_out])]

    @property
    def verdicts(self) -> list[str]:
        """Each verdict as a sentence. Once `gain` has run, it gives a difference's worth in tokens."""
        gains = self.measured.get(self._gain_name, {})
        parts = wording.own_parts(self.result.jobs)
        return wording.verdicts(self.timed_table, self.baseline, self.twins, self.margin, gains, parts)

    @property
    def own_parts(self) -> str:
        """A sentence that names the user's code in each variant, to go with a table of labels."""
        named = (f"{label} has {its}" for label, its in wording.own_parts(self.result.jobs).items())
        return f"Own parts: {words}." if (words := "; ".join(named)) else ""

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before trusting the verdicts."""
        return caveats.in_sentences(self.table, self.audits)

    @property
    def too_small(self) -> str:
        return wording.too_small(self._control)

    @property
    def next_step(self) -> str:
        """How to settle an open verdict. Only a study that adds runs by rule can do so at its error rate."""
        still_open = self.table[self.table.verdict == "inconclusive"].dropna(subset="difference")
        if self.request.seeds or self.split == "test" or not (still_open.seeds < LOOKS[-1]).any():
            return ""
        more = next(size for size in LOOKS if size >= min(2 * still_open.seeds.min(), LOOKS[-1]))
        return f"To add to these runs, ask again with a larger budget, such as runs={more}."

    @property
    def sample(self) -> str:
        if self.result.rule.seeds:
            return f"{len(self.seeds)} seeds"
        fewest, most = self.runs.variant.value_counts().agg(["min", "max"])
        return f"{fewest} to {most} runs of each variant" if most > fewest else f"{most} runs of each variant"

    @property
    def scope(self) -> str:
        """What was scored, for a title or a caption."""
        length = f", in windows of {self.score_length} tokens" if self.score_length else ""
        protocol = f", {self.protocol} protocol" if self.protocol else ""
        return f"{self.corpus}, {self.split} split, {self.sample}{length}{protocol}"

    @property
    def confirmation(self) -> str:
        """Which effects held on test data, and which did not."""
        if self.split != "test":
            return "Not confirmed on test data."
        return wording.on_test_data(self._effects, self.measured.get(self._explored_name, {}), self.confirmed)

    @property
    def standing(self) -> str:
        """The scale, the learning rates, and which effects were confirmed."""
        rates = ", ".join(f"{label} {job.settings.lr:.3g}" for label, job in self.result.jobs.items())
        sentences = [
            f"{self.scope}; {wording.scale(self._control)}.",
            f"Learning rates, {'not tuned' if self.tuning.empty else 'tuned'}: {rates}.",
            self.confirmation,
            self.too_small,
            self.result.left_out,
        ]
        return " ".join(filter(None, sentences))

    @property
    def method(self) -> str:
        """How the differences were found, for a caption."""
        if self.result.rule.only_pairs:
            return "paired by seed; p is Holm-corrected"
        if self.result.rule.seeds:
            return (
                "paired by seed; intervals and p allow for the protocol's noise and the number of comparisons"
            )
        rates = "at fixed learning rates" if self.tuning.empty else "each at its best learning rate"
        luck = "the seeds" if self.tuning.empty else "the seeds, the tuning"
        return f"{rates}; intervals and p allow for {luck}, the number of comparisons and the stopping rule"

    def __repr__(self) -> str:
        table = self.table
        columns = ["variant", "lr", "mean", "bits_per_byte", "twin", "twin_difference", "twin_verdict"]
        columns += ["difference", "ci_low", "ci_high", "p_holm", "verdict", "behind_best", "against_best"]
        if self.factors is None:
            columns += ["detectable", "diverged", "parameters", "flops_per_token", "train_seconds"]
            columns += ["options", "accuracy"]
            columns += [name for name in ("steps", "d_model") if table[name].nunique() > 1]
            columns += ["time_ratio", "time_ratio_low", "time_ratio_high"]
        body = table.filter(columns).to_string(index=False, na_rep="", float_format="{:.4g}".format)
        heading = f"Loss in nats on {self.scope}, margin {self.margin:g}"
        at_scale = (
            wording.at_scale(row, self.margin, f" for {row['variant']}") for row in table.to_dict("records")
        )
        remarks = [
            self.own_parts,
            self.confirmation if self.split == "test" else "",
            *at_scale,
            self.next_step,
            *self.caveats,
            self.too_small,
            self.result.left_out,
            self.record,
        ]
        return "\n".join(filter(None, [heading, body, *remarks]))

    # In pictures. These import matplotlib, which is slow, only when they are called.

    def plot(self) -> "Figure":
        """Each variant's difference from the baseline, with its interval and verdict."""
        from archlab.display import plots, tables
        from archlab.display.theme import captioned

        caption = " ".join(filter(None, [self.standing, self.own_parts, *self.caveats, self.record]))
        return captioned(plots.verdicts(tables.ranked(self.table), self.margin, self.level), caption)

    def _repr_html_(self) -> str:
        from archlab.display import cards

        return cards.study(self)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write figures, their captions, tables, a report, and `repeat.py`. Returns the report's path.

        `load_study` opens the folder on any machine.
        """
        from archlab.studies.export import export

        return export(self, folder)

    # Other studies from this one

    def against(self, control: str) -> "Study":
        """The same runs, judged against another of their variants."""
        if control not in self.result.jobs:
            raise unknown("control", control, self.result.jobs)
        return self if control == self.baseline else self._with(baseline=control)

    def at_length(self, length: int) -> "Study":
        """The same runs, scored in windows of `length` tokens. Nothing is trained again."""
        self.need_weights(self.runs.run_id)
        for job in self.jobs.values():
            check_length(length, job.settings, job.corpus)
        with self._sweeper(self.split) as runner:
            runner, jobs = runner.at_length(length), [job for _, job in self._each_run()]
            if [job.id for job in jobs] == [*self.runs.run_id]:
                runs = runner.table(jobs, [*self.runs.variant])
            else:  # they were trained by another version of archlab or of torch
                stored = zip(self.runs.variant, map(load_run, self.runs.run_id), strict=True)
                runs = pd.DataFrame([runner.row(*pair) for pair in stored])
        notes = self.result.notes
        if self.split == "test" and length != (self.score_length or self._control.settings.max_seq_len):
            notes = with_note(notes, self.jobs.keys() - {self.baseline}, history.SECOND_LOOK)
        as_measured = length == self._control.settings.max_seq_len
        rule = replace(self.result.rule, belief=self.request.belief if as_measured else Belief())
        scale = self.result.at_scale if as_measured else None
        return self._with(runs=runs, score_length=int(length), notes=notes, rule=rule, at_scale=scale)

    def confirm(self, seeds: int | None = None, **where: Any) -> "Study":
        """The same comparison at the same rates, with fresh seeds, on test data. Do it once, at the end.

        The number of `seeds`, `workers`, `cluster` and `progress` are the study's own unless given.
        A study that had no `seeds` gets five.
        """
        where = placed(self.where, where)
        own = [seed % CONFIRMING_SEEDS for seed in self.result.rule.seeds] or USUAL_SEEDS
        fresh = [seed + CONFIRMING_SEEDS for seed in read_seeds(own if seeds is None else seeds)]
        if self.split == "test" and fresh == self.seeds:
            return self
        winners = [Entrant(label, {}, job) for label, job in self.jobs.items()]
        again = replace(self.request, entrants=winners, tune=False, seeds=fresh, budget={}, runs=0)
        again = replace(again, score_length=self.score_length, belief=self.result.rule.belief)
        with sweeper(**where, split="test", audit=again.audit) as runner:
            runs, _ = engine.train(again, again.arms(), runner)
        audits = {label: with_finding(report, TRAINED) for label, report in self.audits.items()}
        confirmed = self._with(runs=runs, rule=again.rule, split="test", audits=audits)
        seen = history.tested_before(self.request, confirmed.result)
        if self.split == "test":  # which this store need not know, if the study came from an export
            seen = [label for label in self.jobs if label != self.baseline]
        confirmed = confirmed._with(notes=with_note(self.result.notes, seen, history.SECOND_LOOK))
        kept = {name: x for name, x in self.measured.items() if name in ("step_seconds", self._explored_name)}
        if self.split != "test":
            kept[self._explored_name] = self._effects
        return replace(confirmed, measured=kept, folder=None)._saved()

    def extend(self, variants: Any = (), seeds: int | None = None, **more: Any) -> "Study":
        """This study with further `variants`, or more `seeds` in all. Only the new runs are trained.

        `more` is `workers`, `cluster` or `progress`, or a part that a reopened study gave to every variant.
        The old study is kept. More seeds after a verdict give luck a second chance, so they bring a caveat.
        """
        request, specs = self.request, read_variants(variants)
        parts = {name: more.pop(name) for name in [*more] if specs and name not in _HERE}
        where = placed(self.where, more)
        if seeds is not None:
            request = request.with_seeds(seeds)
        if specs:
            request = request.with_variants(specs, parts)
        larger = Study.carry_out(request, where).against(self.baseline)
        if self.score_length and self.score_length != request.score_length:
            return larger.at_length(self.score_length)
        return larger

    def train(self, trials: Sequence[tuple[str, Job]], split: str | None = None) -> pd.DataFrame:
        """A row for each further run. It is scored as this study's runs were, or else on `split`."""
        with self._sweeper(split or self.split) as runner:
            scored = runner if split else runner.at_length(self.score_length)
            return scored.table([job for _, job in trials], [label for label, _ in trials])

    def _sweeper(self, split: str) -> AbstractContextManager[Sweeper]:
        return sweeper(**self.where, split=split, audit=self.request.audit)

    def _each_run(self) -> list[tuple[str, Job]]:
        rows = self.runs[["variant", "seed", "lr"]].itertuples(index=False, name=None)
        return [(label, self.jobs[label].but(seed=seed, lr=lr)) for label, seed, lr in rows]

    # Further questions

    def tried(self) -> history.Tried:
        """Every idea that a study or a race has set against this one's control, allowing for their number."""
        control, length, studies = self.request.baseline, self.request.score_length, []
        for file in saved.read_all():
            if file.result and history.same_control(self.result, control, length, file.result):
                with suppress(ArchlabError):  # damaged
                    studies.append(_reopened(file))
        return history.tried(
            studies, control, self.level, history.identity(self.result.jobs[control], tuned=True)
        )

    def gain(self) -> pd.DataFrame:
        """For each variant, how many times the tokens, and the time, the control needs to match it.

        This trains the control at a quarter, half and twice the length, once for all your studies.
        """
        control, own = self.jobs[self.baseline], self.at_best_rates()
        if self.protocol and (small := control.but(steps=2 * control.settings.steps).repeated_text):
            warn(f"at twice the length, {small}")
        lengths, jobs = zip(*gain.other_lengths(control, self.seeds), strict=True)
        others = self.train([(self.baseline, job) for job in jobs]).assign(length=lengths)
        curve = pd.concat([others, own[own.variant == self.baseline].assign(length=1.0)], ignore_index=True)
        timed = self.table.assign(seconds=self.step_seconds() * self.table.steps)
        table = gain.gains(timed, curve[["length", "score"]], self.jobs, self.baseline, self.level)
        worth = dict(zip(table.variant, table.tokens, strict=True))
        self._keep(self._gain_name, {label: x for label, x in worth.items() if 0 < x < math.inf})
        return table

    @property
    def _gain_name(self) -> str:
        return f"gain over {self.baseline} at {self.score_length}"

    def report_card(self, probes: Sequence[str] | None = None, steps: int = 400) -> ReportCard:
        """What the loss does not show: recall, copying, length, rate and generation, or those named.

        The first two train a small model of each variant for `steps` steps, several times.
        """
        return report_card(self, probes, steps)

    def inside(self, variant: str, text: str | None = None) -> Inside:
        """A look inside the first of a variant's runs."""
        return Inside(self.runs_of(variant)[0], text)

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


def placed(usual: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Where further runs go. Naming either `workers` or `cluster` drops the other."""
    if stray := given.keys() - _HERE.keys():
        raise unknown("argument", min(stray), _HERE)
    moved = {"workers": None, "cluster": None} if given.keys() - {"progress"} else {}
    return usual | moved | given


def _reopened(file: saved.Saved, where: dict[str, Any] = _HERE) -> Study:
    assert file.result is not None
    measured, folder = dict(file.measured), file.path.parent if file.path.name == saved.EXPORTED else None
    with suppress(*saved.MALFORMED):
        factors = pd.DataFrame(measured.pop("factors")) if "factors" in measured else None
        study = Study(file.request, file.result, where, file.id, measured, file.table, factors, folder)
        if len(study.table):  # so that a damaged file is found now
            return study
    raise saved.damaged(file.path)


def load_study(
    study_id: str | os.PathLike[str], *, resume: bool = False, layer: Any = (), **where: Any
) -> Study:
    """One study, by its id or its file. The public `load_study` also opens an export's folder."""
    where, file = placed(_HERE, where), saved.read(saved.find(study_id))
    capture(*(layer if isinstance(layer, list | tuple) else [layer]))
    if file.result is None:
        if not resume:
            raise ArchlabError(f"study {file.id} was stopped; pass resume=True (--resume) to finish it")
        return Study.carry_out(file.request, where)
    study = _reopened(file, where)
    if resume and study.lost_runs():
        # All are asked for, so that runs from before a change of torch or archlab never meet later ones.
        again = replace(study._with(runs=study.train(study._each_run())), folder=None)
        return again._saved() if study.id else again  # the export of another view has no id
    return study


def list_studies() -> pd.DataFrame:
    """One row for each saved study, oldest first. `load_study` takes its id."""
    rows = []
    for file in saved.read_all():
        try:
            rows.append(_listed(file))
        except ArchlabError as error:
            warn(f"study {file.id} is passed over: {error}")
    asked = ["id", "created", "status", "variants", "control", "corpus", "protocol"]
    return pd.DataFrame(rows, columns=[*asked, "runs", "verdicts", "caveats"])


def _listed(file: saved.Saved) -> dict[str, Any]:
    request, control = file.request, (file.result or file.request).baseline
    row = {
        "id": file.id,
        "created": file.created[:16].replace("T", " "),
        "variants": ", ".join(label for label in request.labels if label != control),
        "control": control,
        "corpus": request.entrants[0].job.corpus.name,
        "protocol": request.protocol or "",
    }
    if file.result is None:
        return row | {"status": "unfinished", "runs": 0, "verdicts": "", "caveats": ""}
    study = _reopened(file)
    ideas = {*request.labels} - {control, *study.twins.values()}
    held = "confirmed" if ideas <= {*study.confirmed} else "partly confirmed"
    return row | {
        "status": "explored" if study.split != "test" else held if ideas & {*study.confirmed} else "tested",
        "runs": len(study.runs),
        "verdicts": ", ".join(study.table.verdict[study.table.verdict != "control"]),
        "caveats": " ".join(study.caveats),
    }
