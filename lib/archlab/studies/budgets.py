"""Other things to hold equal than steps and shape: time, or parameters."""

import json
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from archlab.errors import warn
from archlab.files import json_hash, runs_dir, write_atomically
from archlab.models.cost import count_parameters
from archlab.models.parts.survey import throwaway
from archlab.plugins import filling
from archlab.runs.train import Job
from archlab.tasks.selection import make_model
from archlab.training import hardware

_WARM_UP = 3
_WIDEST, _NEAR_ENOUGH = 2**14, 0.15
_STALL = 2.0  # a step counts for at most this many medians


def step_seconds(jobs: Mapping[str, Job], timed: int = 20) -> dict[str, float]:
    """Each job's time for a step on this machine. The jobs take turns, so that all meet the same machine."""
    machine = hardware.survey("cpu" if all(job.settings.device == "cpu" for job in jobs.values()) else "auto")
    here = [job.but(diagnostics_every=None, eval_every=None, patience=None) for job in jobs.values()]
    here = [job.but(steps=_WARM_UP + timed).settled([machine]) for job in here]
    with hardware.within_memory(
        sum(job.memory_needed for job in here), hardware.pick_device(machine["device"])
    ):
        with throwaway():
            trainers = [job.trainer() for job in here]
        clocks = np.array([[t.step()["seconds"] for t in trainers] for _ in range(_WARM_UP + timed)])
    times = np.diff(clocks, axis=0)[_WARM_UP - 1 :]
    return dict(zip(jobs, np.minimum(times, _STALL * np.median(times, 0)).mean(0).tolist(), strict=True))


def equal_time(jobs: Mapping[str, Job], control: str) -> dict[str, Job]:
    """The jobs, each with as many steps as fit in the time that the control's take.

    A pair is timed once and its ratio stored, so that runs stay repeatable.
    """
    keys = {label: job.but(seed=0, lr=1.0, steps=1).id for label, job in jobs.items()}
    folder, ratios = runs_dir() / ".timings", {}
    paths = {label: folder / f"{json_hash([key, keys[control]])[:16]}.json" for label, key in keys.items()}
    for label, key in keys.items():
        with suppress(OSError, ValueError, KeyError, TypeError):
            same = key == keys[control]
            ratios[label] = 1.0 if same else float(json.loads(paths[label].read_bytes())["time_ratio"])
    if missing := [label for label in jobs if label not in ratios]:
        seconds = step_seconds({label: jobs[label] for label in (control, *missing)})
        for label in missing:
            ratios[label] = seconds[label] / seconds[control]
            write_atomically(paths[label], json.dumps({"time_ratio": ratios[label]}).encode())
    budget = jobs[control].settings.steps
    return {label: job.but(steps=max(1, round(budget / ratios[label]))) for label, job in jobs.items()}


def fuses_its_loss(job: Job) -> bool:
    """Whether it is spared the time of holding all its logits at once, as no loss of a user's can be."""
    return not (job.settings.user_parts("loss", "model") or filling("learning_rule", job.settings))


def _parameters(job: Job) -> int:
    # A user's constructor may read a tensor's values.
    with throwaway(), torch.device("cpu" if job.code else "meta"):
        return count_parameters(make_model(job.corpus, job.settings))


def equal_parameters(jobs: Mapping[str, Job], control: str) -> dict[str, Job]:
    """The jobs, each at the width that brings its parameters nearest to the control's."""
    target = _parameters(jobs[control])

    def nearest(job: Job) -> Job:
        unit = job.settings.n_heads * (2 if job.settings.positions == "rotary" else 1)
        widths = range(unit, _WIDEST, unit)
        size = cache(lambda width: _parameters(job.but(d_model=width)))
        if size(job.settings.d_model) == size(job.settings.d_model + unit):  # a whole model that ignores it
            return job
        # Upwards from its own width, so that no model far larger than the control is ever built.
        enough = max(1, job.settings.d_model // unit)
        while enough < len(widths) and size(widths[enough - 1]) < target:
            enough *= 2
        widths = widths[:enough]
        above = bisect_left(widths, target, key=size)
        either = widths[max(0, above - 1) : above + 1]
        return job.but(d_model=min(either, key=lambda width: abs(size(width) - target)))

    matched = {label: job if label == control else nearest(job) for label, job in jobs.items()}
    for label, job in matched.items():
        if abs((count := _parameters(job)) / target - 1) > _NEAR_ENOUGH:
            warn(f"the nearest that {label} comes to {target:,} parameters is {count:,}")
    return matched
