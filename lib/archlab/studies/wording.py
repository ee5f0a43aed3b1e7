"""A study's results as sentences."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from archlab.data.corpus import read_by
from archlab.model.slots import name_of
from archlab.runs.job import Job
from archlab.variant.registry import GALLERY, look_up

_FEWEST_TOKENS = 200_000  # a little under the default size


def in_words(point: Mapping[str, Any]) -> str:
    """A point of a grid, or a rung of a ladder."""
    return ", ".join(
        f"{name}={name_of(value) if callable(value) else value}" for name, value in point.items()
    )


def own_parts(jobs: Mapping[str, Job]) -> dict[str, str]:
    """By label, the user's classes and functions that set a variant apart, unless its label names them."""
    parts = {label: job.settings.user_parts() for label, job in jobs.items()}
    found = {}
    for label, its in parts.items():
        name = jobs[label].variant
        ours = {(x.slot, x.name) for x in look_up(name).settings.user_parts()} if name in GALLERY else ()
        own = (x for x in its if (x.slot, x.name) not in ours and not all(x in y for y in parts.values()))
        words = [f"{x.slot}={x.name}" for x in own if not re.search(rf"[:=]{re.escape(x.name)}(?!\w)", label)]
        if words:
            found[label] = ", ".join(dict.fromkeys(words))
    return found


def _signed(value: float) -> str:
    return f"{value:+z.3f}".replace("-", "−")


def _verdict(row: Mapping[str, Any], control: str, margin: float, diverged: bool, prefix: str = "") -> str:
    name, verdict = row["variant"], row[f"{prefix}verdict"]
    mean, low, high = (row[prefix + part] for part in ("difference", "ci_low", "ci_high"))
    if math.isnan(low) and verdict == "worse":
        return f"{name} is worse than {control}, since every run of it diverged"
    if math.isnan(low):
        why = "too many runs diverged" if diverged else "the runs vary by as much as the losses themselves"
        return f"{name} cannot be measured against {control}, since {why}"
    if verdict in ("better", "worse"):
        mean, low, high = (mean, low, high) if verdict == "worse" else (-mean, -high, -low)
        return f"{name} is {verdict} than {control} by {mean:.3f} nats ({low:.3f} to {high:.3f})"
    found = f"its loss differs by {_signed(mean)} nats ({_signed(low)} to {_signed(high)})"
    if verdict == "equivalent":
        return f"{name} is equivalent to {control}: {found}, inside the margin of {margin:g}"
    return f"These runs do not settle {name} against {control}: {found}"


def at_scale(row: Mapping[Any, Any], margin: float, whose: str = "") -> str:
    """What its difference has meant in large models. Empty where the record does not say."""
    low, high = (row.get(name, math.nan) for name in ("scale_low", "scale_high"))
    if math.isnan(low):
        return ""
    if low < 0 < high:
        meant = f"anything from a gain of {-low:.3f} to a loss of {high:.3f}"
    else:
        meant = f"a loss of {low:.3f} to {high:.3f}" if low >= 0 else f"a gain of {-high:.3f} to {-low:.3f}"
    words = f"At 100M parameters or more, a result like this{whose} has meant {meant} nats, 8 times in 10"
    verdict = row["verdict"] if pd.isna(row.get("twin_verdict")) else row["twin_verdict"]
    return (
        words + ", so it may still be worth having there" * (verdict == "equivalent" and low < -margin) + "."
    )


def verdicts(
    table: pd.DataFrame,
    control: str,
    twins: Mapping[str, str],
    margin: float,
    gains: Mapping[str, float],
    parts: Mapping[str, str] = {},
) -> list[str]:
    """A sentence or two for each row of a timed table: the ideas first, then any twins.

    Only the idea itself sets a variant apart from its twin, so that sentence comes first. It names
    the variant's own `parts`.
    """
    step = (table.seconds / table.steps).set_axis(table.variant)
    lost = dict(zip(table.variant, table.diverged > 0, strict=True))
    rows = table[table.variant != control].to_dict("records")
    sentences = []
    for row in sorted(rows, key=lambda row: row["variant"] in twins.values()):
        name, twin = row["variant"], twins.get(row["variant"], control)
        named = row | {"variant": f"{name} ({parts[name]})"} if name in parts else row
        rival = f"{control} ({parts[control]})" if control in parts else control
        words = _verdict(named if twin == control else row, rival, margin, lost[name] or lost[control])
        if row["diverged"] and not math.isnan(row["ci_low"]):
            words += f", though {row['diverged']} of its runs diverged"
        if name in gains:
            words += f", worth {gains[name]:.2f} times the tokens"
        if not math.isnan(ratio := step[name] / step[control]):
            words += f", at {ratio:.2f} times the step time"
        said = [f"{words}.", at_scale(row, margin)]
        if twin != control:
            first = _verdict(named, f"its twin {twin}", margin, lost[name] or lost[twin], "twin_")
            said = [f"{first}.", *reversed(said)]
        sentences.append(" ".join(filter(None, said)))
    return sentences


def on_test_data(findings: Mapping[str, str], explored: Mapping[str, str], confirmed: Collection[str]) -> str:
    """What became of the `explored` findings. Each is by label, in words such as "better than baseline"."""

    def listed(labels: Collection[str], found: Mapping[str, str]) -> str:
        groups = {found[x]: [label for label in labels if found[label] == found[x]] for x in labels}
        return "; ".join(f"{', '.join(its)} {'are' if its[1:] else 'is'} {x}" for x, its in groups.items())

    sentences = ["Scored on test data, with fresh seeds."]
    if confirmed:
        sentences = [f"Confirmed with fresh seeds on test data: {listed(confirmed, findings)}."]
    if new := [label for label in findings if label not in confirmed]:
        sentences.append(f"Found on test data: {listed(new, findings)}.")
    if lost := [label for label in explored if findings.get(label) != explored[label]]:
        sentences.append(f"Found on validation data, and not again on test data: {listed(lost, explored)}.")
    return " ".join(sentences if findings or explored else [*sentences, "No effect was settled there."])


def scale(job: Job) -> str:
    settings, batch = job.settings, job.settings.batch_size * job.settings.grad_accum
    words = f"width {settings.d_model}, depth {settings.n_layers}, "
    words += f"{settings.steps:,} steps of {batch} × {settings.max_seq_len} tokens"
    tokenizer = read_by(job.corpus.name, settings.tokenizer)
    return f"{words}, read by {tokenizer}" if tokenizer and settings.task == "language" else words


def too_small(job: Job) -> str:
    if job.tokens >= _FEWEST_TOKENS:
        return ""
    return f"This settles nothing: each run trained on only {job.tokens:,} tokens."
