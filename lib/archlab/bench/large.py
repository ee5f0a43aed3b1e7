"""A dry run of the `large` profile: each notebook's models take a few steps at their full size."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from archlab.bench.measuring import Scale
from archlab.files import packaged_workbook
from archlab.model.cost import count_parameters
from archlab.progress import progress_bar
from archlab.runs.job import Job
from archlab.training import hardware
from archlab.variant.built_in import FAMILIES, TWINS
from archlab.variant.registry import GALLERY

_STEPS = 3
Planned = tuple[str, str, dict[str, Any]]  # a notebook, a variant and its settings


def _family(name: str) -> list[str]:
    """With the controls first."""
    variants = [variant for variant, family in FAMILIES.items() if family == name]
    return [*dict.fromkeys([*(TWINS[variant] for variant in variants), *variants])]


def _large_profile(notebook: str) -> dict[str, Any]:
    """The variables that a notebook's first cells set."""
    # Imported here, or every process whose memory a benchmark measures would load it.
    from archlab.workbook.runner import read_profile

    (path,) = packaged_workbook().glob(f"notebooks/{notebook}_*.ipynb")
    return read_profile(path, "large")


def planned() -> Iterator[Planned]:
    """The named variants that each notebook trains on text under `large`."""
    trained = {
        "01": ["baseline", "classic"],
        "02": _family("FAVOR+ and feedback"),
        "03": ["favor-twin", "favor", "favor-ortho", "favor-local"],
        "04": _family("curvature"),
        "05": ["baseline", "classic"],
        "06": _family("routing and refinement"),
        "07": _family("depth as time"),
        "08": list(FAMILIES),
    }
    for notebook, variants in trained.items():
        profile = _large_profile(notebook)
        # Notebook 07 has a `source` too, but `reference` runs it at the same size.
        for size in ["settings", "source"] if notebook in ("02", "03", "04") else ["settings"]:
            settings = {name: value for name, value in profile[size].items() if name != "corpus"}
            yield from ((notebook, variant, settings) for variant in variants)
    under_protocol = {"02": ["dfa-fitted"], "03": _family("linear attention"), "09": ["baseline", *GALLERY]}
    for notebook, variants in under_protocol.items():
        yield from ((notebook, variant, {"protocol": "gpu"}) for variant in variants)


def _few_steps(whole: Job) -> dict[str, Any]:
    """The first steps of its real schedule, on one row of its batch. Any diagnostics run at the last."""
    job = whole.but(batch_size=1)
    job = job.but(diagnostics_every=_STEPS) if job.settings.diagnostics_every else job
    began = time.perf_counter()
    trainer = job.settled([hardware.describe_machine(job.settings.device)]).trainer()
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


def large(scale: Scale) -> pd.DataFrame:
    """Three steps of each model that a notebook trains under the large profile, on one row of its batch."""
    plans = [*planned()]
    first = {plan[0]: plan for plan in reversed(plans)}  # all that a quick dry run tries
    return dry_run(plans if scale.share == 1 else first.values(), scale.words)
