"""`archlab bench`: speed and memory as ratios within one run. docs/speed.md has the method and results."""

from collections.abc import Callable

import pandas as pd

from archlab.bench import ideas, training, workloads
from archlab.bench.scale import Scale

__all__ = ["BENCHMARKS", "Scale"]

BENCHMARKS: dict[str, Callable[[Scale], pd.DataFrame]] = {
    "step": training.step,
    "recipe": training.recipe,
    "words": training.words,
    "generate": workloads.generate,
    "sweep": workloads.sweep,
    "scaling": workloads.scaling,
    "perplexity": workloads.perplexity,
    "attention": ideas.attention,
    "feedback": ideas.feedback,
    "curvature": ideas.curvature,
    "routing": ideas.routing,
    "depth": ideas.depth,
}
