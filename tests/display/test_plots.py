"""What plots show, from tables alone."""

from itertools import combinations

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


@pytest.mark.parametrize(
    ("row", "control", "margin", "reason"),
    [
        ({"ci_low": np.nan, "ci_high": np.nan, "pairs": 1}, {}, 0.02, "too few runs"),
        ({"ci_low": np.nan, "ci_high": np.nan}, {}, 0.02, "runs vary too much"),
        ({"p_equivalence": 0.06}, {}, 0.02, "given 3 comparisons"),
        ({"p_equivalence": 0.01}, {"diverged": 1}, 0.02, "as runs diverged"),
        ({"diverged": 1}, {}, 0.02, "1 diverged"),
        ({"ci_high": 0.0204}, {}, 0.02, "just past the margin"),
        ({"ci_low": -0.0204}, {}, 0.02, "just past the margin"),
        ({"ci_high": 0.05, "p_equivalence": 0.6}, {}, 0.1, "judged at a smaller margin"),
    ],
)
def test_an_open_verdict_inside_the_margin_says_why(row, control, margin, reason):
    usual = {"verdict": "inconclusive", "difference": 0, "ci_low": -0.01, "ci_high": 0.019, "pairs": 3}
    rows = [usual | row, usual, usual, {"verdict": "control"} | control]
    table = pd.DataFrame(rows).assign(variant=[*"abcd"])
    assert plots.verdicts(table, margin).axes[0].texts[0].get_text().endswith(f"\n{reason}")


def crowded(count):
    """A study's table, in which each name is long and differs from the rest only at its end."""
    stem = "feed_forward=experiments/gated_units.py:SwiGLU + rotary positions + a long warm-up + dropout, "
    gaps = np.linspace(0, 0.6, count)
    table = pd.DataFrame(
        {"variant": [f"{stem * (1 + n % 2)}take {n}" for n in range(count)], "difference": gaps}
    )
    table = table.assign(ci_low=gaps - 0.05, ci_high=gaps + 0.05, mean=2 + gaps, mean_high=2.1 + gaps)
    table = table.assign(verdict=["control"] + ["inconclusive"] * (count - 1), against_best="inconclusive")
    return table.assign(score=2 + gaps, loss=2 + gaps, seed=0, chosen=True)


def along(table, name, values):
    return pd.concat([table.assign(**{name: x}) for x in values], ignore_index=True)


EXPORTED = {
    "verdicts": plots.verdicts,
    "seeds": plots.seed_scores,
    "curves": lambda table: plots.validation_curves(along(table, "step", [100, 1200])),
    "tuning": lambda table: plots.tuning(along(table, "lr", 0.001 * 2.0 ** np.arange(7))),
    "ladder": lambda table: plots.ladder(
        along(table, "rung", [f"d_model={2**n}, n_layers={n}" for n in range(5, 11)]).assign(
            training_flops=1e12
        )
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [2, 15])
@pytest.mark.parametrize("plot", EXPORTED.values(), ids=EXPORTED)
def test_no_label_is_clipped_or_overprinted(plot, count):
    figure = plot(crowded(count))
    png(figure)
    (ax,) = figure.axes
    texts = [ax.xaxis.label, ax.yaxis.label, *ax.texts, *(x for one in figure.legends for x in one.texts)]
    for axis in (ax.xaxis, ax.yaxis):
        low, high = sorted(axis.get_view_interval())
        texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    texts = [text for text in texts if text.get_text()]
    for text in texts:
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners()), text
    for one, other in combinations((x for x in texts if x.get_rotation() in (0, 90)), 2):
        assert not one.get_window_extent().overlaps(other.get_window_extent()), (one, other)
    assert any(" ".join(x.get_text().split()).endswith(f"take {count - 1}") for x in texts)
    assert ax.get_position().width * figure.get_figwidth() > 3.5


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
