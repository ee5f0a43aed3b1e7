"""Listing the saved studies, reopening one, and adding to one."""

import ast
import copy
import inspect
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from archlab.diagnostics.audit import Report
from archlab.errors import ArchlabError, brief, unknown, warn
from archlab.files import runs_dir, user_path
from archlab.model.code import capture
from archlab.runs.store import RunFolder
from archlab.studies import shelf, tuning
from archlab.studies.adaptive import AdaptiveStudy
from archlab.studies.compare import carry_out, compare
from archlab.studies.entrants import Entrant, Specs, enter, read_variants
from archlab.studies.plan import Plan, read_job, revived
from archlab.studies.seeds import read_seeds
from archlab.studies.sequential import Design
from archlab.studies.study import Study
from archlab.studies.timing import Ratio
from archlab.variant.protocols import find_protocol

_HERE = {"workers": None, "cluster": None, "progress": True}
_LISTED = [
    "id",
    "created",
    "status",
    "variants",
    "control",
    "corpus",
    "protocol",
    "runs",
    "verdicts",
    "caveats",
]


def _find(name: Any) -> Path:
    matches = [x for x in shelf.folder().glob("*.json") if isinstance(name, str) and x.stem.startswith(name)]
    if len(matches) > 1:
        raise ArchlabError(f"{len(matches)} studies have ids that start with {name!r}; give more of the id")
    if matches:
        return matches[0]
    if os.path.isfile(user_path(name)):
        return user_path(name)
    raise ArchlabError(f"no study {brief(str(name))} in {shelf.folder()}; `archlab studies` lists them")


def _table(columns: dict[str, list[Any]]) -> pd.DataFrame:
    return pd.DataFrame({name: [math.nan if x is None else x for x in its] for name, its in columns.items()})


def _rebuilt(record: dict[str, Any], plan: Plan, where: dict[str, Any]) -> Study:
    found = dict(record["result"])
    del found["verdicts"]
    design, notes, ratios, jobs = (found.pop(name) for name in ("design", "notes", "ratios", "jobs"))
    found |= {name: _table(found[name]) for name in ("runs", "tuning")}
    found["audits"] = {label: Report(_table(checks)) for label, checks in found["audits"].items()}
    found |= {
        "_jobs": {label: read_job(job) for label, job in jobs.items()},
        "_where": where,
        "_notes": notes,
    }
    found |= {"_ratios": {label: Ratio(*x) for label, x in ratios.items()}, "_measured": record["measured"]}
    found |= {"plan": plan, "id": record["id"]}
    study = AdaptiveStudy(**found, _design=Design(plan.rule, *design)) if design else Study(**found)
    assert len(study.table)  # so that a damaged record is found now
    return study


def _opened(record: dict[str, Any], path: Path, where: dict[str, Any]) -> tuple[Plan, Study | None]:
    """A study that was stopped has only its plan."""
    try:
        plan = Plan.read(record["plan"])
        assert plan.searches
        return plan, None if record["result"] is None else _rebuilt(record, plan, where)
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, AssertionError):
        raise shelf.damaged(path) from None


def _where(usual: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Takes its own keys out of `given`."""
    moved = {"workers": None, "cluster": None} if given.keys() & {"workers", "cluster"} else {}
    return usual | moved | {name: given.pop(name) for name in _HERE if name in given}


def load_study(
    study_id: str | os.PathLike[str], *, resume: bool = False, layer: Any = (), **where: Any
) -> Study:
    """Open a study by its id, the start of its id, or its file. That needs neither its code nor its corpus.

    `resume=True` finishes one that was stopped, and trains again any run that was deleted or damaged.
    Training more runs of your own part needs that part: register it, or pass it as `layer`.
    `where` is `workers`, `cluster` or `progress`, for any further runs.
    """
    place, path = _where(_HERE, where), _find(study_id)
    if where:
        raise unknown("argument", min(where), _HERE)
    record = shelf.read(path)
    capture(*(layer if isinstance(layer, list | tuple) else [layer]))
    plan, study = _opened(record, path, place)
    if study is None and not resume:
        raise ArchlabError(f"study {record['id']} was stopped; pass resume=True (--resume) to finish it")
    if study is None:
        return carry_out(plan, place)
    if resume and lost_runs(study):
        # All are asked for, so that runs from before a change of torch or archlab never meet later ones.
        return shelf.saved(replace(study, runs=study.train(study._trials())))
    return study


def lost_runs(study: Study) -> list[str]:
    """The ids of those that the store no longer holds whole."""
    return [run_id for run_id in study.runs.run_id if not RunFolder(runs_dir() / run_id).is_sound()]


def reopened(record: dict[str, Any]) -> tuple[Plan, Study | None]:
    """One of `shelf.records()`. Its caveats are worked out as it opens, so the file alone lacks them."""
    return _opened(record, shelf.folder() / f"{record['id']}.json", _HERE)


def _listed(record: dict[str, Any]) -> list[Any]:
    plan, study = reopened(record)
    control = (study or plan).baseline
    labels = [x for x in dict.fromkeys(search.label for search in plan.searches) if x != control]
    status = "unfinished" if study is None else "confirmed" if study.split == "test" else "explored"
    row = [record["id"], record["created"][:16].replace("T", " "), status, ", ".join(labels)]
    row += [control, plan.searches[0].job.corpus.name, plan.protocol or ""]
    if study is None:
        return [*row, 0, "", ""]
    verdicts = study.table.verdict[study.table.verdict != "control"]
    return [*row, len(study.runs), ", ".join(verdicts), " ".join(study.caveats)]


def list_studies() -> pd.DataFrame:
    """One row for each saved study, oldest first. `load_study` takes its id."""
    rows = []
    for record in shelf.records():
        try:
            rows.append(_listed(record))
        except ArchlabError as error:
            warn(f"study {record['id']} is not listed: {error}")
    return pd.DataFrame(rows, columns=_LISTED)


def _shared_settings(plan: Plan, given: dict[str, Any]) -> dict[str, Any]:
    """What the study gave to every variant, and its corpus and grid."""
    found = {}
    for name, text in plan.script.arguments.items():
        if name in ("protocol", "corpus", "grid") or name not in inspect.signature(compare).parameters:
            try:
                found[name] = given.pop(name) if name in given else ast.literal_eval(text)
            except ValueError:
                raise ArchlabError(f"this study gave every variant {name}={text}; pass that again") from None
    if given:
        raise ArchlabError(f"a study's settings stay as they were, so extend takes no {min(given)}")
    return found


def _with_variants(plan: Plan, specs: Specs, given: dict[str, Any]) -> Plan:
    if "ladder" in plan.script.arguments:
        raise ArchlabError("this is one rung of a ladder; ask for the longer ladder, which reuses its runs")
    shared = _shared_settings(plan, given)
    corpus, grid = shared.pop("corpus", None), shared.pop("grid", None) or {}
    if plan.searches[0].job.settings.task == "language" and corpus == plan.searches[0].job.corpus.origin:
        corpus = revived(plan.searches[0].job).corpus  # the very tokens, even if the file has moved
    earlier = [Entrant(search.label, search.point, search.job) for search in plan.searches]
    entrants, _, twins = enter(specs, corpus, shared, plan.baseline, grid, plan.equal, plan.tune, earlier)
    searches = [tuning.Search(*entrant) for entrant in entrants]
    script = copy.deepcopy(plan.script).add(specs, {"baseline": plan.baseline})
    return replace(plan, searches=searches, twins=plan.twins | twins, script=script)


def _with_seeds(plan: Plan, seeds: Any, study: Study) -> Plan:
    if plan.minutes and not plan.protocol:
        raise ArchlabError("this study chose its own number of runs; ask for it again with more `minutes`")
    chosen, most = read_seeds(seeds), study.runs.variant.value_counts().max() if plan.minutes else 0
    if len(chosen) < (fewest := max(len(plan.seeds), most)):
        raise ArchlabError(f"seeds={seeds!r} is the number in all, and this study has {fewest} already")
    if isinstance(seeds, int):
        chosen = [*dict.fromkeys([*plan.seeds, *chosen])][:seeds]
    script = copy.deepcopy(plan.script).add({}, {"seeds": chosen})
    script.arguments.pop("minutes", None)
    minutes = plan.minutes and find_protocol(plan.protocol).minutes
    late = "seeds were added after its first verdict was seen, which its interval does not allow for"
    judged = [label for label in study.settings if label != plan.baseline and chosen != plan.seeds]
    notes = {label: [*dict.fromkeys([*plan.notes.get(label, ()), late])] for label in judged}
    return replace(plan, seeds=chosen, minutes=minutes, script=script, notes=plan.notes | notes)


def extended(study: Study, variants: Any, seeds: Any, given: dict[str, Any]) -> Study:
    assert study.plan is not None
    plan, where = study.plan, _where(study._where, given)
    if specs := read_variants(variants):
        plan = _with_variants(plan, specs, given)
    elif given:
        raise unknown("argument", min(given), _HERE)
    if seeds is not None:
        plan = _with_seeds(plan, seeds, study)
    larger = carry_out(plan, where).against(study.baseline)
    return (
        larger.at_length(study.score_length)
        if study.score_length and study.score_length != plan.length
        else larger
    )
