"""Notebook 06."""

import re
import time
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from archlab.chapters.chapter import (
    COSTS,
    LARGE,
    QUICK,
    REFERENCE,
    WIDE,
    Chapter,
    Measured,
    Specs,
    by_seed,
    diagnostics,
    rates,
)
from archlab.data.corpus import Corpus
from archlab.display import anatomy, charts, text_plots
from archlab.errors import ArchlabError
from archlab.ideas.poh.analysis.passes import halting_saving, passes_used, routing_maps
from archlab.ideas.poh.modules import PoHConfig, PoHStack
from archlab.model.cost import count_parameters
from archlab.runs.parsers import parser_settings
from archlab.runs.run import load_run
from archlab.studies.claims import Claim, lowers_loss
from archlab.studies.statistics import judge
from archlab.studies.study import Study
from archlab.studies.sweeps import sweep
from archlab.tasks.parsing.conllu import DEPREL, FORM, Sentence
from archlab.tasks.parsing.task import predict
from archlab.tasks.parsing.treebank import read_splits
from archlab.variant.protocols import PROTOCOLS
from archlab.workbook.widgets import Explorer

_PASSES, _PENALTIES, _MOST_WORDS = (1, 2, 3, 5), (0.0, 0.01, 0.1), 30
_HALTING = {f"halting, penalty {x:g}": {"halting": True, "ponder_penalty": x} for x in _PENALTIES}
_SORTING = "sorting {sort_items} items, d={d_model}, L={n_layers}, {steps} steps"
_PARSING = "d={d_model}, L={n_layers}, {steps} steps"
_INNER = ["inner_loss", "attn_entropy_mean", "route_entropy_mean", "ms_forward"]
_SOURCE, _SOURCE_SCALE = "Pointer-over-Heads", "d=512, H=8, 6 blocks"
_FULL = {
    "treebank": "ud-english-ewt",
    "sorting": {"d_model": 64, "n_layers": 1, "steps": 200, "batch_size": 32},
    "sorting_seeds": 20,  # its differences are small beside the spread between seeds
    "standard_seeds": 3,
    "routing_seeds": 5,
    # Half of the 64 symbols is the hardest list, and 48 of them are as many tokens as `standard`'s batch.
    "standard_sorting": {"sort_items": 32, "batch_size": 48},
    "standard_sorting_seeds": 2,
}


def _claim(statement: str, test: str, side: Any, threshold: float, reported: str = "") -> Claim:
    return Claim(statement, _SOURCE, reported, test, None, side, threshold, _SOURCE_SCALE)


def _helps(statement: str, test: str, control: str | None) -> Claim:
    return lowers_loss(statement, _SOURCE, test, control, _SOURCE_SCALE)


def _windows(corpus: Corpus, length: int) -> Tensor:
    length = min(length, len(corpus.valid))
    return corpus.valid.long().unfold(0, length, length)[:32]


class RoutingAndRefinement(Chapter):
    NOTEBOOK, READINGS = "06_routing_and_refinement", 10
    SHAPE = "d={d_model}, L={n_layers}, H={n_heads}, {steps} steps"
    PLANS: ClassVar = {
        "quick": QUICK
        | {
            "steps": 12,
            "readings": 3,
            "size": {"d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": 24},
        }
        | {"sorting": {"d_model": 32, "n_layers": 1, "steps": 6, "sort_items": 6}, "treebank": "generated"}
        | {"sorting_seeds": 2, "standard_seeds": 2, "routing_seeds": 2, "standard_sorting_seeds": 2}
        | {"standard_sorting": {"sort_items": 6}}
        | {"parser": {"epochs": 1, "steps": 30, "d_model": 32, "n_layers": 1, "batch_size": 4}},
        "reference": REFERENCE
        | _FULL
        | {"steps": 200, "parser": {"epochs": 10}, "size": {"d_model": 64, "n_heads": 4, "n_layers": 2}},
        "large": LARGE | _FULL | {"parser": {"epochs": 100}, "size": WIDE},
    }

    def parameter_counts(self) -> pd.DataFrame:
        forms: dict[str, Any] = {"PoH, shared router": {}, "a router for each block": {"share_router": False}}
        forms["with 512 absolute positions"] = {"pos_encoding": "absolute"}
        with torch.device("meta"):  # shapes only
            layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
            counts = {"nn.TransformerEncoder": count_parameters(nn.TransformerEncoder(layer, 6))}
            for name, changes in forms.items():
                counts[name] = count_parameters(
                    PoHStack(PoHConfig(**{"pos_encoding": "none", **changes}), depth=6)
                )
        self.parity = pd.DataFrame(counts.items(), columns=["form", "parameters"])
        self.parity["percent_more"] = 100 * (self.parity.parameters / self.parity.parameters[0] - 1)
        return self.table("parity", self.parity).round(2)

    def explore_routing(self, study: Study) -> Explorer:
        size, model = study.settings["poh-refine"], study.runs_of("poh-refine")[0].model
        self.windows = _windows(self.data, size["max_seq_len"])
        passage = self.windows[0, :48]

        def routed(
            mode: str = "soft", k: int = 2, temperature: float = 1.0, iterations: int = 3
        ) -> pd.DataFrame:
            changes = {"routing": mode, "route_topk": k, "route_temp": temperature, "inner_iters": iterations}
            weights = routing_maps(model, passage, **changes)[-1, 0]
            torch.testing.assert_close(weights.sum(-1), torch.ones(len(passage)))
            return anatomy.grids({f"{mode} routing, pass {iterations}": weights.T})

        labels: Any = {"x": "token", "y": "head", "value": "weight"}
        labels["columns"] = [self.data.decode([i]) for i in passage]
        self.result(
            "routing", anatomy.heatmaps, routed(), f"poh-refine, {self.scale(study)}, 1 seed", **labels
        )
        print("And this run's own router, with controls:")
        return Explorer(
            lambda **choices: anatomy.heatmaps(routed(**choices), **labels),
            mode=["topk", "soft"],
            k=(range(1, size["n_heads"] + 1), 2),
            temperature=([0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0], 1.0),
            iterations=(range(1, 7), 3),
        )

    def show_outer_loop(self, study: Study) -> None:
        runs = study.runs[(study.runs.variant == "poh-refine") & (study.runs.status == "finished")]
        passes = diagnostics(runs, *_INNER, keep=["seed"])
        self.passes = passes.assign(inner_step=passes.pop("layer") + 1)
        self.looped = f"poh-refine, {self.tested(study)}; bands: range over seeds"
        self.result(
            "outer_loop", charts.lines, self.passes, self.looped, x="step", y=_INNER[:3], by="inner_step"
        )

    def show_inner_loop(self) -> None:
        marks = sorted(self.passes.step.unique())
        late = self.passes[
            self.passes.step.isin([marks[len(marks) // 3], marks[2 * len(marks) // 3], marks[-1]])
        ]
        view = {"x": "inner_step", "y": ["inner_loss", "ms_forward"], "by": "step"}
        self.result("inner_loop", charts.lines, late, self.looped, **view)

    def show_ablation(self, study: Study, changes: Specs) -> None:
        axes, rate, few = {**changes, **_HALTING}, rates(study), self.few(study)
        for n in _PASSES:
            deeper = {
                "n_layers": n * self.settings["n_layers"],
                "lr": rate["deeper" if n > 1 else "poh-twin"],
            }
            axes[f"blocks × {n}"] = {"variant": "poh-twin", **deeper}
        shared = self.settings | {"variant": "poh-refine", "lr": rate["poh-refine"]}
        self.ablated = self.each_seed(axes, few, corpus=self.text, split=study.split, **shared)
        table, self.scarce = (
            self.ablated[["variant", "seed", "score", *COSTS]],
            f"{self.scale(study)}, seeds: {len(few)}",
        )
        view = {"x": ["score", "flops_per_token"], "by": "variant"}
        self.result("ablation", charts.points, table, f"{self.scarce}, {study.split}", **view)
        self.table("ablation_verdicts", judge(table, "poh-refine"))

    def _halting(
        self, name: str, runs: pd.DataFrame, windows: Tensor, scale: str
    ) -> tuple[pd.DataFrame, str]:
        runs = runs[runs.variant.isin(_HALTING) & (runs.status == "finished")].reset_index()
        saving = pd.DataFrame(halting_saving(load_run(run_id).model, windows) for run_id in runs.run_id)
        saving[["variant", "seed", "score"]] = runs[["variant", "seed", "score"]]
        timed = f"{scale}; time of one batch of {windows.numel():,} tokens"
        self.result(name, charts.points, saving, timed, x=["passes", "time_ratio", "score"], by="variant")
        return saving, timed

    def show_halting(self) -> None:
        self._halting("halting", self.ablated, self.windows, self.scarce)

    def explore_halting(self, study: Study) -> Explorer:
        lines, runs = self.windows[:6, :64], self.ablated[self.ablated.seed == self.few(study)[0]]
        halters = {
            x.ponder_penalty: load_run(x.run_id).model for x in runs[runs.variant.isin(_HALTING)].itertuples()
        }

        def pondered(penalty: float) -> pd.DataFrame:
            used = passes_used(halters[penalty], lines)
            return pd.DataFrame(
                {"line": line, "token": self.data.decode([token]), "value": int(count)}
                for line, (tokens, row) in enumerate(zip(lines, used, strict=True))
                for token, count in zip(tokens, row, strict=True)
            )

        def draw(penalty: float) -> Any:
            figure = text_plots.shaded(table := pondered(penalty), **legend)
            figure.suptitle(f"penalty {penalty:g}: {table.value.mean():.2f} passes a token")
            return figure

        legend: Any = {"scale": "passes", "levels": [1, 2, 3]}
        self.result(
            "passes",
            text_plots.shaded,
            pondered(0.01),
            f"penalty 0.01, {self.scale(study)}, 1 seed",
            **legend,
        )
        print("And this run's own models, with a control:")
        return Explorer(draw, penalty=(_PENALTIES, 0.01))

    @property
    def sorting(self) -> dict[str, Any]:
        """The arguments of `compare` for sorting."""
        self.keeps_its_size("Sorting")
        return {**self.how, "audit": False, "task": "sort", **self.amounts["sorting"]}

    def show_sorting(self, explored: Study) -> None:
        study: Study = self.confirmed(explored, self.amounts["sorting_seeds"])
        scale = f"{_SORTING.format(**study.settings[study.baseline])}, {self.sample(study)}"
        measures = ["score", "kendall_tau", "exact_match"]
        table = study.runs[~study.runs.variant.str.contains(" for ")][
            ["variant", "seed", "lr", *measures, *COSTS]
        ]
        self.result("sorting", charts.points, table, scale, x=measures, by="variant")

    def show_parsers(self, study: Study) -> None:
        self.keeps_its_size("Parsing")
        bank, recipes, few = self.amounts["treebank"], {}, self.few(study)
        for encoder in ("bilstm", "transformer", "poh"):
            bank, recipes[encoder] = parser_settings(bank, encoder, **self.amounts["parser"])
        runs = [recipe | {"seed": seed} for recipe in recipes.values() for seed in few]
        parsed = sweep(runs, bank, split="test", **self.where).assign(
            variant=[x for x in recipes for _ in few]
        )
        gold, parsers = bank.trees("test"), [load_run(run_id).model for run_id in parsed.run_id]
        for row, parser in enumerate(parsers):
            began = time.perf_counter()
            predict(parser, bank.tokenizer, gold)
            parsed.loc[row, "words_per_s"] = len(gold.heads) / (time.perf_counter() - began)
        terms = f"gold tokens, {'gold tags' if bank.tokenizer.tags else 'no tags'}, punctuation scored"
        shape = _PARSING.format(**load_run(parsed.run_id.iloc[-1]).settings)
        self.parsed_at = f"{bank.name} treebank, test, {shape}, seeds: {len(few)}; {terms}"
        columns = ["variant", "seed", "uas", "las", "uas_no_punct", "las_no_punct", "words_per_s", *COSTS]
        self.parsed, self.bank, self.parser = (
            parsed[[*columns, "gold_tags", "shared_sentences"]],
            bank,
            parsers[0],
        )
        self.result(
            "parsers",
            charts.points,
            self.parsed,
            self.parsed_at,
            x=["uas", "las", "words_per_s"],
            by="variant",
        )

    def _tree(self, sentence: Sentence, known: bool) -> pd.DataFrame:
        lexicon = self.bank.tokenizer
        heads, labels, _ = predict(self.parser, lexicon, lexicon.encode([sentence], trees=known))
        table = pd.DataFrame({"form": sentence.column(FORM), "head": heads, "label": labels})
        return table.assign(gold_head=sentence.heads, gold_label=sentence.column(DEPREL)) if known else table

    def explore_trees(self) -> Explorer:
        self.splits = read_splits(self.amounts["treebank"])[2]
        examples = self.splits["test"]
        self.examples = examples = ([x for x in examples if 9 <= len(x.words) <= 14] or examples)[:20]
        caption = f"a test sentence of the {self.bank.name} treebank; BiLSTM encoder"
        self.save("tree", text_plots.tree, self._tree(examples[0], True), caption)
        return Explorer(
            lambda sentence: text_plots.tree(self._tree(examples[sentence], True)),
            sentence=(range(len(examples)), 0),
        )

    def parse_typed(self) -> Explorer:
        """A typed word takes the tags that it had when it was first seen in training."""
        seen = {word[FORM]: word for sentence in self.splits["train"][::-1] for word in sentence.words}

        def draw(words: str) -> Any:
            forms = re.findall(r"\w+|[^\w\s]", words)
            if not 1 <= len(forms) <= _MOST_WORDS:
                raise ArchlabError(f"type from 1 to {_MOST_WORDS} words")
            rows = [[str(n), x, *seen.get(x, ["_"] * 10)[2:6], *"____"] for n, x in enumerate(forms, 1)]
            return text_plots.tree(self._tree(Sentence(words=rows), False))

        return Explorer(draw, words=" ".join(self.examples[-1].column(FORM)[:14]))

    @property
    def standard_layers(self) -> int:
        protocol = self.by_protocol.get("protocol")
        return int((PROTOCOLS[protocol].settings if protocol else self.settings)["n_layers"])

    def show_standard_text(self, variants: Specs) -> None:
        halting = {name: {"variant": "poh-refine"} | _HALTING[name] for name in [*_HALTING][1:]}
        self.on_text = self.at_standard_size({**variants, **halting})
        self.against_first("standard", self.on_text.runs, self.on_text.scale)

    def show_standard_routing(self, variants: Specs) -> None:
        self.routers = self.at_standard_size(variants, "routing_seeds")
        self.against_first("standard_routing", self.routers.runs, self.routers.scale)

    def show_standard_halting(self) -> None:
        runs, control, scale = self.on_text
        assert isinstance(control.corpus, Corpus)
        windows = _windows(control.corpus, control.settings.max_seq_len)
        self.saving, self.timed = self._halting("standard_halting", runs, windows, scale)

    def show_standard_sorting(self, variants: Specs) -> None:
        task = {"task": "sort", **self.amounts["standard_sorting"]}
        self.on_sorting = self.at_standard_size(variants, "standard_sorting_seeds", _SORTING, **task)
        runs = self.on_sorting.runs
        runs["mean_loss"] = [load_run(run_id).history.loss.mean() for run_id in runs.run_id]
        table = runs[["variant", "seed", "lr", "score", "mean_loss", "exact_match", *COSTS[:2]]]
        view = {"x": ["score", "exact_match", "mean_loss"], "by": "variant"}
        self.result("standard_sorting", charts.points, table, self.on_sorting.scale, **view)

    def standard_claims(self) -> list[dict[str, Any]]:
        def lower(
            claim: str, of: Measured, name: str, over: str, control: str | None = None
        ) -> dict[str, Any]:
            gaps = (loss := by_seed(of.runs)).sub(loss[over], axis=0)
            test = _helps(claim, f"{name}'s loss minus {over}'s", control)
            return test.assess(gaps[name], gaps[control] if control else (), of.scale)

        solved = by_seed(self.on_sorting.runs, "exact_match")["poh-twin"].mean()  # which bounds any gain
        sorting = self.on_sorting._replace(
            scale=f"{self.on_sorting.scale}; poh-twin sorts {solved:.1%} of lists"
        )
        loss = by_seed(self.on_text.runs)
        second, third = loss["one pass"] - loss["two passes"], loss["two passes"] - loss["poh-refine"]
        # Returns cannot diminish unless the second pass has one.
        fading = _claim(
            "Returns diminish", "the lesser of pass 2's gain and its lead over pass 3's", "above", 0
        )
        rows = [
            lower("Routing helps on text", self.routers, "poh", "poh-twin", "poh-uniform"),
            lower("Routing helps on text", self.routers, "poh", "poh-uniform"),
            lower("Refinement helps on text", self.on_text, "poh-refine", "poh", "deeper"),
            lower("Routing helps in sorting", sorting, "poh", "poh-twin", "poh-uniform"),
            lower("Refinement helps in sorting", sorting, "poh-refine", "poh", "deeper"),
            fading.assess(np.minimum(second, second - third), scale=self.on_text.scale),
        ]
        ratio = by_seed(self.saving, "time_ratio").reindex(index=loss.index, columns=[*_HALTING][1:])
        for name in ratio:
            saves = _claim("Halting saves compute", f"time over never {name}", "below", 1)
            rows.append(saves.assess(ratio[name], scale=self.timed))
        return rows

    def assess(self) -> None:
        test, las = "percent over torch's encoder", by_seed(self.parsed, "las")
        light = _claim("It adds under 1% of parameters", test, "below", 1, reported="0.27%")
        parses = _claim("PoH parses better", "its LAS minus the one-pass transformer's", "above", 0)
        rows = [light.assess(self.parity.percent_more[1], scale=_SOURCE_SCALE, at_source_scale=True)]
        rows += self.standard_claims()
        self.claims([*rows, parses.assess(las.poh - las.transformer, scale=self.parsed_at)])
