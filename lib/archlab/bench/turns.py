"""Timing trainers fairly: each in a process of its own, taking short turns on the whole machine."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pandas as pd
import torch

from archlab.bench.measuring import own_process, peak_mib, timed
from archlab.bench.plain import Gpt2, PlainGPT, PlainTrainer
from archlab.model.cost import flops_per_token
from archlab.model.transformer import LanguageModel
from archlab.progress import progress_bar
from archlab.runs.job import Job
from archlab.tasks.selection import make_task
from archlab.training.fast.linear import product
from archlab.training.hardware import threads
from archlab.training.loop import Trainer

_TURNS = 20


@dataclass(frozen=True)
class Entrant:
    name: str
    group: str  # yardstick, same model, or better recipe
    job: Job
    code: str = "ours"  # or plain, or gpt2
    env: Mapping[str, str] = field(default_factory=dict)


@cache
def matmul_peak(device: str, precision: str, n_threads: int) -> float:
    """The best FLOP/s seen for one square product, over sizes and over the libraries that we can use."""
    best, dtype = 0.0, torch.bfloat16 if precision == "bf16" else torch.float32
    for size in (256, 512, 1024) if device == "cpu" else (4096, 8192):
        a = torch.randn(size, size, device=device).to(dtype)
        libraries: list[Callable[..., torch.Tensor]] = [torch.matmul, product]
        for multiply in libraries * 30:
            with threads(n_threads):
                seconds, _ = timed(lambda f, x: float(f(x, x)[0, 0]), multiply, a)
            best = max(best, 2 * size**3 / seconds)
    return best


class _Lane:
    """One entrant, inside its process."""

    current: "_Lane"

    def __init__(self, entrant: Entrant) -> None:
        settings, vocab_size = entrant.job.settings, entrant.job.corpus.vocab_size
        # Imports are not training: torch's optimizers and transformers both finish theirs on first use.
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        if entrant.code == "gpt2":
            Gpt2(settings.model_copy(update={"n_layers": 1}), 2)
        self.idle_mib, began = peak_mib(settings.device), time.perf_counter()
        task = make_task(entrant.job.corpus, settings)
        self.trainer: Trainer | PlainTrainer
        torch.manual_seed(settings.seed)
        if entrant.code == "ours":
            model = LanguageModel(settings.model, vocab_size, settings.seed)
            if entrant.group == "same model":  # down to its initial weights
                start = PlainGPT(settings, vocab_size).parameters()
                for ours, theirs in zip(model.parameters(), start, strict=True):
                    ours.data = theirs.data
            self.trainer = Trainer(model, task, settings)
        else:
            net = (Gpt2 if entrant.code == "gpt2" else PlainGPT)(settings, vocab_size)
            self.trainer = PlainTrainer(net, task, settings)
        self.times = [time.perf_counter() - began]


def _enter(entrant: Entrant) -> None:
    _Lane.current = _Lane(entrant)


def _advance(until: int) -> None:
    lane = _Lane.current
    while len(lane.trainer.history) < until:
        began = time.perf_counter()
        lane.trainer.step()
        lane.times.append(time.perf_counter() - began)


def _finish(score_tokens: int | None) -> dict[str, Any]:
    lane = _Lane.current
    trainer, peak = lane.trainer, peak_mib(lane.trainer.settings.device)
    return {
        "seconds": sum(lane.times),
        "step_ms": 1000 * float(pd.Series(lane.times[1:]).median()),
        "threads": torch.get_num_threads(),
        "peak_mib": peak,
        "training_mib": peak - lane.idle_mib,
        "val_loss": trainer.task.score(trainer.model, "valid", score_tokens)["loss"],
        "curve": [row["loss"] for row in trainer.history],
    }


def train_in_turns(entrants: Sequence[Entrant], score_tokens: int | None = None) -> pd.DataFrame:
    """Train each entrant to its end, a twentieth at a time in turn, so all meet the same machine."""
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(_TURNS, "timing", "turn"))
        lanes = [(stack.enter_context(own_process(entrant.env)), entrant) for entrant in entrants]
        for pool, entrant in lanes:
            pool.submit(_enter, entrant).result()
        for turn in range(1, _TURNS + 1):
            for pool, entrant in lanes:
                pool.submit(_advance, entrant.job.settings.steps * turn // _TURNS).result()
            bar.update()
        return pd.DataFrame(
            [_row(entrant, pool.submit(_finish, score_tokens).result()) for pool, entrant in lanes]
        )


def _row(entrant: Entrant, measured: dict[str, Any]) -> dict[str, Any]:
    settings = entrant.job.settings
    rate = 1000 * settings.batch_size * settings.max_seq_len / measured["step_ms"]
    forward = flops_per_token(
        LanguageModel(settings.model, entrant.job.corpus.vocab_size), settings.max_seq_len
    )
    peak = matmul_peak(settings.device, settings.precision, measured["threads"])
    row = {"entrant": entrant.name, "group": entrant.group, "precision": settings.precision}
    row |= settings.model_dump(include={"steps", "lr"})
    # A backward pass does twice the products of a forward one.
    speed = {"tokens_per_s": rate, "peak_gflops": peak / 1e9, "share_of_peak": 3 * forward * rate / peak}
    return row | speed | measured
