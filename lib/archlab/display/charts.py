"""Plots for any tidy table: lines against a quantity, points for named things, and trade-offs."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from archlab.display.labels import LABELS
from archlab.display.theme import GREY, MARKERS, PALETTE, colours, legend_text, panels, themed

_CONTROLS = ("uniform", "theory")  # a series whose name starts with one of these is drawn dashed


def _styles(names: Sequence[Any], by: str) -> dict[Any, dict[str, Any]]:
    """Numbered series shade from dark to light; named ones differ in colour and marker."""
    if all(isinstance(name, int | float | np.number) for name in names) and len(names) > 1:
        shades = colormaps["viridis"](np.linspace(0, 0.85, len(names)))
        return {name: {"color": shade, "marker": "o"} for name, shade in zip(names, shades, strict=True)}
    solid = [name for name in names if not str(name).startswith(_CONTROLS)]
    colour = colours(solid) if by == "variant" else dict(zip(solid, cycle(PALETTE[:7])))
    styles = {n: {"color": colour[n], "marker": MARKERS[i % 10]} for i, n in enumerate(solid)}
    return {name: styles.get(name, {"color": GREY, "ls": "--", "marker": ""}) for name in names}


def _short(value: float, _: Any) -> str:
    if value >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if value >= 1e4 and value % 1000 == 0 else f"{value:,g}"


def _scale(ax: Axes, which: str, column: str, values: pd.Series, log: Sequence[str]) -> None:
    axis, values = getattr(ax, f"{which}axis"), values.dropna()
    axis.set_label_text(LABELS.get(column, column))
    if column in log and (values > 0).any():
        least = values[values > 0].min()
        # A 0, such as no penalty at all, gets a place of its own beside the logarithmic part.
        options = {"value": "symlog", "linthresh": least} if values.min() <= 0 else {"value": "log"}
        getattr(ax, f"set_{which}scale")(**options)
        if values.min() == 0:
            getattr(ax, f"set_{which}lim")(-0.2 * least, 1.5 * values.max())
        axis.set_major_formatter(FuncFormatter(_short))
        axis.set_minor_formatter(NullFormatter())
        low, high = axis.get_view_interval()
        if low > 0 and high < 100 * low:  # it may hold only one power of ten
            subs = (1, 2, 5) if high < 50 * low else (1, 3)
            axis.set_major_locator(LogLocator(subs=subs) if high > 5 * low else MaxNLocator(4))
    elif not pd.api.types.is_integer_dtype(values):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.get_major_formatter().set_useOffset(False)
    else:
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _mark(ax: Axes, which: str, value: float | None) -> None:
    if value is not None:
        (ax.axhline if which == "y" else ax.axvline)(value, color="black", ls=":", lw=1, label="claimed")


def _shared_legend(figure: Figure, title: str | None = None) -> None:
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        entries |= {label: handle for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        figure.legend(entries.values(), entries, loc="outside right center", title=title, title_fontsize=9)


@themed
def lines(
    table: pd.DataFrame,
    x: str,
    y: str | Sequence[str],
    by: str,
    across: str | None = None,
    log: Sequence[str] = (),
    claimed: Mapping[str, float] = {},
) -> Figure:
    """A line for each value of `by`; a row of panels for each `y`, and a column for each value of `across`.

    Without `across` the panels stand side by side. Rows that share an x are averaged, and a band covers
    their range. `log` names the columns with logarithmic axes, and `claimed` draws thresholds.
    """
    measures = [y] if isinstance(y, str) else list(y)
    groups = list(table.groupby(across, sort=False)) if across else [(None, table)]
    cells = [(measure, title, part) for measure in measures for title, part in groups]
    columns = len(groups) if across else len(measures)
    rows = len(cells) // columns
    size = min(12.5, 3.8 + 2.9 * columns), 1.0 + 2.4 * rows
    figure, axes = panels(columns, *size, rows=rows, sharey="row" if across else False)
    styles = _styles(list(table[by].unique()), by)
    for place, (ax, (measure, title, part)) in enumerate(zip(axes, cells, strict=True)):
        for name, series in part.dropna(subset=measure).groupby(by, sort=False):
            spread = series.groupby(x)[measure].agg(["mean", "min", "max"])
            style = styles[name] | ({"marker": ""} if len(spread) > 15 else {})
            ax.plot(spread.index, spread["mean"], ms=4, lw=1.3, label=legend_text(name), **style)
            ax.fill_between(
                spread.index, spread["min"], spread["max"], color=style["color"], alpha=0.15, lw=0
            )
        _mark(ax, "y", claimed.get(measure))
        _scale(ax, "x", x, part[x], log)
        if part[x].nunique() <= 8 and (x in log or pd.api.types.is_integer_dtype(part[x])):
            ax.set_xticks(sorted(part[x].unique()))
        _scale(ax, "y", measure, table[measure], log)
        if across:
            ax.set_title(f"{across} " * isinstance(title, Integral) + str(title) if place < columns else "")
            ax.yaxis.label.set_visible(place % columns == 0)
            ax.xaxis.label.set_visible(place >= len(cells) - columns)
    numbered = pd.api.types.is_numeric_dtype(table[by])
    _shared_legend(figure, LABELS.get(by, by).partition(" (")[0] if numbered else None)
    return figure


@themed
def points(
    table: pd.DataFrame, x: Sequence[str], by: str, log: Sequence[str] = (), claimed: Mapping[str, float] = {}
) -> Figure:
    """A row for each value of `by` and a panel for each `x`: every measurement, and their mean.

    Where the table also has `uniform_` before a column's name, that control's mean is shown too.
    """
    names = list(table[by].unique())
    figure, axes = panels(len(x), 4.6 + 2.8 * len(x), 1.4 + 0.3 * len(names), sharey=True)
    for ax, measure in zip(axes, x, strict=True):
        places = table[by].map(names.index)
        ax.plot(
            table[measure], places, "o", color=PALETTE[5], ms=4, alpha=0.6, mew=0, label="one measurement"
        )
        means = table.groupby(places).mean(numeric_only=True)
        ax.plot(means[measure], means.index, "D", color=PALETTE[0], ms=5, label="mean")
        if f"uniform_{measure}" in table:
            ax.plot(
                means[f"uniform_{measure}"], means.index, "x", color=PALETTE[1], label="uniform attention"
            )
        _mark(ax, "x", claimed.get(measure))
        _scale(ax, "x", measure, table[measure], log)
    axes[0].set_yticks(range(len(names)), map(legend_text, names))
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    _shared_legend(figure)
    return figure


@themed
def scatter(
    table: pd.DataFrame, x: Sequence[str], y: str, by: str, style: str, log: Sequence[str] = ()
) -> Figure:
    """A panel for each `x`, with a colour for each value of `by` and a marker for each of `style`."""
    figure, axes = panels(len(x), 3 + 3 * len(x), 3.6, sharey=True)
    looks = _styles(list(table[by].unique()), by)
    markers = dict(zip(table[style].unique(), MARKERS, strict=False))
    for ax, measure in zip(axes, x, strict=True):
        for (name, kind), rows in table.groupby([by, style], sort=False):
            ax.plot(rows[measure], rows[y], markers[kind], color=looks[name]["color"], alpha=0.8)
        _scale(ax, "x", measure, table[measure], log)
    _scale(axes[0], "y", y, table[y], log)
    for name, look in looks.items():
        axes[0].plot([], [], lw=4, color=look["color"], label=legend_text(name))
    for kind, marker in markers.items():
        axes[0].plot([], [], marker, color=GREY, label=legend_text(kind))
    _shared_legend(figure)
    return figure


@themed
def fan(table: pd.DataFrame, at: float) -> Figure:
    """[model, t, channel, value]: for each model, every channel through time, and their values `at` one t."""
    groups = list(table.groupby("model", sort=False))
    figure, axes = panels(len(groups), 1 + 4.5 * len(groups), 4.8, rows=2, sharey=True)
    for (over_time, now), (model, rows) in zip(axes.reshape(2, -1).T, groups, strict=True):
        values = rows.pivot_table("value", "t", "channel")
        over_time.plot(values.index, values, color=PALETTE[0], lw=0.6, alpha=0.5)
        over_time.axvline(at, color=PALETTE[1])
        over_time.set(title=str(model), xlabel=LABELS["t"], ylim=(0, 1))
        now.bar(values.columns, values.iloc[np.abs(values.index - at).argmin()], color=PALETTE[1])
        now.set_xlabel(f"channel, at t = {at:g}")
    for ax in axes[:: len(groups)]:
        ax.set_ylabel("gate (1 is open)")
    return figure
