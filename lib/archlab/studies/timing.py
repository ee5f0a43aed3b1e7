"""Timing training steps side by side, and keeping the ratios on which equal-time studies rest."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from archlab.files import json_hash, read_json, runs_dir, write_atomically
from archlab.model.tracing import throwaway
from archlab.runs.job import Job
from archlab.training import hardware

_WARM_UP = 3
_STALL = 2.0  # a step counts for at most this many medians
_ROUNDS, _ROUND = 3, 20  # steps, which take in one of anything that an idea does on every 20th
_WIDE, _BUSY = 1.15, 0.25  # the highest of the rounds over the lowest; the cores' share that others took


class Ratio(NamedTuple):
    """A step's time over the control's, with the lowest and the highest of the rounds."""

    time_ratio: float
    time_ratio_low: float
    time_ratio_high: float
    load: float = 0.0  # the share of the machine that other programs took meanwhile

    @property
    def doubt(self) -> str:
        """Why it may be wrong, if it may."""
        if self.load > _BUSY:
            return f"was measured while other programs took {self.load:.0%} of the machine"
        return "varied while it was measured" if self.time_ratio_high > _WIDE * self.time_ratio_low else ""


def _times(jobs: Mapping[str, Job], timed: int) -> np.ndarray:
    """[timed, jobs] seconds. The jobs take turns, so that all meet the same machine."""
    machine = hardware.describe_machine(
        "cpu" if all(job.settings.device == "cpu" for job in jobs.values()) else "auto"
    )
    here = [job.but(diagnostics_every=None, eval_every=None, patience=None) for job in jobs.values()]
    here = [job.but(steps=_WARM_UP + timed).settled([machine]) for job in here]
    needed = sum(job.memory_needed for job in here)
    with hardware.within_memory(needed, hardware.pick_device(machine["device"])):
        with throwaway():
            trainers = [job.trainer() for job in here]
        for trainer in trainers:
            trainer.timed_alone = True
        clocks = np.array([[t.step()["seconds"] for t in trainers] for _ in range(_WARM_UP + timed)])
    return np.diff(clocks, axis=0)[_WARM_UP - 1 :]


def step_seconds(jobs: Mapping[str, Job], timed: int = 20) -> dict[str, float]:
    """Each job's time for a step on this machine."""
    times = _times(jobs, timed)
    return dict(zip(jobs, np.minimum(times, _STALL * np.median(times, 0)).mean(0).tolist(), strict=True))


def _others_seconds() -> float:
    """The processor time of all but this process, so far."""
    whole = psutil.cpu_times()
    return float(whole.user + whole.system + getattr(whole, "steal", 0.0) - time.process_time())


def measure(jobs: Mapping[str, Job]) -> dict[str, Ratio]:
    """Over the first job. A busy machine only ever adds time, so each step counts at its best of 3 rounds."""
    began, before = time.monotonic(), _others_seconds()
    rounds = _times(jobs, _ROUNDS * _ROUND).reshape(_ROUNDS, _ROUND, len(jobs))
    load = max(0.0, (_others_seconds() - before) / (time.monotonic() - began) / (psutil.cpu_count() or 1))
    best = rounds.min(0)
    totals = np.vstack([best.sum(0), np.minimum(rounds, _STALL * best).sum(1)])
    ratios = (totals / totals[:, :1]).T.tolist()
    return {label: Ratio(its[0], min(its), max(its), load) for label, its in zip(jobs, ratios, strict=True)}


def _stored(path: Path) -> Ratio | None:
    with suppress(OSError, ValueError, TypeError):
        found = Ratio(**read_json(path.read_bytes()))
        return found if 0 < found.time_ratio < np.inf else None
    return None


def time_ratios(jobs: Mapping[str, Job], control: str, again: bool = False) -> dict[str, Ratio]:
    """Each is stored, so that asking for a study again trains nothing. `again` measures them afresh."""
    keys = {label: job.but(seed=0, lr=1.0, steps=1).id for label, job in jobs.items()}
    others = {
        label: json_hash([key, keys[control]])[:16] for label, key in keys.items() if key != keys[control]
    }
    paths = {label: runs_dir() / ".timings" / f"{name}.json" for label, name in others.items()}
    found = {label: ratio for label, path in paths.items() if not again and (ratio := _stored(path))}
    if missing := [label for label in paths if label not in found]:
        measured = measure({label: jobs[label] for label in (control, *missing)})
        for label in missing:
            found[label] = measured[label]
            write_atomically(paths[label], json.dumps(measured[label]._asdict()).encode())
    return {label: found.get(label, Ratio(1.0, 1.0, 1.0)) for label in jobs}
