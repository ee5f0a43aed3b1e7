"""Plots of curved attention: a DataFrame in, a Figure out."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from archlab.display.labels import LABELS
from archlab.display.theme import PALETTE, panels, themed
from archlab.ideas.curvature.analysis.geometry import FLAT_WITHIN, KINDS

_COLOURS = dict(zip(KINDS, (PALETTE[0], "#bbbbbb", PALETTE[1]), strict=True))


@themed
def disc(table: pd.DataFrame) -> Figure:
    """[role, x, y, distance, weight]: contours of `grid` rows around the `query`, and each `key`."""
    figure, (left, middle, right) = panels(3, 11, 3.6)
    grid, keys, query = (table[table.role == role] for role in ("grid", "key", "query"))
    filled = left.tricontourf(
        grid.x, grid.y, grid.distance, np.linspace(0, 4, 17), cmap="Blues_r", extend="max"
    )
    figure.colorbar(filled, ax=left, label="distance from the query", ticks=range(5))
    middle.scatter(keys.x, keys.y, 3000 * keys.weight, color=PALETTE[0], alpha=0.7, lw=0)
    for ax, title in ((left, "distance"), (middle, "keys; area is weight")):
        ax.plot(query.x, query.y, "*", color=PALETTE[4], ms=14, mec="black", mew=0.5)
        reach = 1.15 * grid.x.max()
        ax.set(
            title=title, xlabel="first coordinate", aspect="equal", xlim=(-reach, reach), ylim=(-reach, reach)
        )
    left.set_ylabel("second coordinate")
    straight = np.hypot(keys.x - query.x.iloc[0], keys.y - query.y.iloc[0])
    right.plot(straight, keys.weight, "o", alpha=0.7)
    right.set(title="one curve only when κ = 0", xlabel="straight-line distance to the key", ylabel="weight")
    right.set_yscale("log")
    right.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return figure


@themed
def paths(table: pd.DataFrame) -> Figure:
    """[start, step, layer, head, curvature, effective_curvature]: a line a head, coloured by how it began."""
    table = table.reset_index(drop=True)
    heads = table.sort_values("step").groupby(["start", "layer", "head"]).kind
    table = table.assign(unit=heads.ngroup(), began=heads.transform("first"))
    look = {"hue": "began", "palette": _COLOURS, "lw": 0.8, "alpha": 0.7, "legend": False}
    groups, measures = list(table.groupby("start", sort=False)), ["curvature", "effective_curvature"]
    figure, axes = panels(len(groups), 2 + 2.3 * len(groups), 5.4, rows=2, sharex=True, sharey="row")
    for row, measure in zip(axes.reshape(2, -1), measures, strict=True):
        for ax, (start, rows) in zip(row, groups, strict=True):
            sns.lineplot(rows, x="step", y=measure, units="unit", estimator=None, ax=ax, **look)
            ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            if measure == "curvature":
                ax.axhspan(-FLAT_WITHIN, FLAT_WITHIN, color=PALETTE[2], alpha=0.2, lw=0)
                ax.set_title(f"{start} start")
        row[0].set_ylabel(LABELS[measure])
    for name, colour in _COLOURS.items():
        axes[0].plot([], [], color=colour, label=f"began {name}")
    axes[0].fill_between([], [], color=PALETTE[2], alpha=0.2, lw=0, label="counted as Euclidean")
    figure.legend(loc="outside upper center", ncols=4)
    return figure


@themed
def census(table: pd.DataFrame) -> Figure:
    """[start, step, seed, *KINDS]: heads of each kind, as means over seeds."""
    means = table.groupby(["start", "step"], sort=False)[KINDS].mean()
    figure, (ax,) = panels(1, 8.5, 1.3 + 0.33 * len(means))
    places = np.arange(len(means)) + 0.5 * pd.factorize(means.index.get_level_values("start"))[0]
    for name, colour in _COLOURS.items():
        bars = ax.barh(
            places, means[name], left=means.cumsum(axis=1)[name] - means[name], color=colour, label=name
        )
        labels = [
            f"{round(count, 1):g}" if count > 0.03 * means.sum(axis=1).max() else "" for count in means[name]
        ]
        ax.bar_label(
            bars, labels, label_type="center", fontsize=9, color="black" if name == KINDS[1] else "white"
        )
    ax.set_yticks(places, [f"{start} start, step {step}" for start, step in means.index])
    ax.set_xlabel("heads")
    ax.invert_yaxis()
    ax.grid(False)
    figure.legend(loc="outside right center")
    return figure
