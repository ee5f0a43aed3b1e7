"""A study as data: the `Request` that was made, and the `Result` of carrying it out."""

import ast
import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import pandas as pd

from archlab.data.corpus import DataConfig
from archlab.diagnostics.audit import Report
from archlab.errors import ArchlabError, brief
from archlab.runs.dependencies import Dependencies
from archlab.runs.job import Job
from archlab.runs.migrate import with_todays_fingerprints
from archlab.runs.store import stored_data
from archlab.studies.at_scale import AtScale
from archlab.studies.entrants import Entrant, Specs, enter
from archlab.studies.rule import LOOKS, Arm, Rule, Trial
from archlab.studies.script import Script
from archlab.studies.search import TUNING_SEED
from archlab.studies.timing import Ratio
from archlab.tasks.selection import load_data
from archlab.variant.protocols import Belief
from archlab.variant.settings import Settings

# Those of `compare`'s arguments that say how to compare. The others say what to train, or where.
ARGUMENTS = (
    *("seeds", "runs", "flops", "minutes", "baseline", "margin", "level", "equal"),
    *("grid", "ladder", "score_length", "tune", "audit"),
)
UNITS = ("runs", "flops", "minutes")  # of a budget
USUAL_SEEDS = 5
CONFIRMING_SEEDS = 2_000_000  # added to each exploring seed
_MAX_SEEDS = 10_000
# What a run's recorded time leaves out: its scoring, and the audit and the workers' start.
_OVERHEAD, START_MINUTES = 1.1, 0.3
_SCOUT_STEPS, _SCOUT_TOKENS = 0.1, 8192  # a share of the run's steps, and the tokens that score it


@dataclass(frozen=True)
class Request:
    """What `compare` was asked for, checked. It has either `seeds` or a `budget`."""

    entrants: list[Entrant]
    baseline: str
    twins: dict[str, str]  # the label of each variant's twin
    seeds: list[int]
    budget: dict[str, float]  # for each variant, by its one unit: runs, flops or minutes
    protocol: str | None
    margin: float
    level: float
    equal: str
    tune: bool
    audit: bool
    score_length: int | None  # of the windows scored, if not the length trained on
    script: Script
    belief: Belief
    runs: int = 0  # what the budget comes to. In any other unit, that is known only after the first runs
    notes: dict[str, list[str]] = field(default_factory=dict)  # caveats that it took the user's code to find

    @property
    def labels(self) -> list[str]:
        return [*dict.fromkeys(entrant.label for entrant in self.entrants)]

    @property
    def control(self) -> Job:
        return next(entrant.job for entrant in self.entrants if entrant.label == self.baseline)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each variant with the baseline, and with its twin."""
        with_baseline = [(label, self.baseline) for label in self.labels if label != self.baseline]
        return [*dict.fromkeys([*with_baseline, *self.twins.items()])]

    @property
    def rule(self) -> Rule:
        # Any point of a grid may win, so each counts as a comparison, unless fresh seeds judge the winner.
        points = Counter(self.labels if self.seeds else (entrant.label for entrant in self.entrants))
        families = Counter[str]()
        for label, control in self.pairs:
            families[control] += points[label] * points[control]
        return Rule(self.margin, self.level, self.seeds, self.runs, max(families.values()), self.belief)

    def arms(self) -> dict[Arm, Entrant]:
        """One for each entrant, with no runs yet."""
        return {new_arm(x.label, x.job, self.belief, self.tune): x for x in self.entrants}

    def minutes_for(self, seconds: float, workers: int) -> float:
        """How long the user waits for so many seconds of training."""
        # The rule asks for few runs at a time, so more workers than this would stand idle.
        return _OVERHEAD * seconds / 60 / min(workers, 2 * len(self.entrants))

    def with_runs(self, runs: int) -> "Request":
        """With its budget as a number of runs, which is also what its script then asks for."""
        return replace(self, runs=runs, script=self._script_with(runs=runs))

    def _script_with(self, **size: Any) -> Script:
        """In place of its budget."""
        kept = {name: text for name, text in self.script.arguments.items() if name not in UNITS}
        return replace(copy.deepcopy(self.script), arguments=kept).add({}, size)

    def affordable_runs(self, first: pd.DataFrame, workers: int) -> int:
        """What a budget of FLOPs or minutes pays for, of the dearest variant among these first runs."""
        tokens = {entrant.label: entrant.job.tokens for entrant in self.entrants}
        if "flops" in self.budget:  # a backward pass costs about two forward ones
            afford = self.budget["flops"] / (3 * first.flops_per_token * first.variant.map(tokens)).max()
        else:
            each = self.minutes_for(first.groupby("variant").train_seconds.median().max(), workers)
            afford = (self.budget["minutes"] - START_MINUTES) / each
        return int(min(max(afford, LOOKS[0]), LOOKS[-1]))

    def with_seeds(self, seeds: Any) -> "Request":
        """With more seeds in all, after its verdicts have been seen."""
        chosen = read_seeds(seeds)
        if len(chosen) < (had := len(self.seeds)):
            raise ArchlabError(f"seeds={seeds!r} is the number in all, and this study has {had} already")
        if isinstance(seeds, int):
            chosen = [*dict.fromkeys([*self.seeds, *chosen])][:seeds]
        if chosen == self.seeds:
            return self
        late = "seeds were added after its first verdict was seen, which its interval does not allow for"
        notes = with_note(self.notes, [label for label in self.labels if label != self.baseline], late)
        return replace(
            self, seeds=chosen, budget={}, runs=0, script=self._script_with(seeds=chosen), notes=notes
        )

    def with_variants(self, specs: Specs, parts: Mapping[str, Any]) -> "Request":
        """`parts` are those that it gave to every variant, since a saved study has only their text."""
        if "ladder" in self.script.arguments:
            raise ArchlabError(
                "this is one rung of a ladder; ask for the longer ladder, which reuses its runs"
            )
        shared, first = self._shared(parts), self.entrants[0].job
        corpus, grid = shared.pop("corpus", None), shared.pop("grid", None)
        if first.settings.task == "language" and corpus == first.corpus.origin:
            corpus = revived(first).corpus  # the very tokens, even if the file has moved
        entrants, _, twins = enter(
            specs, corpus, shared, self.baseline, grid, self.equal, self.tune, self.entrants
        )
        script = copy.deepcopy(self.script).add(specs, {"baseline": self.baseline})
        runs = int(self.budget.get("runs", 0))  # any other budget may now pay for fewer
        return replace(self, entrants=entrants, twins=self.twins | twins, script=script, runs=runs)

    def _shared(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """What it gave to every variant, and its corpus and grid."""
        texts = {k: x for k, x in self.script.arguments.items() if k == "grid" or k not in ARGUMENTS}
        if stray := parts.keys() - texts.keys():
            raise ArchlabError(f"a study's settings stay as they were, so extend takes no {min(stray)}")
        shared = {}
        for name, text in texts.items():
            try:
                shared[name] = parts[name] if name in parts else ast.literal_eval(text)
            except ValueError:
                raise ArchlabError(f"this study gave every variant {name}={text}; pass that again") from None
        return shared


@dataclass(frozen=True, eq=False)
class Result:
    """The runs of a study, and all else that its verdicts rest on. Each dict is by label."""

    runs: pd.DataFrame  # a row for each run that is judged
    tuning: pd.DataFrame  # [variant, lr, score, run_id, chosen], on validation data
    jobs: dict[str, Job]  # at the chosen rate and point of the grid
    chosen: dict[str, dict[str, Any]]  # that point
    audits: dict[str, Report]
    ratios: dict[str, Ratio]  # by which equal time was shared out
    notes: dict[str, list[str]]  # the caveats that were found on the way
    rule: Rule
    baseline: str
    split: str
    score_length: int | None
    record: str  # how often such verdicts have agreed with known results
    at_scale: AtScale | None  # what they have meant in large models, if the record applies
    left_out: str  # a sentence on any held-out text that was not scored


def new_arm(label: str, job: Job, belief: Belief, tuned: bool = True) -> Arm:
    far_off = job.settings.optimizer == "sgd" or bool(job.settings.user_parts("model", "optimizer"))
    return Arm(label, tuned, tuned and far_off, belief)


def job_for(job: Job, arm: Arm, trial: Trial) -> Job:
    """The run that the rule means by a trial."""
    job = job.but(lr=arm.rate(job.settings.lr, trial.log_rate, trial.stage), seed=trial.seed)
    if trial.stage == "scouting":
        return job.but(steps=math.ceil(job.settings.steps * _SCOUT_STEPS), score_tokens=_SCOUT_TOKENS)
    return job


def with_note(notes: Mapping[str, list[str]], labels: Iterable[str], note: str) -> dict[str, list[str]]:
    return {**notes} | {label: [*dict.fromkeys([*notes.get(label, ()), note])] for label in labels}


def read_seeds(seeds: Any) -> list[int]:
    asked = f"seeds={brief(seeds)}"
    try:
        listed = seeds if isinstance(seeds, Iterable) else range(seeds)
        chosen = [seed.__index__() for seed in itertools.islice(listed, _MAX_SEEDS + 1)]
    except (TypeError, AttributeError):
        raise ArchlabError(f"{asked}: should be a count or a list of whole numbers") from None
    if not 2 <= len(chosen) <= _MAX_SEEDS or len(set(chosen)) < len(chosen):
        raise ArchlabError(f"{asked}: a verdict takes from 2 to {_MAX_SEEDS:,} different seeds")
    if not all(0 <= seed < TUNING_SEED for seed in chosen):
        raise ArchlabError(f"seeds must be from 0 to {TUNING_SEED - 1:,}; the rest tune and confirm")
    return chosen


class NamedData(NamedTuple):
    """What a saved job knows of its corpus, which is enough for everything but training."""

    name: str
    origin: str
    hash: str
    vocab_size: int


def job_record(job: Job) -> dict[str, Any]:
    found = {"variant": job.variant, "settings": job.settings.model_dump(), "corpus": job.corpus_record}
    return found | {"dependencies": dict(job.dependencies.digests)}


def read_job(record: Mapping[str, Any]) -> Job:
    values = record["settings"]
    settings = Settings.read({k: x for k, x in values.items() if k in Settings.model_fields})
    data: Any = NamedData(**record["corpus"])
    return Job(record["variant"], settings, data, None, Dependencies(record.get("dependencies", {})))


def revived(job: Job) -> Job:
    """With its corpus loaded, and with the user's code if that very code is registered."""
    if not isinstance(cast(Any, job.corpus), NamedData):
        return job
    data = stored_data(job.corpus_record, job.settings)
    if data.hash != job.corpus.hash:
        raise ArchlabError(f"{data.name} is no longer the text that this study was trained on")
    settings = with_todays_fingerprints(job.settings)
    data = load_data(None, settings) if settings.own("task") else data
    if edited := job.dependencies.changed():
        raise ArchlabError(f"this study used the {edited}, which has changed; put that back, or compare anew")
    return replace(job, settings=settings, corpus=data).with_code()


def source_of(job: Job, loaded: bool) -> dict[str, Any]:
    """The arguments of `compare` that find a job's data again. A `loaded` corpus brought its own settings."""
    found = {"corpus": job.corpus.origin} if job.settings.task in ("language", "parse") else {}
    own = job.settings.model_dump(include={*DataConfig.model_fields}, exclude_none=True)
    return found | (own if loaded else {})
