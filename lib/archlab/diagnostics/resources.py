"""Measured memory and time. Memory is what torch's allocator really hands out, with nothing estimated."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from archlab import moved
from archlab.runs.train import CorpusLike, Job
from archlab.training import hardware

__getattr__ = moved.departed(__name__)


def peak_mib(work: Callable[[], object], device: torch.device) -> float:
    """The most memory held at once by the tensors that `work` makes, temporary ones included."""
    if device.type == "cuda":
        work()  # so that libraries have made their lasting workspaces
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    gc.collect()  # so that nothing older is freed while we count
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    return max(accumulate(size for _, size in events), default=0) / 2**20


def measured_device(name: str) -> str:
    """MPS reports no peak, so the CPU stands in for it."""
    device = hardware.pick_device(name)
    return "cpu" if device.type == "mps" else str(device)


def training_memory(variant: str, corpus: CorpusLike = "embedded", **settings: Any) -> float:
    """Peak MiB over building a model and two steps: weights, gradients, activations and all state."""
    job = Job.read(variant, corpus, settings).but(diagnostics_every=None)  # which only some rules pay for
    job = job.settled([hardware.survey(measured_device(job.settings.device))])

    def two_steps() -> None:
        trainer = job.trainer()
        for _ in range(2):  # the first has no optimizer state yet
            trainer.step()

    device = torch.device(job.settings.device)
    with hardware.within_memory(job.memory_needed, device):
        return peak_mib(two_steps, device)
