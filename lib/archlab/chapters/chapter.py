"""What all the notebooks' bookkeeping shares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from archlab.data.corpus import Corpus, load_corpus
from archlab.display import plots
from archlab.errors import ArchlabError
from archlab.runs.job import Job
from archlab.studies.request import read_seeds
from archlab.studies.statistics import judge
from archlab.studies.study import Study
from archlab.studies.sweeps import sweep
from archlab.workbook.page import Page
from archlab.workbook.run_tables import by_seed as by_seed
from archlab.workbook.run_tables import diagnostics as diagnostics

COSTS = ["parameters", "flops_per_token", "train_seconds"]
# The quick profile skips the audits of built-in variants, which the test suite makes.
QUICK = {"corpus": "embedded", "tokenizer": "char", "seeds": 2, "few_seeds": 1, "tune": False, "audit": False}
REFERENCE = {"corpus": "tinyshakespeare", "tokenizer": "char", "seeds": 5, "few_seeds": 3, "tune": True}
LARGE = REFERENCE | {"corpus": "wikitext-103", "tokenizer": "bpe", "steps": 10_000}
WIDE = {"d_model": 512, "n_heads": 8, "n_layers": 6, "max_seq_len": 512, "batch_size": 32}
WHOLE_SHAPE = "d={d_model}, L={n_layers}, H={n_heads}, T={max_seq_len}, batch {batch_size}, {steps} steps"

Specs = Mapping[str, dict[str, Any]]


class Measured(NamedTuple):
    """The runs of some variants, on the same seeds."""

    runs: pd.DataFrame
    control: Job  # of the first variant
    scale: str


class Chapter(Page):
    """A notebook's `Page`, with the budget of its profile. The keywords are the notebook's parameters."""

    NOTEBOOK: ClassVar[str]
    PLANS: ClassVar[dict[str, dict[str, Any]]]
    READINGS: ClassVar[int] = 0  # of its diagnostics, in a run
    SHAPE: ClassVar[str] = "d={d_model}, L={n_layers}, {steps} steps"

    def __init__(
        self, profile: str = "quick", workers: Any = None, cluster: Any = None, size: Any = None, **given: Any
    ) -> None:
        super().__init__(self.NOTEBOOK, profile)
        self.amounts = self.plan(self.PLANS, **given)
        self.resized, self.where = dict(size or {}), {"workers": workers, "cluster": cluster}
        self.changed = [name for name, x in (given | {"size": size}).items() if x is not None]
        self.seeds = self.amounts.get("seeds")

    def plan(self, plans: dict[str, dict[str, Any]], **given: Any) -> dict[str, Any]:
        """This profile's plan under the notebook's parameters that are not None. `corpus` becomes a list."""
        plan = plans[self.profile] | {name: value for name, value in given.items() if value is not None}
        corpora = plan["corpus"] if isinstance(plan["corpus"], list | tuple) else [plan["corpus"]]
        return plan | {"corpus": list(dict.fromkeys(map(str, corpora)))}

    def reference(self, name: str, otherwise: pd.DataFrame) -> pd.DataFrame:
        return self.both(name, otherwise).get("the reference run", otherwise)

    @cached_property
    def text(self) -> str:
        return str(self.overrides(corpus=self.amounts["corpus"])["corpus"])

    @cached_property
    def data(self) -> Corpus:
        return load_corpus(self.text, self.settings["tokenizer"], vocab_size=self.settings.get("vocab_size"))

    @property
    def settings(self) -> dict[str, Any]:
        """The size of a run."""
        amounts = self.amounts
        found: dict[str, Any] = amounts["size"] | {name: amounts[name] for name in ("steps", "tokenizer")}
        found |= self.resized
        readings = amounts.get("readings", self.READINGS)
        return found | ({"diagnostics_every": max(1, found["steps"] // readings)} if readings else {})

    @property
    def how(self) -> dict[str, Any]:
        """The arguments of `compare` that are not about size."""
        seeds = self.seeds if self.profile == "quick" else 2  # the rest of the seeds go to confirming
        found = {"seeds": seeds, "tune": self.amounts["tune"], "audit": self.amounts.get("audit", True)}
        return found | self.where

    @property
    def budget(self) -> dict[str, Any]:
        """All the arguments of `compare`, but the variants."""
        return {"corpus": self.text} | self.settings | self.how

    @property
    def by_protocol(self) -> dict[str, Any]:
        """The same for a study under a protocol, which `quick` is too short for."""
        if self.profile == "quick":
            return self.budget
        self.keeps_its_size("The study under a protocol", "corpus")
        corpus = {"corpus": self.text} if "corpus" in self.changed else {}
        # Twice the usual time, so that a slow machine gets as far as the committed results did.
        how = {"protocol": "gpu"} if self.profile == "large" else {"protocol": "standard", "minutes": 30}
        return how | corpus | self.where

    def confirmed(self, study: Any, seeds: int | None = None) -> Any:
        """With fresh seeds on test data. A `quick` study settles nothing, so it is left as it is."""
        return study if self.profile == "quick" else study.confirm(seeds or self.seeds)

    def few(self, study: Study) -> list[int]:
        """The seeds of a closer look."""
        return study.seeds[: self.amounts["few_seeds"]]

    def sweep(self, runs: list[dict[str, Any]], **shared: Any) -> pd.DataFrame:
        return sweep(runs, self.text, **self.settings | self.where | shared)

    def seeds_for(self, what: str) -> list[int]:
        """The plan's seeds under this key, unless the reader gave some."""
        return read_seeds(self.amounts["seeds" if "seeds" in self.changed else what])

    def each_seed(self, variants: Specs, seeds: Sequence[int], **shared: Any) -> pd.DataFrame:
        specs = [spec | {"seed": seed} for seed in seeds for spec in variants.values()]
        return sweep(specs, **shared | self.where).assign(variant=[*variants] * len(seeds))

    def at_standard_size(
        self, variants: Specs, seeds: str = "standard_seeds", shape: str = WHOLE_SHAPE, **task: Any
    ) -> Measured:
        """A fixed number of seeds at `by_protocol`'s size and rate. `task` takes the place of its text."""
        unused = {*self.how, "minutes", *(("corpus", "tokenizer") if task else ())}
        size = {name: x for name, x in self.by_protocol.items() if name not in unused} | task
        corpus, chosen = size.pop("corpus", None), self.seeds_for(seeds)
        first = next(iter(variants.values()))
        control = Job.read(first.get("variant", "baseline"), corpus, size | first)
        text = "" if task else f"{control.corpus.name} by {control.settings.tokenizer}, "
        scale = f"{text}{shape.format(**control.settings.model_dump())}, {len(chosen)} seeds, validation"
        return Measured(self.each_seed(variants, chosen, corpus=corpus, **size), control, scale)

    def against_first(self, name: str, runs: pd.DataFrame, scale: str) -> None:
        """Save each run's score, and show the verdicts against the first variant."""
        columns = ["variant", "seed", "lr", "status", "score", "perplexity", *COSTS[:2]]
        control = self.table(f"{name}_scores", runs[columns]).variant.iloc[0]
        table = pd.concat([pd.DataFrame({"variant": [control], "verdict": "control"}), judge(runs, control)])
        self.result(name, plots.verdicts, table, scale)

    def scale(self, study: Study, shape: str = "") -> str:
        size = study.settings[study.baseline]
        return f"{study.corpus} by {size['tokenizer']}, {(shape or self.SHAPE).format(**size)}"

    def sample(self, study: Study) -> str:
        fresh = study.split == "test"
        runs = f"{len(study.seeds)} fresh seeds" if fresh else study.sample
        return (
            runs
            + f", {study.protocol} protocol" * bool(study.protocol)
            + (", test" if fresh else ", validation")
        )

    def tested(self, study: Study) -> str:
        return f"{self.scale(study)}, {self.sample(study)}"

    def keeps_its_size(self, what: str, *heeded: str) -> None:
        """Tell a reader who set a parameter that this section does not follow it."""
        sizes = ("corpus", "tokenizer", "steps", "size")
        if ignored := [name for name in self.changed if name in sizes and name not in heeded]:
            print(f"{what} has a size of its own, so it does not use your {' or '.join(ignored)}.")

    @contextmanager
    def if_possible(self) -> Iterator[None]:
        """For a question that some ideas cannot be asked."""
        try:
            yield
        except ArchlabError as error:
            print(f"Skipped: {error}.")

    @property
    def leads_with_reference(self) -> bool:
        return self.profile == "quick" and not self.changed

    def verdicts(self, name: str, study: Study, note: str = "") -> None:
        self.result(name, plots.verdicts, study.table, self.tested(study) + f"; {note}" * bool(note))


def rates(study: Study) -> Mapping[str, float]:
    """Each variant's tuned learning rate."""
    return dict(zip(study.table.variant, study.table.lr, strict=True))
