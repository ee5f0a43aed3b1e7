"""Measured memory and time. Memory is what torch's allocator really hands out, with nothing estimated."""

import gc
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.models.attention.favor import FavorKernel
from archlab.models.attention.masks import Mask
from archlab.seeding import stream
from archlab.training import hardware
from archlab.training.train import CorpusLike, Job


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


def _measured_device(name: str) -> str:
    """MPS reports no peak, so the CPU stands in for it."""
    device = hardware.pick_device(name)
    return "cpu" if device.type == "mps" else str(device)


def training_memory(variant: str, corpus: CorpusLike = "embedded", **settings: Any) -> float:
    """Peak MiB over building a model and two steps: weights, gradients, optimizer, activations, feedback."""
    job = Job.read(variant, corpus, settings).but(diagnostics_every=None)  # which only some rules pay for
    job = job.settled([hardware.survey(_measured_device(job.settings.device))])

    def two_steps() -> None:
        trainer = job.trainer()
        for _ in range(2):  # the first has no optimizer state yet
            trainer.step()

    device = torch.device(job.settings.device)
    with hardware.within_memory(job.memory_needed, device):
        return peak_mib(two_steps, device)


def attention_cost(
    lengths: Iterable[int],
    n_heads: int = 4,
    head_dim: int = 32,
    n_features: int = 128,
    *,
    repeats: int = 5,
    device: str = "auto",
) -> pd.DataFrame:
    """DataFrame[kernel, length, ms, mib, device] of one causal forward and backward pass, in fp32.

    The kernels take turns, so that they meet the same machine; `ms` is the median.
    """
    place, rows = torch.device(_measured_device(device)), []
    favor = FavorKernel(head_dim, n_features).to(place)
    kernels: dict[str, Callable[..., Tensor]] = {
        "fused softmax": partial(F.scaled_dot_product_attention, is_causal=True),
        "FAVOR+": lambda *qkv: favor(*qkv, Mask(causal=True)),
    }
    for length in lengths:
        drawn = torch.randn(3, 1, n_heads, length, head_dim, generator=stream("attention cost"))
        qkv = [x.to(place).requires_grad_() for x in drawn]
        passes = {name: partial(_both_ways, kernel, qkv) for name, kernel in kernels.items()}
        turns = [{name: work() for name, work in passes.items()} for _ in range(1 + repeats)][1:]
        for name, work in passes.items():
            rows.append((name, length, 1000 * median(turn[name] for turn in turns), peak_mib(work, place)))
    return pd.DataFrame(rows, columns=["kernel", "length", "ms", "mib"]).assign(device=place.type)


def _both_ways(kernel: Callable[..., Tensor], qkv: list[Tensor]) -> float:
    began = time.perf_counter()
    gradients = torch.autograd.grad(kernel(*qkv).sum(), qkv)
    gradients[0][0, 0, 0, 0].item()  # waits for a GPU
    return time.perf_counter() - began
