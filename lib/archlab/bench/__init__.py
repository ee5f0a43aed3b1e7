"""`archlab bench`: speed and memory as ratios within one run. docs/speed.md has the method and results."""

from collections.abc import Callable

import pandas as pd

from archlab.bench import large, training, workloads
from archlab.bench.measuring import Scale
from archlab.plugins import find, ideas

__all__ = ["Scale", "benchmarks"]


def benchmarks() -> dict[str, Callable[[Scale], pd.DataFrame]]:
    """By name: the core's, then those of the ideas."""
    ours = training.step, training.recipe, training.standard, training.standard_step, training.words
    jobs = workloads.generate, workloads.sweep, workloads.scaling, workloads.perplexity
    theirs = {
        name: find(folder, x) for folder, idea in ideas().items() for name, x in idea.benchmarks.items()
    }
    core = *ours, *jobs, workloads.slots, large.large, workloads.wikitext_103
    return {benchmark.__name__: benchmark for benchmark in core} | theirs
