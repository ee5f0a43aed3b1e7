"""How long a study should take, before its corpus is read: from a few steps on the embedded text."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from archlab.errors import ArchlabError
from archlab.runs.train import Job
from archlab.studies import timing
from archlab.studies.compare import compare
from archlab.studies.entrants import enter, read_variants
from archlab.studies.executors import Local
from archlab.studies.seeds import read_seeds
from archlab.studies.sequential import CONTROL_RUNS, LOOKS
from archlab.training import hardware
from archlab.variant.protocols import find_protocol

_TIMED_TOKENS = 1536  # of a batch; a larger one is scaled from this
_OVERHEAD, _START_SECONDS, _AUDIT_SECONDS = 1.15, 10, 5
_TUNING_RUNS, _GAIN_RUNS = 4, 5.5  # in whole runs
_paces: dict[tuple[str, int], float] = {}


def _run_seconds(job: Job, workers: int) -> float:
    rows = min(job.settings.batch_size, max(1, _TIMED_TOKENS // job.settings.max_seq_len))
    small = job.but(batch_size=rows, grad_accum=1, steps=1)
    if (key := (small.id, workers)) not in _paces:
        with hardware.threads(1 if workers > 1 else torch.get_num_threads()):
            _paces[key] = timing.step_seconds({"": small}, timed=2)[""]
    return _OVERHEAD * _paces[key] * job.tokens / small.tokens


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{5 * round(seconds / 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def expected_time(names: Sequence[str], arguments: Mapping[str, Any], gain: bool) -> str:
    """`arguments` are those of `compare`. It is a rough figure, and counts no stored run."""
    protocol, seeds = arguments.get("protocol"), arguments.get("seeds")
    limit = arguments.get("minutes") or (protocol and find_protocol(protocol).minutes)
    usual = inspect.signature(compare).parameters
    settings = {name: x for name, x in arguments.items() if name not in usual or name == "protocol"}
    if set(names) <= {"baseline"}:
        raise ArchlabError("choose a variant to compare with baseline")
    entrants, _, twins = enter(read_variants(names), "embedded", settings)
    jobs = {entrant.label: entrant.job for entrant in entrants}
    machine = hardware.describe_machine(jobs["baseline"].settings.device)
    workers = Local(arguments.get("workers")).at_once(jobs["baseline"].settled([machine]))
    seconds: float = _START_SECONDS + _AUDIT_SECONDS * len(jobs)
    for label, job in jobs.items():
        count = len(read_seeds(seeds)) if seeds is not None else 0 if limit else 5
        count = count or (CONTROL_RUNS if label in ("baseline", *twins.values()) else LOOKS[0])
        runs = count + _TUNING_RUNS * (arguments.get("tune", True) and not limit)
        seconds += (runs + _GAIN_RUNS * (gain and label == "baseline")) * _run_seconds(job, workers) / workers
    words = f"Expect about {_in_words(seconds)}, or less if some of its runs are stored."
    if arguments.get("tune", True):
        words += " It takes longer if a best learning rate is far from the usual one."
    if limit and seeds is None:
        words += f" An open verdict then gets more runs, up to {limit:g} minutes a variant."
    return words
