"""Notebook 07."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from archlab.chapters.chapter import COSTS, LARGE, QUICK, REFERENCE, by_seed, rates
from archlab.chapters.replication import Replication
from archlab.display import charts, text_plots
from archlab.ideas.depth_as_time.analysis import dynamics
from archlab.ideas.depth_as_time.analysis.published import at_equal_time, curves, forms, published
from archlab.model.config import ModelConfig
from archlab.model.cost import count_parameters
from archlab.model.transformer import LanguageModel
from archlab.runs.run import load_run
from archlab.studies.budgets import equal_parameters
from archlab.studies.claims import Claim, lowers_loss
from archlab.studies.study import Study
from archlab.workbook.widgets import Explorer

_TEST = {"corpus": "wikitext-2", "tokenizer": "byte", "d_model": 256, "n_heads": 4, "n_layers": 6}
_TEST |= {"max_seq_len": 128, "batch_size": 8, "steps": 1000, "score_tokens": 65536, "eval_tokens": 8192}
_TOY = {"corpus": "embedded", "d_model": 24, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "steps": 4}
_TOY |= {"score_tokens": 2048, "eval_tokens": 256}
_NARROW, _PLACED = "unshared, equal parameters", "time-indexed, with positions"
_SOURCE, _SOURCE_SCALE = "qkvflow", "d=256, L=6, 1,000 steps on WikiText-2 by char, 5 seeds"
_MARGIN = 0.9  # the usual 0.02 nats, as a percent of the published loss


def _saves(statement: str, reported: str, how: str, control: Any = "tied", margin: float = _MARGIN) -> Claim:
    test = f"percent of loss saved {how}"
    return Claim(statement, _SOURCE, reported, test, control, "above", 0, _SOURCE_SCALE, margin)


def _gain(loss: pd.DataFrame, name: str, over: str = "unshared") -> pd.Series:
    return 100 * (1 - loss[name] / loss[over])


def matched(table: pd.DataFrame) -> str:
    """How near an equal-parameter study came, for its caption."""
    ratios = (table.parameters / table.parameters[table.verdict == "control"].iloc[0])[
        table.verdict != "control"
    ]
    return f"the others' widths give {ratios.min():.2f} to {ratios.max():.2f} times baseline's parameters"


class DepthAsTime(Replication):
    NOTEBOOK, HEEDED = "07_depth_as_time", ("corpus", "tokenizer", "steps", "size")
    EVERY: ClassVar = {"eval_every": 10}
    PLANS: ClassVar = {
        "quick": QUICK
        | {
            "steps": 10,
            "size": {"d_model": 24, "n_heads": 2, "n_layers": 3, "max_seq_len": 16},
            "lenses": {},
        }
        | {"source": _TEST | _TOY, "source_seeds": 2, "recipe_seeds": 2},
        "reference": REFERENCE
        | {"corpus": "wikitext-2", "steps": 300, "size": {"d_model": 128, "n_layers": 4}}
        | {"lenses": {"d_model": 64}, "source": _TEST, "source_seeds": 5, "recipe_seeds": 2},
        "large": LARGE
        | {"size": {"d_model": 256, "n_layers": 6, "max_seq_len": 256, "batch_size": 32}}
        | {"lenses": {"d_model": 64}, "source": _TEST, "source_seeds": 5, "recipe_seeds": 2},
    }

    def show_parameters(self) -> None:
        with torch.device("meta"):  # shapes only
            counts = pd.DataFrame(
                (name, depth, count_parameters(LanguageModel(config, 256)))
                for name, own in forms(256).items()
                if name != "time-constant"  # which has time-indexed's count
                for depth in (1, 2, 6, 12, 24)
                for config in [ModelConfig.read(own | {"n_layers": depth})]
            ).set_axis(["variant", "n_layers", "parameters"], axis=1)
        self.six = counts[counts.n_layers == 6].set_index("variant").parameters
        assert self.six["time-indexed"] == 715_840  # the published count
        view = {"x": "n_layers", "y": "parameters", "by": "variant", "log": ["n_layers", "parameters"]}
        self.figure("parameters", charts.lines, counts, "the published forms: V=256, d=256, H=4", **view)

    def show_published_test(self) -> None:
        variants = published(self.source["d_model"])
        jobs = self.source_jobs({name: variants[name] for name in ("time-indexed", "unshared")})
        width = equal_parameters(jobs, "time-indexed")["unshared"].settings.d_model
        variants[_NARROW] = variants["unshared"] | {"d_model": width}
        variants[_PLACED] = variants["time-indexed"] | {"positions": "rotary"}
        self.replicate(variants)

    def show_published_curves(self) -> None:
        self.curves = curves(self.replicated[self.replicated.variant != _PLACED])
        caption = f"{self.at_source}; bands: range over seeds"
        view = {"x": "seconds", "y": "loss", "by": "variant", "log": ["seconds"]}
        self.result("source_curves", charts.lines, self.curves, caption, **view)

    def show_our_recipe(self) -> None:
        """At the size of the published test, with fewer seeds. Neither recipe's rate is tuned."""
        seeds = self.source_seeds[: self.amounts["recipe_seeds"]]
        variants = {name: {"variant": name} for name in ("baseline", "time-indexed")}
        self.ours = self.each_seed(variants, seeds, **self.source)
        self.ours_at = f"{self.source_shape()}, {len(seeds)} seeds, validation"
        theirs = self.runs_of("unshared", "time-indexed")
        table = pd.concat(
            runs.assign(variant=runs.variant.replace("baseline", "unshared") + f", {whose} recipe")
            for whose, runs in {"published": theirs[theirs.seed.isin(seeds)], "our": self.ours}.items()
        )[["variant", "seed", "lr", "score", *COSTS[:2]]]
        self.result("source_recipes", charts.points, table, self.ours_at, x=["score"], by="variant")

    def show_equal_parameters(self, study: Study) -> None:
        self.verdicts("equal_parameters", study, matched(study.table))

    def show_frontier(self, budgets: Mapping[str, Study]) -> None:
        columns = ["variant", "mean", *COSTS[:2], "seconds"]
        table = pd.concat(found.timed_table[columns].assign(budget=name) for name, found in budgets.items())
        view = {"x": columns[2:], "y": "mean", "by": "variant", "style": "budget", "log": COSTS[:2]}
        self.result("frontier", charts.scatter, table, self.tested(budgets["equal shape"]), **view)

    def show_ablation(self, study: Study) -> None:
        rate, few = rates(study), self.few(study)
        chain = ("baseline", "tied", "time-constant", "time-indexed")
        rungs: dict[str, dict[str, Any]] = {name: {"variant": name, "lr": rate[name]} for name in chain}
        rungs["time in the norms only"] = {"gates": "none", "muon_lr_scale": 2.5, "lr": rate["tied"]}
        rungs["tied, Muon's rate doubled"] = {"variant": "tied", "muon_lr_scale": 5.0, "lr": rate["tied"]}
        rungs |= {"gates from an MLP": {"gates": "mlp"}, "smooth time": {"time_scale": 10.0}}
        runs = [rung | {"seed": seed} for seed in few for rung in rungs.values()]
        found = self.sweep(runs, variant="time-indexed", lr=rate["time-indexed"], split=study.split)
        table = found.assign(variant=list(rungs) * len(few))[["variant", "seed", "score", *COSTS]]
        caption = f"{self.scale(study)}, seeds: {len(few)}, {study.split}"
        self.result("ablation", charts.points, table, caption, x=["score"], by="variant")
        self.table("against_constant", study.against("time-constant").table)

    def explore_gates(self, study: Study) -> Explorer:
        kinds = {
            f"{name}, {speed} waves": {"variant": name, "lr": rates(study)[name], "time_scale": scale}
            for name in ("time-indexed", "neural-ode")
            for speed, scale in {"fast": 1000.0, "slow": 10.0}.items()
        }
        found = self.sweep([*kinds.values()], **self.amounts["lenses"] | self.resized)
        self.specimens = dict(zip(kinds, map(load_run, found.run_id), strict=True))
        self.size = next(iter(self.specimens.values())).settings
        self.small = study.corpus + " by {tokenizer}, d={d_model}, L={n_layers}, 1 seed".format(**self.size)
        self.slow, times = [name for name in kinds if "slow" in name], np.arange(1, 61) / 60
        gates = pd.concat(
            dynamics.gates_at(self.specimens[x].model, times).assign(model=x) for x in [*kinds][:2]
        )
        gates = gates[gates.channel < 24]
        caption = f"gates on the QKV input; {self.small}"
        self.result("gates", charts.fan, gates[gates.gate == "QKV input"], caption, at=0.5)
        print("And this run's own gates, with controls:")
        return Explorer(
            lambda gate, t: charts.fan(gates[gates.gate == gate], at=t),
            gate=list(gates.gate.unique()),
            t=([round(t, 3) for t in times], 0.5),
        )

    def show_spectra(self) -> None:
        grid = np.arange(1, self.size["n_layers"] + 1) / self.size["n_layers"]
        table = pd.concat(
            dynamics.circuit_spectra(self.specimens[x].model, grid).assign(model=x) for x in self.slow
        )
        table["panel"] = table.model + ": " + table.circuit
        caption = f"{self.small}; line: a head's mean; band: its range"
        self.result("spectra", charts.lines, table, caption, x="t", y="real", by="head", across="panel")

    def show_sensitivity(self) -> None:
        data, middle = self.data, len(self.data.valid) // 2
        nearby = range(middle, min(middle + 1000, len(data.valid) - 50))
        start = next((i + 1 for i in nearby if data.decode(data.valid[i : i + 1]).strip() == "."), 0)
        ids = data.valid[start:][: min(48, self.size["max_seq_len"])]
        table = pd.concat(
            pd.DataFrame({"line": name, "token": [data.decode([i]) for i in ids[:-1]]}).assign(
                value=dynamics.token_sensitivity(self.specimens[name].model, ids)[:-1].numpy()
            )
            for name in self.slow
        )
        caption = (
            f"the effect on the state of the token that follows, {data.decode(ids[-1:])!r}; {self.small}"
        )
        scale = "largest Lyapunov exponent (per unit of t)"
        self.result("sensitivity", text_plots.shaded, table, caption, scale=scale)

    def show_other_steps(self) -> None:
        depth, tuning = self.size["n_layers"], max(1, self.size["steps"] // 10)
        counts = sorted({max(1, depth // 2), depth, depth + 1, 2 * depth})
        tokens = (32 if self.profile == "quick" else 256) * self.size["max_seq_len"]
        table = pd.concat(
            dynamics.loss_by_steps(run, self.data, counts, tuning, tokens).assign(model=name)
            for name, run in self.specimens.items()
        )
        caption = f"{self.small}, validation; trained with {depth} steps"
        self.result("steps", charts.lines, table, caption, x="n_steps", y="loss", by="model", across="stage")

    def assess(self, study: Study) -> None:
        ratio, rows = self.six["neural-ode"] / self.six["time-indexed"], []
        for whose, times in {"six generators'": 6 * ratio, "Tong et al.'s model's": ratio}.items():
            test, statement = f"{whose} over time-indexed's", "430 times fewer parameters"
            fewer = Claim(statement, _SOURCE, "430", test, None, "above", 430, _SOURCE_SCALE)
            rows.append(fewer.assess(times, scale="the published forms", at_source_scale=True))
        self.claims([*rows, *self._against_unshared(), *self._among_forms(), self._on_wikitext_103(study)])

    def _against_unshared(self) -> Iterator[dict[str, Any]]:
        loss, pair = by_seed(self.replicated), ("time-indexed", "tied")
        beats = "time-indexed beats a standard transformer", "2.231 against 2.367, for its six generators"
        over = "over unshared"
        for budget, gains in {
            "width and depth": [_gain(loss, name) for name in pair],
            "parameters": [_gain(loss, name, _NARROW) for name in pair],
            "time": [_gain(at_equal_time(self.curves, [x, "unshared"]).reindex(loss.index), x) for x in pair],
        }.items():
            yield self.judged(_saves(*beats, f"{over}, at equal {budget}"), *gains)
        modern = _saves(*beats, "over baseline, both with our recipe", None)
        yield self.judged(modern, _gain(by_seed(self.ours), pair[0], "baseline"), scale=self.ours_at)
        constant = _saves("Constant gates beat a standard transformer", "4.92%, over six generators", over)
        yield self.judged(constant, _gain(loss, "time-constant"), _gain(loss, "tied"))

    def _among_forms(self) -> Iterator[dict[str, Any]]:
        loss, indexed = by_seed(self.replicated), "time-indexed"
        tong = _saves("time-indexed beats Tong et al.'s model", "2.231 against 2.336", "over neural-ode")
        yield self.judged(tong, _gain(loss, indexed, "neural-ode"), _gain(loss, "tied", "neural-ode"))
        best, ssm = ("The state-space form is best", "2.147 against 2.231"), "time-indexed-ssm"
        rival = loss[[indexed, "neural-ode", "unshared"]].mean().fillna(np.inf).idxmin()
        for over, how in {rival: f"{rival}, the best of its rivals", _PLACED: _PLACED}.items():
            yield self.judged(_saves(*best, f"over {how}", None), _gain(loss, ssm, over))
        # The published gain is less than the usual margin, so it is the margin.
        time = _saves("Time adds to constant gates", "0.55%", "over time-constant", None, margin=0.55)
        yield self.judged(time, _gain(loss, indexed, "time-constant"))

    def _on_wikitext_103(self, study: Study) -> dict[str, Any]:
        test = "time-indexed's loss minus baseline's"
        carries = lowers_loss("The gain carries to WikiText-103", _SOURCE, test, "tied", _SOURCE_SCALE)
        if (self.profile, study.corpus) != ("large", "wikitext-103"):
            return carries.assess()
        loss = by_seed(study.runs)
        return carries.assess(
            loss["time-indexed"] - loss.baseline, loss.tied - loss.baseline, self.tested(study)
        )
