"""Our training beside the yardsticks."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from archlab.bench.measuring import BY_WORD, NANOGPT, Scale
from archlab.bench.turns import Entrant, train_in_turns
from archlab.errors import warn
from archlab.runs.job import Job
from archlab.studies.engine import tune
from archlab.studies.search import TUNING_SEED
from archlab.studies.sweeps import Sweeper, sweeper
from archlab.training import hardware
from archlab.variant.protocols import PROTOCOLS

_SPEED = [
    "entrant",
    "group",
    "precision",
    "step_ms",
    "speedup",
    "tokens_per_s",
    "peak_gflops",
    "share_of_peak",
]
_MEMORY = ["peak_mib", "training_mib"]
_SAFETY = 0.005  # nats, about the noise of one seed
_RUNG = 1.1  # between the step budgets that are tried
_HIGHEST_RUNG = 20
# glibc then never hands memory back: the kindest allocator for the plain step's huge logits.
_KEEP_ALL_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def _job(variant: str, corpus: str, **settings: Any) -> Job:
    return Job.read(variant, corpus, settings).settled([hardware.describe_machine()])


def _precisions() -> list[str]:
    return ["bf16", "fp32"] if hardware.describe_machine()["native_bf16"] else ["fp32"]


def _ours(name: str, group: str, job: Job) -> list[Entrant]:
    return [Entrant(name, group, job.but(precision=precision)) for precision in _precisions()]


def _yardsticks(job: Job) -> list[Entrant]:
    job = job.but(precision="fp32", fast=False)
    entrants = [Entrant("plain GPT", "yardstick", job, "plain")]
    if find_spec("transformers"):
        return [*entrants, Entrant("transformers GPT-2", "yardstick", job, "gpt2")]
    warn('transformers is not installed, so its GPT-2 is left out; pip install -e ".[bench]" adds it')
    return entrants


def step(scale: Scale) -> pd.DataFrame:
    """One training step by character at nanoGPT's CPU size."""
    steps = scale.steps(200)
    same = _job("classic", scale.characters, **NANOGPT | {"steps": steps})
    yardsticks = _yardsticks(same)
    entrants = [
        *yardsticks,
        replace(yardsticks[0], name="plain GPT, tuned allocator", env=_KEEP_ALL_MEMORY),
        Entrant("ours, fast=False", "same model", same.but(precision="fp32", fast=False)),
        *_ours("ours", "same model", same),
        *_ours("baseline", "better recipe", _job("baseline", scale.characters, steps=steps)),
    ]
    table = train_in_turns(entrants, score_tokens=1024)
    return table.assign(speedup=table.step_ms[0] / table.step_ms)[_SPEED + _MEMORY]


def words(scale: Scale) -> pd.DataFrame:
    """One training step by word, where the output layer is most of the work."""
    size = BY_WORD | {"steps": scale.steps(80)}
    same = _job("classic", scale.words, **NANOGPT | size)
    plain = Entrant("plain GPT", "yardstick", same.but(precision="fp32", fast=False), "plain")
    entrants = [
        plain,
        replace(plain, name="plain GPT, tuned allocator", env=_KEEP_ALL_MEMORY),
        *_ours("ours", "same model", same),
        Entrant("ours, another seed", "same model", same.but(seed=1)),
        *_ours("baseline", "better recipe", _job("baseline", scale.words, **size)),
    ]
    table = train_in_turns(entrants, score_tokens=16384)
    table["speedup"] = table.step_ms[0] / table.step_ms
    table["curve_gap"] = [np.abs(np.subtract(curve, table.curve[0])).mean() for curve in table.curve]
    return table[[*_SPEED, *_MEMORY, "curve_gap", "val_loss"]]


def _fewest_steps(job: Job, target: float, start: int, runner: Sweeper) -> int:
    """The shortest whole schedule, on a ladder through `start`, that reaches `target` on the tuning seed."""

    def budget(rung: int) -> int:
        return max(1, round(start * _RUNG**rung))

    reached: dict[int, bool] = {}
    rungs = [0, -1]
    while rungs:
        trials = [job.but(steps=budget(rung), seed=TUNING_SEED) for rung in rungs]
        scores = runner.table(trials, ["search"] * len(rungs), "budgets").score
        reached |= zip(rungs, scores <= target, strict=True)
        lowest, highest, rungs = min(reached), max(reached), []
        if not any(reached.values()) and highest < _HIGHEST_RUNG:
            rungs = [highest + 1, highest + 2]
        elif reached[lowest] and budget(lowest) > 1:
            rungs = [lowest - 1, lowest - 2]
    return budget(min((rung for rung in reached if reached[rung]), default=max(reached)))


def recipe(scale: Scale) -> pd.DataFrame:
    """Time to the validation loss at which the plain recipe ends, as a mean over seeds."""
    steps = scale.steps(NANOGPT["steps"])
    same = _job("classic", scale.characters, **NANOGPT | {"steps": steps})
    better = _job("baseline", scale.characters)
    # Untimed, and with a seed that the timing does not use. Our trainer stands in for the plain one.
    with sweeper(None, None, True) as runner:
        rough = runner.table([same.but(seed=seed) for seed in (TUNING_SEED, TUNING_SEED + 1)], ["plain"] * 2)
        goal = rough.score.mean() - _SAFETY
        rates = tune({"plain": same.but(steps=steps * 3 // 4, lr=2 * same.settings.lr)}, runner)
        tuned = same.but(lr=float(rates[rates.chosen].lr.iloc[0]))
        tuned = tuned.but(steps=_fewest_steps(tuned, goal, steps * 3 // 4, runner))
        better = better.but(steps=_fewest_steps(better, goal, steps // 10, runner))
    entrants = [
        *_yardsticks(same),
        Entrant("ours", "same model", same),
        Entrant("plain GPT, tuned lr", "better recipe", tuned.but(precision="fp32", fast=False), "plain"),
        *_ours("baseline", "better recipe", better),
    ]
    table = _mean_over_seeds(entrants, scale.seeds)
    target = table.val_loss[0]
    # A budget that falls short on the real seeds is raised, and timed against the plain GPT again.
    for _ in range(10):
        short = table.index[(table.group == "better recipe") & (table.val_loss > target)]
        if short.empty:
            break
        for i in short:
            job = entrants[i].job
            entrants[i] = replace(entrants[i], job=job.but(steps=int(job.settings.steps * _RUNG) + 1))
        again = _mean_over_seeds([entrants[i] for i in (0, *short)], scale.seeds)
        table.loc[short] = again[1:].set_axis(short)
    return table.assign(reached=table.val_loss <= target)


def standard(scale: Scale) -> pd.DataFrame:
    """A `standard` run: its share of peak, and its time to the loss at which plain PyTorch ends."""
    steps = scale.steps(PROTOCOLS["standard"].settings["steps"])
    ours = _job("baseline", scale.words, protocol="standard", steps=steps)
    usual = NANOGPT | {"steps": steps, "embed_previous": 0}
    plain = _job("classic", scale.words, protocol="standard", **usual)
    with sweeper(None, None, True) as runner:  # as in `recipe`
        rates = tune({"plain": plain.but(steps=steps // 2, lr=4 * plain.settings.lr)}, runner)
        plain = plain.but(lr=float(rates[rates.chosen].lr.iloc[0]))
        goal = runner.table([plain.but(seed=TUNING_SEED)], ["plain"]).score[0] - 2 * _SAFETY
        enough = ours.but(steps=_fewest_steps(ours, goal, steps // 3, runner))
    entrants = [
        Entrant("plain GPT, tuned lr", "yardstick", plain.but(precision="fp32", fast=False), "plain"),
        Entrant("baseline, to that loss", "better recipe", enough),
        Entrant("baseline, the whole run", "better recipe", ours),
    ]
    table = train_in_turns(entrants)
    table["speedup"], table["reached"] = table.seconds[0] / table.seconds, table.val_loss <= table.val_loss[0]
    return table[[*_SPEED, "steps", "lr", "val_loss", "seconds", "reached"]]


def standard_step(scale: Scale) -> pd.DataFrame:
    """One step of `standard` in fp32 and on one thread, as a study's workers take it."""
    size = {"protocol": "standard", "steps": scale.steps(200), "precision": "fp32"}
    ours = _job("baseline", scale.words, **size)
    plain = _job("classic", scale.words, **NANOGPT | size, embed_previous=0, fast=False)
    entrants = [
        Entrant("baseline, fast=False", "same recipe", ours.but(fast=False)),
        Entrant("baseline", "same recipe", ours),
        Entrant("plain GPT", "yardstick", plain, "plain"),
    ]
    table = train_in_turns([replace(x, env={"OMP_NUM_THREADS": "1"}) for x in entrants], score_tokens=1024)
    return table.assign(speedup=table.step_ms[0] / table.step_ms)[_SPEED + _MEMORY]


def _mean_over_seeds(entrants: list[Entrant], seeds: int) -> pd.DataFrame:
    tables = [
        train_in_turns([replace(e, job=e.job.but(seed=seed)) for e in entrants]) for seed in range(seeds)
    ]
    table = tables[0][["entrant", "group", "precision", "steps", "lr"]].copy()
    for column in ("val_loss", "seconds"):
        values = pd.concat([one[column] for one in tables], axis=1)
        table[column], table[f"{column}_min"], table[f"{column}_max"] = (
            values.agg(how, axis=1) for how in ("mean", "min", "max")
        )
    return table.assign(speedup=table.seconds[0] / table.seconds)
