"""A comparison: audit, tune, train paired seeds, judge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch.nn.functional as F

from archlab.errors import ArchlabError, unknown, warn
from archlab.files import runs_dir
from archlab.runs import registry
from archlab.runs.rehearsal import rehearse, try_scoring
from archlab.runs.run import check_length
from archlab.runs.train import CorpusLike, Job
from archlab.studies import budgets, caveats, grids, lineup, tuning
from archlab.studies.audits import audited
from archlab.studies.ladder import Ladder, read_rungs
from archlab.studies.statistics import Rule
from archlab.studies.study import Study, train_seeds
from archlab.studies.sweeps import read_jobs, sweeper
from archlab.studies.twins import with_twins
from archlab.training.hardware import pick_device, within_memory

_FITTED = {"steps": None, "time": "steps", "parameters": "d_model"}  # the setting that each budget chooses


def compare(
    variants: Sequence[str] | Mapping[str, Mapping[str, Any]],
    corpus: CorpusLike = "embedded",
    seeds: int | Iterable[int] = 5,
    *,
    baseline: str | None = None,
    margin: float = 0.02,
    level: float = 0.95,
    equal: str = "steps",
    grid: Mapping[str, Iterable[Any]] | None = None,
    ladder: Mapping[str, Iterable[Any]] | None = None,
    score_length: int | None = None,
    tune: bool = True,
    audit: bool = True,
    workers: int | None = None,
    cluster: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Judge variants against a baseline on validation data. `Study.confirm` repeats it on test data.

    `variants` is a list of names, or {label: settings}. The settings change their `variant`, which
    is the label if that names one and otherwise `baseline`. A variant's twin is added if it has one.
    The control is `baseline` if listed, and otherwise the first variant or its twin.
    `settings` apply to all. `lr` centres the tuning grid, or with `tune=False` is used as it is.
    A variant that was registered with an `lr` keeps it.
    With `equal="time"`, `steps` is the control's, and the others get as many as take the same time.
    With `equal="parameters"`, `d_model` is the control's, and the others get the nearest in parameters.
    `grid={"window": [4, 16]}` tunes options or settings too, and every variant gets as many trials.
    `ladder={"d_model": [32, 64, 128]}` makes a study at each rung, and returns a `Ladder` of them.
    `score_length` judges in windows of that many tokens; training and tuning stay at `max_seq_len`.
    """
    if equal not in _FITTED:
        raise unknown("budget", equal, _FITTED)
    if grid is not None and not tune:
        raise ArchlabError("a grid is searched by tuning, so it cannot go with tune=False")
    rule = Rule.read({"margin": margin, "level": level})
    specs, seed_list = lineup.read_variants(variants), lineup.read_seeds(seeds)
    rungs = [{}] if ladder is None else read_rungs(ladder, [settings, *specs.values(), grid or {}])
    # Every rung is read before any is trained.
    plans = [_plan(specs, corpus, settings | rung, baseline, grid, equal, tune) for rung in rungs]
    for search in (search for plan in plans for search in plan.searches if score_length is not None):
        check_length(score_length, search.job.settings, search.job.corpus)
        if score_length and cluster is None:
            try_scoring(search.job, score_length)
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    studies = [_study(plan, seed_list, rule, where, equal, tune, audit, score_length) for plan in plans]
    return (
        studies[0] if ladder is None else Ladder(dict(zip(map(tuning.in_words, rungs), studies, strict=True)))
    )


@dataclass(frozen=True)
class _Plan:
    searches: list[tuning.Search]
    baseline: str
    twins: dict[str, str]


def _plan(
    specs: lineup.Specs,
    corpus: CorpusLike,
    settings: Mapping[str, Any],
    baseline: str | None,
    grid: Any,
    equal: str,
    tune: bool,
) -> _Plan:
    first = next(iter(specs), "")
    gridded = grid if isinstance(grid, Mapping) else {}
    lineup.warn_of_overridden(
        specs, {k: x for k, x in {**settings, **gridded}.items() if k != "lr" or not tune}
    )
    specs, twins = with_twins(specs, settings, tune)
    if len(specs) < 2:
        raise ArchlabError("compare needs at least two variants, such as ['baseline', 'classic']")
    baseline = baseline or ("baseline" if "baseline" in specs else twins.get(first, first))
    if baseline not in specs:
        raise unknown("baseline", baseline, specs)
    if any("seed" in given for given in (settings, *specs.values())):
        raise ArchlabError("compare pairs runs by seed, so it takes `seeds` (a count or a list), not `seed`")
    points = [(label, p) for label, its in grids.grid_points(grid, specs, settings).items() for p in its]
    placed = [grids.at_point(specs[label], point, settings) for label, point in points]
    jobs = read_jobs(placed, corpus, settings)
    if equal == "time" and any(job.settings.own("loss") for job in jobs):
        placed = [
            spec | {"loss": F.cross_entropy} if budgets.fuses_its_loss(job) else spec
            for spec, job in zip(placed, jobs, strict=True)
        ]
        jobs = read_jobs(placed, corpus, settings)
    _check_one_measure([label for label, _ in points], jobs)
    for (label, _), spec in zip(points, placed, strict=True):
        if tune and "lr" in spec:
            raise ArchlabError(f"{label} sets its own lr, which tuning would replace; pass tune=False")
        if _FITTED[equal] in spec and label != baseline:
            raise ArchlabError(f"{label} sets its own {_FITTED[equal]}, which equal={equal!r} would replace")
        if _FITTED[equal] in registry.recipe(lineup.variant_of(spec, settings)).changes and label != baseline:
            warn(f"{label} was registered with its own {_FITTED[equal]}, which equal={equal!r} replaces")
    searches = [tuning.Search(*point, job) for point, job in zip(points, jobs, strict=True)]
    for search in searches:
        rate = registry.recipe(search.job.variant).changes.get("lr")
        if tune and rate and not search.job.variant.endswith(registry.TWIN):
            search.job, search.fixed = search.job.but(lr=rate), True
    return _Plan(searches, baseline, twins)


def _measure(job: Job) -> dict[str, Any]:
    """All that decides what a score means."""
    settings = job.settings
    names = {"recall": ("recall_pairs", "max_seq_len"), "sort": ("sort_items",), "own": ("max_seq_len",)}
    sizes = settings.model_dump(include={*names.get(settings.task, ())})
    sizes |= {
        name: getattr(settings, name) for part in settings.user_parts("task") for name in part.needs or ()
    }
    return {"task": settings.task, **sizes, "data": job.corpus.hash}


def _check_one_measure(labels: list[str], jobs: list[Job]) -> None:
    first = _measure(jobs[0])
    for label, its in zip(labels, map(_measure, jobs), strict=True):
        name = next((name for name in first if its.get(name) != first[name]), None)
        if name == "data" and its["task"] != "own":
            raise ArchlabError(
                "losses per token compare only under one tokenizer; give all variants the same"
            )
        if name:
            how = (
                "other code, options or vocab_size"
                if name == "data"
                else f"{name}={its[name]!r}, not {first[name]!r}"
            )
            raise ArchlabError(
                f"{label} is scored on another task than {labels[0]} ({how}), and such scores cannot be "
                "subtracted; give the task to the whole study"
            )


def _study(
    plan: _Plan,
    seeds: list[int],
    rule: Rule,
    where: dict[str, Any],
    equal: str,
    tune: bool,
    audit: bool,
    length: int | None,
) -> Study:
    searches = {
        f"{s.label} with {tuning.in_words(s.point)}" if s.point else s.label: s for s in plan.searches
    }
    control = next(name for name, search in searches.items() if search.label == plan.baseline)
    jobs = {name: search.job for name, search in searches.items()}
    if equal == "parameters":
        jobs = budgets.equal_parameters(jobs, control)
    reports = {
        searches[name]: audited(name, job)
        for name, job in jobs.items()
        if audit and job.settings.encoder != "bilstm"
    }
    tuned = pd.DataFrame(columns=["variant", "lr", "score", "run_id", "chosen"])
    with sweeper(**where) as runner:
        jobs = dict(zip(jobs, runner.settle(list(jobs.values())), strict=True))
        for job in jobs.values():  # on a cluster, each worker does this before it trains
            if job.code and where["cluster"] is None:
                with within_memory(job.memory_needed, pick_device(job.settings.device)):
                    for message in rehearse(job, runs_dir()).warnings:
                        warn(message)
        notes = caveats.before_training([(search, jobs[name]) for name, search in searches.items()])
        if equal == "time":
            jobs = budgets.equal_time(jobs, control)
        for name, search in searches.items():
            search.job = jobs[name]
        winners = {search.label: search for search in plan.searches}
        if tune:
            centre = jobs[control].settings.lr
            tuned, winners = tuning.carry_out(plan.searches, centre, runner)
            for search in winners.values():
                search.job = search.job.but(lr=search.rate(centre, search.best))
        jobs = {label: search.job for label, search in winners.items()}
        runs = train_seeds(jobs, seeds, runner.at_length(length))
    audits = {label: reports[search] for label, search in winners.items() if search in reports}
    chosen = {label: search.point for label, search in winners.items()}
    found = runs, tuned, audits, plan.baseline, jobs[plan.baseline].corpus.name, "valid"
    return Study(*found, rule.margin, rule.level, jobs, where, plan.twins, chosen, length, notes)
