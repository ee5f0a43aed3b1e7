"""Where a model that was trained on recall succeeds."""

from typing import Any

import pandas as pd

from archlab.diagnostics.kernels import with_kernel
from archlab.errors import ArchlabError
from archlab.runs.run import Run
from archlab.tasks.generated import RecallTask
from archlab.training.scoring import Unchanged


def recall_by_distance(run: Run, split: str = "valid", bin_width: int = 8, **kernel: Any) -> pd.DataFrame:
    """DataFrame[distance, accuracy, queries]. A bin is named by the furthest distance in it.

    `kernel` is settings to swap in, as `with_kernel` takes them.
    """
    settings = run.read_settings()
    if settings.task != "recall":
        raise ArchlabError(f"run {run.id} was not trained with task='recall'")
    model = with_kernel(run.model, **kernel) if kernel else run.model
    answers = RecallTask(settings).answers(Unchanged(model), split)
    bins = -(-answers["distance"].numpy() // bin_width) * bin_width
    table = pd.DataFrame({"distance": bins, "right": answers["right"].numpy()})
    return table.groupby("distance").right.agg(accuracy="mean", queries="size").reset_index()
