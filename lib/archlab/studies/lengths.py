"""A study's variants at other lengths of training: what a difference is worth, and where it is going."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from pydantic import Field

from archlab.errors import ArchlabError, warn
from archlab.options import Options
from archlab.studies import scaling
from archlab.studies.study import Study

_SHORTER, _LONGER = (0.25, 0.5), (2.0,)
_FEWEST_STEPS = 8


class _Horizon(Options):
    times: float = Field(ge=1, le=100)


def _at(study: Study, labels: Iterable[str], lengths: Sequence[float]) -> pd.DataFrame:
    """[variant, length, score]: two seeds of each, with a whole schedule, at the study's own rates."""
    jobs = {label: study.jobs[label] for label in labels}
    if (steps := min(job.settings.steps for job in jobs.values())) < _FEWEST_STEPS:
        raise ArchlabError(f"a run of {steps} steps is too short to divide; give it at least {_FEWEST_STEPS}")
    asked = [
        (label, length, seed)
        for length in sorted(lengths)[::-1]
        for label in jobs
        for seed in study.seeds[:2]
    ]
    trials = [
        (label, jobs[label].but(steps=round(length * jobs[label].settings.steps), seed=seed))
        for label, length, seed in asked
    ]
    return study.train(trials)[["variant", "score"]].assign(length=[length for _, length, _ in asked])


def _others(study: Study) -> list[dict[Any, Any]]:
    return study.table[study.table.variant != study.baseline].to_dict("records")


def _times(value: float, scale: float) -> str:
    if value in (0, math.inf):
        return f"over {scaling.MOST_GAIN * scale:.2f}" if value else f"under {scaling.LEAST_GAIN * scale:.2f}"
    return f"{value * scale:.2f}"


def gain(study: Study) -> pd.DataFrame:
    control = study.jobs[study.baseline]
    if study.protocol and (small := control.but(steps=2 * control.settings.steps).repeated_text):
        warn(f"at twice the length, {small}")
    own = study.at_best_rates()
    own = own[own.variant == study.baseline].assign(length=1.0)
    curve = pd.concat([_at(study, [study.baseline], (*_SHORTER, *_LONGER)), own])[["length", "score"]]
    seconds, rows = dict(zip(study.table.variant, study.step_seconds(), strict=True)), []
    for row in _others(study):
        label, job = row["variant"], study.jobs[row["variant"]]
        found = scaling.gain(
            curve.reset_index(), row["difference"], row["ci_low"], row["ci_high"], study.level
        )
        time = control.settings.steps * seconds[study.baseline] / (job.settings.steps * seconds[label])
        rows.append({"variant": label})
        words = []
        for unit, scale in (("tokens", control.tokens / job.tokens), ("time", time)):
            rows[-1] |= dict(
                zip((unit, f"{unit}_low", f"{unit}_high"), (x * scale for x in found), strict=True)
            )
            middle, low, high = (_times(x, scale) for x in found)
            words.append(f"{middle} times the {unit} ({low} to {high})")
        rows[-1]["in_words"] = (
            f"No gain can be given for {label}: it diverged, or {study.baseline} gains nothing from length."
            if math.isnan(found[0])
            else f"To match {label}, {study.baseline} needs {', and '.join(words)}."
        )
    return pd.DataFrame(rows)


def forecast(study: Study, times: float) -> pd.DataFrame:
    times = _Horizon.read({"times": times}).times
    short = _at(study, study.jobs, _SHORTER)
    short["is_control"], rows = short.variant == study.baseline, []
    for row in _others(study):
        pair = short[short.is_control | (short.variant == row["variant"])]
        sides = pair.groupby(["is_control", "length"]).score.mean()
        half = row["ci_high"] - row["difference"]
        found = scaling.forecast(pair, row["difference"], half, times, study.level)
        rows.append([row["variant"], *(sides[False] - sides[True]), row["difference"], times, *found])
    names = ["variant", "at_quarter", "at_half", "difference", "times", "forecast", "ci_low", "ci_high"]
    return pd.DataFrame(rows, columns=names)
