"""A study's results as sentences."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from archlab.data.corpus import read_by

_FEWEST_TOKENS = 200_000  # a little under the default size, the smallest whose verdicts have a record


def _signed(value: float) -> str:
    return f"{value:+z.3f}".replace("-", "−")


def _verdict(row: Mapping[str, Any], control: str, margin: float, prefix: str = "") -> str:
    name, verdict = row["variant"], row[f"{prefix}verdict"]
    mean, low, high = (row[prefix + part] for part in ("difference", "ci_low", "ci_high"))
    if math.isnan(low) and verdict == "worse":
        return f"{name} is worse than {control}, since every run of it diverged"
    if math.isnan(low):
        return f"{name} cannot be measured against {control}, since too many runs diverged"
    if verdict in ("better", "worse"):
        mean, low, high = (mean, low, high) if verdict == "worse" else (-mean, -high, -low)
        return f"{name} is {verdict} than {control} by {mean:.3f} nats ({low:.3f} to {high:.3f})"
    found = f"its loss differs by {_signed(mean)} nats ({_signed(low)} to {_signed(high)})"
    if verdict == "equivalent":
        return f"{name} is equivalent to {control}: {found}, inside the margin of {margin:g}"
    return f"These runs do not settle {name} against {control}: {found}"


def verdicts(table: pd.DataFrame, study: Any, gains: Mapping[str, float]) -> list[str]:
    """The ideas first, then any twins."""
    step = (table.seconds / table.steps).set_axis(table.variant)
    rows = table[table.variant != study.baseline].to_dict("records")
    sentences = []
    for row in sorted(rows, key=lambda row: row["variant"] in study.twins.values()):
        name, words = row["variant"], _verdict(row, study.baseline, study.margin)
        if row["diverged"] and not math.isnan(row["ci_low"]):
            words += f", though {row['diverged']} of its runs diverged"
        if name in gains:
            words += f", worth {gains[name]:.2f} times the tokens"
        if not math.isnan(ratio := step[name] / step[study.baseline]):
            words += f", at {ratio:.2f} times the step time"
        sentences.append(f"{words}.")
        if study.twins.get(name, study.baseline) != study.baseline:
            sentences[-1] += f" {_verdict(row, f'its twin {study.twins[name]}', study.margin, 'twin_')}."
    return sentences


def scale(settings: Mapping[str, Any]) -> str:
    shape = "width {d_model}, depth {n_layers}, {steps:,} steps of {batch_size} × {max_seq_len} tokens"
    return shape.format(**settings | {"batch_size": settings["batch_size"] * settings["grad_accum"]})  # type: ignore[operator]


def too_small(study: Any) -> str:
    tokens = study._jobs[study.baseline].tokens
    words = f"This settles nothing: each run trained on only {tokens:,} tokens."
    return words * (tokens < _FEWEST_TOKENS)


def standing(study: Any) -> str:
    control = study.settings[study.baseline]
    tokenizer = read_by(study._jobs[study.baseline].corpus.name, control["tokenizer"])
    by = f", read by {tokenizer}" if tokenizer and control["task"] == "language" else ""
    rates = ", ".join(f"{label} {its['lr']:.3g}" for label, its in study.settings.items())
    stage = (
        "Confirmed with fresh seeds on test data." if study.split == "test" else "Not confirmed on test data."
    )
    sentences = [
        f"{study.scope}; {scale(control)}{by}.",
        f"Learning rates, {'tuned' if len(study.tuning) else 'not tuned'}: {rates}.",
        stage,
        too_small(study),
        study.left_out,
    ]
    return " ".join(filter(None, sentences))
