"""Plots laid over text: a DataFrame in, a Figure out."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from archlab.display.theme import GREY, PALETTE, panels, themed


def _arc_levels(heads: pd.Series) -> dict[int, int]:
    """For each word, how high its arc must be to clear the shorter ones that it overlaps."""
    spans = {word: sorted((word, int(head) - 1)) for word, head in heads.items() if head}
    levels: dict[int, int] = {}
    for word in sorted(spans, key=lambda word: spans[word][1] - spans[word][0]):
        left, right = spans[word]
        under = [levels[other] for other in levels if spans[other][0] < right and left < spans[other][1]]
        levels[word] = 1 + max(under, default=0)
    top = 1 + max(levels.values(), default=0)
    return {word: levels.get(word, top) for word in heads.index}  # the root's arrow comes from above them all


def _draw_arcs(ax: Axes, heads: pd.Series, labels: pd.Series, colours: pd.Series, side: int) -> None:
    """An arrow to each word from its head, above the sentence if `side` is 1, and below if it is -1."""
    for word, level in _arc_levels(heads).items():
        head, colour, height = heads[word], colours[word], side * (0.4 + level)
        start = head - 1 + 0.12 * np.sign(word + 1 - head) if head else word
        if head:
            ax.plot([start, start, word], [side * 0.4, height, height], color=colour, lw=1)
        arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", (word, side * 0.4), (word, height), arrowprops=arrow)
        label = ax.text(
            (start + word) / 2, height, labels[word], color=colour, size=8, ha="center", va="center"
        )
        label.set_bbox({"color": "white", "pad": 1})
        ax.update_datalim([(word, 1.1 * height), (word, -0.6)])


@themed
def tree(table: pd.DataFrame) -> Figure:
    """[form, head, label, gold_head, gold_label], a row a word: our arcs above, and those missed below.

    A sentence with no known tree has no `gold_` columns, and is drawn in black.
    """
    table = table.reset_index(drop=True)
    inches_a_word = max(0.85, 0.07 * table.form.str.len().max())
    figure, (ax,) = panels(1, min(36, 1.5 + inches_a_word * len(table)), 3.8)
    colours = pd.Series("black", table.index)
    if "gold_head" in table:
        wrong = (table["head"] != table.gold_head) | (table.label != table.gold_label)
        colours = wrong.map({False: PALETTE[0], True: PALETTE[1]})
        _draw_arcs(ax, table.gold_head[wrong], table.gold_label, pd.Series(GREY, table.index), side=-1)
        for name, colour in {"right": PALETTE[0], "wrong": PALETTE[1], "the treebank's": GREY}.items():
            ax.plot([], [], color=colour, label=name)
        figure.legend(loc="outside upper right", ncols=3)
    _draw_arcs(ax, table["head"], table.label, colours, side=1)
    for word, form in enumerate(table.form):
        ax.text(word, 0, form, ha="center", va="center", size=9)
    ax.autoscale_view()
    ax.set_xlim(-0.6, len(table) - 0.4)
    ax.set_axis_off()
    return figure


@themed
def shaded(table: pd.DataFrame, scale: str, levels: Sequence[int] | None = None) -> Figure:
    """[line, token, value]: each token on a colour for its value. Lines that are named in words are labelled.

    `scale` names the value, and `levels` are all that it can be, if it is a count.
    """
    lines = dict(list(table.groupby("line", sort=False)))
    figure, (ax,) = panels(1, 11, 1.7 + 0.3 * len(lines))
    colours = ListedColormap(colormaps["YlOrBr"](np.linspace(0.03, 0.6, len(levels) if levels else 64)))
    limits = (min(levels) - 0.5, max(levels) + 0.5) if levels else (table.value.min(), table.value.max())
    shades = ScalarMappable(Normalize(*limits), colours)
    for place, rows in enumerate(lines.values()):
        width = rows.token.str.len().clip(lower=1).to_numpy()
        bars = ax.barh(place, width, 0.85, width.cumsum() - width, color=shades.to_rgba(rows.value), lw=0)
        ax.bar_label(bars, rows.token.str.replace("\n", "↵"), label_type="center", family="monospace", size=9)
    ax.set_yticks(range(len(lines)), [name if isinstance(name, str) else "" for name in lines])
    ax.set(xticks=[], frame_on=False, ylim=(len(lines) - 0.5, -0.5))
    ax.grid(False)
    figure.colorbar(shades, ax=ax, label=scale, ticks=levels, location="bottom", shrink=0.4, aspect=30)
    return figure
