"""Where a race's next run goes, and what its runs say. Nothing here knows about training.

An idea is judged as a *stack*, which is the champion with that idea added. It meets the champion in a short
*heat*, then in one full run, its *trial*, and last in a *final* on seeds that nothing has used. Heats and
trials only choose whom to try, so only a final can make an error. The k-th final gets a share of the error
rate that shrinks with k, and the shares of all that there may ever be add up to 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from archlab.studies import search
from archlab.studies.rule import Rule
from archlab.studies.search import TUNING_SEED, Curve
from archlab.variant.protocols import Belief

Stack = tuple[str, ...]  # the keys of its ideas
LENGTHS = {"scout": 0.1, "short": 0.25, "full": 1.0}  # of a run, over the protocol's
_STAGES = ("final", "trial", "heat")
# In standard errors, how far ahead of the champion an idea must be to go on.
_TO_GO_ON = {"heat": -0.25, "trial": 1.0, "final": 1.0}
_LOOKS = {2: 0.0, 3: 0.4, 6: 0.6}  # a final's runs at each look, and that look's part of its share
_EARLY_FINALS = 10  # which have half of the error rate between them
_CHAMPIONS_RUNS = {"short": 2, "full": 4}
_SEEDS_OF_A_FINAL = 10
_AT_A_TIME = 32  # ideas, so that a long queue of heats does not hold up every final


def steps_of(length: str, own: int, starts: int) -> int:
    """Of a run of this length, for a stack whose full run has `own` steps where the start's has `starts`.

    A loss nears its floor about as 1 / √steps, so a missing share of the steps costs twice as much in a run
    a quarter as long. A dear idea is therefore docked a smaller share, which costs it what it would in full.
    """
    share = LENGTHS[length]
    return math.ceil(share * starts * (own / starts) ** math.sqrt(share))


class Ask(NamedTuple):
    """A run that the rule asks for."""

    stack: Stack
    length: str
    log_rate: float
    seed: int


@dataclass(eq=False)
class Entry:
    """One idea in a race. Its numbers are those of the last stage that it reached."""

    key: str
    idea: str
    status: Literal["kept", "dropped", "unsettled", "invalid"] = "unsettled"
    reason: str = "it is waiting for its heat"
    stage: str = "heat"
    open: bool = True
    difference: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    p: float = math.nan  # that its final's gain was luck, had it been the only idea
    loss: float = math.nan  # the champion's as it was then, plus the difference
    runs: float = 0.0  # what it cost, in runs of full length
    seconds: float = 0.0
    hours: float = math.nan  # into the race, when it was last judged
    caveat: str = ""
    identity: str = ""  # by which a study knows it, if it met the start itself
    final: int = 0  # which of the race's finals is its own
    looked: int = 0  # the runs of that final at its last look
    log_rate: float | None = None  # that scouts found for it
    far_off: bool = False  # whether it needs them, since its best rate may be far from the champion's
    stack: Stack | None = None  # None until it has been fitted onto the present champion

    def end(self, status: Any, reason: str) -> None:
        self.status, self.open = status, False
        self.reason = reason.removesuffix("; audit=False compares it anyway")  # which a race does not offer


@dataclass
class Standings:
    level: float = 0.95
    beliefs: dict[str, Belief] = field(default_factory=dict)  # about the noise, by the length of a run
    entries: dict[str, Entry] = field(default_factory=dict)  # by key, in the order of their coming
    champions: list[Stack] = field(default_factory=lambda: [()])  # from the start to the present one
    scores: dict[Ask, float] = field(default_factory=dict)
    finals: int = 0

    @property
    def champion(self) -> Stack:
        return self.champions[-1]

    def queue(self, among: Any = None) -> list[Entry]:
        """The open ideas, most urgent first. Finals go one at a time, since each may change the champion."""
        near = [x for x in self.entries.values() if x.open and (among is None or x.key in among)][:_AT_A_TIME]
        # The most promising goes first, so that a weaker idea for the same slot seldom gets a final.
        later = sorted(
            (x for x in near if x.stage != "heat"),
            key=lambda x: (not x.final, _STAGES.index(x.stage), x.difference),
        )
        finals, trials = ([x for x in later if x.stage == stage] for stage in _STAGES[:2])
        heats = [x for x in near if x.stage == "heat"]
        return [*finals[:1], *heats, *trials]

    def log_rate(self, stack: Stack) -> float:
        found = (self.entries[key].log_rate for key in reversed(stack))
        return next((x for x in found if x is not None), 0.0)

    def curve(self, stack: Stack, length: str, seeds: Any = None) -> Curve:
        """The runs of a stack. But for scouts, they are all at its own rate."""
        runs = [
            (ask.log_rate * (length == "scout"), score, ask.seed)
            for ask, score in self.scores.items()
            if ask.stack == stack and ask.length == length and (seeds is None or ask.seed in seeds)
        ]
        log_rates, scores, seeds = zip(*runs, strict=True) if runs else ((), (), ())
        return Curve(log_rates, scores, seeds, self.beliefs.get(length, Belief()))

    def loss(self, stack: Stack) -> float:
        return curve.best.value if (curve := self.curve(stack, "full")) else math.nan

    def wanted(self, entry: Entry) -> list[Ask]:
        """The runs that its next judgement needs. With none, `judge` may be called."""
        assert entry.stack is not None
        if entry.far_off and entry.log_rate is None:
            scouts = self.curve(entry.stack, "scout")
            if log_rates := search.scouting_rates(scouts):
                return [Ask(entry.stack, "scout", x, TUNING_SEED) for x in log_rates]
            entry.log_rate = search.best_scout(scouts)
        length, seeds = self._runs_of(entry)
        own = (Ask(entry.stack, length, self.log_rate(entry.stack), seed) for seed in seeds)
        return [*self.for_champion(length, len(seeds)), *(ask for ask in own if ask not in self.scores)]

    def for_champion(self, length: str, at_least: int = 0) -> Iterator[Ask]:
        had = self.curve(self.champion, length).seeds
        unused = (seed for seed in range(_SEEDS_OF_A_FINAL) if seed not in had)
        for seed, _ in zip(unused, range(len(had), max(_CHAMPIONS_RUNS[length], at_least)), strict=False):
            yield Ask(self.champion, length, self.log_rate(self.champion), seed)

    def _runs_of(self, entry: Entry) -> tuple[str, range]:
        if entry.stage != "final":
            return "short" if entry.stage == "heat" else "full", range(1)
        if not entry.final:
            entry.final = self.finals = self.finals + 1
        first = _SEEDS_OF_A_FINAL * entry.final
        return "full", range(first, first + next(size for size in _LOOKS if size > entry.looked))

    def judge(self, entry: Entry) -> None:
        """Drop it, keep it, or send it on."""
        assert entry.stack is not None
        (length, seeds), stage = self._runs_of(entry), entry.stage
        ours, theirs = self.curve(entry.stack, length, seeds), self.curve(self.champion, length)
        share = 0.0
        if stage == "final":
            entry.looked, k = len(seeds), entry.final + _EARLY_FINALS
            share = _LOOKS[len(seeds)] * _EARLY_FINALS / (k * (k - 1))
        # An interval has two ends, and only one of them can keep an idea.
        row = Rule(0.0, self.level, belief=ours.belief).contrast(ours, theirs, 2 * share or 1.0)
        entry.difference, entry.ci_low, entry.ci_high = (row[x] for x in ("difference", "ci_low", "ci_high"))
        entry.p = min(1.0, row["p_value"] / _LOOKS[len(seeds)]) if share else math.nan
        entry.loss = self.loss(self.champion) + entry.difference
        runs = {"heat": "a short run", "trial": "one full run"}.get(stage, f"{len(seeds)} fresh seeds")
        side = "behind" if entry.difference > 0 else "ahead"
        found = f"it was {abs(entry.difference):.3f} nats {side} on {runs}"
        if rivals := [self.entries[key].idea for key in self.champion if key not in entry.stack]:
            found += f", in the place of {' and '.join(rivals)}"
        if ours.diverged:
            entry.end("dropped", f"it diverged in its {stage}")
        elif not entry.difference < -_TO_GO_ON[stage] * row["error"]:
            entry.end("dropped", found + ", which luck would explain" * (entry.difference < 0))
        elif stage != "final":
            entry.stage = _STAGES[_STAGES.index(stage) - 1]
            entry.reason = f"{found}, and is waiting for its {entry.stage}"
        elif share and entry.ci_high < 0:
            self._crown(entry, found)
        elif len(seeds) == max(_LOOKS):
            entry.end("unsettled", f"{found}, which is too little to rule out luck among so many ideas")
        else:
            entry.reason = f"{found}, and its final goes on"

    def _crown(self, entry: Entry, found: str) -> None:
        assert entry.stack is not None
        for key in set(self.champion) - set(entry.stack):
            self.entries[key].end("dropped", f"it was kept until {entry.idea} beat it head to head")
        entry.end("kept", found)
        self.champions.append(entry.stack)
        self._refit()

    def before(self, stack: Stack) -> Stack:
        """The champion that this stack met, or is to meet."""
        return self.champions[self.champions.index(stack) - 1] if stack in self.champions else self.champion

    def disqualify(self, stack: Stack, why: str) -> None:
        """Its newest idea is at fault. If that had been kept, those kept since need another final."""
        if stack in self.champions:
            place = self.champions.index(stack)
            self.champions, later = self.champions[:place], self.champions[place + 1 :]
            for entry in (self.entries[its[-1]] for its in later):
                entry.status, entry.reason, entry.open = "unsettled", "it is waiting for another final", True
            for key in self.champion:
                self.entries[key].end("kept", "it won its final")
            self._refit()
        self.entries[stack[-1]].end("invalid", why)

    def _refit(self) -> None:
        for entry in self.entries.values():
            entry.stack = None
            if entry.open:  # a final against another champion is another final
                entry.final = entry.looked = 0
