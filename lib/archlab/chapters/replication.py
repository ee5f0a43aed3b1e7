"""A notebook that repeats its source's own test, at the size that the source used."""

from functools import cached_property
from typing import Any, ClassVar

import pandas as pd

from archlab.chapters.chapter import WHOLE_SHAPE, Chapter, Specs
from archlab.data.corpus import Corpus, load_corpus
from archlab.runs.job import Job
from archlab.runs.run import load_run
from archlab.studies.claims import Claim
from archlab.studies.engine import tune
from archlab.studies.sweeps import sweeper

_TUNING_TOKENS = 32768


class Replication(Chapter):
    """Its plans have `source`, which is that test's corpus and settings, and `source_seeds`."""

    HEEDED: ClassVar[tuple[str, ...]] = ()  # the notebook's parameters that change that test too
    EVERY: ClassVar[dict[str, int]] = {}  # settings such as `eval_every`, and how often in a run each is due

    @cached_property
    def source(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(self.amounts["source"])
        for name in self._heeded:
            found |= self.resized if name == "size" else {name: self.budget[name]}
        found |= {name: max(1, found["steps"] // times) for name, times in self.EVERY.items()}
        return found | ({"vocab_size": None} if found["tokenizer"] != "bpe" else {})

    @cached_property
    def source_data(self) -> Corpus:
        size = self.source
        return load_corpus(size["corpus"], size["tokenizer"], vocab_size=size.get("vocab_size"))

    @property
    def source_seeds(self) -> list[int]:
        return self.seeds_for("source_seeds")

    @property
    def _heeded(self) -> list[str]:
        return [name for name in self.HEEDED if name in self.changed]

    def briefly_tuned(self, variants: Specs, centre: float, share: float = 0.1) -> dict[str, dict[str, Any]]:
        """Each with its best rate at the source's size, in runs that have this share of the steps."""
        if not self.amounts["tune"]:
            return dict(variants)
        steps = max(1, round(share * self.source["steps"]))
        jobs = self.source_jobs(
            variants, steps=steps, score_tokens=_TUNING_TOKENS, eval_every=None, lr=centre
        )
        with sweeper(**self.where, progress=True) as runner:
            trials = tune(dict(zip(jobs, runner.settle([*jobs.values()]), strict=True)), runner)
        self.table("source_tuning", trials.drop(columns="run_id").assign(steps=steps))
        best = trials[trials.chosen].set_index("variant").lr
        return {name: spec | {"lr": float(best[name])} for name, spec in variants.items()}

    def replicate(self, variants: Specs, split: str = "valid") -> pd.DataFrame:
        """Run each for every seed, at the rate that it comes with, and judge them against the first."""
        self.keeps_its_size("The source's test", *self.HEEDED)
        seeds = self.source_seeds
        self.replicated = runs = self.each_seed(variants, seeds, split=split, **self.source)
        self.source_size = load_run(runs.run_id[0]).settings
        self.at_source = f"{self.source_shape()}, {len(seeds)} seeds, {split.replace('valid', 'validation')}"
        self.against_first("source", runs, self.at_source)
        return runs

    def source_shape(self, **changes: Any) -> str:
        text = "{corpus} by {tokenizer}".format(**self.source)
        return f"{text}, {WHOLE_SHAPE.format(**{**self.source_size, **changes})}"

    def source_jobs(self, variants: Specs, **changes: Any) -> dict[str, Job]:
        size = self.source | changes
        corpus = size.pop("corpus")
        return {k: Job.read(x.get("variant", "baseline"), corpus, size | x) for k, x in variants.items()}

    def runs_of(self, *labels: str) -> pd.DataFrame:
        return self.replicated[self.replicated.variant.isin(labels)]

    def judged(self, claim: Claim, values: Any, control: Any = (), scale: str = "") -> dict[str, Any]:
        """A claim's row, from the replicated runs."""
        full = self.profile != "quick" and not self._heeded
        return claim.assess(values, control, scale or self.at_source, at_source_scale=full)
