"""A run's validation loss as it trains: a few cheap estimates, which change nothing about the run."""

from archlab.runs.job import Job
from archlab.training.loop import ESTIMATE as ESTIMATE

_POINTS, _FEWEST_STEPS_APART = 10, 10
_MOST_TOKENS, _SHARE = 8192, 0.01  # of the run's tokens, so that all ten cost about 3% of its time


def validation_curve(job: Job) -> dict[int, int]:
    """The tokens to score, by step. Runs of one size get the same windows, so their curves compare."""
    steps = job.settings.steps
    points = min(_POINTS, steps // _FEWEST_STEPS_APART)
    if points < 2 or job.settings.eval_every or job.settings.task == "parse":  # a parser is scored whole
        return {}
    tokens = max(job.settings.max_seq_len, min(_MOST_TOKENS, int(_SHARE * job.tokens)))
    return {round(steps * (n + 1) / points): tokens for n in range(points)}
