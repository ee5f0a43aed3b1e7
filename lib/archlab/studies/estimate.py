"""How long a study should take, from a few steps timed now and the runs that the store lacks."""

import math
from collections import Counter
from dataclasses import replace

import torch

from archlab.files import runs_dir
from archlab.runs.job import Job
from archlab.runs.run import Run, score_name
from archlab.studies import timing
from archlab.studies.request import START_MINUTES, Request, job_for
from archlab.studies.rule import Arm
from archlab.training import hardware

_TIMED_TOKENS = 1536  # of a batch on the CPU; a larger one is scaled from this
_GAIN_RUNS = 5.5  # what `Study.gain` trains, in whole runs of the control
_paces: dict[tuple[str, int], float] = {}  # kept, since the panel asks again after every change


def expected_time(request: Request, workers: int, gain: bool = False, afresh: bool = False) -> str:
    """A few sentences, or none if the first runs are all stored.

    `gain` adds the runs of `Study.gain`, and `afresh` counts no run as stored.
    """
    arms = request.arms()
    missing = _missing_runs(request, {arm: entrant.job for arm, entrant in arms.items()}, afresh)
    if not missing:
        return ""
    seconds = sum(job.tokens * _seconds_a_token(arms[arm].job, workers) for arm, job in missing)
    if gain:
        seconds += _GAIN_RUNS * request.control.tokens * _seconds_a_token(request.control, workers)
    time = _in_words(START_MINUTES + request.minutes_for(seconds, workers))
    counts = ", ".join(f"{n} of {label}" for label, n in Counter(arm.label for arm, _ in missing).items())
    words = f"Expect about {time} for the {'first ' if request.budget else ''}runs ({counts})."
    if request.tune:
        words += " It takes longer if a best learning rate is far from the usual one."
    for unit, amount in request.budget.items():
        words += f" An open verdict then gets more runs, up to {amount:g} {unit} a variant."
    return words


def _missing_runs(request: Request, jobs: dict[Arm, Job], afresh: bool) -> list[tuple[Arm, Job]]:
    """Follow the rule to its first verdict, with a guess for each score that the store lacks."""
    rule, missing = replace(request.rule, runs=0), []
    split = score_name("valid", request.score_length)
    lowest: dict[tuple[Arm, str], float] = {}  # of the stored scores
    while wanted := rule.next_runs([*jobs], request.pairs):
        asked = [(arm, trial, job_for(jobs[arm], arm, trial)) for arm, trial in wanted]
        found = () if afresh else ((job.id, job.stored(runs_dir())) for _, _, job in asked)
        stored = {run_id: _score(run, split) for run_id, run in found if run}
        for arm, trial, job in asked:
            if (score := stored.get(job.id, math.nan)) < lowest.get((arm, trial.stage), math.inf):
                lowest[arm, trial.stage] = score
        for arm, trial, job in asked:
            # The guess is that a new run beats no stored one, and that a variant's own rate is its best.
            guess = lowest.get((arm, trial.stage), 0.0) + 0.001 * (1 + abs(trial.log_rate))
            arm.trials.append(trial._replace(score=stored.get(job.id, guess)))
            if job.id not in stored:
                missing.append((arm, job))
    return missing


def _score(run: Run, split: str) -> float:
    scored = run.status == "finished" and run.has_score(split)
    return float(run.evaluate(split, audit=False)["loss"]) if scored else run.val_loss


def _seconds_a_token(job: Job, workers: int) -> float:
    rows = job.settings.batch_size
    if job.settings.device == "cpu":
        rows = min(rows, max(1, _TIMED_TOKENS // job.settings.max_seq_len))
    step = job.but(batch_size=rows, grad_accum=1, steps=1)
    if (key := (step.id, workers)) not in _paces:
        with hardware.threads(1 if workers > 1 else torch.get_num_threads()):
            _paces[key] = timing.step_seconds({"": step}, timed=3)[""] / step.tokens
    return _paces[key]


def _in_words(minutes: float) -> str:
    if minutes < 1.5:
        return f"{5 * round(12 * minutes)} seconds"
    return f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
