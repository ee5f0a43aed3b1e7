"""Plots of training and of studies: a DataFrame in, a Figure out.

Where a table has a `corpus` column, most of them draw a panel for each corpus.
"""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from archlab.display.charts import add_legend, draw_lines, lines, name_rows, plain_ticks, series_styles
from archlab.display.labels import AXES, LABELS
from archlab.display.theme import GREY, PALETTE, VERDICT_COLOURS, colours, legend_text, panels, themed
from archlab.files import visible

LOSS = LABELS["loss"]
_LINE, _LETTER = 0.17, 0.085  # inches
_MOST_BANDS = 7  # more would hide each other
_MARGIN: dict[str, Any] = {"color": PALETTE[5], "alpha": 0.2, "lw": 0}
_AGAINST_BEST = {"best": "the best", "worse": "worse than the best", "equivalent": "as good as the best"}


def _by_corpus(table: pd.DataFrame, height: float = 3.2, **options: Any) -> tuple[Figure, list[Any]]:
    """A figure, and for each corpus its panel and its rows."""
    groups = list(table.groupby("corpus", sort=False)) if "corpus" in table else [("", table)]
    figure, axes = panels(len(groups), 3.5 + 3.5 * len(groups), height, **options)
    for ax, (corpus, _) in zip(axes, groups, strict=True):
        ax.set_title(str(corpus))
    return figure, [(ax, rows) for ax, (_, rows) in zip(axes, groups, strict=True)]


def _by_rows(table: pd.DataFrame, names: list[Any], least: float) -> tuple[Figure, list[Any]]:
    """`_by_corpus`, with a row of at `least` so many inches for each name, and room for the longest."""
    each = [1, *(legend_text(name).count("\n") + 1 for name in names), 1]
    lines = max(map(sum, pairwise(each))) / 2  # two neighbours share the space between their rows
    height = 1.6 + max(least, _LINE * lines + 0.12) * len(names)
    figure, groups = _by_corpus(table, height, sharey=True)
    _widen(figure, names)
    return figure, groups


def _widen(figure: Figure, names: Iterable[Any]) -> None:
    """So that long names take no room from the panels."""
    lines = (line for name in names for line in legend_text(name).split("\n"))
    letters = max(
        (len(x) + sum(unicodedata.east_asian_width(c) in "WF" for c in x) for x in lines), default=0
    )
    figure.set_figwidth(figure.get_figwidth() + _LETTER * max(0, letters - 14))


def _smoothed(losses: pd.Series) -> pd.Series:
    return losses.rolling(max(1, len(losses) // 50), min_periods=1, center=True).mean()


@themed
def curves(history: pd.DataFrame) -> Figure:
    """[variant, step, loss, run?, val_loss?]: each run's training loss as a line, and validation as dots."""
    figure, groups = _by_corpus(history if "run" in history else history.assign(run=0))
    palette = colours(history.variant)
    for ax, rows in groups:
        looks = {"x": "step", "hue": "variant", "palette": palette, "legend": False, "ax": ax}
        smooth = rows.assign(loss=rows.groupby(["variant", "run"]).loss.transform(_smoothed))
        sns.lineplot(smooth, y="loss", units="run", estimator=None, lw=1.1, **looks)
        if "val_loss" in rows:
            sns.scatterplot(rows, y="val_loss", s=20, zorder=3, **looks)
        ax.set(xlabel="step", ylabel=LOSS)
        start = rows.groupby(["variant", "run"]).loss.first().median()
        if rows.loss.max() > 3 * start > 0:  # a run that diverged would flatten the rest
            ax.set_ylim(0, 1.5 * start)
    figure.axes[0].plot([], [], color=GREY, label="training, smoothed")
    if "val_loss" in history:
        figure.axes[0].plot([], [], "o", color=GREY, label="validation")
    add_legend(figure, {name: {"color": colour} for name, colour in palette.items()})
    return figure


@themed
def validation_curves(table: pd.DataFrame) -> Figure:
    """[variant, seed, step, loss]: the mean over seeds as a line and, for a few variants, their range."""
    figure = lines(table, "step", "loss", "variant")
    figure.axes[0].set_ylabel(f"validation {LOSS}")
    if table.variant.nunique() > _MOST_BANDS:
        for band in figure.axes[0].collections:
            band.set_visible(False)
    _widen(figure, table.variant.unique())
    return figure


@themed
def tuning(table: pd.DataFrame) -> Figure:
    """[variant, lr, score, chosen]: loss against learning rate, with the chosen rate ringed."""
    if "options" in table:  # a line for each point of a grid
        table = table.assign(variant=table.variant + (": " + table.options).where(table.options > "", ""))
    figure, groups = _by_corpus(table, 3.6)
    styles = series_styles(table.variant)
    for ax, trials in groups:
        draw_lines(ax, trials, "lr", "score", "variant", styles, band=False)
        ax.scatter(trials.lr, trials.score, 6, trials.variant.map(colours(styles)))  # each seed's own
        means = trials.groupby(["variant", "lr"], as_index=False).agg({"score": "mean", "chosen": "any"})
        best = means[means.chosen]
        ax.plot(best.lr, best.score, "o", ms=10, mfc="none", mec="black", label="chosen")
        for variant, lost in trials[trials.score.isna()].groupby("variant"):
            along_the_top = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(lost.lr, np.ones(len(lost)), "x", ms=6, color=styles[variant]["color"], **along_the_top)
        ax.set(xscale="log", xlabel="learning rate", ylabel=f"validation {LOSS}")
        # Variants may be tried at rates that lie close together, so only one series of doublings gets ticks.
        doublings = np.log2(trials.lr / trials.lr[trials.variant == trials.variant.mode()[0]].min())
        rates = trials.lr[(doublings - doublings.round()).abs() < 1e-3]
        plain_ticks(ax.xaxis, rates.map("{:.3g}".format).astype(float))
        ax.tick_params("x", labelrotation=45 if rates.nunique() > 5 else 0)
    if table.score.isna().any():
        figure.axes[0].plot([], [], "x", ms=6, color=GREY, label="diverged")
    add_legend(figure, styles)
    _widen(figure, styles)
    return figure


@themed
def seed_scores(table: pd.DataFrame) -> Figure:
    """[variant, seed, score, mean, mean_high]: the runs, joined by seed, and their means with intervals."""
    names = list(table.variant.unique())
    table = table.assign(row=table.variant.map(names.index))
    figure, groups = _by_rows(table, names, 0.45)
    for ax, runs in groups:
        scores = runs.pivot(index="row", columns="seed", values="score")
        ax.plot(scores, scores.index - 0.15, color="#bbbbbb", lw=0.7, zorder=1)
        ax.scatter(runs.score, runs.row - 0.15, 16, runs.variant.map(colours(names)), zorder=2)
        means = runs.drop_duplicates("variant")
        half = means.mean_high - means["mean"]
        ax.errorbar(means["mean"], means.row + 0.15, xerr=half, fmt="kD", label="mean, interval")
        ax.set_xlabel(LOSS)
        name_rows(ax, names)
    add_legend(figure, {"one seed": {"color": "#999999", "marker": "o", "lw": 0.7}})
    return figure


def _why_open(row: Mapping[str, Any], table: pd.DataFrame, margin: float, level: float) -> str:
    """Why a row is `inconclusive`, if it looks as though it should not be. `table` is its study's."""
    low, high = row["ci_low"], row["ci_high"]
    reach = max(abs(low), abs(high))
    inside, misses_zero = reach < margin, low * high > 0
    lost = table.get("diverged", pd.Series(0, table.index))[table.verdict == "control"].any()
    if not (table.verdict == "control").any():  # as in `judge`'s own table
        lost = row.get("pairs", 0) < row.get("seeds", 0)
    if math.isnan(reach):
        return (
            "as runs diverged"
            if lost
            else "too few runs"
            if row.get("pairs", 2) < 2
            else "runs vary too much"
        )
    if not (inside or misses_zero):
        return "just past the margin" if reach < 1.25 * margin else ""
    if lost:
        return "as runs diverged"
    # An interval inside the margin has a p under half the error rate, and Holm's rule at most multiplies it.
    comparisons = (table.verdict != "control").sum()
    if not misses_zero and row.get("p_equivalence", 0) > comparisons * (1 - level) / 2:
        return "judged at a smaller margin"
    return f"given {comparisons} comparisons" if comparisons > 1 else "by its corrected test"


def _verdict_label(row: Mapping[str, Any], table: pd.DataFrame, margin: float, level: float) -> str:
    if row.get("diverged", 0) > 0:
        return f"{row['verdict']}\n{row['diverged']:.0f} diverged"
    reason = row["verdict"] == "inconclusive" and _why_open(row, table, margin, level)
    return f"inconclusive,\n{reason}" if reason else str(row["verdict"])


def _log_beyond_margin(ax: Any, which: str, rows: pd.DataFrame, margin: float) -> bool:
    """Scale the "x" or "y" axis so, if one large effect would otherwise flatten the rest."""
    if not 0 < 10 * margin < rows.difference.abs().max():
        return False
    getattr(ax, f"set_{which}scale")("symlog", linthresh=margin, linscale=0.7)
    plain_ticks(getattr(ax, f"{which}axis"), margin * np.array([-250, -25, -5, -1, 0, 1, 5, 25, 250]))
    ends = pd.concat([rows.ci_low, rows.difference, rows.ci_high])
    ax.set(**{f"{which}lim": (1.5 * min(ends.min(), -margin), 1.5 * max(ends.max(), margin))})
    return True


@themed
def verdicts(table: pd.DataFrame, margin: float = 0.02, level: float = 0.95) -> Figure:
    """`judge`'s table: each difference and its interval, against the margin.

    An ablation's table also says how each case stands to the best of them.
    """
    controls = table.variant[table.verdict == "control"]
    control = visible(controls.iloc[0]) if len(controls) else "the control"
    names = list(table.variant[table.verdict != "control"].unique())
    figure, groups = _by_rows(table, names, 0.55 if len(names) < 8 else 0.4)
    for ax, study in groups:
        rows = study[study.verdict != "control"]
        labels = [_verdict_label(row, study, margin, level) for row in rows.to_dict("records")]
        room = 7 + 72 * _LETTER * max((len(x) for label in labels for x in label.split("\n")), default=0)
        ax.axvspan(-margin, margin, **_MARGIN)
        ax.axvline(0, color=GREY, lw=0.8)
        for row, label in zip(rows.to_dict("records"), labels, strict=True):
            y, colour = names.index(row["variant"]), VERDICT_COLOURS.get(row["verdict"], GREY)
            ax.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, lw=2)
            ax.plot(row["difference"], y, "o", color=colour, ms=5)
            # In points from the panel's edge, since an offset that grew with it would defeat the layout.
            beside = {"xy": (1, y), "xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
            ax.annotate(label, xytext=(6, 0), color=colour, va="center", **beside)
            if "against_best" in row:
                words = _AGAINST_BEST.get(row["against_best"], "may be as good as the best")
                ax.annotate(words, xytext=(room + 12, 0), color=GREY, va="center", **beside)
        note = f"{level * 100:g}% interval; shaded: ±{margin:g}"
        note += ", log scale beyond" * _log_beyond_margin(ax, "x", rows, margin)
        about = textwrap.fill(f"loss minus that of {control}", 60, max_lines=4, placeholder="…")
        about += "\n" if len(about) > 32 else " "
        ax.set_xlabel(f"{about}(nats per token; left is better)\n{note}")
        name_rows(ax, names)
    figure.set_figwidth(figure.get_figwidth() + len(groups) * (0.7 + 2.3 * ("against_best" in table)))
    figure.set_figheight(figure.get_figheight() + 0.1 + _LINE * (figure.axes[0].get_xlabel().count("\n") - 1))
    return figure


@themed
def ladder(table: pd.DataFrame, margin: float = 0.02, level: float = 0.95) -> Figure:
    """A ladder's table: each variant's difference and its interval, rung by rung."""
    flops = table.groupby("rung", sort=False).training_flops.first().sort_values(kind="stable")
    control = visible(table.variant[table.verdict == "control"].iloc[0])
    control = control if len(control) <= 24 else "the control"  # which the caption names
    table = table[table.verdict != "control"]
    widest = max(len(part) for rung in flops.index for part in rung.split(", "))
    figure, (ax,) = panels(width=max(8, 3 + _LETTER * (widest + 2) * len(flops)), height=3.8)
    ax.axhspan(-margin, margin, label=f"margin, ±{margin:g}", **_MARGIN)
    ax.axhline(0, color=GREY, lw=0.8)
    styles = series_styles(table.variant)
    apart = min(0.06, 0.6 / len(styles))  # so that no interval hides another
    for index, (variant, style) in enumerate(styles.items()):
        rows = table[table.variant == variant].set_index("rung").loc[flops.index]
        x = np.arange(len(rows)) + apart * (index - (len(styles) - 1) / 2)
        ax.errorbar(x, rows.difference, rows.ci_high - rows.difference, **style)
    names = [rung.replace(", ", "\n") + f"\n{count:.1e}" for rung, count in flops.items()]
    ax.set_xticks(range(len(names)), names)
    ax.set(xlabel=f"rung, and the FLOPs to train {control}", xlim=(-0.4, len(names) - 0.6))
    note = "\nlog scale beyond the margin" * _log_beyond_margin(ax, "y", table, margin)
    ax.set_ylabel(f"loss minus {control}\n(nats per token, {level * 100:g}% interval){note}")
    add_legend(figure, styles)
    _widen(figure, styles)
    return figure


@themed
def report_card(table: pd.DataFrame, passing: float = 0.9) -> Figure:
    """[measure, variant, x, value]: a panel for each measure, with a line at the `passing` accuracy."""
    groups, styles = list(table.groupby("measure", sort=False)), series_styles(table.variant)
    columns, rows = np.clip(len(groups), 1, 3), max(1, math.ceil(len(groups) / 3))
    figure, axes = panels(columns, 1.8 + 3.2 * columns, 0.5 + 2.7 * rows, rows)
    for ax, (measure, found) in zip(axes, groups, strict=False):
        draw_lines(ax, found, "x", "value", "variant", styles)
        ax.set(xscale="log", xlabel=AXES[str(measure)], ylabel=measure)
        powers_of_two = found.x[np.isclose(np.log2(found.x) % 1, 0)]
        plain_ticks(ax.xaxis, powers_of_two if found.x.nunique() > 6 else found.x.round(2))
        if "accuracy" in str(measure):
            ax.axhline(passing, color=GREY, lw=0.8, ls=":")
            ax.set_ylim(-0.03, 1.03)
    for ax in axes[len(groups) :]:
        ax.set_axis_off()
    add_legend(figure, styles)
    return figure


@themed
def loss_by_cost(table: pd.DataFrame) -> Figure:
    """[variant, family, mean, mean_high, seconds]: a row a variant, best first."""
    table = table.sort_values("mean", ignore_index=True)
    figure, (loss, time) = panels(2, 9, 1.5 + 0.24 * len(table), sharey=True, width_ratios=[2, 1])
    styles = series_styles(table.family.sort_values())
    for family, rows in table.groupby("family"):
        colour, marker = styles[family]["color"], styles[family]["marker"]
        loss.errorbar(rows["mean"], rows.index, xerr=rows.mean_high - rows["mean"], fmt=marker, color=colour)
        time.barh(rows.index, rows.seconds, 0.6, color=colour)
    name_rows(loss, table.variant)
    loss.set_xlabel(f"{LOSS}, 95% interval")
    time.set_xlabel(LABELS["seconds"])
    add_legend(figure, styles)
    return figure


@themed
def changes(table: pd.DataFrame) -> Figure:
    """[piece, change, ci_high]: how far the loss rises without each piece."""
    figure, (ax,) = panels(1, 7, 1.4 + 0.28 * len(table))
    ax.axvline(0, color=GREY, lw=0.8)
    ax.errorbar(table.change, range(len(table)), xerr=table.ci_high - table.change, fmt="o")
    ax.set_xlabel(f"rise in {LOSS} without it, and its interval")
    name_rows(ax, table.piece)
    return figure


@themed
def seeds_needed(table: pd.DataFrame) -> Figure:
    """[variant, effect, seeds]: how many seeds it takes to find an effect of each size."""
    across = "corpus" if "corpus" in table else None
    figure = lines(table, "effect", "seeds", "variant", across, log=["effect", "seeds"])
    figure.axes[0].set_ylabel("seeds for 80% power")
    ticks = (2, 5, 10, 20, 50, 100, 200, 500, 2000, 10_000)
    plain_ticks(figure.axes[0].yaxis, (n for n in ticks if n <= max(10, 1.5 * table.seeds.max())))
    return figure


@themed
def wrong_winners(table: pd.DataFrame) -> Figure:
    """[variant, same_seed, other_seeds]: how often one run each ranks a pair against their means."""
    names = list(table.variant.unique())
    figure, groups = _by_corpus(table, 1.6 + 0.55 * len(names), sharey=True)
    for ax, rows in groups:
        shares = rows.melt("variant", ["same_seed", "other_seeds"], "runs", "wrong")
        shares["runs"] = shares.runs.str.replace("_", " ")
        sns.barplot(shares, x="wrong", y="variant", hue="runs", order=names, orient="y", saturation=1, ax=ax)
        for bars in ax.containers:
            ax.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=9)
        ax.set(xlabel="pairs of runs with the wrong winner", xlim=(0, 1))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        name_rows(ax, names)
    add_legend(figure)
    return figure


@themed
def calibration(table: pd.DataFrame) -> Figure:
    """[effect_size, rate, error, theory]: how often `judge` calls a difference, simulated and in theory."""
    figure, (ax,) = panels(width=7)
    ax.plot(table.effect_size, table.theory, color=GREY, label="noncentral t")
    ax.errorbar(table.effect_size, table.rate, 2 * table.error, fmt="o", label="judge, ±2 standard errors")
    ax.set(xlabel="true difference (standard deviations)", ylabel="studies called better or worse")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return figure


_IN_A_RACE = {"kept": (PALETTE[2], "o"), "dropped": (GREY, "x"), "unsettled": (PALETTE[4], "^")}
_FAR_BEHIND = 0.1  # nats above the start, beyond which an idea is drawn at the edge
_MOST_NAMED = 60


def _cut(text: str, most: int) -> str:
    return visible(text if len(text) <= most else f"{text[: most - 1]}…")


@themed
def race(table: pd.DataFrame) -> Figure:
    """`Race.course`: the champion's loss over time, with each idea as a point, and why it ended as it did."""
    ideas = table[table.status != "start"].sort_values("hours", kind="stable", ignore_index=True)
    listed = ideas.head(_MOST_NAMED) if len(ideas) <= _MOST_NAMED else ideas[ideas.status == "kept"]
    heights = [3.6, 0.2 + 0.155 * len(listed)]
    figure, (ax, key) = panels(1, 9.5, sum(heights), 2, height_ratios=heights)
    # Heats end in bunches, so the ideas are spaced evenly, and the clock goes along the top.
    ideas["x"], start = ideas.index + 1, table.loss[table.status == "start"].iloc[0]
    winners, edge = ideas[ideas.champion], start + _FAR_BEHIND
    losses = [start, *winners.loss]
    ax.step(
        [0, *winners.x, len(ideas)],
        [*losses, losses[-1]],
        where="post",
        color=PALETTE[0],
        label="the champion",
    )
    points = ideas.assign(y=ideas.loss.clip(upper=edge)).dropna(subset="y")
    for status, its in points.groupby("status"):
        colour, marker = _IN_A_RACE.get(str(status), (PALETTE[1], "s"))
        ax.plot(its.x, its.y, marker, color=colour, ms=5, label=status)
    timed = ideas.dropna(subset="hours").iloc[::-1].iloc[:: len(ideas) // 8 + 1]
    clock = ax.secondary_xaxis("top")
    clock.set_xticks(timed.x, [f"{60 * x:.0f}" for x in timed.hours])
    clock.set_xlabel("minutes into the race")
    ax.xaxis.get_major_locator().set_params(integer=True)
    if (points.loss > edge).any():
        ax.axhline(edge, color=GREY, lw=0.6, ls=":", label="this, or further behind")
    ax.set(xlabel="ideas, numbered as they were judged", ylabel="validation loss (nats)")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    key.set(ylim=(max(len(listed), 1), 0))
    key.set_axis_off()
    for line, (number, row) in enumerate(listed.iterrows()):
        colour, _ = _IN_A_RACE.get(row.status, (PALETTE[1], ""))
        cells = f"{number + 1}", _cut(row.idea, 32), row.status, _cut(row.reason, 105)
        for x, text in zip((0, 0.035, 0.29, 0.38), cells, strict=True):
            key.text(
                x,
                line + 0.5,
                text,
                size=7.5,
                va="center",
                color=colour if text == row.status else "black",
                in_layout=False,
            )
    return figure
