"""Adding runs until a verdict is settled, and judging them so that stopping early is no advantage.

An *arm* is one variant's runs. Each has a seed of its own, and they differ in learning rate. A *look* is a
judgement of the runs so far. Every look spends a share of the error rate, and all the shares sum to 1.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from archlab.studies import optimum
from archlab.studies.optimum import Optimum
from archlab.studies.power import detectable_effect_size
from archlab.studies.statistics import COLUMNS, Rule, verdict_of

LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64)  # an arm's runs at each
CONTROL_RUNS = 8  # at the least. They are shared by every study, and lend a variant their estimate of noise
_FIRST_SHARES = (0.3, 0.25, 0.2)
_SEARCHING = 12  # runs that the search for a rate may add to those asked for
_UNLIKE = 4.0  # the ratio of two variances beyond which they are not pooled


@dataclass(eq=False)
class Arm:
    tuned: bool = True
    rungs: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    minutes: list[float] = field(default_factory=list)  # that each run cost
    scouting: float = 0.0  # the minutes that it took to find where to start

    def __len__(self) -> int:
        return len(self.rungs)

    @property
    def best(self) -> Optimum:
        return optimum.fit(tuple(self.rungs), tuple(self.scores))

    @property
    def diverged(self) -> int:
        return sum(not math.isfinite(score) for score in self.scores)

    @property
    def unstable(self) -> bool:
        """Whether a run diverged at or below its best rate. The runs that are left then flatter it."""
        lost = (rung for rung, score in zip(self.rungs, self.scores, strict=True) if not math.isfinite(score))
        return min(lost, default=math.inf) <= self.best.rung

    def wanted(self, total: int, looks: Sequence[int]) -> list[float]:
        """Its next rungs. They depend on its own runs alone, so every study asks for the same ones."""
        if not self.tuned:
            return [0.0] * (total - len(self))
        if 0 < len(self) < total + _SEARCHING and (outwards := optimum.to_bracket(self.rungs, self.scores)):
            return outwards
        # One look at a time, and up to a look again if bracketing has left it between two.
        stops = [stop for stop in {*LOOKS, *looks} if stop > len(self)]
        goal = max(total, min((look for look in looks if look >= len(self)), default=0))
        return optimum.next_rungs(self.rungs, self.scores, min([goal, *stops]))


def share(*counts: int) -> float:
    """Of the error rate, for the look at which two arms have so many runs."""
    fewer, more = sorted(bisect_left(LOOKS, count) for count in counts)
    look = fewer + max(0, more - LOOKS.index(CONTROL_RUNS))
    later = look - len(_FIRST_SHARES) + 1
    return _FIRST_SHARES[look] if later < 1 else (1 - sum(_FIRST_SHARES)) / (later * (later + 1))


def _variances(*fits: Optimum) -> tuple[list[float], float]:
    """A run's variance for each, and the degrees of freedom of their fits' summed variance."""
    spare = sum(one.spare for one in fits)
    pooled = sum(one.squares for one in fits) / spare if spare else math.nan
    own = [one.squares / one.spare if one.spare else pooled for one in fits]
    # An arm may be noisier than the two together, and with few runs it may be so and not show it.
    found = [max(pooled * (1 + 3 / max(one.spare, 1) ** 2), its) for one, its in zip(fits, own, strict=True)]
    most = max(range(len(fits)), key=own.__getitem__)
    unlike = _UNLIKE if fits[most].spare > 1 else _UNLIKE**2
    if own[most] > unlike * min(own):  # Welch and Satterthwaite's count
        parts = [(one.variance(its), max(one.spare, 1)) for one, its in zip(fits, own, strict=True)]
        return found, sum(x for x, _ in parts) ** 2 / sum(x**2 / count for x, count in parts)
    return found, spare


def contrast(arm: Arm, control: Arm, rule: Rule, portion: float) -> dict[str, Any]:
    """One row of `judge`'s columns. `portion` is its part of the error rate."""
    ours, theirs = arm.best, control.best
    (our_variance, their_variance), spare = _variances(ours, theirs)
    error = math.sqrt(ours.variance(our_variance) + theirs.variance(their_variance))
    difference, alpha = ours.loss - theirs.loss, (1 - rule.level) * portion
    half = float(special.stdtrit(spare, 1 - alpha / 2)) * error
    verdict = verdict_of(difference - half, difference + half, rule.margin)
    if (arm.unstable and verdict != "worse") or (control.unstable and verdict != "better"):
        verdict = "inconclusive"
    if arm.diverged == len(arm) and not control.unstable:
        verdict = "worse"
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.array([-abs(difference), abs(difference) - rule.margin]) / error
        effect_size = np.divide(difference, math.sqrt(our_variance + their_variance))
    p_value, p_equivalence = 2 * special.stdtr(spare, sizes)
    like = int(spare) + 1  # the seeds of a paired test with as many degrees of freedom
    reach = detectable_effect_size(like, alpha) * math.sqrt(like) if like > 1 else math.nan
    row = {"difference": difference, "ci_low": difference - half, "ci_high": difference + half}
    row |= {"p_value": p_value, "p_holm": min(p_value / portion, 1.0), "effect_size": effect_size}
    row |= {"p_equivalence": min(p_equivalence / portion, 1.0), "detectable": reach * error}
    counts = {
        "seeds": len(arm),
        "diverged": arm.diverged,
        "pairs": min(len(x) - x.diverged for x in (arm, control)),
    }
    return row | counts | {"verdict": verdict}


@dataclass(frozen=True)
class Design:
    """How a study spends its runs and its error rate. It is fixed before any run."""

    rule: Rule
    family: int = 1  # the comparisons that share the error rate
    minutes: float = math.inf  # for each variant
    runs: int | None = None  # for each variant, if that is fixed, so that there is only one look

    def row(self, arm: Arm, control: Arm) -> dict[str, Any]:
        spent = 1.0 if self.runs else share(len(arm), len(control))
        return contrast(arm, control, self.rule, spent / self.family)

    def judge(self, arms: Mapping[str, Arm], control: str) -> pd.DataFrame:
        rows = [
            {"variant": label} | self.row(arm, arms[control])
            for label, arm in arms.items()
            if label != control
        ]
        return pd.DataFrame(rows, columns=COLUMNS)

    def means(self, arms: Mapping[str, Arm], control: str) -> pd.DataFrame:
        """As `statistics.means`, for each variant's loss at its best rate."""
        rows = []
        for label, arm in arms.items():
            best = arm.best
            (variance, *_), spare = _variances(best, *[arms[control].best] * (label != control))
            half = special.stdtrit(spare, (1 + self.rule.level) / 2) * math.sqrt(best.variance(variance))
            found = best.loss, best.loss - half, best.loss + half, math.sqrt(variance)
            rows.append((label, *found, len(arm), arm.diverged))
        return pd.DataFrame(
            rows, columns=["variant", "mean", "mean_low", "mean_high", "sd", "seeds", "diverged"]
        )

    def first_runs(self, is_control: bool) -> int:
        return self.runs or (CONTROL_RUNS if is_control else LOOKS[0])

    def play(
        self,
        arms: Mapping[str, Sequence[Arm]],
        pairs: Collection[tuple[str, str]],
        train: Callable[[list[tuple[Arm, float]]], None],
    ) -> None:
        """Have `train` add runs until each pair, of a variant and a control, is settled or out of time.

        A variant has an arm for each point of a grid. After the first look, only its leader gets more runs.
        """
        controls, looks = {control for _, control in pairs}, [self.runs] if self.runs else LOOKS
        totals = {arm: self.first_runs(label in controls) for label, its in arms.items() for arm in its}
        while totals:
            while wanted := [
                (arm, rung) for arm, total in totals.items() for rung in arm.wanted(total, looks)
            ]:
                train(wanted)
            raised = (x for pair in pairs for x in self._next_look(*(arms[label] for label in pair)))
            totals = dict(sorted(raised, key=lambda x: x[1]))

    def _next_look(self, points: Sequence[Arm], controls: Sequence[Arm]) -> Iterator[tuple[Arm, int]]:
        arm, control = leader(points), leader(controls)
        total = next((look for look in LOOKS if look > len(arm)), 0)
        if self.runs or not total or math.isnan(arm.best.loss + control.best.loss):
            return
        beside = max(len(control), LOOKS[LOOKS.index(total) - 1])  # the control keeps one look behind
        cost = sum(x.scouting + sum(x.minutes) for x in points) + (total - len(arm)) * np.median(arm.minutes)
        cost += (beside - CONTROL_RUNS) * np.median(control.minutes)
        if cost <= self.minutes and self.row(arm, control)["verdict"] == "inconclusive":
            yield from ((arm, total), (control, beside))


def leader(arms: Sequence[Arm]) -> Arm:
    return min(arms, key=lambda arm: np.nan_to_num(arm.best.loss, nan=np.inf))
