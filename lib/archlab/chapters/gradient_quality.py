"""Notebook 02."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from archlab.chapters.chapter import (
    LARGE,
    QUICK,
    REFERENCE,
    WHOLE_SHAPE,
    WIDE,
    Specs,
    by_seed,
    diagnostics,
    rates,
)
from archlab.chapters.replication import Replication
from archlab.diagnostics.resources import training_memory
from archlab.display import anatomy, charts, plots
from archlab.runs.run import load_run
from archlab.runs.train import Job
from archlab.studies.claims import Claim
from archlab.studies.study import Study
from archlab.studies.timing import step_seconds
from archlab.workbook.widgets import Explorer

_MEASURES = ["grad_error", "grad_cosine", "grad_ratio"]
_AXES: dict[str, Any] = {"log": ["grad_ratio"], "claimed": {"grad_error": 0.1}}
_LAMBDAS = [0, 1e-5, 1e-4, 1e-3, 1e-2]
_CHECKPOINTED, _A5 = {"learning_rule": "checkpointed"}, "A5 hybrid, penalty"
_STRONG, _JOINED = "A2, λ = 0.001", "fitted, embedding joined"
_FITTED = {"learning_rule": "hybrid", "feedback": "fitted"}
_PAYING: dict[str, Any] = {"backprop": {}, "fitted": _FITTED, _JOINED: _FITTED | {"join_embedding": True}}
_SOURCE_SCALE = "2 layers, 5,000 steps on WikiText-2 by GPT-2's tokens"
_TEST = {"corpus": "wikitext-2", "tokenizer": "bpe", "n_layers": 2, "steps": 5000, "grad_clip": 1.0}
_TEST |= {"diagnostics_every": 100, "eval_every": 500}
_TOY = {"corpus": "embedded", "steps": 10, "diagnostics_every": 5, "eval_every": 5, "eval_tokens": 512}
# The source's own test names no width. `reference` has `standard`'s, and reads more tokens than that does.
OKADFA = {
    "quick": _TEST | _TOY | {"d_model": 32, "max_seq_len": 16, "batch_size": 4, "vocab_size": 300},
    "reference": _TEST | {"d_model": 96, "max_seq_len": 64, "batch_size": 8, "vocab_size": 2048},
    "large": _TEST | {"d_model": 512, "max_seq_len": 512},
}


def _claim(statement: str, reported: str, test: str, threshold: float, control: str | None = None) -> Claim:
    return Claim(statement, "OKADFA", reported, test, control, "below", threshold, _SOURCE_SCALE)


def _worst(runs: pd.DataFrame, measure: str, after: float) -> pd.Series:
    """For each seed, the worst block's or head's mean after that step. NaN if it diverged."""
    rows = diagnostics(runs, measure, keep=["seed", "status"])
    rows = rows[(rows.step > after) & (rows.status == "finished")]
    places = rows.groupby([name for name in ("seed", "layer", "head") if name in rows])[measure].mean()
    return places.groupby("seed").max().reindex(runs.seed)


class GradientQuality(Replication):
    NOTEBOOK, READINGS, SHAPE = "02_gradient_quality", 10, "{steps} steps, d={d_model}, L={n_layers}"
    PLANS: ClassVar = {
        "quick": QUICK
        | {
            "steps": 12,
            "readings": 3,
            "size": {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 16},
        }
        | {"depths": [1, 2], "memory_depths": [2, 6], "lambdas": [0, 1e-4, 1e-3], "paying_depths": [1, 2]}
        | {"source": OKADFA["quick"], "source_seeds": 2, "penalty_seeds": 2, "standard_seeds": 2},
        "reference": REFERENCE
        | {"steps": 300, "size": {"d_model": 64, "n_layers": 3}, "few_seeds": 2, "lambdas": _LAMBDAS}
        | {"depths": [1, 3, 6], "memory_depths": [1, 2, 4, 6, 8, 12], "paying_depths": [4, 12]}
        | {"source": OKADFA["reference"], "source_seeds": 3, "penalty_seeds": 6, "standard_seeds": 2},
        "large": LARGE
        | {"size": WIDE, "lambdas": _LAMBDAS, "depths": [1, 2, 6, 12], "memory_depths": [1, 2, 6, 12]}
        | {"paying_depths": [8, 12]}
        | {"source": OKADFA["large"], "source_seeds": 3, "penalty_seeds": 6, "standard_seeds": 3},
    }

    @property
    def refit_every(self) -> int:
        """The usual 20, unless a run is too short to refit five times."""
        return int(min(20, max(2, self.settings["steps"] // 5)))

    def show_rules(self, name: str, study: Study, note: str) -> None:
        self.verdicts(name, study, note)
        self.table(f"{name}_against_shallow", study.against("shallow").table)

    def show_gradients(self, study: Study) -> None:
        self.watched = [name for name in study.table.variant if name not in ("backprop", "shallow")]
        quality = diagnostics(study.runs[study.runs.variant.isin(self.watched)], *_MEASURES)
        ratio, cosine = quality.grad_ratio, quality.grad_cosine
        np.testing.assert_allclose(quality.grad_error**2, 1 - 2 * ratio * cosine + ratio**2, atol=1e-9)
        view = {"x": "step", "y": _MEASURES, "by": "layer", "across": "variant"} | _AXES
        self.result(
            "gradients", charts.lines, quality, f"{self.tested(study)}; bands: range over seeds", **view
        )
        self.quality = quality

    def explore_gradients(self) -> tuple[Explorer, Explorer]:
        table = self.reference("gradients", self.quality) if self.leads_with_reference else self.quality
        steps = sorted(table.step.unique().tolist())
        by_rule = Explorer(
            lambda rule, layer: charts.lines(
                table[(table.variant == rule) & (table.layer == layer)], "step", _MEASURES, "variant", **_AXES
            ),
            rule=list(table.variant.unique()),
            layer=(range(table.layer.max() + 1), 0),
        )
        return by_rule, Explorer(
            lambda step: charts.lines(table[table.step == step], "layer", _MEASURES, "variant", **_AXES),
            step=(steps, steps[len(steps) // 2]),
        )

    def show_depth(self, study: Study, rules: Specs) -> None:
        few, names = self.few(study), [name for name in rules if "δ" not in name and name != "shallow"]
        grid = [
            (name, depth, seed) for depth in self.amounts["depths"][::-1] for name in names for seed in few
        ]
        runs = [
            rules[name] | {"lr": rates(study)[name], "n_layers": n, "seed": seed} for name, n, seed in grid
        ]
        found = self.sweep(runs, variant="favor-twin").assign(variant=[name for name, _, _ in grid])
        keys = ["variant", "n_layers", "seed"]
        lowest = diagnostics(found[found.variant.isin(self.watched)], *_MEASURES, keep=keys)
        lowest = lowest[(lowest.layer == 0) & (lowest.step > self.settings["steps"] / 2)]
        table = found[[*keys, "score"]].join(lowest.groupby(keys)[_MEASURES].mean(), on=keys)
        caption = f"{self.scale(study, '{steps} steps, d={d_model}')}, seeds: {len(few)}, validation"
        view = {"x": "n_layers", "y": ["score", *_MEASURES[:2]], "by": "variant"}
        self.result("depth", charts.lines, table, f"{caption}; bands: range over seeds", **view)

    def show_penalty(self, study: Study) -> None:
        few, keys = self.few(study), ["ortho_lambda", "seed"]
        runs = [{"ortho_lambda": value, "seed": seed} for value in self.amounts["lambdas"] for seed in few]
        penalised = self.sweep(runs, variant="favor")
        violation = diagnostics(penalised, "ortho_violation", keep=keys)
        final = violation[violation.step == self.settings["steps"]].merge(penalised[[*keys, "score"]])
        self.final = final.assign(variant="FAVOR+, last step")
        caption = f"{self.scale(study)}, seeds: {len(few)}, validation; bands: range over heads and seeds"
        view: Any = {"x": "ortho_lambda", "y": ["ortho_violation", "score"], "by": "variant"}
        view |= {"log": ["ortho_lambda", "ortho_violation"], "claimed": {"ortho_violation": 0.1}}
        self.result("orthogonality", charts.lines, self.final, caption, **view)

    def explore_penalty(self) -> Explorer:
        """Every λ is on one colour scale."""
        table = self.reference("orthogonality", self.final) if self.leads_with_reference else self.final
        most = table.ortho_violation.max()

        def draw(λ: float) -> Any:
            grid = table[table.ortho_lambda == λ].pivot_table("ortho_violation", "layer", "head")
            title = f"λ = {λ:g}; the mean is {grid.mean(axis=None):.3g}"
            return anatomy.heatmaps(
                anatomy.grids({title: grid}), "head", "block", "OrthoViolation", most=most
            )

        return Explorer(draw, λ=(sorted(table.ortho_lambda.unique().tolist()), 1e-4))

    def show_memory(self, study: Study, rules: Specs) -> None:
        savers = {"backprop": {}, "checkpointed": _CHECKPOINTED} | {x: rules[x] for x in ("hybrid", "pure")}
        memory = pd.DataFrame(
            {"attention": kernel, "rule": name, "n_layers": depth}
            | {"mib": training_memory(variant, self.text, **self.settings | rule | {"n_layers": depth})}
            for kernel, variant in {"softmax": "favor-twin", "FAVOR+": "favor-ortho"}.items()
            for name, rule in savers.items()
            for depth in self.amounts["memory_depths"]
        )
        shape = "d={d_model}, T={max_seq_len}, batch {batch_size}, {precision} on {device}"
        view = {"x": "n_layers", "y": "mib", "by": "rule", "across": "attention"}
        self.result("memory", charts.lines, memory, shape.format(**study.settings[study.baseline]), **view)

    def show_ablation(self, study: Study) -> None:
        if len(study.tuning):
            trials = study.tuning.drop(columns="run_id")
            self.save("tuning", plots.tuning, trials, f"{self.scale(study)}, 1 tuning seed")
        self.verdicts("ablation", study)

    def show_acceptance(self) -> None:
        runs = self.replicated[~self.replicated.variant.str.contains("λ")]
        curves = pd.concat(
            load_run(run.run_id).history[["step", "val_loss"]].assign(variant=run.variant, seed=run.seed)
            for run in runs.itertuples()
        )
        curves = curves.dropna().rename(columns={"val_loss": "loss"})
        self.result("acceptance", plots.validation_curves, curves, self.at_source)

    def show_penalty_at_length(self) -> None:
        runs = self.replicated[self.replicated.variant.str.match("A[125]")]
        heads = diagnostics(runs, "ortho_violation")  # which is logged at every step
        heads = heads[(heads.step == 1) | (heads.step % self.source["diagnostics_every"] == 0)]
        worst = heads.groupby(["variant", "seed", "step"], sort=False).max()
        view: Any = {"x": "step", "y": "ortho_violation", "by": "variant", "log": ["ortho_violation"]}
        table, caption = worst.ortho_violation.reset_index(), f"the worst head; {self.at_source}"
        self.result("source_penalty", charts.lines, table, caption, **view, claimed={"ortho_violation": 0.1})

    def show_joined(self) -> None:
        """The study under the protocol has already measured the unjoined rule at the first depth."""
        first, *deeper = self.amounts["paying_depths"]
        grid = [("backprop", first), (_JOINED, first), *((name, n) for n in deeper for name in _PAYING)]
        variants = {f"{x}, L={n}": {"variant": "favor-twin", "n_layers": n} | _PAYING[x] for x, n in grid}
        self.paying = self.at_standard_size(variants, shape=WHOLE_SHAPE.replace("L={n_layers}, ", ""))
        table = self.paying.runs[["variant", "seed", "lr", "status", "score", "parameters"]]
        self.result("standard", charts.points, table, self.paying.scale, x=["score"], by="variant")

    def show_bill(self) -> None:
        """Fitted feedback's time and memory, beside plain and checkpointed backprop's."""
        corpus, rows = self.paying.control.corpus.origin, []
        rules = {"backprop": {}, "checkpointed backprop": _CHECKPOINTED} | _PAYING
        size = {"protocol": protocol} if (protocol := self.by_protocol.get("protocol")) else self.settings
        for depth in self.amounts["paying_depths"]:
            asked: Any = {name: size | rule | {"n_layers": depth} for name, rule in rules.items()}
            jobs = {name: Job.read("favor-twin", corpus, its) for name, its in asked.items()}
            for name, seconds in step_seconds(jobs, 4 if self.profile == "quick" else 40).items():
                mib = training_memory("favor-twin", corpus, **asked[name])
                rows.append({"blocks": depth, "rule": name, "ms a step": 1000 * seconds, "peak MiB": mib})
        self.numbers("fitted_costs", pd.DataFrame(rows))

    def _peak(self, variant: str, **changes: Any) -> float:
        return training_memory(variant=variant, **self.source | changes)

    def assess(self, tested: Specs) -> None:
        steps, rows = self.source_size["steps"], []
        warm, unpenalised = self.source_size["ortho_warmup"] * steps, self.runs_of("A1 FAVOR+")
        # The worst head varies widely between seeds, so this test has more of them.
        strong = self.each_seed({_STRONG: tested[_STRONG]}, self.seeds_for("penalty_seeds"), **self.source)
        more = f"{self.source_shape()}, {len(strong)} seeds; {len(unpenalised)} for the control"
        for label in ("A4 + penalty", _A5):
            test = f"GradError of {label[:2]}, worst block, after warm-up"
            close = _claim("Feedback's gradients are close to backprop's", "GradError < 0.1", test, 0.1)
            rows.append(self.judged(close, _worst(self.runs_of(label), "grad_error", warm)))
        for test, runs, after, scale in (
            ("OrthoViolation of A5, worst head, after warm-up", self.runs_of(_A5), warm, self.at_source),
            ("the same at the last step, with backprop and λ = 0.001", strong, steps - 1, more),
        ):
            square = _claim("Heads become orthogonal", "OrthoViolation < 0.1 a head", test, 0.1, "no penalty")
            worst, control = (_worst(x, "ortho_violation", after) for x in (runs, unpenalised))
            rows.append(self.judged(square, worst, control, scale))
        losses = (load_run(run_id).history.loss for run_id in self.runs_of(_A5).run_id)
        falls = pd.Series([x.tail(steps // 10).mean() / x.head(steps // 10).mean() for x in losses])
        stable = _claim("A5 trains stably", "loss falls, all finite", "late loss over early loss", 1)
        good = _claim(
            "A5 is a good language model", "perplexity < 50", "validation perplexity", 50, "shallow"
        )
        perplexity = by_seed(self.replicated, "perplexity")
        rows += [
            self.judged(stable, falls.where(self.runs_of(_A5).status.eq("finished").array)),
            self.judged(good, perplexity[_A5], perplexity.shallow),
        ]
        shape = "d={d_model}, T={max_seq_len}, batch {batch_size}, {precision} on {device}"
        for depth, over, variant in ((2, "A0", "favor-twin"), (6, "A2", "favor-ortho")):
            peak, rival = partial(self._peak, n_layers=depth), "checkpointed backprop"
            saves = _claim(
                f"A5 saves memory at {depth} layers", "< 80%", f"its peak over {over}'s", 0.8, rival
            )
            ratios = np.array([peak("okadfa-hybrid"), peak("favor-ortho", **_CHECKPOINTED)]) / peak(variant)
            # Memory turns on the width and the length, which the source does not state for this test.
            rows.append(saves.assess(ratios[0], ratios[1], shape.format(**self.source_size)))
        self.claims(rows)
