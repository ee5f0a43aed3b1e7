"""Plots of what can be asked beyond a verdict: an ablation, and a report card."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from archlab.display.labels import AXES
from archlab.display.plots import log_axis, verdicts
from archlab.display.theme import GREY, MARKERS, colours, legend_text, panels, themed


@themed
def ablation(table: pd.DataFrame, margin: float = 0.02, level: float = 0.95) -> Figure:
    """An `Ablation`'s table: each case against the control, with how it stands to the best of them."""
    stands = {"best": "the best", "worse": "worse than the best", "equivalent": "as good as the best"}
    words = table.against_best.map(stands).fillna("may be as good as the best")
    figure = verdicts(table, margin, level)
    ax = figure.axes[0]
    for place, text in enumerate(words[table.verdict != "control"]):
        # In points from the axes, since an offset that grew with them would defeat the layout.
        ax.annotate(
            text, (1, place), (100, 0), ax.get_yaxis_transform(), "offset points", color=GREY, va="center"
        )
    figure.set_figwidth(figure.get_figwidth() + 2.5)
    return figure


@themed
def report_card(table: pd.DataFrame, passing: float = 0.9) -> Figure:
    """[measure, variant, x, value]: a panel for each measure."""
    groups, colour = list(table.groupby("measure", sort=False)), colours(table.variant)
    columns = min(3, max(1, len(groups)))
    rows = max(1, -(-len(groups) // columns))
    figure, axes = panels(columns, 1.8 + 3.2 * columns, 0.5 + 2.7 * rows, rows)
    marker = dict(zip(colour, MARKERS * len(colour), strict=False))
    lines = {}
    for ax, (measure, found) in zip(axes, groups, strict=False):
        for variant, its in found.sort_values("x").groupby("variant", sort=False):
            look = {"marker": marker[variant], "color": colour[variant], "ms": 4, "lw": 1.3}
            (lines[variant],) = ax.plot(its.x, its.value, **look)
        ax.set(xscale="log", xlabel=AXES[str(measure)], ylabel=measure)
        log_axis(
            ax.xaxis,
            found.x[np.isclose(np.log2(found.x) % 1, 0)] if len(set(found.x)) > 6 else found.x.round(2),
        )
        if "accuracy" in str(measure):
            ax.axhline(passing, color=GREY, lw=0.8, ls=":")
            ax.set_ylim(-0.03, 1.03)
    for ax in axes[len(groups) :]:
        ax.set_axis_off()
    names = [name for name in colour if name in lines]
    figure.legend([lines[name] for name in names], map(legend_text, names), loc="outside right center")
    return figure
