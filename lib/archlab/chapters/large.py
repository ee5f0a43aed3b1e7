"""A dry run of the `large` profile: each notebook's models take a few steps at their full size."""

import time
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from archlab.bench.measuring import Scale
from archlab.files import packaged_workbook
from archlab.ideas.known.analysis.results import RESULTS
from archlab.model.cost import count_parameters
from archlab.progress import progress_bar
from archlab.runs.train import Job
from archlab.training import hardware
from archlab.variant.built_in import FAMILIES, TWINS
from archlab.workbook.runner import read_profile

_STEPS = 3
Planned = tuple[str, str, dict[str, Any]]  # a notebook, a variant and its settings


def _family(name: str) -> list[str]:
    """With the controls first."""
    variants = [variant for variant, family in FAMILIES.items() if family == name]
    return [*dict.fromkeys([*(TWINS[variant] for variant in variants), *variants])]


def _size(number: str, name: str) -> dict[str, Any]:
    (path,) = packaged_workbook().glob(f"notebooks/{number}_*.ipynb")
    if "archlab.chapters" in path.read_text("utf-8"):
        module, kind = path.stem[3:], path.stem[3:].title().replace("_", "")
        size = getattr(resolve_name(f"archlab.chapters.{module}:{kind}")("large"), name)
    else:
        size = read_profile(path, "large")[name]
    return {setting: value for setting, value in size.items() if setting != "corpus"}


def planned() -> Iterator[Planned]:
    """The named variants that each notebook trains on text under `large`."""
    plain, estimated = ["baseline", "classic"], ["favor-twin", "favor", "favor-ortho", "favor-local"]
    for chapter, variants in {
        "01": plain,
        "02": _family("FAVOR+ and feedback"),
        "03": estimated,
        "04": _family("curvature"),
        "05": plain,
        "06": _family("routing and refinement"),
        "07": _family("depth as time"),
        "08": list(FAMILIES),
    }.items():
        settings = _size(chapter, "settings")
        yield from ((chapter, variant, settings) for variant in variants)
    # Notebook 07's published test is not here, since `reference` runs it at the same size.
    for replication, variants in {
        "02": _family("FAVOR+ and feedback"),
        "03": estimated,
        "04": _family("curvature"),
    }.items():
        settings = _size(replication, "source")
        yield from ((replication, variant, settings) for variant in variants)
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
