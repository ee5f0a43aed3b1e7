"""Measured memory and time. Memory is what torch's allocator really hands out, with nothing estimated."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler._utils import traverse_dfs

from archlab.model.forward_pass import Mask
from archlab.model.generation import Sampling, sample
from archlab.runs.job import CorpusLike, Job
from archlab.seeding import stream
from archlab.training import hardware

TIMED_TOKENS = 8


def peak_mib(work: Callable[[], object], device: torch.device) -> float:
    """The most memory held at once by the tensors that `work` makes, temporary ones included."""
    if device.type == "cuda":
        work()  # so that libraries have made their lasting workspaces
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    gc.freeze()  # or the profiler prints a warning when older garbage is freed
    try:
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            work()
    finally:
        gc.unfreeze()
    assert profile.kineto_results is not None
    events = traverse_dfs(profile.kineto_results.experimental_event_tree())
    blocks = [x.extra_fields for x in sorted(events, key=lambda x: x.start_time_ns) if x.name == "[memory]"]
    # When an older tensor is freed, torch may report the size that its address had in an earlier profile.
    held: dict[int, int] = {}
    total = peak = 0
    for block in blocks:
        if block.alloc_size > 0:
            held[block.ptr] = block.alloc_size
            total += block.alloc_size
        else:
            total -= held.pop(block.ptr, 0)
        peak = max(peak, total)
    return peak / 2**20


def measured_device(name: str) -> str:
    """MPS reports no peak, so the CPU stands in for it."""
    device = hardware.pick_device(name)
    return "cpu" if device.type == "mps" else str(device)


def training_memory(variant: str, corpus: CorpusLike = "embedded", **settings: Any) -> float:
    """Peak MiB over building a model and two steps: weights, gradients, activations and all state."""
    job = Job.read(variant, corpus, settings).but(diagnostics_every=None)  # which only some rules pay for
    job = job.settled([hardware.describe_machine(measured_device(job.settings.device))])

    def two_steps() -> None:
        trainer = job.trainer()
        for _ in range(2):  # the first has no optimizer state yet
            trainer.step()

    device = torch.device(job.settings.device)
    with hardware.within_memory(job.memory_needed, device):
        return peak_mib(two_steps, device)


def kernel_cost(
    kernels: Mapping[str, nn.Module],
    lengths: Iterable[int],
    n_heads: int,
    head_dim: int,
    repeats: int = 5,
    device: str = "auto",
) -> pd.DataFrame:
    """DataFrame[kernel, length, ms, mib, device] of one causal forward and backward pass, in fp32.

    They take turns with torch's fused attention, so that all meet the same machine; `ms` is the median.
    """
    place, rows = torch.device(measured_device(device)), []
    calls: dict[str, Any] = {"fused softmax": partial(F.scaled_dot_product_attention, is_causal=True)}
    calls |= {name: partial(kernel.to(place), mask=Mask(causal=True)) for name, kernel in kernels.items()}
    for length in lengths:
        drawn = torch.randn(3, 1, n_heads, length, head_dim, generator=stream("attention cost"))
        qkv = [x.to(place).requires_grad_() for x in drawn]
        own = {name: [*kernel.parameters()] for name, kernel in kernels.items()}
        passes = {name: partial(_both_ways, call, qkv, own.get(name, [])) for name, call in calls.items()}
        turns = [{name: work() for name, work in passes.items()} for _ in range(1 + repeats)][1:]
        for name, work in passes.items():
            rows.append((name, length, 1000 * median(turn[name] for turn in turns), peak_mib(work, place)))
    return pd.DataFrame(rows, columns=["kernel", "length", "ms", "mib"]).assign(device=place.type)


def _both_ways(kernel: Callable[..., Tensor], qkv: list[Tensor], weights: list[Any]) -> float:
    began = time.perf_counter()
    gradients = torch.autograd.grad(kernel(*qkv).sum(), [*qkv, *weights])
    gradients[0][0, 0, 0, 0].item()  # waits for a GPU
    return time.perf_counter() - began


def against_fused(cost: pd.DataFrame) -> pd.DataFrame:
    """`kernel_cost`'s table, with each kernel's `speedup` and its memory for one token."""
    fused = cost[cost.kernel == "fused softmax"].set_index("length").ms
    return cost.assign(speedup=cost.length.map(fused) / cost.ms, kib_per_token=1024 * cost.mib / cost.length)


def generation_cost(model: Any, length: int) -> dict[str, float]:
    """For a token after a prompt of `length`: `milliseconds`, and the `mib` of the tensors it makes."""
    tokens = sample(model, [0] * length, Sampling.read({"max_new_tokens": 3 * TIMED_TOKENS}))
    next(tokens)  # which reads the prompt
    clock = [time.perf_counter(), *(time.perf_counter() for _ in islice(tokens, TIMED_TOKENS))]
    memory = peak_mib(lambda: next(tokens), next(model.parameters()).device)
    list(tokens)  # so that the model is left in the mode it came in
    return {"milliseconds": 1000 * float(pd.Series(clock).diff().median()), "mib": memory}
