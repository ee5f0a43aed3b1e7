"""A comparison: audit, tune, train paired seeds, judge."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from archlab.diagnostics.audit import Report
from archlab.diagnostics.audit import audit as run_audit
from archlab.errors import ArchlabError, unknown, warn
from archlab.files import json_hash, runs_dir, write_atomically
from archlab.models.language_model import LanguageModel
from archlab.studies import budgets, tuning
from archlab.studies.statistics import Rule, judge, means
from archlab.studies.sweeps import Sweeper, read_jobs, sweeper
from archlab.training.hardware import memory_needed, pick_device, within_memory
from archlab.training.numerics import digest, numerics
from archlab.training.settings import Settings
from archlab.training.train import CorpusLike, Job
from archlab.training.variants import TWINS, VARIANTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIRMING_SEEDS = 2_000_000  # added to each exploring seed
_AUDIT_VOCABULARY, _MAX_SEEDS = 256, 10_000
_FITTED = {"steps": None, "time": "steps", "parameters": "d_model"}  # the setting that each budget chooses
# A twin that compare adds follows its variant in these.
_SCALE = (
    "size",
    "d_model",
    "n_heads",
    "n_layers",
    "d_ff",
    "max_seq_len",
    "steps",
    "batch_size",
    "grad_accum",
)
_AUDITOR = digest("diagnostics/*.py")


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

    @cached_property
    def table(self) -> pd.DataFrame:
        verdicts = judge(self.runs, self.baseline, self.margin, level=self.level)
        costs = self.runs.groupby("variant", as_index=False).agg(
            lr=("lr", "first"),
            parameters=("parameters", "first"),
            flops_per_token=("flops_per_token", "first"),
            train_seconds=("train_seconds", "median"),
        )
        table = means(self.runs, self.level)
        table = table.merge(verdicts.drop(columns=["seeds", "diverged"]), how="left").merge(costs)
        table = table.fillna({"verdict": "control"})
        for name in ("steps", "d_model"):
            table[name] = [getattr(self._jobs[label].settings, name) for label in table.variant]
        if set(self.twins.values()) - {self.baseline}:
            table = table.merge(pd.concat(map(self._against_twin, set(self.twins.values()))), how="left")
        return table

    def _against_twin(self, twin: str) -> pd.DataFrame:
        family = [twin, *(label for label, its in self.twins.items() if its == twin)]
        judged = judge(self.runs[self.runs.variant.isin(family)], twin, self.margin, level=self.level)
        judged = judged.set_index("variant")[["difference", "ci_low", "ci_high", "p_holm", "verdict"]]
        return judged.add_prefix("twin_").reset_index().assign(twin=twin)

    def against(self, control: str) -> "Study":
        """The same runs, judged against another of their variants."""
        if control not in self._jobs:
            raise unknown("control", control, self._jobs)
        return replace(self, baseline=control)

    def step_seconds(self) -> pd.Series:
        """For each row of `table`, a training step timed now, on this machine, with the variants in turn."""
        return self.table.variant.map(budgets.step_seconds(self._jobs, timed=10))

    @property
    def seeds(self) -> list[int]:
        return [int(seed) for seed in self.runs.seed.unique()]

    def confirm(self, seeds: int | None = None, **where: Any) -> "Study":
        """The same comparison at the same rates, with fresh seeds, on test data. Do it once, at the end.

        The number of `seeds`, `workers`, `cluster` and `progress` are the study's own unless given.
        """
        if self.split == "test":
            return self
        if stray := where.keys() - self._where.keys():
            raise unknown("argument", min(stray), self._where)
        place: dict[str, Any] = {"workers": None, "cluster": None} if where.keys() - {"progress"} else {}
        fresh = [seed + CONFIRMING_SEEDS for seed in _read_seeds(self.seeds if seeds is None else seeds)]
        with sweeper(**(self._where | place | where), split="test") as runner:
            runs = _train_seeds(self._jobs, fresh, runner)
        return replace(self, runs=runs, split="test")

    def plot(self) -> "Figure":
        """Each variant's difference from the baseline, with its interval and verdict."""
        from archlab.display.plots import verdicts
        from archlab.display.theme import captioned

        figure = verdicts(self.table, self.margin, self.level)
        return captioned(figure, f"{self.corpus}, {self.split} split, {len(self.seeds)} seeds")

    def __repr__(self) -> str:
        columns = ["variant", "lr", "mean", "difference", "ci_low", "ci_high", "p_holm", "verdict"]
        columns += ["detectable", "diverged", "parameters", "flops_per_token", "train_seconds"]
        title = f"Loss in nats on {self.corpus}, {self.split} split, {len(self.seeds)} seeds"
        columns += ["twin", "twin_difference", "twin_verdict"] * ("twin" in self.table)
        columns += [name for name in ("steps", "d_model") if self.table[name].nunique() > 1]
        body = self.table[columns].to_string(index=False, na_rep="", float_format="{:.4g}".format)
        return f"{title}, margin {self.margin:g}\n{body}"


def compare(
    variants: Sequence[str] | Mapping[str, Mapping[str, Any]],
    corpus: CorpusLike = "embedded",
    seeds: int | Iterable[int] = 5,
    *,
    baseline: str | None = None,
    margin: float = 0.02,
    level: float = 0.95,
    equal: str = "steps",
    tune: bool = True,
    audit: bool = True,
    workers: int | None = None,
    cluster: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Judge variants against a baseline on validation data. `Study.confirm` repeats it on test data.

    `variants` is a list of names, or {label: settings}. The settings change their `variant`, which
    is the label if that names one and otherwise `baseline`. A variant's twin is added if it has one.
    The control is `baseline` if listed, and otherwise the first variant or its twin.
    `settings` apply to all. `lr` centres the tuning grid, or with `tune=False` is used as it is.
    With `equal="time"`, `steps` is the control's, and the others get as many as take the same time.
    With `equal="parameters"`, `d_model` is the control's, and the others get the nearest in parameters.
    """
    if equal not in _FITTED:
        raise unknown("budget", equal, _FITTED)
    rule = Rule.read({"margin": margin, "level": level})
    specs, seed_list = _read_variants(variants), _read_seeds(seeds)
    first = next(iter(specs), "")
    specs, twins = _with_twins(specs, settings)
    if len(specs) < 2:
        raise ArchlabError("compare needs at least two variants, such as ['baseline', 'classic']")
    baseline = baseline or ("baseline" if "baseline" in specs else twins.get(first, first))
    if baseline not in specs:
        raise unknown("baseline", baseline, specs)
    if any("seed" in given for given in (settings, *specs.values())):
        raise ArchlabError("compare pairs runs by seed, so it takes `seeds` (a count or a list), not `seed`")
    jobs = dict(zip(specs, read_jobs(list(specs.values()), corpus, settings), strict=True))
    if len({job.corpus.hash for job in jobs.values()}) > 1:
        raise ArchlabError("losses per token compare only under one tokenizer; give all variants the same")
    if tune and (own := [label for label, spec in specs.items() if "lr" in spec]):
        raise ArchlabError(f"{own[0]} sets its own lr, which tuning would replace; pass tune=False")
    fitted = _FITTED[equal]
    if own := [label for label, spec in specs.items() if fitted in spec and label != baseline]:
        raise ArchlabError(f"{own[0]} sets its own {fitted}, which equal={equal!r} would replace")
    if equal == "parameters":
        jobs = budgets.equal_parameters(jobs, baseline)
    audits = {
        label: _audited(label, job)
        for label, job in jobs.items()
        if audit and job.settings.encoder != "bilstm"
    }
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    tuned = pd.DataFrame(columns=["variant", "lr", "score", "run_id", "chosen"])
    with sweeper(**where) as runner:
        jobs = dict(zip(jobs, runner.settle(list(jobs.values())), strict=True))
        if equal == "time":
            jobs = budgets.equal_time(jobs, baseline)
        if tune:
            tuned = tuning.tune(jobs, jobs[baseline].settings.lr, runner)
            rates = tuned[tuned.chosen].set_index("variant").lr
            jobs = {label: job.but(lr=float(rates[label])) for label, job in jobs.items()}
        runs = _train_seeds(jobs, seed_list, runner)
    name = jobs[baseline].corpus.name
    return Study(runs, tuned, audits, baseline, name, "valid", rule.margin, rule.level, jobs, where, twins)


def _read_variants(variants: Any) -> dict[str, Mapping[str, Any]]:
    if isinstance(variants, Mapping):
        specs = dict(variants)
    else:
        names = (
            list(variants) if isinstance(variants, Iterable) and not isinstance(variants, str) else [variants]
        )
        specs = {name: {"variant": name} for name in map(str, names)}
        if len(specs) < len(names):
            raise ArchlabError("a variant is listed twice; to repeat one, give labels: {'a': {}, 'b': {}}")
    if not all(isinstance(label, str) and isinstance(spec, Mapping) for label, spec in specs.items()):
        raise ArchlabError("give variants as a list of names, or as {label: {setting: value}}")
    return {label: {"variant": label, **spec} if label in VARIANTS else spec for label, spec in specs.items()}


def _with_twins(
    specs: dict[str, Mapping[str, Any]], shared: Mapping[str, Any]
) -> tuple[dict[str, Mapping[str, Any]], dict[str, str]]:
    """The specs with any missing twins, and the label of each variant's twin."""
    twins, listed, specs = {}, specs, dict(specs)
    for label, spec in listed.items():
        if twin := TWINS.get(str(spec.get("variant", shared.get("variant")))):
            wanted = {"variant": twin} | {name: spec[name] for name in _SCALE if name in spec}
            same = [other for other, its in specs.items() if dict(its) == wanted] + [twin] * (twin in listed)
            twins[label] = same[0] if same else f"{twin} for {label}" if twin in specs else twin
            specs.setdefault(twins[label], wanted)
    for label in set(twins.values()):
        # A shared setting of the idea itself, such as n_features, is not the twin's to take or warn of.
        spec = dict(specs[label])
        usual = Settings.read(VARIANTS.get(spec["variant"], {}))
        switches = {name: value for name, value in shared.items() if name in usual.idle().values()}
        idle = usual.model_copy(update=switches | spec).idle().keys() & shared.keys()
        specs[label] = {name: getattr(usual, name) for name in idle} | spec
    return specs, twins


def _read_seeds(seeds: Any) -> list[int]:
    try:
        chosen = [s.__index__() for s in seeds] if isinstance(seeds, Iterable) else range(seeds)
    except (TypeError, AttributeError):
        raise ArchlabError(f"seeds={seeds!r}: should be a count or a list of whole numbers") from None
    if not 2 <= len(chosen) <= _MAX_SEEDS or len(set(chosen)) < len(chosen):
        raise ArchlabError(f"seeds={seeds!r}: a verdict takes from 2 to {_MAX_SEEDS:,} different seeds")
    if not all(0 <= seed < tuning.TUNING_SEED for seed in chosen):
        raise ArchlabError(f"seeds must be from 0 to {tuning.TUNING_SEED - 1:,}; the rest tune and confirm")
    return list(chosen)


def _audited(label: str, job: Job) -> Report:
    """The audit of a job's network, stored so that asking again is instant."""
    network = job.settings.model
    if job.settings.task in (
        "sort",
        "parse",
    ):  # these may read ahead, so their blocks are tried as a decoder's
        network = network.model_copy(update={"causal": True})
    config = network.model_dump(exclude_defaults=True)
    path = runs_dir() / ".audits" / f"{json_hash([config, numerics(), _AUDITOR])[:16]}.json"
    report = None
    with suppress(OSError, ValueError):
        report = Report(pd.DataFrame(json.loads(path.read_bytes())))
    if report is None:
        # A leak does not depend on the vocabulary's size, and the audit's cost does.
        device = pick_device("cpu" if job.settings.device == "cpu" else "auto")  # not a cluster's GPU
        with within_memory(memory_needed(job.settings, _AUDIT_VOCABULARY, job.settings.max_seq_len), device):
            model = LanguageModel(network, _AUDIT_VOCABULARY).to(device)
            report = run_audit(model, seq_len=max(2, job.settings.max_seq_len))
        write_atomically(path, json.dumps(report.checks.to_dict("records")).encode())
    for finding in report.findings.to_dict("records"):
        if finding["status"] == "fail":
            raise ArchlabError(
                f"{label} fails the audit: {finding['detail']}; audit=False compares it anyway"
            )
        warn(f"the audit of {label} warns: {finding['detail']}")
    return report


def _train_seeds(jobs: Mapping[str, Job], seeds: Sequence[int], runner: Sweeper) -> pd.DataFrame:
    # Seed by seed, so that a drift in the machine's speed falls on every variant alike.
    trials = [(label, job.but(seed=seed)) for seed in seeds for label, job in jobs.items()]
    runs = runner.table([job for _, job in trials], [label for label, _ in trials], "seeds")
    for label, count in runs[runs.status == "diverged"].variant.value_counts().items():
        warn(f"{count} of {len(seeds)} runs of {label} diverged")
    return runs
