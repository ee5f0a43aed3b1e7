"""The diagnostics that a run logged, as a tidy table."""

import pandas as pd

from archlab.errors import ArchlabError


def logged(history: pd.DataFrame, *measures: str) -> pd.DataFrame:
    """DataFrame[step, layer, (head,) *measures] from a run's history, at the steps that have them."""
    tables = []
    for measure in measures:
        names = [name for name in history.columns if name.startswith(f"{measure}/")]
        if not names:
            found = sorted({name.partition("/")[0] for name in history.columns if "/" in name})
            raise ArchlabError(
                f"this run did not log {measure}; "
                + (f"it has {', '.join(found)}" if found else "train it with diagnostics_every")
            )
        cells = history.melt("step", names, "place", measure).dropna()
        places = cells.pop("place").str.split("/", expand=True).iloc[:, 1:].astype(int)
        places.columns = pd.Index(["layer", "head"][: places.shape[1]])
        tables.append(pd.concat([cells.step, places, cells[measure]], axis=1))
    table = tables[0]
    for other in tables[1:]:
        table = table.merge(other)
    return table.sort_values(["step", "layer"], kind="stable", ignore_index=True)
