"""A comparison: audit, tune, train paired seeds, judge."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from pydantic import Field

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError, brief, unknown
from archlab.files import runs_dir
from archlab.options import Options
from archlab.runs.rehearsal import rehearse, try_scoring
from archlab.runs.run import check_length, read_length
from archlab.runs.train import CorpusLike
from archlab.studies import budgets, caveats, grids, record, shelf, timing, tuning
from archlab.studies.adaptive import AdaptiveStudy, Experiment
from archlab.studies.audits import audited, once_trained
from archlab.studies.entrants import enter, read_variants
from archlab.studies.fairness import FITTED, check_results_differ
from archlab.studies.ladder import Ladder, read_rungs
from archlab.studies.plan import Plan, revived, source_of
from archlab.studies.script import Script
from archlab.studies.seeds import TUNING_SEED, read_seeds
from archlab.studies.sequential import LOOKS
from archlab.studies.statistics import Rule
from archlab.studies.study import Study, train_seeds
from archlab.studies.sweeps import Sweeper, sweeper
from archlab.training.hardware import pick_device, within_memory
from archlab.training.ranks import joined
from archlab.variant.protocols import find_protocol


def compare(
    variants: Sequence[str] | Mapping[str, Mapping[str, Any]],
    corpus: CorpusLike | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    protocol: str | None = None,
    minutes: float | None = None,
    baseline: str | None = None,
    margin: float = 0.02,
    level: float = 0.95,
    equal: str = "steps",
    retime: bool = False,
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

    `protocol="standard"` gives a size whose verdicts are checked against known results, and its corpus if
    you name none. It adds runs until each verdict is settled or `minutes` are spent on that variant, unless
    `seeds` fixes their number. `minutes` alone does that at any size. With neither, one seed tunes and five
    judge.

    `variants` is a list of names, or {label: settings}. The settings change their `variant`, which
    is the label if that names one and otherwise `baseline`. A variant's twin is added if it has one.
    The control is `baseline` if listed, and otherwise the first variant or its twin.
    `settings` apply to all. `lr` centres the tuning grid, or with `tune=False` is used as it is.
    A variant that was registered with an `lr` keeps it, or under a protocol is tuned from it.
    With `equal="time"`, `steps` is the control's, and the others get as many as take the same time.
    Their times are measured once and stored; `retime=True` measures them again.
    With `equal="parameters"`, `d_model` is the control's, and the others get the nearest in parameters.
    `grid={"window": [4, 16]}` tunes options or settings too, and every variant gets as many trials.
    `ladder={"d_model": [32, 64, 128]}` makes a study at each rung, and returns a `Ladder` of them.
    `score_length` judges in windows of that many tokens; training stays at `max_seq_len`, and so does the
    tuning of a fixed plan.
    """
    if not isinstance(equal, str) or equal not in FITTED:
        raise unknown("budget", equal, FITTED)
    if retime and equal != "time":
        raise ArchlabError("retime measures the steps of an equal-time study again, so it needs equal='time'")
    if grid is not None and not tune:
        raise ArchlabError("a grid is searched by tuning, so it cannot go with tune=False")
    if not isinstance(baseline, str | None):
        raise ArchlabError(f"baseline takes the label of a variant, not {brief(baseline)}")
    if score_length is not None:
        read_length(score_length)
    joined()  # before the audit looks for its GPU
    rule = Rule.read({"margin": margin, "level": level})
    specs = read_variants(variants)
    budget = _minutes(protocol, minutes, seeds, ladder)
    seed_list = [] if budget and seeds is None else read_seeds(5 if seeds is None else seeds)
    if budget and tune and 0 < len(seed_list) < LOOKS[0]:
        raise ArchlabError(
            f"under a protocol the same runs tune and judge, which takes at least {LOOKS[0]} seeds"
        )
    grid = None if grid is None else grids.read_values("grid", grid)
    ladder = None if ladder is None else grids.read_values("ladder", ladder)
    asked: dict[str, Any] = {"seeds": None if seeds is None else seed_list, "minutes": minutes}
    asked |= {"baseline": baseline, "margin": margin, "level": level, "equal": equal, "grid": grid}
    asked |= {"ladder": ladder, "score_length": score_length, "tune": tune, "audit": audit}
    for name, value in (settings | asked | {"variants": specs}).items():
        try:
            repr(value)  # as the study's script will
        except (RecursionError, ValueError):
            raise ArchlabError(f"{name}={brief(value)}: too large, or nested too deeply") from None
    settings = settings if protocol is None else {"protocol": protocol} | settings
    rungs = [{}] if ladder is None else read_rungs(ladder, [settings, *specs.values(), grid or {}])
    # Every rung is read before any is trained.
    plans = []
    for rung in rungs:
        entrants, control, twins = enter(specs, corpus, settings | rung, baseline, grid, equal, tune)
        searches = [tuning.Search(*entrant) for entrant in entrants]
        source = source_of(searches[0].job, isinstance(corpus, Corpus))
        script = Script().add(specs, source | _unusual(asked) | settings)
        how = seed_list, rule, equal, tune, audit, score_length
        plans.append(Plan(searches, control, twins, settings.get("protocol"), budget, *how, script))
    for search in (search for plan in plans for search in plan.searches if score_length is not None):
        check_length(score_length, search.job.settings, search.job.corpus)
        if score_length and cluster is None:
            try_scoring(search.job, score_length)
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    studies = [carry_out(plan, where, retime) for plan in plans]
    return (
        studies[0] if ladder is None else Ladder(dict(zip(map(tuning.in_words, rungs), studies, strict=True)))
    )


def _unusual(arguments: dict[str, Any]) -> dict[str, Any]:
    usual = inspect.signature(compare).parameters
    return {name: value for name, value in arguments.items() if value != usual[name].default}


def _minutes(protocol: Any, minutes: Any, seeds: Any, ladder: Any) -> float | None:
    """For each variant, in a study that adds runs as it goes. None for one with a fixed plan."""
    usual = None if protocol is None else find_protocol(protocol).minutes
    if minutes is None:
        return usual if ladder is None else None
    if seeds is not None or ladder is not None:
        fixing = "seeds" if ladder is None else "a ladder"
        raise ArchlabError(
            f"`minutes` lets the study choose how many runs to make, so it cannot go with {fixing}"
        )
    return _Budget.read({"minutes": minutes}).minutes


class _Budget(Options):
    minutes: float = Field(gt=0)


def carry_out(plan: Plan, where: dict[str, Any], retime: bool = False) -> Study:
    """Train whatever the store lacks of a plan, and save the study: as it starts, and again when it ends."""
    asked, fresh = (
        plan,
        [replace(search, job=revived(search.job), trials={}, caveats=[]) for search in plan.searches],
    )
    plan = replace(plan, searches=fresh)
    seeds, rule, length = plan.seeds, plan.rule, plan.length
    equal, tune, audit = plan.equal, plan.tune, plan.audit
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
    with sweeper(**where, audit=audit) as runner:
        jobs = dict(zip(jobs, runner.settle(list(jobs.values())), strict=True))
        for job in jobs.values():  # on a cluster, each worker does this before it trains
            if job.code and where["cluster"] is None:
                with within_memory(job.memory_needed, pick_device(job.settings.device)):
                    rehearse(job, runs_dir())
        for name, search in searches.items():
            search.job = jobs[name]
            unequal = budgets.unequal_parameters(jobs[name], jobs[control]) if equal == "parameters" else ()
            for caveat in (*caveats.before_training(search), *unequal):
                search.note(caveat)
        notes = _notes(plan)
        asked = replace(asked, notes=notes)
        shelf.begin(asked)
        ratios = {}
        if equal == "time":
            ratios = joined().from_first(partial(timing.time_ratios, jobs, control, retime))
            jobs = budgets.equal_time(jobs, control, ratios)
        for name, search in searches.items():
            search.job = jobs[name]
            if search in reports:  # with a run that the study most likely needs anyway
                first = TUNING_SEED if tune and not plan.minutes else [*seeds, 0][0]
                reports[search] = once_trained(
                    search.label, reports[search], search.job.but(seed=first), runner
                )
        if plan.protocol and (small := jobs[control].repeated_text):
            searches[control].note(small)
        make: Any = Study
        if plan.minutes:
            scored = runner.at_length(length)
            experiment = Experiment(plan.searches, plan.pairs, rule, plan.minutes, seeds, tune, scored)
            runs, tuned, winners = experiment.run(announce=where["progress"] and where["cluster"] is None)
            make = partial(AdaptiveStudy, _design=experiment.design)
        else:
            tuned, winners = _tuned(plan, jobs[control].settings.lr if tune else None, runner)
            runs = train_seeds(
                {label: s.job for label, s in winners.items()}, seeds, runner.at_length(length)
            )
    jobs = {label: search.job for label, search in winners.items()}
    for label, caveat in check_results_differ(jobs, runs):
        winners[label].note(caveat)
    audits = {label: reports[search] for label, search in winners.items() if search in reports}
    chosen = {label: search.point for label, search in winners.items()}
    found = (
        runs,
        tuned,
        audits,
        plan.baseline,
        jobs[plan.baseline].corpus.name,
        "valid",
        rule.margin,
        rule.level,
    )
    unusual = {"tuning": not tune, "budget": equal != "steps", "score_length": length}
    checked = record.of_study(plan.protocol, jobs[plan.baseline], [name for name, x in unusual.items() if x])
    timed = {s.label: ratios[name] for name, s in searches.items() if ratios and s is winners[s.label]}
    left_out = getattr(jobs[plan.baseline].corpus, "caveat", "")
    more = plan.twins, chosen, length, _notes(plan), plan.protocol, checked, timed, left_out, asked
    return shelf.saved(make(*found, jobs, where, *more))


def _notes(plan: Plan) -> dict[str, list[str]]:
    """Each variant's caveats so far."""
    notes = {label: [*its] for label, its in plan.notes.items()}
    for search in plan.searches:
        notes[search.label] = [*dict.fromkeys([*notes.get(search.label, ()), *search.caveats])]
    return notes


def _tuned(
    plan: Plan, centre: float | None, runner: Sweeper
) -> tuple[pd.DataFrame, Mapping[str, tuning.Search]]:
    """Each variant's best search, at its best rate on the tuning seed. With no `centre`, nothing is tuned."""
    if centre is None:
        return tuning.untuned(), {search.label: search for search in plan.searches}
    tuned, winners = tuning.carry_out(plan.searches, centre, runner)
    for search in winners.values():
        search.job = search.job.but(lr=search.rate(centre, search.best))
    return tuned, winners
