"""Plots of a model's parts: a DataFrame in, a Figure out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from archlab.display.theme import PALETTE, panels, themed
from archlab.files import visible


def grids(matrices: Mapping[str, Any]) -> pd.DataFrame:
    """{title: 2-D array} -> DataFrame[panel, row, column, value], the table that `heatmaps` draws."""
    frames = []
    for panel, matrix in matrices.items():
        values = np.asarray(matrix.detach().cpu() if hasattr(matrix, "detach") else matrix, float)
        rows, columns = np.indices(values.shape).reshape(2, -1)
        frames.append(pd.DataFrame({"panel": panel, "row": rows, "column": columns, "value": values.ravel()}))
    return pd.concat(frames, ignore_index=True)


def _colour_scale(values: pd.Series, limit: float, most: float) -> dict[str, Any]:
    top = limit or most or values.abs().max() or 1.0
    if limit or values.min() < 0:
        return {"cmap": "RdBu_r", "vmin": -top, "vmax": top}
    all_high = not most and top / 2 < values.min() < top  # from 0, all would be one colour
    return {"cmap": "Blues", "vmin": values.min() if all_high else 0, "vmax": top}


def _tick_labels(tokens: list[str] | None, count: int) -> list[str] | int:
    """Tokens with their white space made visible, or else the step between about four numbers."""
    if tokens:
        return [visible(token.replace("\n", "↵").replace(" ", "·")) for token in tokens]
    return 1 if count <= 8 else count // 4


@themed
def heatmaps(
    table: pd.DataFrame,
    x: str | list[str],
    y: str,
    value: str,
    ticks: list[str] | None = None,
    limit: float = 0,
    columns: list[str] | None = None,
    most: float = 0,
) -> Figure:
    """[panel, row, column, value] on one colour scale. `x`, `y` and `value` label the axes and the scale.

    With a `limit`, the scale runs from minus to plus that, and with `most`, from 0 to that.
    `ticks` names the rows and columns of a square, and `columns` the columns alone.
    """
    groups = list(table.groupby("panel", sort=False))
    figure, axes = panels(len(groups), 10.0 if columns else min(10.0, 1.5 + 3 * len(groups)), 3.3)
    scale = _colour_scale(table.value, limit, most)
    binary = table.value.isin([0, 1]).all() and not (limit or most)
    if not binary and scale["vmin"] == 0 and (table.value == 0).any():
        # "Nothing" must not look like "little".
        scale |= {"cmap": colormaps["Blues"].with_extremes(under="#c8c8c8"), "vmin": 1e-30}
        value += "\n(grey: exactly 0)"
    x_labels = [x] * len(groups) if isinstance(x, str) else x
    long_tokens = any(len(token) > 2 for token in columns or ticks or ())
    for ax, (panel, cells), x_label in zip(axes, groups, x_labels, strict=True):
        matrix = cells.pivot(index="row", columns="column", values="value")
        down, along = _tick_labels(ticks, len(matrix)), _tick_labels(columns or ticks, matrix.shape[1])
        sns.heatmap(matrix, xticklabels=along, yticklabels=down, cbar=False, ax=ax, **scale)
        ax.set(title=str(panel), xlabel=x_label, ylabel="")
        ax.tick_params("x", labelrotation=90 if long_tokens else 0, labelsize=7 if columns or ticks else 10)
        ax.tick_params("y", labelrotation=0, labelsize=7 if ticks else 10)
        ax.spines[:].set_visible(True)
    axes[0].set_ylabel(y)
    marks = [0, 1] if binary else None
    figure.colorbar(axes[0].collections[0], ax=axes, label=value, aspect=30, pad=0.02, ticks=marks)
    return figure


@themed
def cost(table: pd.DataFrame) -> Figure:
    """`diagnostics.measures.breakdown`'s table: where the parameters and the work are."""
    figure, axes = panels(2, 9, 3.0, sharey=True)
    units = {"parameters": "parameters", "flops_per_token": "forward FLOPs per token"}
    for ax, (column, unit), colour in zip(axes, units.items(), PALETTE, strict=False):
        bars = ax.barh(table.part, table[column], color=colour)
        ax.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        ax.set(title=f"{table[column].sum():,} in all", xlabel=unit, xlim=(0, 1.35 * table[column].max()))
        ax.xaxis.set_major_locator(MaxNLocator(4))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.grid(False, axis="y")
    axes[0].invert_yaxis()
    return figure
