"""Which runs a study trains next, and what its runs say. Nothing here knows about training.

An *arm* is one variant, at one point of any grid, with its runs so far. `Rule.next_runs` reads the arms and
asks for more runs, until it wants none. `Rule.judge` then gives the verdicts. There are two plans.

With `seeds`, each arm's rate is found on a seed of its own. Every variant then trains those seeds at its
rate, and `statistics.judge` judges them once, in pairs.

Without, as under a protocol, each run has a new seed. The same `tuning` runs find the rate and give the
verdict, which `Rule.contrast` takes from the lowest points of the two curves. A *look* is a judgement of the
runs so far. Every look spends a share of the error rate, and the shares sum to at most 1.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from archlab.studies import search, statistics
from archlab.studies.power import detectable_effect_size
from archlab.studies.search import Curve, Optimum

TUNING_SEED = 1_000_000  # of the runs that only choose a rate
LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64)  # an arm's runs at each
CONTROL_RUNS = 8  # at the least. They are shared by every study, and lend a variant their estimate of noise
_SHARES = (0.3, 0.25, 0.2, *(0.25 / (later * (later + 1)) for later in range(1, 15)))
_BRACKETING_RUNS = 12  # that the search for a rate may add to those of a look
_UNLIKE = 4.0  # the ratio of two variances beyond which they are not pooled

Stage = Literal["scouting", "tuning", "seeds"]  # short runs for a rough rate; the search; the shared seeds
Pairs = Collection[tuple[str, str]]  # each is a variant and its control


class Trial(NamedTuple):
    """A run that the rule asks for. Whoever trains it fills in the last two."""

    stage: Stage
    log_rate: float
    seed: int
    look: int = 0  # how many runs the look that it is for should have
    score: float = math.nan
    minutes: float = 0.0


@dataclass(eq=False)
class Arm:
    label: str  # of its variant
    tuned: bool = True
    scouted: bool = False  # since its best rate may be far from its own
    trials: list[Trial] = field(default_factory=list)

    def curve(self, stage: Stage = "tuning") -> Curve:
        trials = [trial for trial in self.trials if trial.stage == stage]
        return Curve(tuple(trial.log_rate for trial in trials), tuple(trial.score for trial in trials))

    @property
    def chosen(self) -> float:
        return self.curve().chosen if self.tuned else 0.0

    def rate(self, own: float, log_rate: float, stage: Stage = "tuning") -> float:
        """The rate itself. Scouts start from the variant's `own`, and the rest from their best."""
        start = search.best_scout(self.curve("scouting")) if self.scouted and stage != "scouting" else 0
        return float(own * 2.0**start * 2.0**log_rate)


Wanted = list[tuple[Arm, Trial]]


def leaders(arms: Sequence[Arm]) -> dict[str, Arm]:
    """Each variant's arm at its best point of the grid."""

    def loss(arm: Arm) -> float:
        return float(np.nan_to_num(arm.curve().best.loss, nan=np.inf)) if arm.tuned else 0.0

    variants = dict.fromkeys(arm.label for arm in arms)
    return {name: min((arm for arm in arms if arm.label == name), key=loss) for name in variants}


def tuning_runs(arms: Sequence[Arm]) -> Wanted:
    """The next runs of a search that judges nothing. They all have one seed, so no rate is run twice."""
    if scouts := _scouting_runs(arms):
        return scouts
    curves, wanted = {arm: arm.curve() for arm in arms if arm.tuned}, []
    for arm, curve in curves.items():
        log_rates = search.bracketing_rates(curve) if curve else search.next_rates(curve, LOOKS[0])
        wanted += [
            (arm, log_rate) for log_rate in dict.fromkeys(log_rates) if log_rate not in curve.log_rates
        ]
    is_grid = len(arms) > len({arm.label for arm in arms})
    if is_grid and not wanted:  # then every variant must choose among as many trials
        best = leaders(arms)
        spent = {name: sum(len(its) for arm, its in curves.items() if arm.label == name) for name in best}
        for name, arm in best.items():
            total = len(curves[arm]) + max(spent.values()) - spent[name]
            wanted += [(arm, log_rate) for log_rate in search.finer_rates(curves[arm], total)]
    return [(arm, Trial("tuning", log_rate, TUNING_SEED)) for arm, log_rate in wanted]


def _scouting_runs(arms: Sequence[Arm]) -> Wanted:
    return [
        (arm, Trial("scouting", log_rate, TUNING_SEED))
        for arm in arms
        if arm.scouted
        for log_rate in search.scouting_rates(arm.curve("scouting"))
    ]


def _runs_for_look(arm: Arm, look: int) -> Wanted:
    """They depend on the arm's own runs alone, so every study asks for the same ones."""
    curve = arm.curve()
    done = len(curve)
    if not arm.tuned:
        log_rates = [0.0] * (look - done)
    elif 0 < done < look + _BRACKETING_RUNS and (outwards := search.bracketing_rates(curve)):
        log_rates = outwards
    else:  # one look at a time, and up to a look again if bracketing has left it between two
        goal = max(look, min((size for size in LOOKS if size >= done), default=0))
        log_rates = search.next_rates(curve, min([goal, *(size for size in LOOKS if size > done)]))
    return [(arm, Trial("tuning", log_rate, seed, look)) for seed, log_rate in enumerate(log_rates, done)]


@dataclass(frozen=True)
class Rule:
    """How a study spends its runs and its error rate. It is fixed before any run, and saved with them."""

    margin: float = 0.02
    level: float = 0.95
    seeds: Sequence[int] = ()
    # These are for the plan with no `seeds`.
    minutes: float = 0.0  # of training for each variant, up to which an open verdict gets more runs
    family: int = 1  # the comparisons that share the error rate
    shares: Sequence[float] = _SHARES  # of the error rate, look by look

    @property
    def judged_stage(self) -> Stage:
        return "seeds" if self.seeds else "tuning"

    def first_seed_at_own_rate(self, tuned: bool) -> int:
        """That of an arm's first run at the rate from which its search starts."""
        if self.seeds:
            return TUNING_SEED if tuned else self.seeds[0]
        return search.next_rates(Curve(), LOOKS[0]).index(0.0) if tuned else 0

    def next_runs(self, arms: Sequence[Arm], pairs: Pairs) -> Wanted:
        if self.seeds:
            return tuning_runs(arms) or self._shared_seeds(arms)
        return _scouting_runs(arms) or self._rest_of_look(arms, pairs) or self._next_look(arms, pairs)

    def _shared_seeds(self, arms: Sequence[Arm]) -> Wanted:
        # Seed by seed, so that a drift in the machine's speed falls on every variant alike.
        waiting = [arm for arm in leaders(arms).values() if not arm.curve("seeds")]
        return [(arm, Trial("seeds", arm.chosen, seed)) for seed in self.seeds for arm in waiting]

    def _rest_of_look(self, arms: Sequence[Arm], pairs: Pairs) -> Wanted:
        controls, wanted = {control for _, control in pairs}, []
        for arm in arms:
            first = CONTROL_RUNS if arm.label in controls else LOOKS[0]
            wanted += _runs_for_look(arm, max([first, *(trial.look for trial in arm.trials)]))
        return wanted

    def _next_look(self, arms: Sequence[Arm], pairs: Pairs) -> Wanted:
        """For the pairs that are still open and can afford it. Only a grid's leading point goes on."""
        best, looks = leaders(arms), dict[Arm, int]()
        for variant, control in pairs:
            ours, theirs = best[variant].curve(), best[control].curve()
            look = next((size for size in LOOKS if size > len(ours)), 0)
            if not look or math.isnan(ours.best.loss + theirs.best.loss):
                continue
            beside = max(len(theirs), LOOKS[LOOKS.index(look) - 1])  # the control keeps one look behind
            cost = sum(trial.minutes for arm in arms if arm.label == variant for trial in arm.trials)
            cost += (look - len(ours)) * _minutes_a_run(best[variant])
            cost += (beside - CONTROL_RUNS) * _minutes_a_run(best[control])
            if cost <= self.minutes and self.contrast(ours, theirs)["verdict"] == "inconclusive":
                for arm, size in ((best[variant], look), (best[control], beside)):
                    looks[arm] = max(size, looks.get(arm, 0))
        return [
            run for arm in sorted(looks, key=looks.__getitem__) for run in _runs_for_look(arm, looks[arm])
        ]

    def judge(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        """[variant, seed, lr, score] -> a verdict's row for each variant but the control."""
        if self.seeds:
            return statistics.judge(runs, control, self.margin, level=self.level)
        curves = _curves(runs)
        theirs = curves.pop(control)
        rows = [{"variant": name} | self.contrast(ours, theirs) for name, ours in curves.items()]
        return pd.DataFrame(rows, columns=statistics.COLUMNS)

    def means(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        """[variant, seed, lr, score] -> each variant's loss at its best rate, with its interval."""
        if self.seeds:
            return statistics.means(runs, self.level)
        curves, rows = _curves(runs), []
        for name, curve in curves.items():
            best = curve.best
            (variance, *_), degrees = (
                _variances(best) if name == control else _variances(best, curves[control].best)
            )
            half = special.stdtrit(degrees, (1 + self.level) / 2) * math.sqrt(best.variance(variance))
            interval = best.loss, best.loss - half, best.loss + half
            rows.append((name, *interval, math.sqrt(variance), len(curve), len(curve.diverged)))
        return pd.DataFrame(rows, columns=statistics.MEAN_COLUMNS)

    def among_all_pairs(self, variants: int) -> "Rule":
        """For a control that was picked for its score, so that any two of the variants might have met."""
        if self.seeds:
            return replace(self, level=min(1 - (1 - self.level) * 2 / variants, 0.9999))
        return replace(self, family=self.family * math.ceil(variants / 2))

    def p_alone(self, judged: pd.DataFrame) -> pd.Series:
        """For each variant, had it been the only one. It still allows for stopping early."""
        return judged.p_value if self.seeds else (judged.p_holm / self.family).where(judged.p_holm < 1, 1.0)

    def share(self, *counts: int) -> float:
        """Of the error rate, for the look at which two arms have so many runs."""
        fewer, more = sorted(bisect_left(LOOKS, count) for count in counts)
        return self.shares[fewer + max(0, more - LOOKS.index(CONTROL_RUNS))]

    def contrast(self, curve: Curve, control: Curve) -> dict[str, Any]:
        """The verdict's row for two variants, each at the lowest point of its curve.

        It has `judge`'s columns. Here the interval, `p_holm` and `p_equivalence` all allow for every look and
        comparison, by taking just a portion of the error rate. `seeds` counts the runs at all rates.
        """
        ours, theirs = curve.best, control.best
        portion = self.share(len(curve), len(control)) / self.family
        (our_variance, their_variance), degrees = _variances(ours, theirs)
        error = math.sqrt(ours.variance(our_variance) + theirs.variance(their_variance))
        difference, alpha = ours.loss - theirs.loss, (1 - self.level) * portion
        half = float(special.stdtrit(degrees, 1 - alpha / 2)) * error
        verdict = statistics.verdict_of(difference - half, difference + half, self.margin)
        if (curve.unstable and verdict != "worse") or (control.unstable and verdict != "better"):
            verdict = "inconclusive"
        if len(curve.diverged) == len(curve) and not control.unstable:
            verdict = "worse"
        with np.errstate(divide="ignore", invalid="ignore"):
            sizes = np.array([-abs(difference), abs(difference) - self.margin]) / error
            effect_size = np.divide(difference, math.sqrt(our_variance + their_variance))
        p_value, p_equivalence = 2 * special.stdtr(degrees, sizes)
        like = int(degrees) + 1  # the seeds of a paired test with as many degrees of freedom
        reach = detectable_effect_size(like, alpha) * math.sqrt(like) if like > 1 else math.nan
        return {
            "difference": difference,
            "ci_low": difference - half,
            "ci_high": difference + half,
            "p_value": p_value,
            "p_holm": min(p_value / portion, 1.0),
            "verdict": verdict,
            "p_equivalence": min(p_equivalence / portion, 1.0),
            "effect_size": effect_size,
            "detectable": reach * error,
            "seeds": len(curve),
            "diverged": len(curve.diverged),
            "pairs": min(len(side) - len(side.diverged) for side in (curve, control)),
        }


def _minutes_a_run(arm: Arm) -> float:
    return float(np.median([trial.minutes for trial in arm.trials if trial.stage == "tuning"]))


def _curves(runs: pd.DataFrame) -> dict[str, Curve]:
    curves = {}
    for name, rows in runs.groupby("variant", sort=False):
        log_rates = (round(math.log2(lr / rows.lr.iloc[0]), 6) for lr in rows.lr)
        curves[str(name)] = Curve(tuple(log_rates), tuple(rows.score))
    return curves


def _variances(*fits: Optimum) -> tuple[list[float], float]:
    """A run's variance for each, and the degrees of freedom of their fits' summed variance."""
    degrees = sum(one.degrees for one in fits)
    pooled = sum(one.squares for one in fits) / degrees if degrees else math.nan
    own = [one.squares / one.degrees if one.degrees else pooled for one in fits]
    # An arm may be noisier than the two together, and with few runs it may be so and not show it.
    found = [
        max(pooled * (1 + 3 / max(one.degrees, 1) ** 2), its) for one, its in zip(fits, own, strict=True)
    ]
    most = max(range(len(fits)), key=own.__getitem__)
    unlike = _UNLIKE if fits[most].degrees > 1 else _UNLIKE**2
    if own[most] > unlike * min(own):  # Welch and Satterthwaite's count
        parts = [(one.variance(its), max(one.degrees, 1)) for one, its in zip(fits, own, strict=True)]
        return found, sum(x for x, _ in parts) ** 2 / sum(x**2 / count for x, count in parts)
    return found, degrees
