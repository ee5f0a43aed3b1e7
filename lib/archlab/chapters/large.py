"""A dry run of the `large` profile: each notebook's models take a few steps at their full size."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from archlab.bench.measuring import Scale
from archlab.chapters.architecture import Architecture
from archlab.chapters.attention_similarity import AttentionSimilarity
from archlab.chapters.depth_as_time import DepthAsTime
from archlab.chapters.geometry_analysis import GeometryAnalysis
from archlab.chapters.gradient_quality import GradientQuality
from archlab.chapters.routing_and_refinement import RoutingAndRefinement
from archlab.chapters.statistical_validation import StatisticalValidation
from archlab.chapters.your_own_variant import YourOwnVariant
from archlab.ideas.known.analysis.results import RESULTS
from archlab.model.cost import count_parameters
from archlab.progress import progress_bar
from archlab.runs.train import Job
from archlab.training import hardware
from archlab.variant.built_in import FAMILIES, TWINS

_STEPS = 3
Planned = tuple[str, str, dict[str, Any]]  # a notebook, a variant and its settings


def _family(name: str) -> list[str]:
    """With the controls first."""
    variants = [variant for variant, family in FAMILIES.items() if family == name]
    return [*dict.fromkeys([*(TWINS[variant] for variant in variants), *variants])]


def planned() -> Iterator[Planned]:
    """The named variants that each notebook trains on text under `large`."""
    plain, estimated = ["baseline", "classic"], ["favor-twin", "favor", "favor-ortho", "favor-local"]
    for chapter, variants in {
        Architecture: plain,
        GradientQuality: _family("FAVOR+ and feedback"),
        AttentionSimilarity: estimated,
        GeometryAnalysis: _family("curvature"),
        StatisticalValidation: plain,
        RoutingAndRefinement: _family("routing and refinement"),
        DepthAsTime: _family("depth as time"),
        YourOwnVariant: list(FAMILIES),
    }.items():
        settings = chapter("large").settings
        yield from ((chapter.NOTEBOOK[:2], variant, settings) for variant in variants)
    # Notebook 07's published test is not here, since `reference` runs it at the same size.
    for replication, variants in {
        GradientQuality: _family("FAVOR+ and feedback"),
        AttentionSimilarity: estimated,
        GeometryAnalysis: _family("curvature"),
    }.items():
        settings = {name: x for name, x in replication("large").source.items() if name != "corpus"}
        yield from ((replication.NOTEBOOK[:2], variant, settings) for variant in variants)
    known = dict.fromkeys(name for row in RESULTS for name in (row.control, row.variant))
    for notebook, names in {"02": ["dfa-fitted"], "03": _family("linear attention"), "09": known}.items():
        yield from ((notebook, variant, {"protocol": "gpu"}) for variant in names)


def _few_steps(whole: Job) -> dict[str, Any]:
    """The first steps of its real schedule, on one row of its batch. Any diagnostics run at the last."""
    job = whole.but(batch_size=1)
    job = job.but(diagnostics_every=_STEPS) if job.settings.diagnostics_every else job
    began, trainer = (
        time.perf_counter(),
        job.settled([hardware.describe_machine(job.settings.device)]).trainer(),
    )
    losses = [trainer.step()["loss"] for _ in range(_STEPS)]
    return whole.settings.model_dump(include={"d_model", "n_layers", "n_heads", "max_seq_len"}) | {
        "parameters": count_parameters(trainer.model),
        "planned_tokens": whole.tokens,
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "seconds": time.perf_counter() - began,
    }


def dry_run(plans: Iterable[Planned], corpus: str) -> pd.DataFrame:
    """A row for each. A model that two notebooks share is tried once."""
    rows, tried = [], {}
    with progress_bar(len(plans := list(plans)), "models", "model") as bar:
        for notebook, variant, settings in plans:
            job = Job.read(variant, corpus, settings)
            if (key := job.but(diagnostics_every=None).id) not in tried:
                tried[key] = _few_steps(job)
            rows.append({"notebook": notebook, "variant": variant} | tried[key])
            bar.update()
    return pd.DataFrame(rows).sort_values("notebook", kind="stable")


def benchmark(scale: Scale) -> pd.DataFrame:
    """A quick one tries only the first model of each notebook."""
    plans = [*planned()]
    first = {plan[0]: plan for plan in reversed(plans)}
    return dry_run(plans if scale.share == 1 else first.values(), scale.words)
