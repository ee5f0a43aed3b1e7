"""Which runs a study trains next, and what its runs say. Nothing here knows about training.

An *arm* is one variant, at one point of any grid, with its runs so far. `Rule.next_runs` reads the arms and
asks for more runs, until it wants none. `Rule.judge` then gives the verdicts. There are two plans.

With `seeds`, each arm's rate is found on a seed of its own. Every variant then trains those seeds at its
rate, and they are judged once.

Without, an arm's n-th run has seed n, and the same `tuning` runs find the rate and give the verdict. A *look*
is a judgement of the runs so far. Looking again is another chance to be wrong, so each look gets only a share
of the error rate.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import pandas as pd
from scipy import special

from archlab.studies import search, statistics
from archlab.studies.fit import UNKNOWN, Estimate, estimate
from archlab.studies.search import CHECKING_SEED, TUNING_SEED, Curve
from archlab.variant.protocols import Belief

LOOKS = (3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # an arm's runs at each
# A study stops early only for a verdict that holds at a small share of the error rate. So few errors are made
# that way, and the interval that is reported at each look can have most of it. `calibration.py` checks this.
_SHARE_TO_STOP, _SHARES = 0.1, (0.8, 0.8, 0.6, 0.5, 0.3, 0.2, 0.15, 0.1, 0.1, 0.1)
# A control's first runs, which every study shares. It needs more if the noise must be learned from them.
_CONTROL_RUNS, _CONTROL_RUNS_UNMEASURED = 4, 6
_BRACKETING_RUNS = 12  # that the search for a rate may add to those of a look
_POWER = 0.8  # with which a `detectable` difference is found

Stage = Literal["scouting", "tuning", "seeds"]  # short runs for a rough rate; the search; the shared seeds
Pairs = Collection[tuple[str, str]]  # each is a variant and its control


class Trial(NamedTuple):
    """A run that the rule asks for. Whoever trains it fills in the score."""

    stage: Stage
    log_rate: float
    seed: int
    look: int = 0  # how many runs the look that it is for should have
    score: float = math.nan


@dataclass(eq=False)
class Arm:
    label: str  # of its variant
    tuned: bool = True
    scouted: bool = False  # since its best rate may be far from its own
    belief: Belief = field(default_factory=Belief)
    trials: list[Trial] = field(default_factory=list)

    def curve(self, stage: Stage = "tuning") -> Curve:
        runs = [(trial.log_rate, trial.score, trial.seed) for trial in self.trials if trial.stage == stage]
        log_rates, scores, seeds = zip(*runs, strict=True) if runs else ((), (), ())
        return Curve(log_rates, scores, seeds, self.belief)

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
        return math.inf if math.isnan(lowest := arm.curve().best.value if arm.tuned else 0.0) else lowest

    variants = dict.fromkeys(arm.label for arm in arms)
    return {name: min((arm for arm in arms if arm.label == name), key=loss) for name in variants}


def tuning_runs(arms: Sequence[Arm]) -> Wanted:
    """The next runs of a search that judges nothing. They have one seed, and a second beside a cliff."""
    if scouts := _scouting_runs(arms):
        return scouts
    curves, wanted = {arm: arm.curve() for arm in arms if arm.tuned}, []
    for arm, curve in curves.items():
        wanted += [(arm, log_rate) for log_rate in (search.bracketing_rates(curve) if curve else (-1, 1, 0))]
    is_grid = len(arms) > len({arm.label for arm in arms})
    if is_grid and not wanted:  # then every variant must choose among as many trials
        best = leaders(arms)
        spent = {
            name: sum(its.seeds.count(TUNING_SEED) for arm, its in curves.items() if arm.label == name)
            for name in best
        }
        for name, arm in best.items():
            total = len(curves[arm]) + max(spent.values()) - spent[name]
            wanted += [(arm, log_rate) for log_rate in search.finer_rates(curves[arm], total)]
    if wanted:
        return [(arm, Trial("tuning", log_rate, TUNING_SEED)) for arm, log_rate in wanted]
    doubtful = ((arm, log_rate) for arm, curve in curves.items() for log_rate in search.doubtful_rates(curve))
    return [(arm, Trial("tuning", log_rate, CHECKING_SEED)) for arm, log_rate in doubtful]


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
    else:  # after the first, one look at a time
        log_rates = search.next_rates(curve, min(look, _look_after(done)) if done else look)
    return [(arm, Trial("tuning", log_rate, seed, look)) for seed, log_rate in enumerate(log_rates, done)]


def _look_after(runs: int) -> int:
    return next((size for size in LOOKS if size > runs), runs)


@dataclass(frozen=True)
class Rule:
    """How a study spends its runs and its error rate. It is fixed before any run, and saved with them."""

    margin: float = 0.02
    level: float = 0.95
    seeds: Sequence[int] = ()
    runs: int = 0  # with no `seeds`, an open verdict gets more runs, up to so many of each variant
    family: int = 1  # the comparisons that share the error rate
    belief: Belief = field(default_factory=Belief)

    @property
    def only_pairs(self) -> bool:
        """With shared seeds at given rates, and no measured noise, the paired t test uses all there is."""
        return bool(self.seeds) and not self.belief.measured

    @property
    def judged_stage(self) -> Stage:
        return "seeds" if self.seeds else "tuning"

    def first_seed_at_own_rate(self, tuned: bool) -> int:
        """That of an arm's first run at the rate from which its search starts."""
        if self.seeds:
            return TUNING_SEED if tuned else self.seeds[0]
        return 0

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
        for_control = _CONTROL_RUNS if self.belief.measured else _CONTROL_RUNS_UNMEASURED
        for arm in arms:
            first = for_control if arm.label in controls else LOOKS[0]
            wanted += _runs_for_look(arm, max([first, *(trial.look for trial in arm.trials)]))
        return wanted

    def _next_look(self, arms: Sequence[Arm], pairs: Pairs) -> Wanted:
        """For the pairs that are still open and can afford it. Only a grid's leading point goes on."""
        best, looks = leaders(arms), dict[Arm, int]()
        for pair in pairs:
            ours, theirs = (best[label].curve() for label in pair)
            had = min(len(ours), len(theirs))
            if had < (look := min(_look_after(had), self.runs)):
                row = self.contrast(ours, theirs, _SHARE_TO_STOP)
                if row["verdict"] == "inconclusive" and math.isfinite(row["difference"]):
                    looks |= {best[label]: max(look, looks.get(best[label], 0)) for label in pair}
        return [run for arm, look in looks.items() for run in _runs_for_look(arm, look)]

    def judge(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        """[variant, seed, lr, score] -> a verdict's row for each variant but the control."""
        if self.only_pairs:
            table = statistics.judge(runs, control, self.margin, level=self.level)
        else:
            theirs = (curves := self._curves(runs)).pop(control)
            rows = [{"variant": name} | self.contrast(ours, theirs) for name, ours in curves.items()]
            table = pd.DataFrame(rows, columns=statistics.COLUMNS)
        losses = runs.groupby("variant").score.median()
        wide = table.ci_high - table.ci_low > table.variant.map(losses).clip(lower=losses[control])
        says_nothing = wide & (table.verdict == "inconclusive")
        table.loc[says_nothing, ["ci_low", "ci_high", "detectable"]] = math.nan
        return table

    def means(self, runs: pd.DataFrame, control: str) -> pd.DataFrame:
        """[variant, seed, lr, score] -> each variant's loss at its best rate, with its interval."""
        if self.only_pairs:
            return statistics.means(runs, self.level)
        curves, rows = self._curves(runs), []
        for name, curve in curves.items():
            mean, error, degrees, noise, _ = curve.best
            if name != control and math.isfinite(apart := self._apart(curve, curves[control]).value):
                mean = curves[control].best.value + apart
            half = special.stdtrit(degrees, (1 + self.level) / 2) * error
            rows.append((name, mean, mean - half, mean + half, noise, len(curve), len(curve.diverged)))
        return pd.DataFrame(rows, columns=statistics.MEAN_COLUMNS)

    def _curves(self, runs: pd.DataFrame) -> dict[str, Curve]:
        """A variant's first run has the rate from which its search started."""
        curves = {}
        for name, rows in runs.groupby("variant", sort=False):
            log_rates = (round(math.log2(lr / rows.lr.iloc[0]), 6) for lr in rows.lr)
            curves[str(name)] = Curve(tuple(log_rates), tuple(rows.score), tuple(rows.seed), self.belief)
        return curves

    def among_all_pairs(self, variants: int) -> "Rule":
        """For a control that was picked for its score, so that any two of the variants might have met."""
        if self.only_pairs:
            return replace(self, level=min(1 - (1 - self.level) * 2 / variants, 0.9999))
        return replace(self, family=self.family * math.ceil(variants / 2))

    def p_alone(self, judged: pd.DataFrame) -> pd.Series:
        """For each variant, had it been the only one. It still allows for stopping early."""
        if self.only_pairs:
            return judged.p_value
        return (judged.p_holm / self.family).where(judged.p_holm < 1, 1.0)

    def share(self, runs: int) -> float:
        """Of the error rate, for the look at which the side with fewer runs has so many."""
        return 1.0 if self.seeds else _SHARES[max(0, bisect_right(LOOKS, runs) - 1)]

    def _apart(self, curve: Curve, control: Curve) -> Estimate:
        ours, theirs = curve.sample, control.sample
        return estimate(self.belief, ours, theirs) if ours.scores and theirs.scores else UNKNOWN

    def contrast(self, curve: Curve, control: Curve, share: float | None = None) -> dict[str, Any]:
        """The verdict's row for two variants, each at the lowest point of its curve.

        It has `judge`'s columns. Here the interval, `p_holm` and `p_equivalence` all allow for every look and
        comparison, by taking just a portion of the error rate. `seeds` counts the runs at all rates.
        """
        difference, error, degrees, noise, _ = self._apart(curve, control)
        portion = (share or self.share(min(len(curve), len(control)))) / self.family
        half = float(special.stdtrit(degrees, 1 - (1 - self.level) * portion / 2)) * error
        verdict = statistics.verdict_of(difference - half, difference + half, self.margin)
        if (curve.unstable and verdict != "worse") or (control.unstable and verdict != "better"):
            verdict = "inconclusive"
        if len(curve.diverged) == len(curve) and not control.unstable:
            verdict = "worse"
        p_value, p_equivalence = (
            2 * special.stdtr(degrees, size / error)
            for size in (-abs(difference), abs(difference) - self.margin)
        )
        return {
            "difference": difference,
            "ci_low": difference - half,
            "ci_high": difference + half,
            "p_value": p_value,
            "p_holm": min(p_value / portion, 1.0),
            "verdict": verdict,
            "p_equivalence": min(p_equivalence / portion, 1.0),
            "error": error,
            "effect_size": difference / noise,
            "detectable": half + special.stdtrit(degrees, _POWER) * error,
            "seeds": len(curve),
            "diverged": len(curve.diverged),
            "pairs": min(len(side) - len(side.diverged) for side in (curve, control)),
        }
