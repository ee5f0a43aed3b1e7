"""Plots of a model's parts: a DataFrame in, a Figure out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from archlab.display.theme import PALETTE, panels, themed


def grids(matrices: Mapping[str, Any]) -> pd.DataFrame:
    """{title: 2-D array} -> DataFrame[panel, row, column, value], the table that `heatmaps` draws."""
    frames = []
    for panel, matrix in matrices.items():
        values = np.asarray(matrix.detach().cpu() if hasattr(matrix, "detach") else matrix, float)
        rows, columns = np.indices(values.shape).reshape(2, -1)
        frames.append(pd.DataFrame({"panel": panel, "row": rows, "column": columns, "value": values.ravel()}))
    return pd.concat(frames, ignore_index=True)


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
    top = limit or most or table.value.abs().max() or 1.0
    binary, signed = table.value.isin([0, 1]).all() and not (limit or most), table.value.min() < 0 or limit
    scale = {"cmap": "RdBu_r", "vmin": -top} if signed else {"cmap": "Blues", "vmin": 0}
    if not (signed or most) and top / 2 < table.value.min() < top:  # from 0, all would be one colour
        scale["vmin"] = table.value.min()
    if not binary and not signed and (table.value == 0).any():  # "nothing" must not look like "little"
        scale = {"cmap": colormaps["Blues"].with_extremes(under="#c8c8c8"), "vmin": 1e-30}
        value += "\n(grey: exactly 0)"
    across = [x] * len(groups) if isinstance(x, str) else x
    for ax, (panel, cells), label in zip(axes, groups, across, strict=True):
        matrix = cells.pivot_table(index="row", columns="column", values="value")
        image = ax.imshow(matrix, vmax=top, aspect="auto", interpolation="nearest", **scale)
        ax.set(title=str(panel), xlabel=label)
        ax.grid(False)
        ax.spines[:].set_visible(True)
        for axis, names in ((ax.xaxis, columns or ticks), (ax.yaxis, ticks)):
            axis.set_major_locator(MaxNLocator(5, integer=True))
            if names:
                shown = [tick.replace("\n", "↵").replace(" ", "·") for tick in names]
                axis.set_ticks(
                    range(len(names)),
                    shown,
                    fontsize=7,
                    rotation=90 * (len(max(shown, key=len)) > 2 and bool(columns)),
                )
    axes[0].set_ylabel(y)
    figure.colorbar(image, ax=axes, label=value, aspect=30, pad=0.02, ticks=[0, 1] if binary else None)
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
