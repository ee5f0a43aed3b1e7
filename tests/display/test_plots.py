"""What plots show, from tables alone."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex

from archlab.display import anatomy, charts, plots
from archlab.display.theme import captioned, colours, panels, png

ODD = r"_$\frac{$"


def drawn_lines(ax):
    return [line for line in ax.lines if len(line.get_xdata())]


def test_colours_follow_names():
    assert colours(["a", "b", "baseline"]) == colours(["baseline", "b", "a"])
    assert colours(["swiglu"])["swiglu"] == colours(["swiglu", "baseline"])["swiglu"]
    assert len(set(colours([*"abcdef", "baseline"]).values())) == 7
    table = pd.DataFrame({"variant": ["uniform-init", "baseline"], "step": 1, "loss": [1.0, 2.0]})
    for figure in (plots.curves(table), plots.validation_curves(table)):
        shown = {line.get_ydata()[0]: to_hex(line.get_color()) for line in drawn_lines(figure.axes[0])}
        assert shown == {1: colours(table.variant)["uniform-init"].lower(), 2: "#0072b2"}


def test_seeds_are_joined():
    runs = pd.DataFrame(
        {"variant": [*"abab"], "seed": [0, 0, 1, 1], "score": [1.0, 2, 3, 4], "mean": 2, "mean_high": 3}
    )
    assert [list(line.get_xdata()) for line in plots.seed_scores(runs).axes[0].lines[:2]] == [[1, 2], [3, 4]]


def test_a_line_is_the_plain_mean_in_every_panel_of_a_logarithmic_row():
    table = pd.DataFrame({"x": 1, "y": [1.0, 99.0] * 2, "by": "a", "panel": [*"ppqq"]})
    figure = charts.lines(table, "x", "y", "by", "panel", log=["y"])
    assert [drawn_lines(ax)[0].get_ydata()[0] for ax in figure.axes] == [50, 50]


def test_an_open_verdict_says_why():
    table = pd.DataFrame({"variant": [*"ab"], "difference": 0.02, "ci_low": [0.001, -0.01], "ci_high": 0.04})
    words = [text.get_text() for text in plots.verdicts(table.assign(verdict="inconclusive")).axes[0].texts]
    assert words == ["inconclusive,\ngiven 2 comparisons", "inconclusive"]


PLOTS = {
    "curves": plots.curves,
    "validation": plots.validation_curves,
    "tuning": plots.tuning,
    "seeds": plots.seed_scores,
    "points": lambda table: charts.points(table, ["score"], "variant"),
    "report card": plots.report_card,
}


def scores(names, values):
    table = pd.DataFrame({"variant": names, "seed": 0, "step": 1, "lr": 0.01, "x": 4, "chosen": True})
    measured = dict.fromkeys(["loss", "val_loss", "score", "value", "mean", "mean_high"], values)
    return table.assign(measure="recall accuracy", **measured)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[1.0, np.nan], np.nan], ids=["one diverged", "all diverged"])
@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_a_users_name_stays_text_and_is_listed_even_if_its_runs_diverged(plot, values):
    figure = plot(scores(["1e5", ODD], values))
    png(figure)
    labels = [text.get_text() for text in (*figure.legends[0].texts, *figure.axes[0].get_yticklabels())]
    assert {"1e5", f"\u200b{ODD}"} <= set(labels) and not pyplot.get_fignums()


def test_a_long_legend_fits_its_figure():
    figure = plots.validation_curves(scores([f"variant {n}" for n in range(25)], 1.0))
    png(figure)
    legend = figure.legends[0].get_window_extent()
    assert legend.y0 >= 0 and legend.y1 <= figure.bbox.y1


def test_a_heatmap_keeps_its_rows_and_columns_in_place():
    matrix = np.arange(6.0).reshape(2, 3)
    ax = anatomy.heatmaps(anatomy.grids({"": matrix}), "x", "y", "value", columns=["a", " ", "\0"]).axes[0]
    assert (ax.collections[0].get_array() == matrix).all() and ax.yaxis_inverted()
    assert [text.get_text() for text in ax.get_xticklabels()] == ["a", "·", r"\x00"]


@pytest.mark.parametrize("span", [1.5, 4, 9, 42, 60, 200])
def test_a_logarithmic_axis_has_two_ticks_to_read_it_by(span):
    table = pd.DataFrame({"parameters": [1.5e5, 1.5e5 * span], "mean": [1.0, 2.0], "variant": ["a", "b"]})
    ax = charts.scatter(table, ["parameters"], "mean", "variant", "variant", log=["parameters"]).axes[0]
    low, high = ax.get_xlim()
    assert sum(low <= tick <= high for tick in ax.get_xticks()) >= 2


def test_a_long_caption_takes_no_room_from_its_plot():
    heights = []
    for sentences in (30, 300):
        figure, (ax,) = panels()
        png(captioned(figure, "A caveat or two. " * sentences))
        heights.append(ax.get_position().height * figure.get_figheight())
    assert heights[1] == pytest.approx(heights[0], rel=0.15)
