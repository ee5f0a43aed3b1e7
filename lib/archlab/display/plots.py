"""Plots of training and of verdicts: a DataFrame in, a Figure out."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from archlab.display.theme import (
    GREY,
    MARKERS,
    PALETTE,
    VERDICT_COLOURS,
    colours,
    legend_text,
    panels,
    themed,
)
from archlab.files import visible

LOSS = "loss (nats per token)"


def _by_corpus(table: pd.DataFrame, height: float = 3.2, **options: Any) -> tuple[Figure, list[Any]]:
    """A panel for each corpus in the table, each with its rows."""
    groups = list(table.groupby("corpus", sort=False)) if "corpus" in table else [("", table)]
    figure, axes = panels(len(groups), 3.5 + 3.5 * len(groups), height, **options)
    for ax, (corpus, _) in zip(axes, groups, strict=True):
        ax.set_title(str(corpus))
    return figure, [(ax, rows) for ax, (_, rows) in zip(axes, groups, strict=True)]


def _legend(figure: Figure, ax: Axes) -> None:
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center")


def log_axis(axis: Any, ticks: Iterable[float]) -> None:
    axis.set_ticks(sorted(set(ticks)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


@themed
def curves(history: pd.DataFrame) -> Figure:
    """[variant, step, loss, val_loss, corpus?]: training loss as a line, validation estimates as dots."""
    figure, groups = _by_corpus(history)
    colour = colours(history.variant)
    for ax, table in groups:
        for variant, rows in table.groupby("variant", sort=False):
            smooth = rows.loss.rolling(max(1, len(rows) // 50), min_periods=1, center=True).mean()
            ax.plot(rows.step, smooth, color=colour[variant], lw=1.2, label=legend_text(variant))
            if "val_loss" in rows:
                ax.plot(rows.step, rows.val_loss, "o", color=colour[variant], ms=4, mec="white", mew=0.5)
        ax.plot([], [], color=GREY, lw=1.2, label="training, smoothed")
        if "val_loss" in table:
            ax.plot([], [], "o", color=GREY, ms=4, label="validation")
        ax.set(xlabel="step", ylabel=LOSS)
        if table.loss.max() > 3 * (start := table[table.step == 1].loss.max()):  # a run that diverged
            ax.set_ylim(0, 1.5 * start)
    _legend(figure, groups[0][0])
    return figure


@themed
def validation_curves(table: pd.DataFrame) -> Figure:
    """[variant, seed, step, loss]: the mean over seeds as a line, and their range as a band."""
    figure, (ax,) = panels(width=7)
    colour = colours(table.variant)
    for marker, (variant, rows) in zip(cycle(MARKERS), table.dropna().groupby("variant", sort=False)):
        spread = rows.groupby("step").loss.agg(["mean", "min", "max"])
        look: Any = {"color": colour[variant], "ms": 4, "lw": 1.3, "label": legend_text(variant)}
        ax.plot(spread.index, spread["mean"], f"{marker}-", **look)
        ax.fill_between(spread.index, spread["min"], spread["max"], color=colour[variant], alpha=0.15, lw=0)
    ax.set(xlabel="step", ylabel=f"validation {LOSS}")
    _legend(figure, ax)
    return figure


@themed
def live_curves(table: pd.DataFrame) -> Figure:
    """[variant, run, step, loss]: a thin line for the smoothed training loss of each run."""
    figure, (ax,) = panels(width=7.5, height=3)
    colour = colours(table.variant)
    for (variant, _), rows in table.groupby(["variant", "run"], sort=False):
        ax.plot(
            rows.step, rows.loss.ewm(halflife=max(1, len(rows) / 50)).mean(), color=colour[variant], lw=0.9
        )
    for variant, its in colour.items():
        ax.plot([], [], color=its, label=legend_text(variant))
    ax.set(xlabel="step", ylabel=f"training {LOSS}")
    ax.set_ylim(top=min(ax.get_ylim()[1], 1.1 * table.groupby("run").loss.first().median()))
    _legend(figure, ax)
    return figure


@themed
def tuning(table: pd.DataFrame) -> Figure:
    """[variant, lr, score, chosen, corpus?]: loss against learning rate, with the chosen rate ringed."""
    if "options" in table:  # a line for each point of a grid
        table = table.assign(variant=table.variant + (": " + table.options).where(table.options > "", ""))
    figure, groups = _by_corpus(table)
    colour = colours(table.variant)
    dashed = pd.Series(colour).duplicated()  # there may be more variants than colours
    for ax, trials in groups:
        for variant, rows in trials.groupby("variant", sort=False):
            means = rows.groupby("lr").score.mean()
            style = "--" if dashed[variant] else "-"
            ax.plot(means.index, means, style, color=colour[variant], lw=1.2, label=legend_text(variant))
            ax.plot(rows.lr, rows.score, "o", color=colour[variant], ms=4)
            lost = rows[rows.score.isna()]
            ax.plot(
                lost.lr, np.ones(len(lost)), "x", color=colour[variant], transform=ax.get_xaxis_transform()
            )
        best = trials[trials.chosen]
        ax.plot(best.lr, best.score, "o", ms=10, mfc="none", mec="black", label="chosen")
        if table.score.isna().any():
            ax.plot([], [], "x", color=GREY, label="diverged")
        ax.set(xscale="log", xlabel="learning rate", ylabel=f"validation {LOSS}")
        doublings = np.log2(trials.lr / trials.lr[trials.variant == trials.variant.mode()[0]].min())
        rungs = trials.lr[(doublings - doublings.round()).abs() < 1e-3]
        log_axis(ax.xaxis, rungs)
        ax.tick_params("x", labelrotation=45 * (rungs.nunique() > 5))
    _legend(figure, groups[0][0])
    return figure


@themed
def seed_scores(table: pd.DataFrame) -> Figure:
    """[variant, seed, score, mean, mean_low, mean_high, corpus?]: the runs, and means with intervals."""
    names = list(dict.fromkeys(table.variant))
    figure, groups = _by_corpus(table, 1.6 + 0.45 * len(names), sharey=True)
    for ax, runs in groups:
        place = runs.variant.map(names.index)
        for _, pair in runs.assign(place=place).sort_values("place").groupby("seed"):
            ax.plot(pair.score, pair.place - 0.15, color="#bbbbbb", lw=0.7, zorder=1)
        ax.scatter(runs.score, place - 0.15, 16, runs.variant.map(colours(names)), zorder=2)
        ax.plot([], [], "o-", color="#999999", ms=4, lw=0.7, label="one seed")
        means = runs.drop_duplicates("variant")
        half = means.mean_high - means["mean"]
        ax.errorbar(
            means["mean"], place[means.index] + 0.15, xerr=half, fmt="kD", ms=4, label="mean, interval"
        )
        ax.set_yticks(range(len(names)), list(map(legend_text, names)))
        ax.set(xlabel=LOSS, ylim=(len(names) - 0.5, -0.5))
    _legend(figure, groups[0][0])
    return figure


@themed
def verdicts(table: pd.DataFrame, margin: float = 0.02, level: float = 0.95) -> Figure:
    """`judge`'s table, perhaps with a corpus column: each difference and its interval, against the margin."""
    control = table[table.verdict == "control"].variant
    table = table[table.verdict != "control"]
    names = list(dict.fromkeys(table.variant))
    figure, groups = _by_corpus(table, 1.7 + 0.55 * len(names), sharey=True)
    for ax, rows in groups:
        ax.axvspan(-margin, margin, color=PALETTE[5], alpha=0.2, lw=0)
        ax.axvline(0, color=GREY, lw=0.8)
        for row in rows.to_dict("records"):
            place, colour = names.index(row["variant"]), VERDICT_COLOURS.get(row["verdict"], GREY)
            ax.plot([row["ci_low"], row["ci_high"]], [place, place], color=colour, lw=2)
            ax.plot(row["difference"], place, "o", color=colour, ms=5)
            words = row["verdict"] + (f"\n{row['diverged']:.0f} diverged" if row.get("diverged") else "")
            if row["verdict"] == "inconclusive" and row["ci_low"] * row["ci_high"] > 0 and "\n" not in words:
                words += f",\ngiven {len(rows)} comparisons" if len(rows) > 1 else ",\nas runs diverged"
            ax.text(1.02, place, words, color=colour, va="center", transform=ax.get_yaxis_transform())
        ax.set_yticks(range(len(names)), list(map(legend_text, names)))
        note = f"{level * 100:g}% interval; shaded: ±{margin:g}"
        if 0 < 10 * margin < rows.difference.abs().max():  # or one large effect would flatten the rest
            ax.set_xscale("symlog", linthresh=margin, linscale=0.7)
            log_axis(ax.xaxis, (0, *(sign * margin * times for sign in (-1, 1) for times in (1, 5, 25, 250))))
            reach = np.nanmax([rows.ci_high.max(), rows.difference.max(), margin])
            back = np.nanmin([rows.ci_low.min(), rows.difference.min(), -margin])
            ax.set_xlim(1.5 * back, 1.5 * reach)
            note += ", log scale beyond"
        against = control.iloc[0] if len(control) else "the control"
        ax.set_xlabel(f"loss minus that of {visible(against)} (nats per token; left is better)\n{note}")
        ax.set_ylim(len(names) - 0.5, -0.5)
    return figure


@themed
def ladder(table: pd.DataFrame, margin: float = 0.02, level: float = 0.95) -> Figure:
    """A `Ladder`'s table: each variant's difference and its interval, rung by rung."""
    rungs = table.drop_duplicates("rung").sort_values("training_flops", kind="stable")
    control, others = table[table.verdict == "control"].variant.iloc[0], table[table.verdict != "control"]
    figure, (ax,) = panels(height=3.8)
    ax.axhspan(-margin, margin, color=PALETTE[5], alpha=0.2, lw=0, label=f"margin, ±{margin:g}")
    ax.axhline(0, color=GREY, lw=0.8)
    colour, count = colours(others.variant), others.variant.nunique()
    for index, (variant, rows) in enumerate(others.groupby("variant", sort=False)):
        rows = rows.set_index("rung").loc[rungs.rung]
        places = np.arange(len(rows)) + 0.06 * (index - (count - 1) / 2)
        look = {"fmt": MARKERS[index % len(MARKERS)] + "-", "ms": 5, "lw": 1.3, "color": colour[variant]}
        ax.errorbar(
            places, rows.difference, rows.ci_high - rows.difference, label=legend_text(variant), **look
        )
    names = [
        f"{rung.replace(', ', chr(10))}\n{flops:.1e}"
        for rung, flops in rungs[["rung", "training_flops"]].values
    ]
    ax.set_xticks(range(len(rungs)), names)
    ax.set(xlabel=f"rung, and the FLOPs to train {visible(control)}", xlim=(-0.4, len(rungs) - 0.6))
    ax.set_ylabel(f"loss minus {visible(control)}\n(nats per token, {level * 100:g}% interval)")
    _legend(figure, ax)
    return figure


@themed
def loss_by_cost(table: pd.DataFrame) -> Figure:
    """[variant, family, mean, mean_low, mean_high, seconds]: a row a variant, best first."""
    table = table.sort_values("mean", ignore_index=True)
    figure, (loss, time) = panels(2, 9, 1.5 + 0.24 * len(table), sharey=True, width_ratios=[2, 1])
    for index, (family, rows) in enumerate(table.groupby("family")):
        look = {"fmt": MARKERS[index % len(MARKERS)], "color": PALETTE[index % 7], "ms": 5, "lw": 1}
        loss.errorbar(
            rows["mean"], rows.index, xerr=rows.mean_high - rows["mean"], label=legend_text(family), **look
        )
        time.barh(rows.index, rows.seconds, 0.6, color=PALETTE[index % 7])
    loss.set_yticks(table.index, map(legend_text, table.variant))
    loss.set(xlabel=f"{LOSS}, 95% interval", ylim=(len(table) - 0.5, -0.5))
    time.set_xlabel("training time (s)")
    _legend(figure, loss)
    return figure


@themed
def changes(table: pd.DataFrame) -> Figure:
    """[piece, change, ci_low, ci_high]: how far the loss rises without each piece."""
    figure, (ax,) = panels(1, 7, 1.4 + 0.28 * len(table))
    ax.axvline(0, color=GREY, lw=0.8)
    ax.errorbar(table.change, range(len(table)), xerr=table.ci_high - table.change, fmt="o", ms=4)
    ax.set_yticks(range(len(table)), map(legend_text, table.piece))
    ax.set(xlabel=f"rise in {LOSS} without it, and its interval", ylim=(len(table) - 0.5, -0.5))
    return figure


@themed
def seeds_needed(table: pd.DataFrame) -> Figure:
    """[variant, effect, seeds, corpus?]: how many seeds it takes to find an effect of each size."""
    figure, groups = _by_corpus(table, sharey=True)
    colour = colours(table.variant)
    for ax, needs in groups:
        for variant, rows in needs.groupby("variant", sort=False):
            ax.plot(
                rows.effect, rows.seeds, "o-", ms=4, lw=1.2, color=colour[variant], label=legend_text(variant)
            )
        ax.set(xscale="log", yscale="log", xlabel="true difference (nats per token)")
        log_axis(ax.xaxis, needs.effect)
        ladder = (2, 5, 10, 20, 50, 100, 200, 500, 2000, 10_000)
        log_axis(ax.yaxis, (n for n in ladder if n <= max(10, 1.5 * table.seeds.max())))
    groups[0][0].set_ylabel("seeds for 80% power")
    _legend(figure, groups[0][0])
    return figure


@themed
def wrong_winners(table: pd.DataFrame) -> Figure:
    """[variant, same_seed, other_seeds, corpus?]: how often one run each ranks a pair against their means."""
    names = list(dict.fromkeys(table.variant))
    figure, groups = _by_corpus(table, 1.6 + 0.55 * len(names), sharey=True)
    for ax, rows in groups:
        for shift, column, label in ((-0.18, "same_seed", "same seed"), (0.18, "other_seeds", "other seeds")):
            bars = ax.barh(rows.variant.map(names.index) + shift, rows[column], 0.34, label=label)
            ax.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=9)
        ax.set_yticks(range(len(names)), list(map(legend_text, names)))
        ax.set(xlabel="pairs of runs with the wrong winner", xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, groups[0][0])
    return figure


@themed
def calibration(table: pd.DataFrame) -> Figure:
    """[effect_size, rate, error, theory]: how often `judge` calls a difference, simulated and in theory."""
    figure, (ax,) = panels(width=7)
    ax.plot(table.effect_size, table.theory, color=GREY, lw=1.2, label="noncentral t")
    ax.errorbar(
        table.effect_size, table.rate, 2 * table.error, fmt="o", ms=4, label="judge, ±2 standard errors"
    )
    ax.set(xlabel="true difference (standard deviations)", ylabel="studies called better or worse")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return figure
