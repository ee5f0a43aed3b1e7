"""`compare`. Its arguments become a `Request`, the engine carries that out, and a `Study` is the result."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError, brief, unknown
from archlab.options import Options
from archlab.runs.job import CorpusLike
from archlab.runs.rehearsal import try_scoring
from archlab.runs.run import check_length, read_length
from archlab.studies import grids
from archlab.studies.entrants import enter, read_variants
from archlab.studies.estimate import expected_time
from archlab.studies.executors import Local
from archlab.studies.fairness import FITTED
from archlab.studies.ladder import Ladder, read_rungs
from archlab.studies.request import ARGUMENTS, USUAL_SEEDS, Request, read_seeds, source_of
from archlab.studies.script import Script
from archlab.studies.statistics import Criteria
from archlab.studies.study import Study
from archlab.studies.wording import in_words
from archlab.training import hardware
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

    With `seeds`, a search finds each variant's rate, and the verdict rests on those seeds, paired.
    `protocol="standard"` gives a size whose verdicts are checked against known results, and its corpus if
    you name none. Unless you give `seeds`, it adds runs until each verdict is settled or `minutes` are spent
    on that variant; its first runs are made whatever they cost. `minutes` alone does that at any size. With
    none of the three, there are five seeds. A protocol also sets `init_std` and `embed_previous`.

    `variants` is a list of names, or {label: settings}. The settings change their `variant`, which
    is the label if that names one and otherwise `baseline`. A variant's twin is added if it has one.
    `baseline` is the label of the control: by default the variant so named, or else the first or its twin.
    `settings` apply to all. A variant's search starts at its own `lr`, which `tune=False` keeps.
    With `equal="time"`, `steps` is the control's, and the others get as many as take the same time.
    Their times are measured once and stored; `retime=True` measures them again.
    With `equal="parameters"`, `d_model` is the control's, and the others get the nearest in parameters.
    `grid={"window": [4, 16]}` tunes options or settings too, and every variant gets as many trials.
    `ladder={"d_model": [32, 64, 128]}` makes a study at each rung, and returns a `Ladder` of them.
    `score_length` tunes and judges in windows of that many tokens, while training stays at `max_seq_len`.
    """
    if retime and equal != "time":
        raise ArchlabError("retime measures the steps of an equal-time study again, so it needs equal='time'")
    joined()  # before the audit looks for its GPU
    arguments: dict[str, Any] = {
        "seeds": seeds,
        "minutes": minutes,
        "baseline": baseline,
        "margin": margin,
        "level": level,
    }
    arguments |= {"equal": equal, "grid": grid, "ladder": ladder, "score_length": score_length}
    arguments |= {"tune": tune, "audit": audit}
    requests = _read(variants, corpus, protocol, arguments, settings)  # every rung, before any is trained
    if score_length and cluster is None:
        for entrant in (entrant for request in requests.values() for entrant in request.entrants):
            try_scoring(entrant.job, score_length)
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    studies = {rung: Study.carry_out(request, where, retime) for rung, request in requests.items()}
    return studies[""] if ladder is None else Ladder(studies)


_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(compare).parameters.items()}


def time_to_compare(variants: Sequence[str], given: Mapping[str, Any], gain: bool = False) -> str:
    """How long `compare(variants, **given)` should take. The embedded text stands in for its corpus."""
    if set(variants) <= {"baseline"}:
        raise ArchlabError("choose a variant to compare with baseline")
    arguments = {name: given.get(name, _DEFAULTS[name]) for name in ARGUMENTS}
    settings = {name: x for name, x in given.items() if name not in _DEFAULTS}
    request, *_ = _read(variants, "embedded", given.get("protocol"), arguments, settings).values()
    machine = hardware.describe_machine(request.entrants[0].job.settings.device)
    entrants = [entrant._replace(job=entrant.job.settled([machine])) for entrant in request.entrants]
    workers = Local(given.get("workers")).at_once(entrants[0].job)
    return expected_time(replace(request, entrants=entrants), workers, gain)


def _read(
    variants: Any, corpus: CorpusLike | None, protocol: str | None, arguments: Any, settings: dict[str, Any]
) -> dict[str, Request]:
    """The request at each rung of the ladder. With no ladder there is one, under the name ""."""
    specs, asked = read_variants(variants), _checked(arguments)
    seeds, minutes = _seeds_or_minutes(asked, protocol)
    criteria = Criteria.read({"margin": asked["margin"], "level": asked["level"]})
    for name, value in (settings | asked | {"variants": specs}).items():
        try:
            repr(value)  # as the study's script will
        except (RecursionError, ValueError):
            raise ArchlabError(f"{name}={brief(value)}: too large, or nested too deeply") from None
    settings = settings if protocol is None else {"protocol": protocol} | settings
    grid, ladder, length = asked["grid"], asked["ladder"], asked["score_length"]
    unusual = {name: value for name, value in asked.items() if value != _DEFAULTS[name]}
    requests = {}
    for rung in [{}] if ladder is None else read_rungs(ladder, [settings, *specs.values(), grid or {}]):
        entrants, baseline, twins = enter(
            specs, corpus, settings | rung, asked["baseline"], grid, asked["equal"], asked["tune"]
        )
        for entrant in entrants if length else ():
            check_length(length, entrant.job.settings, entrant.job.corpus)
        source = source_of(entrants[0].job, isinstance(corpus, Corpus))
        requests[in_words(rung)] = Request(
            entrants=entrants,
            baseline=baseline,
            twins=twins,
            seeds=seeds,
            minutes=minutes,
            protocol=protocol,
            margin=criteria.margin,
            level=criteria.level,
            equal=asked["equal"],
            tune=asked["tune"],
            audit=asked["audit"],
            score_length=length,
            script=Script().add(specs, source | unusual | settings),
        )
    return requests


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    """With the seeds, the grid and the ladder as lists."""
    asked = dict(arguments)
    if not isinstance(asked["equal"], str) or asked["equal"] not in FITTED:
        raise unknown("budget", asked["equal"], FITTED)
    if asked["grid"] is not None and not asked["tune"]:
        raise ArchlabError("a grid is searched by tuning, so it cannot go with tune=False")
    if not isinstance(asked["baseline"], str | None):
        raise ArchlabError(f"baseline takes the label of a variant, not {brief(asked['baseline'])}")
    if asked["score_length"] is not None:
        read_length(asked["score_length"])
    if asked["seeds"] is not None:
        asked["seeds"] = read_seeds(asked["seeds"])
    for name in ("grid", "ladder"):
        if asked[name] is not None:
            asked[name] = grids.read_values(name, asked[name])
    return asked


class _Budget(Options):
    minutes: float = Field(gt=0)


def _seeds_or_minutes(asked: dict[str, Any], protocol: str | None) -> tuple[list[int], float | None]:
    usual = None if protocol is None else find_protocol(protocol).minutes
    # A ladder's trend follows each seed from rung to rung, so it needs seeds that all share.
    fixed_by = "a ladder" if asked["ladder"] else "seeds" if asked["seeds"] else None
    if asked["minutes"] is None:
        return ([], usual) if usual and not fixed_by else (asked["seeds"] or read_seeds(USUAL_SEEDS), None)
    if fixed_by:
        raise ArchlabError(
            f"`minutes` lets the study choose how many runs to make, so it cannot go with {fixed_by}"
        )
    return [], _Budget.read({"minutes": asked["minutes"]}).minutes
