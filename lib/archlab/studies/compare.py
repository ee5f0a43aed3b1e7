"""A comparison: audit, tune, train paired seeds, judge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from archlab.errors import ArchlabError, unknown
from archlab.studies import budgets, entrants, tuning
from archlab.studies.gate import audited
from archlab.studies.ladder import Ladder, read_rungs
from archlab.studies.statistics import Rule
from archlab.studies.study import Study, train_seeds
from archlab.studies.sweeps import read_jobs, sweeper
from archlab.training.runs import check_length
from archlab.training.train import CorpusLike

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
    specs, seed_list = entrants.read_variants(variants), entrants.read_seeds(seeds)
    rungs = [{}] if ladder is None else read_rungs(ladder, [settings, *specs.values(), grid or {}])
    # Every rung is read before any is trained.
    lineups = [_line_up(specs, corpus, settings | rung, baseline, grid, equal, tune) for rung in rungs]
    for search in (search for lineup in lineups for search in lineup.searches if score_length is not None):
        check_length(score_length, search.job.settings, search.job.corpus)
        if cluster is None:
            search.job.try_scoring(score_length)
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    studies = [_study(lineup, seed_list, rule, where, equal, tune, audit, score_length) for lineup in lineups]
    return (
        studies[0] if ladder is None else Ladder(dict(zip(map(tuning.in_words, rungs), studies, strict=True)))
    )


@dataclass(frozen=True)
class _LineUp:
    searches: list[tuning.Search]
    baseline: str
    twins: dict[str, str]


def _line_up(
    specs: entrants.Specs,
    corpus: CorpusLike,
    settings: Mapping[str, Any],
    baseline: str | None,
    grid: Any,
    equal: str,
    tune: bool,
) -> _LineUp:
    first = next(iter(specs), "")
    entrants.warn_of_overridden(specs, {**settings, **(grid if isinstance(grid, Mapping) else {})})
    specs, twins = entrants.with_twins(specs, settings)
    if len(specs) < 2:
        raise ArchlabError("compare needs at least two variants, such as ['baseline', 'classic']")
    baseline = baseline or ("baseline" if "baseline" in specs else twins.get(first, first))
    if baseline not in specs:
        raise unknown("baseline", baseline, specs)
    if any("seed" in given for given in (settings, *specs.values())):
        raise ArchlabError("compare pairs runs by seed, so it takes `seeds` (a count or a list), not `seed`")
    points = [(label, p) for label, its in entrants.grid_points(grid, specs, settings).items() for p in its]
    placed = [entrants.at_point(specs[label], point, settings) for label, point in points]
    jobs = read_jobs(placed, corpus, settings)
    if len({job.corpus.hash for job in jobs}) > 1:
        raise ArchlabError("losses per token compare only under one tokenizer; give all variants the same")
    for (label, _), spec in zip(points, placed, strict=True):
        if tune and "lr" in spec:
            raise ArchlabError(f"{label} sets its own lr, which tuning would replace; pass tune=False")
        if _FITTED[equal] in spec and label != baseline:
            raise ArchlabError(f"{label} sets its own {_FITTED[equal]}, which equal={equal!r} would replace")
    return _LineUp(
        [tuning.Search(*point, job) for point, job in zip(points, jobs, strict=True)], baseline, twins
    )


def _study(
    lineup: _LineUp,
    seeds: list[int],
    rule: Rule,
    where: dict[str, Any],
    equal: str,
    tune: bool,
    audit: bool,
    length: int | None,
) -> Study:
    searches = {
        f"{s.label} with {tuning.in_words(s.point)}" if s.point else s.label: s for s in lineup.searches
    }
    control = next(name for name, search in searches.items() if search.label == lineup.baseline)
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
        if equal == "time":
            jobs = budgets.equal_time(jobs, control)
        for name, search in searches.items():
            search.job = jobs[name]
        winners = {search.label: search for search in lineup.searches}
        if tune:
            centre = jobs[control].settings.lr
            tuned, winners = tuning.carry_out(lineup.searches, centre, runner)
            for search in winners.values():
                search.job = search.job.but(lr=centre * 2.0**search.best)
        jobs = {label: search.job for label, search in winners.items()}
        runs = train_seeds(jobs, seeds, runner.at_length(length))
    audits = {label: reports[search] for label, search in winners.items() if search in reports}
    chosen = {label: search.point for label, search in winners.items()}
    found = runs, tuned, audits, lineup.baseline, jobs[lineup.baseline].corpus.name, "valid"
    return Study(*found, rule.margin, rule.level, jobs, where, lineup.twins, chosen, length)
