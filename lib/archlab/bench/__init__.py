"""`archlab bench`: speed and memory as ratios within one run. docs/speed.md has the method and results."""

from collections.abc import Callable

import pandas as pd

from archlab.bench import training, workloads
from archlab.bench.scale import Scale
from archlab.plugins import find, ideas

__all__ = ["BENCHMARKS", "Scale"]

BENCHMARKS: dict[str, Callable[[Scale], pd.DataFrame]] = {
    "step": training.step,
    "recipe": training.recipe,
    "words": training.words,
    "generate": workloads.generate,
    "sweep": workloads.sweep,
    "scaling": workloads.scaling,
    "perplexity": workloads.perplexity,
}
BENCHMARKS |= {
    name: find(folder, x) for folder, idea in ideas().items() for name, x in idea.benchmarks.items()
}
