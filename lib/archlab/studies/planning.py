"""From the variants that were asked for to the searches that a study will make. Nothing is trained here."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F

from archlab.errors import ArchlabError, unknown
from archlab.runs.train import CorpusLike, Job
from archlab.studies import budgets, grids, lineup, tuning
from archlab.studies.distinct import check_requests_differ
from archlab.studies.sweeps import read_jobs
from archlab.studies.twins import with_twins
from archlab.variant import registry

FITTED = {"steps": None, "time": "steps", "parameters": "d_model"}  # the setting that each budget chooses


def line_up(
    specs: lineup.Specs,
    corpus: CorpusLike | None,
    settings: Mapping[str, Any],
    baseline: str | None,
    grid: Any,
    equal: str,
    tune: bool,
    minutes: float | None,
    adding: bool = False,
) -> tuple[list[tuning.Search], str, dict[str, str]]:
    """A search for each variant at each point of the grid, the control's label, and each variant's twin.

    When `adding` to a study, its settings may be for variants that are not among these.
    """
    first = next(iter(specs), "")
    gridded = grid if isinstance(grid, Mapping) else {}
    lineup.refuse_overridden(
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
    if not adding:
        lineup.refuse_idle_in_all(placed, settings, settings)
    jobs = read_jobs(placed, corpus, settings)
    if equal == "time" and any(job.settings.own("loss") for job in jobs):
        placed = [
            spec | {"loss": F.cross_entropy} if budgets.fuses_its_loss(job) else spec
            for spec, job in zip(placed, jobs, strict=True)
        ]
        jobs = read_jobs(placed, corpus, settings)
    check_one_measure([label for label, _ in points], jobs)
    control = next(job for (label, _), job in zip(points, jobs, strict=True) if label == baseline)
    for (label, _), spec, job in zip(points, placed, jobs, strict=True):
        if tune and "lr" in spec and not minutes:
            raise ArchlabError(f"{label} sets its own lr, which tuning would replace; pass tune=False")
        if (fitted := FITTED[equal]) and label != baseline:
            if fitted in spec:
                raise ArchlabError(f"{label} sets its own {fitted}, which equal={equal!r} would replace")
            usual = getattr(control.settings, fitted)
            if registry.recipe(job.variant).changes.get(fitted, usual) != usual:
                raise ArchlabError(
                    f"{label} was registered with its own {fitted}, which equal={equal!r} would replace; "
                    "register it without, or use equal='steps'"
                )
    searches = [tuning.Search(*point, job) for point, job in zip(points, jobs, strict=True)]
    for search in searches:
        rate = registry.registered_rate(search.job.variant)
        if tune and rate and not minutes and not search.job.variant.endswith(registry.TWIN):
            search.job, search.fixed = search.job.but(lr=rate), True
        search.wide = not rate and "lr" in registry.recipe(search.job.variant).changes
    check_requests_differ(searches, specs, settings, {baseline, *twins.values()}, tune)
    return searches, baseline, twins


def _measure(job: Job) -> dict[str, Any]:
    """All that decides what a score means."""
    settings = job.settings
    names = {"recall": ("recall_pairs", "max_seq_len"), "sort": ("sort_items",)}
    names |= dict.fromkeys(("copy", "own"), ("max_seq_len",)) | {"language": ("score_tokens",)}
    sizes = settings.model_dump(include={*names.get(settings.task, ())})
    sizes |= {
        name: getattr(settings, name) for part in settings.user_parts("task") for name in part.needs or ()
    }
    return {"task": settings.task, **sizes, "data": job.corpus.hash}


def check_one_measure(labels: list[str], jobs: list[Job]) -> None:
    first = _measure(jobs[0])
    for label, its in zip(labels, map(_measure, jobs), strict=True):
        name = next((name for name in first if its.get(name) != first[name]), None)
        if name == "data" and its["task"] != "own":
            raise ArchlabError(
                "losses per token compare only under one tokenizer; give all variants the same, or compare "
                "tokenizers by the bits_per_byte that `sweep` gives"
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
