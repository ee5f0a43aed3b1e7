"""Published effects beside measured ones."""

import pandas as pd
from matplotlib.figure import Figure

from archlab.display.charts import name_rows
from archlab.display.theme import GREY, MARKERS, PALETTE, panels, themed
from archlab.ideas.known.analysis.results import scored
from archlab.studies.record import NEAR

_LINEAR = 0.1  # nats, beyond which the axis is logarithmic
_TICKS = (-0.2, -0.1, -0.05, 0, 0.05, 0.1, 0.2, 0.5, 1)


@themed
def agreement(table: pd.DataFrame) -> Figure:
    """`effect`'s rows: a line for each change, and a panel for each protocol."""
    table = scored(table)
    published = table.drop_duplicates("change").sort_values("published", ignore_index=True)
    place = dict(zip(published.change, published.index, strict=True))
    count = table.protocol.nunique()
    figure, axes = panels(count, 3.2 + 3.9 * count, 1.9 + 0.3 * len(place), sharex=True, sharey=True)
    for ax, (protocol, rows) in zip(axes, table.groupby("protocol", sort=False), strict=True):
        ax.axvline(0, color=GREY, lw=0.8)
        band = {"color": "#dddddd", "label": f"within {NEAR} of it"}
        ax.barh(published.index, 2 * NEAR, 0.6, published.published - NEAR, **band)
        ax.plot(published.published, published.index, "|", color="black", ms=13, mew=2, label="published")
        kinds = {"agrees": rows[rows.agrees], "too far, wrong sign or false alarm": rows[~rows.agrees]}
        for index, (label, its) in enumerate(kinds.items()):
            look = {"fmt": MARKERS[index], "color": PALETTE[index], "ms": 4.5, "label": f"measured: {label}"}
            ax.errorbar(its.measured, its.change.map(place), xerr=its.ci_high - its.measured, **look)
        ax.set_xscale("symlog", linthresh=_LINEAR, linscale=1.2)
        ax.set_xticks(_TICKS, [f"{tick:g}".replace("-", "−") for tick in _TICKS], size=8)
        ax.set(title=str(protocol), xlabel=f"effect on loss (nats); log scale beyond ±{_LINEAR}")
    ends = pd.concat([table.ci_low, table.ci_high, table.published - NEAR, table.published + NEAR])
    ends = ends.clip(_TICKS[0] * 2, _TICKS[-1])
    axes[0].set_xlim(1.2 * min(ends.min(), -_LINEAR), 1.2 * max(ends.max(), _LINEAR))
    name_rows(axes[0], published.change)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2 * min(count, 2))
    return figure
