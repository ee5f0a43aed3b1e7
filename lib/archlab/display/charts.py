"""Plots for any tidy table: lines against a quantity, points for named things, and trade-offs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from archlab.display.labels import LABELS
from archlab.display.theme import GREY, MARKERS, PALETTE, colours, legend_text, panels, themed

_CONTROLS = ("uniform", "theory")  # a series whose name starts with one of these is grey and dashed
_DASHED = (4, 2)
_MOST_MARKERS = 15  # a line through more points than this has none
_MOST_TICKS = 8
Styles = dict[Any, dict[str, Any]]  # for each series, the keywords of a matplotlib line


def series_styles(column: pd.Series) -> Styles:
    """Variants keep their own colours, and numbered series shade from dark to light."""
    names = list(column.unique())
    if column.name == "variant":
        palette = colours(names)
    elif pd.api.types.is_numeric_dtype(column) and len(names) > 1:
        shades = colormaps["viridis"](np.linspace(0, 0.85, len(names)))  # its yellow end is too faint
        palette = dict(zip(names, map(to_hex, shades), strict=True))
    else:
        palette = dict(zip((x for x in names if not str(x).startswith(_CONTROLS)), cycle(PALETTE[:7])))
    styles: Styles = {}
    for (name, colour), marker in zip(palette.items(), cycle(MARKERS)):
        taken = any(style["color"] == colour for style in styles.values())
        styles[name] = {"color": colour, "marker": marker, "dashes": _DASHED if taken else ()}
    return {name: styles.get(name, {"color": GREY, "marker": ".", "dashes": _DASHED}) for name in names}


def draw_lines(
    ax: Axes, table: pd.DataFrame, x: str, y: str, by: str, styles: Styles, band: bool = True
) -> None:
    """A line for each value of `by`, through the mean at each x, and a `band` over the range there."""
    palette, markers, dashes = (
        {name: style[key] for name, style in styles.items()} for key in ("color", "marker", "dashes")
    )
    crowded = table.dropna(subset=y).groupby(by)[x].nunique().max() > _MOST_MARKERS
    looks: dict[str, Any] = {"palette": palette, "markers": False if crowded else markers, "dashes": dashes}
    looks |= {"errorbar": ("pi", 100) if band else None, "err_kws": {"alpha": 0.15, "lw": 0}}
    sns.lineplot(table, x=x, y=y, hue=by, style=by, ms=5, mew=0, legend=False, ax=ax, **looks)


def add_legend(figure: Figure, styles: Styles | None = None, title: str | None = None) -> None:
    """One legend for all the panels: these series, and then whatever was drawn with a label."""
    series = [(Line2D([], [], **style), legend_text(name)) for name, style in (styles or {}).items()]
    labelled = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            labelled[label] = handle, label
        if own_legend := ax.get_legend():
            own_legend.remove()
    if entries := [*series, *labelled.values()]:
        figure.legend(*zip(*entries, strict=True), loc="outside right center", title=title)
        text_lines = sum(label.count("\n") + 1 for _, label in entries)
        figure.set_figheight(max(figure.get_figheight(), 0.8 + 0.2 * text_lines))


def name_rows(ax: Axes, names: Iterable[Any]) -> None:
    """Label the rows at y = 0, 1, ..., from the top down."""
    labels = [legend_text(name) for name in names]
    ax.set_yticks(range(len(labels)), labels)
    ax.set(ylabel="", ylim=(len(labels) - 0.5, -0.5))


def _short(value: float, _: Any) -> str:
    if value >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if value >= 1e4 and value % 1000 == 0 else f"{value:,g}"


def plain_ticks(axis: Any, ticks: Iterable[float] | None = None) -> None:
    """Write a logarithmic axis's ticks as ordinary numbers, not as powers."""
    if ticks is not None:
        axis.set_ticks(sorted(set(ticks)))
    axis.set(major_formatter=_short, minor_formatter=NullFormatter())


def _format_axis(ax: Axes, which: str, values: pd.Series, log: Sequence[str]) -> None:
    """Label and scale the "x" or "y" axis. Do so after drawing, or seaborn would average logarithms."""
    axis, column = getattr(ax, f"{which}axis"), str(values.name)
    axis.set_label_text(LABELS.get(column, column))
    if column not in log or not (values > 0).any():
        whole = pd.api.types.is_integer_dtype(values)
        axis.set_major_locator(MaxNLocator(5 if which == "x" else 7, steps=[1, 2, 5, 10], integer=whole))
        ax.ticklabel_format(axis=which, useOffset=False)  # type: ignore[arg-type]
        return
    least = values[values > 0].min()
    if values.min() > 0:
        ax.set(**{f"{which}scale": "log"})
    else:  # a 0, such as no penalty at all, gets a place of its own beside the logarithmic part
        getattr(ax, f"set_{which}scale")("symlog", linthresh=least)
    if values.min() == 0:
        ax.set(**{f"{which}lim": (-0.2 * least, 1.5 * values.max())})
    plain_ticks(axis)
    low, high = axis.get_view_interval()
    if low > 0 and high < 100 * low:  # it may hold only one power of ten
        multiples = (1, 2, 5) if high < 50 * low else (1, 3)
        axis.set_major_locator(LogLocator(subs=multiples) if high > 5 * low else MaxNLocator(4))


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
    rows, columns = (len(measures), len(groups)) if across else (1, len(measures))
    size = min(12.5, 3.8 + 2.9 * columns), 0.8 + 2.7 * rows
    figure, axes = panels(columns, *size, rows=rows, sharey="row" if across else False)
    styles = series_styles(table[by])
    cells = [(measure, title, part) for measure in measures for title, part in groups]
    for ax, (measure, _, part) in zip(axes, cells, strict=True):
        draw_lines(ax, part, x, measure, by, styles)
        if measure in claimed:
            ax.axhline(claimed[measure], color="black", ls=":", lw=1, label="claimed")
    for place, (ax, (measure, title, part)) in enumerate(zip(axes, cells, strict=True)):
        _format_axis(ax, "x", part[x], log)
        _format_axis(ax, "y", table[measure], log)
        if part[x].nunique() <= _MOST_TICKS and (x in log or pd.api.types.is_integer_dtype(part[x])):
            ax.set_xticks(sorted(part[x].unique()))
        if across and place < columns:
            ax.set_title(f"{across} {title}" if isinstance(title, Integral) else str(title))
        ax.xaxis.label.set_visible(place >= len(cells) - columns)
    numbered = pd.api.types.is_numeric_dtype(table[by])
    add_legend(figure, styles, LABELS.get(by, by).partition(" (")[0] if numbered else None)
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
        rows = {"data": table, "y": by, "order": names, "orient": "y", "ax": ax}
        means = rows | {"errorbar": None, "linestyle": "none", "markersize": 5, "mew": 1, "zorder": 4}
        if repeated := len(table) > len(names):
            sns.stripplot(
                x=measure, jitter=False, color=PALETTE[5], size=4, alpha=0.6, label="one measurement", **rows
            )
        sns.pointplot(
            x=measure, marker="D", color=PALETTE[0], label="mean" if repeated else "measured", **means
        )
        if f"uniform_{measure}" in table:
            sns.pointplot(
                x=f"uniform_{measure}", marker="x", color=PALETTE[1], label="uniform attention", **means
            )
        if measure in claimed:
            ax.axvline(claimed[measure], color="black", ls=":", lw=1, label="claimed")
        _format_axis(ax, "x", table[measure], log)
        name_rows(ax, names)
        ax.grid(True)
    add_legend(figure)
    return figure


@themed
def scatter(
    table: pd.DataFrame, x: Sequence[str], y: str, by: str, style: str, log: Sequence[str] = ()
) -> Figure:
    """A panel for each `x`, with a colour for each value of `by` and a marker for each of `style`."""
    figure, axes = panels(len(x), 3 + 3 * len(x), 3.6, sharey=True)
    palette = {name: look["color"] for name, look in series_styles(table[by]).items()}
    markers = dict(zip(table[style].unique(), cycle(MARKERS)))
    looks = {"hue": by, "palette": palette, "style": style, "markers": markers, "s": 55, "alpha": 0.8}
    for ax, measure in zip(axes, x, strict=True):
        sns.scatterplot(table, x=measure, y=y, legend=False, ax=ax, **looks)
        _format_axis(ax, "x", table[measure], log)
    _format_axis(axes[0], "y", table[y], log)
    for name, marker in markers.items():
        axes[0].plot([], [], marker, color=GREY, ms=6, label=legend_text(name))
    add_legend(figure, {name: {"color": colour, "lw": 4} for name, colour in palette.items()})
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
        over_time.set(title=str(model), xlabel=LABELS["t"])
        over_time.set_ylim(min(0, table.value.min()), max(1, table.value.max()))
        now.bar(values.columns, values.iloc[np.abs(values.index - at).argmin()], color=PALETTE[1])
        now.set_xlabel(f"channel, at t = {at:g}")
    for ax in axes[:: len(groups)]:
        ax.set_ylabel("gate (1 is open)")
    return figure
