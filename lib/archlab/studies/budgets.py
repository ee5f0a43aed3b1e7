"""Equal time as a step count. It is measured once and stored, so that runs stay repeatable."""

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from archlab.files import json_hash, runs_dir, write_atomically
from archlab.training import hardware
from archlab.training.train import Job

_WARM_UP = 3
_STALL = 2.0  # a step counts for at most this many medians


def step_seconds(jobs: Mapping[str, Job], timed: int = 20) -> dict[str, float]:
    """Each job's time for a step on this machine. The jobs take turns, so that all meet the same machine."""
    machine = hardware.survey("cpu" if all(job.settings.device == "cpu" for job in jobs.values()) else "auto")
    here = [job.but(diagnostics_every=None, eval_every=None, patience=None) for job in jobs.values()]
    here = [job.but(steps=_WARM_UP + timed).settled([machine]) for job in here]
    with hardware.within_memory(
        sum(job.memory_needed for job in here), hardware.pick_device(machine["device"])
    ):
        trainers = [job.trainer() for job in here]
        clocks = np.array([[t.step()["seconds"] for t in trainers] for _ in range(_WARM_UP + timed)])
    times = np.diff(clocks, axis=0)[_WARM_UP - 1 :]
    return dict(zip(jobs, np.minimum(times, _STALL * np.median(times, 0)).mean(0).tolist(), strict=True))


def equal_time(jobs: Mapping[str, Job], control: str) -> dict[str, Job]:
    """The jobs, each with as many steps as fit in the time that the control's take."""

    def key(job: Job) -> str:
        return job.but(seed=0, lr=1.0, steps=1).id

    folder, ratios = runs_dir() / ".timings", {}
    paths = {
        label: folder / f"{json_hash([key(job), key(jobs[control])])[:16]}.json"
        for label, job in jobs.items()
    }
    for label, job in jobs.items():
        with suppress(OSError, ValueError, KeyError, TypeError):
            same = key(job) == key(jobs[control])
            ratios[label] = 1.0 if same else float(json.loads(paths[label].read_bytes())["time_ratio"])
    if missing := [label for label in jobs if label not in ratios]:
        seconds = step_seconds({label: jobs[label] for label in (control, *missing)})
        for label in missing:
            ratios[label] = seconds[label] / seconds[control]
            write_atomically(paths[label], json.dumps({"time_ratio": ratios[label]}).encode())
    budget = jobs[control].settings.steps
    return {label: job.but(steps=max(1, round(budget / ratios[label]))) for label, job in jobs.items()}
