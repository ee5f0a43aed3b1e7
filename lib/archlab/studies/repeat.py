"""Training a study's very runs again, and checking that they give what they gave before.

No rate is searched for and no time is measured, so only the code and the machine can make a difference.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from archlab.data import catalogue, objects
from archlab.data.config import DataConfig
from archlab.errors import ArchlabError, warn
from archlab.files import runs_dir
from archlab.progress import say
from archlab.runs import migrate
from archlab.runs.job import Job
from archlab.studies import saved
from archlab.studies.audits import audited
from archlab.studies.compare import read_requests
from archlab.studies.exported import load_study
from archlab.studies.ladder import Ladder
from archlab.studies.request import ARGUMENTS, Request
from archlab.studies.study import Study, placed
from archlab.studies.sweeps import sweeper
from archlab.variant.protocols import USUAL_PROTOCOL

_ROUNDING = 1e-4  # nats
# These come from the call, since they belong to this machine or to the code. The rest are the study's.
_LOCAL = {"device", "precision", "log_to", "parts", *DataConfig.model_fields}


def repeat(export: str | os.PathLike[str], variants: Any, **arguments: Any) -> Any:
    """Train the runs of an export again, and refuse a result that differs. Its `repeat.py` calls this.

    `variants` and `arguments` are those of `compare`. They bring the code and say where the corpus is,
    while the rates, the seeds and every other setting are the study's. Returns the new study or ladder.
    """
    if isinstance(found := load_study(export), Ladder):
        again = _repeated([*found.studies.values()], variants, arguments)
        return Ladder(dict(zip(found.studies, again, strict=True)))
    return _repeated([found], variants, arguments)[0]


def _repeated(studies: Sequence[Study], variants: Any, arguments: Mapping[str, Any]) -> list[Study]:
    """Every rung's corpus is checked before any run is trained."""
    rest = dict(arguments)
    where = placed(studies[0].where, {name: rest.pop(name) for name in studies[0].where if name in rest})
    corpus, protocol = _corpus(rest.pop("corpus", None), studies[0]), rest.pop("protocol", USUAL_PROTOCOL)
    settings = {name: x for name, x in rest.items() if name not in ARGUMENTS}
    requests = read_requests(variants, corpus, protocol, rest, settings).values()
    rungs = [
        min(requests, key=lambda x: len(_differing(x.control, study.request.control))) for study in studies
    ]
    rungs = [*map(_relabelled, studies, rungs)]
    jobs = [_pinned(study, request) for study, request in zip(studies, rungs, strict=True)]
    return [_trained(*each, where) for each in zip(studies, rungs, jobs, strict=True)]


def _corpus(corpus: Any, study: Study) -> Any:
    """A copy in the export's folder, or in that of its ladder, comes before the file where it was."""
    origin = study.request.control.corpus.origin
    if not isinstance(corpus, str) or corpus != origin or corpus in catalogue.names():
        return corpus
    name = origin.replace("\\", "/").rpartition("/")[2]
    beside = [folder / name for folder in (study.folder, study.folder.parent)] if study.folder else []
    for path in (*beside[: 1 + ("rung" in study.measured)], objects.in_this_store(Path(origin))):
        if os.path.exists(path):
            return path
    raise ArchlabError(
        f"this study read {origin}, which is not on this machine; put {name} beside repeat.py, "
        "or give its path as corpus= there"
    )


def _differing(one: Job, other: Job) -> list[str]:
    ours, theirs = (job.settings.model_dump(exclude=_LOCAL) for job in (one, other))
    return [name for name in ours if ours[name] != theirs[name]]


def _relabelled(study: Study, request: Request) -> Request:
    """A twin is named after its variant, and a script may have had to register that under another name."""
    pairs = ((request.twins.get(label), twin) for label, twin in study.twins.items())
    labels = {now: before for now, before in pairs if before not in request.labels}
    entrants = [x._replace(label=labels.get(x.label, x.label)) for x in request.entrants]
    return replace(request, entrants=[x for x in entrants if x.label in study.result.jobs])


def _pinned(study: Study, request: Request) -> dict[str, Job]:
    """By label, the study's jobs with the request's code and corpus."""
    jobs = {}
    for label, before in study.result.jobs.items():
        chosen = study.result.chosen.get(label, {})
        now, asked = (
            next(
                (
                    x.job
                    for x in its.entrants
                    if x.label == label and saved.plain(x.point) == saved.plain(chosen)
                ),
                None,
            )
            for its in (request, study.request)
        )
        if now is None or asked is None:
            raise ArchlabError(f"this study has the variant {label}, and the call that repeats it does not")
        data = migrate.as_scored(now.corpus, before.corpus.hash)
        if data.hash != before.corpus.hash and before.settings.task != "own":  # whose hash is of its code
            raise ArchlabError(
                f"{data.name} is not the text that this study was trained on, or is tokenized otherwise "
                f"(its hash is {data.hash[:12]}, not {before.corpus.hash[:12]}); put the original back"
            )
        if ignored := _differing(now, asked):
            warn(f"{label} is repeated with the study's own {' and '.join(ignored)}, not the call's")
        if now.settings.parts != before.settings.parts:
            warn(f"the parts of {label} differ from the study's in code, options or Python's version")
        settings = before.settings.model_dump(exclude=_LOCAL)
        if (before.settings.precision, now.settings.precision) == ("fp32", "auto"):  # any machine has that
            settings["precision"] = "fp32"
        jobs[label] = replace(now, corpus=data).but(**settings)
    return jobs


def _trained(before: Study, request: Request, jobs: dict[str, Job], where: dict[str, Any]) -> Study:
    audit = before.request.audit
    for label, job in jobs.items():
        if audit and job.settings.encoder != "bilstm":
            audited(label, job)
    with sweeper(**where, split=before.split, audit=audit) as runner:
        jobs = dict(zip(jobs, runner.settle([*jobs.values()]), strict=True))
        rows = before.runs[["variant", "seed", "lr"]].itertuples(index=False, name=None)
        each = [jobs[label].but(seed=seed, lr=lr) for label, seed, lr in rows]
        stored = sum(job.stored(runs_dir()) is not None for job in each)
        runs = runner.at_length(before.score_length).table(each, [*before.runs.variant])
    after = replace(
        before._with(runs=runs, jobs=jobs),
        request=replace(before.request, entrants=request.entrants, script=request.script),
        where=where,
        measured={name: x for name, x in before.measured.items() if name not in ("curves", "trained with")},
        folder=None,
    )
    if faults := [*_faults(before, after)]:
        raise ArchlabError(f"the study does not repeat: {'; '.join(faults)}")
    gaps = (runs.score - before.runs.score).abs().dropna()
    if (gap := max(gaps, default=0.0)) > _ROUNDING:
        warn(
            f"the verdicts repeat, but a run's loss differs from the study's by up to {gap:.2g} nats, "
            "as it may on another kind of device, or with another torch or other code"
        )
    elif where["progress"]:
        reused = f" The run store held {stored} of them already, and those were not trained again."
        say(f"The study repeats: all {len(runs)} runs are within {_ROUNDING:g} nats." + reused * bool(stored))
    return after if not before.id or saved.holds(after.request, after.result) else after._saved()


def _faults(before: Study, after: Study) -> Iterator[str]:
    """On another kind of machine, a loss may move by the margin, or by as much as it varies between seeds."""
    gaps = (after.runs.score - before.runs.score).abs().groupby(before.runs.variant).max()
    same_machine = gaps[before.baseline] <= _ROUNDING
    for old, new in zip(*(x.table.to_dict("records") for x in (before, after)), strict=True):
        label, allowed = old["variant"], max(_ROUNDING, before.margin, old["sd"])
        if same_machine and after.jobs[label].settings.parts != before.result.jobs[label].settings.parts:
            allowed = _ROUNDING  # since only its code can have moved it
        if new["diverged"] != old["diverged"]:
            yield f"{new['diverged']} runs of {label} diverged, and {old['diverged']} did before"
        elif not math.isnan(old["mean"]) and not abs(new["mean"] - old["mean"]) <= allowed:
            yield f"the loss of {label} is {new['mean']:.4f}, and was {old['mean']:.4f}"
        for column, against in (("verdict", ""), ("twin_verdict", " against its twin")):
            if isinstance(old.get(column), str) and new[column] != old[column]:
                yield f"the verdict on {label}{against} is {new[column]}, and was {old[column]}"
