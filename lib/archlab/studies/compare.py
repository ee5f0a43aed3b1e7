"""`compare`. Its arguments become a `Request`, the engine carries that out, and a `Study` is the result."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from archlab.data import catalogue
from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError, brief, unknown
from archlab.options import Options
from archlab.runs.job import CorpusLike, Job
from archlab.runs.rehearsal import try_scoring
from archlab.runs.run import check_length, read_length
from archlab.studies import grids
from archlab.studies.entrants import enter, read_variants
from archlab.studies.estimate import expected_time
from archlab.studies.executors import Local
from archlab.studies.fairness import FITTED
from archlab.studies.gain import other_lengths
from archlab.studies.ladder import Ladder, read_rungs
from archlab.studies.record import belief_for
from archlab.studies.request import ARGUMENTS, UNITS, USUAL_SEEDS, Request, read_seeds, source_of
from archlab.studies.rule import LOOKS
from archlab.studies.script import Script
from archlab.studies.statistics import Criteria
from archlab.studies.study import Study
from archlab.studies.wording import in_words
from archlab.training import hardware
from archlab.training.ranks import joined
from archlab.variant.protocols import USUAL_PROTOCOL, find_protocol


def compare(
    variants: Sequence[str] | Mapping[str, Mapping[str, Any]],
    corpus: CorpusLike | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    protocol: str | None = USUAL_PROTOCOL,
    runs: int | None = None,
    flops: float | None = None,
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

    A `protocol` gives a size whose verdicts are checked against known results, and its corpus if you name
    none. It also sets `init_std` and `embed_previous`. `protocol=None` gives the plain defaults.
    Runs are added until each verdict is settled or that variant's budget is spent. The budget is in `runs`,
    `flops` or `minutes`, and is by default the protocol's. The first runs are made whatever they cost.
    With `seeds`, a search first finds each variant's rate, and the verdict rests on those seeds, paired.
    With no budget, and either no protocol or a `task` that is not text, there are five.

    `variants` is a list of names, or {label: settings}. The settings change their `variant`, which
    is the label if that names one and otherwise `baseline`. A variant's twin is added if it has one.
    `baseline` is the label of the control: by default the variant so named, or else the first or its twin.
    `settings` apply to all. A variant's search starts at its own `lr`, which `tune=False` keeps.
    With `equal="time"`, `steps` is the control's, and the others get as many as take the same time.
    Their times are measured once and stored; `retime=True` measures them again.
    `equal="flops"` does the same by the FLOPs of a training step, the optimizer's included.
    With `equal="parameters"`, `d_model` is the control's, and the others get the nearest in parameters.
    `grid={"window": [4, 16]}` tunes options or settings too, and every variant gets as many trials.
    `ladder={"d_model": [32, 64, 128]}` makes a study at each rung, and returns a `Ladder` of them.
    `score_length` tunes and judges in windows of that many tokens, while training stays at `max_seq_len`.

    A grid has up to 256 points. A variant with fewer trials than another gets the rest as rates ever closer
    to its best one. With `seeds`, the search has a seed of its own and goes up to 8 doublings from `lr`, or
    24 for a model or an optimizer of your own.
    A name that is both an option and a setting is the option where a part takes it. A setting for all goes
    to the variants on which it acts, and is refused only if it acts on none. Two variants that come to the
    same thing are refused, but the same request under two labels measures the noise.
    A corpus that is too small for a protocol gets fewer steps, but at least 50.
    In the table, `twin_difference` and `twin_verdict` are against a twin that is not the control, and
    `scale_low` and `scale_high` are the range at scale.
    """
    if retime and equal != "time":
        raise ArchlabError("retime measures the steps of an equal-time study again, so it needs equal='time'")
    joined()  # before the audit looks for its GPU
    arguments: dict[str, Any] = {"seeds": seeds, "runs": runs, "flops": flops, "minutes": minutes}
    arguments |= {"baseline": baseline, "margin": margin, "level": level}
    arguments |= {"equal": equal, "grid": grid, "ladder": ladder, "score_length": score_length}
    arguments |= {"tune": tune, "audit": audit}
    requests = read_requests(variants, corpus, protocol, arguments, settings)
    _try_scoring(requests.values(), cluster)  # at every rung, before any is trained
    where = {"workers": workers, "cluster": cluster, "progress": progress}
    studies = {rung: Study.carry_out(request, where, retime) for rung, request in requests.items()}
    return studies[""] if ladder is None else Ladder(studies)


_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(compare).parameters.items()}


def _try_scoring(requests: Iterable[Request], cluster: Any) -> None:
    for request in requests:
        if request.score_length and cluster is None:
            for entrant in request.entrants:
                try_scoring(entrant.job, request.score_length)


def planned(variants: Sequence[str], given: Mapping[str, Any]) -> Request:
    """The one study that `compare(variants, **given)` would carry out, for the panel's own process."""
    if set(variants) <= {"baseline"}:
        raise ArchlabError("choose a variant to compare with baseline")
    if several := [name for name in ("ladder", "retime") if given.get(name)]:
        raise ArchlabError(f"for {several[0]}, call compare")
    settings = {name: x for name, x in given.items() if name not in _DEFAULTS}
    protocol = given.get("protocol", USUAL_PROTOCOL)
    (request,) = read_requests(variants, given.get("corpus"), protocol, given, settings).values()
    _try_scoring([request], given.get("cluster"))
    if fault := next((x.job.code.fault for x in request.entrants if x.job.code and x.job.code.fault), None):
        raise ArchlabError(f"{fault}, so train it with compare(..., workers=1)")
    return request


def time_to_compare(variants: Sequence[str], given: Mapping[str, Any], gain: bool = False) -> str:
    """How long that study should take. The embedded text stands in for one that is slow to open."""
    protocol = given.get("protocol", USUAL_PROTOCOL)
    corpus = str(given.get("corpus") or (protocol and find_protocol(protocol).corpus))
    if stands_in := catalogue.is_slow_to_open(corpus):
        steps = {"steps": find_protocol(protocol).settings["steps"]} if protocol else {}  # or it is shortened
        given = steps | {**given, "corpus": "embedded"}
    request = planned(variants, given)
    if gain:
        other_lengths(request.control, [])  # which refuses too short a run
    belief = belief_for(protocol, request.control, corpus, request.score_length)
    machine = hardware.describe_machine(request.entrants[0].job.settings.device)
    entrants = [entrant._replace(job=entrant.job.settled([machine])) for entrant in request.entrants]
    workers = Local(given.get("workers")).at_once(entrants[0].job)
    return expected_time(replace(request, entrants=entrants, belief=belief), workers, gain, stands_in)


def read_requests(
    variants: Any, corpus: CorpusLike | None, protocol: str | None, arguments: Any, settings: dict[str, Any]
) -> dict[str, Request]:
    """The request at each rung of the ladder. With no ladder there is one, under the name ""."""
    specs, asked = read_variants(variants), _checked({x: arguments.get(x, _DEFAULTS[x]) for x in ARGUMENTS})
    budget = _read_budget(asked)
    criteria = Criteria.read({"margin": asked["margin"], "level": asked["level"]})
    for name, value in (settings | asked | {"variants": specs}).items():
        try:
            repr(value)  # as the study's script will
        except (RecursionError, ValueError):
            raise ArchlabError(f"{name}={brief(value)}: too large, or nested too deeply") from None
    settings = {"protocol": protocol} | settings
    grid, ladder, length = asked["grid"], asked["ladder"], asked["score_length"]
    unusual = {name: value for name, value in asked.items() if value != _DEFAULTS[name]}
    requests = {}
    for rung in [{}] if ladder is None else read_rungs(ladder, [settings, *specs.values(), grid or {}]):
        entrants, baseline, twins = enter(
            specs, corpus, settings | rung, asked["baseline"], grid, asked["equal"], asked["tune"]
        )
        for entrant in entrants if length else ():
            check_length(length, entrant.job.settings, entrant.job.corpus)
        control = next(entrant.job for entrant in entrants if entrant.label == baseline)
        seeds, its_budget = _seeds_or_budget(asked, budget, protocol, control)
        source = source_of(entrants[0].job, isinstance(corpus, Corpus))
        requests[in_words(rung)] = Request(
            entrants=entrants,
            baseline=baseline,
            twins=twins,
            seeds=seeds,
            budget=its_budget,
            protocol=protocol,
            margin=criteria.margin,
            level=criteria.level,
            equal=asked["equal"],
            tune=asked["tune"],
            audit=asked["audit"],
            score_length=length,
            script=Script().add(specs, source | unusual | settings),
            belief=belief_for(protocol, control, control.corpus.origin, length),
            runs=int(its_budget.get("runs", 0)),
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
    runs: int | None = Field(ge=1, le=LOOKS[-1])
    flops: float | None = Field(gt=0)
    minutes: float | None = Field(gt=0)


def _read_budget(asked: dict[str, Any]) -> dict[str, float]:
    budget = {unit: float(x) for unit, x in _Budget.read({unit: asked[unit] for unit in UNITS}) if x}
    if len(budget) > 1:
        raise ArchlabError(f"a budget has one unit, so give {' or '.join(budget)}, not both")
    if budget and (fixed_by := "a ladder" if asked["ladder"] else "seeds" if asked["seeds"] else None):
        raise ArchlabError(
            f"`{min(budget)}` lets the study choose how many runs to make, so it cannot go with {fixed_by}"
        )
    return budget


def _seeds_or_budget(
    asked: dict[str, Any], budget: dict[str, float], protocol: str | None, control: Job
) -> tuple[list[int], dict[str, float]]:
    # A ladder's trend follows each seed from rung to rung. And a task such as recall is either learned or
    # not, by the luck of the seed, which a search that changes seeds would take for an effect of the rate.
    if protocol and not (budget or asked["seeds"] or asked["ladder"]) and control.settings.task == "language":
        budget = {"runs": float(find_protocol(protocol).runs)}
    return ([], budget) if budget else (asked["seeds"] or read_seeds(USUAL_SEEDS), {})
