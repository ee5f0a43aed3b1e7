"""Notebook 03."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from archlab.chapters.chapter import (
    COSTS,
    LARGE,
    QUICK,
    REFERENCE,
    WIDE,
    Measured,
    Specs,
    by_seed,
    diagnostics,
    rates,
)
from archlab.chapters.gradient_quality import OKADFA
from archlab.chapters.replication import Replication
from archlab.data.corpus import load_corpus
from archlab.diagnostics.measures import recall_by_distance, with_kernel
from archlab.display import anatomy, charts
from archlab.ideas.favor.analysis.bench import attention_cost
from archlab.ideas.favor.analysis.similarity import by_head, gaussian_heads, on_gaussians
from archlab.ideas.favor.kernel import FavorKernel
from archlab.ideas.linear_attention.analysis.bench import linear_cost
from archlab.model.forward_pass import Mask
from archlab.model.transformer import SoftmaxKernel
from archlab.model.watch import sampled_calls
from archlab.runs.pretrained import load_pretrained, pretrained_tokenizer
from archlab.runs.run import load_run
from archlab.studies.claims import Claim
from archlab.studies.study import Study
from archlab.workbook.widgets import Explorer

_SCORES, _COUNTS = ["attn_sim", "output_error"], [16, 64, 256, 1024, 4096]
_BAR: dict[str, Any] = {"claimed": {"attn_sim": 0.95}}
_AXES: dict[str, Any] = {"x": "key position", "y": "query position", "value": "weight"}
_FAVOR, _PAIRED = {"attention": "favor"}, {"feature_kind": "antithetic"}
_COST: dict[str, Any] = {"x": "length", "y": ["ms", "mib"], "by": "kernel", "log": ["length", "ms", "mib"]}
# A setting in which softmax learns recall in a few hundred steps.
_RECALL = {"task": "recall", "d_model": 64, "n_heads": 1, "n_layers": 2, "d_ff": 64, "positions": "learned"}
_RECALL |= {"qk_norm": False, "init_std": 0.1, "tie_embeddings": False, "audit": False}
_RECALL_SHAPE = (
    "recall of {recall_pairs} pairs in {max_seq_len} tokens, d={d_model}, L={n_layers}, {steps} steps"
)
_FULL = {"few_seeds": 2, "draws": 20, "pretrained": "distilbert/distilgpt2", "handed": [64, 256, 1024, 4096]}
_FULL |= {"lengths": [2**n for n in range(6, 15)], "recall": {"steps": 1000, "batch_size": 32}}
_FULL |= {"linear_recall": {"steps": 500, "batch_size": 32, "seeds": 4}}
_FULL |= {"source_seeds": 3, "standard_seeds": 5, "linear_recall_seeds": 3}


def _beside_uniform(table: pd.DataFrame) -> pd.DataFrame:
    """The control's scores, as one more kernel."""
    control = table.assign(kernel="uniform", **{name: table[f"uniform_{name}"] for name in _SCORES})
    return pd.concat([table, control], ignore_index=True).drop(columns=[f"uniform_{s}" for s in _SCORES])


def _maps(q: Tensor, k: Tensor, favor: FavorKernel) -> pd.DataFrame:
    """One head's q and k [1, 1, T, Dh] under softmax, FAVOR+ and uniform attention."""
    causal, exact = Mask(causal=True), SoftmaxKernel()
    found = {"softmax": exact.weights(q, k, causal), "FAVOR+": favor.weights(q, k, causal)}
    found["uniform"] = exact.weights(0 * q, k, causal)
    sims = {
        name: torch.cosine_similarity(x.flatten(), found["softmax"].flatten(), 0) for name, x in found.items()
    }
    return anatomy.grids({f"{name}, AttnSim {sims[name]:.3f}": x[0, 0] for name, x in found.items()})


def _similarity(runs: pd.DataFrame) -> pd.DataFrame:
    """What each run logged, as a mean over its layers and heads."""
    measures = [*_SCORES, *(f"uniform_{name}" for name in _SCORES), "qk_scale"]
    keys = ["variant", "seed", "step"]
    return diagnostics(runs, *measures).groupby(keys, sort=False)[measures].mean().reset_index()


def _at_step(runs: pd.DataFrame, similarity: pd.DataFrame, step: int) -> pd.DataFrame:
    """Each run with its similarity, which is NaN if it diverged or has softmax attention."""
    return runs.merge(similarity[similarity.step == step], "left", on=["variant", "seed"])


def _faithful(where: str) -> Claim:
    statement = "FAVOR+ with M = 4 · head width matches softmax"
    its = "M = 4 · head width; its models have 2 layers, trained for 5,000 steps"
    return Claim(
        statement, "OKADFA", "AttnSim > 0.95", f"AttnSim {where}", "uniform attention", "above", 0.95, its
    )


def _ours(statement: str, test: str, control: str | None, side: Any, threshold: float) -> Claim:
    return Claim(statement, "archlab", "", test, control, side, threshold)


class AttentionSimilarity(Replication):
    NOTEBOOK, READINGS = "03_attention_similarity", 10
    SHAPE = "d={d_model}, L={n_layers}, T={max_seq_len}, {steps} steps"
    PLANS: ClassVar = {
        "quick": QUICK
        | {
            "steps": 12,
            "readings": 3,
            "size": {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 32},
        }
        | {"draws": 2, "pretrained": "", "handed": [64], "lengths": [64, 256, 1024]}
        | {"source": OKADFA["quick"], "source_seeds": 2, "standard_seeds": 2, "linear_recall_seeds": 2}
        | {name: {"steps": 4, "batch_size": 4, "max_seq_len": 24} for name in ("recall", "linear_recall")},
        "reference": REFERENCE
        | _FULL
        | {"steps": 300, "size": {"d_model": 64, "n_layers": 3}, "source": OKADFA["reference"]},
        "large": LARGE | _FULL | {"size": WIDE, "source": OKADFA["large"]},
    }

    def explore_gaussians(self) -> Explorer:
        def maps(features: int, scale: float) -> pd.DataFrame:
            q, k, _ = gaussian_heads(scale, head_dim=64, length=24)
            return _maps(q, k, FavorKernel(64, features))

        caption = "Gaussian q and k of scale 1, M=256, head width 64"
        self.save("maps", anatomy.heatmaps, maps(256, 1.0), caption, **_AXES)
        return Explorer(
            lambda features, scale: anatomy.heatmaps(maps(features, scale), **_AXES),
            features=([4**n for n in range(2, 8)], 256),
            scale=([0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0], 1.0),
        )

    def show_scale(self) -> None:
        self.gaussian = table = pd.DataFrame(
            on_gaussians(scale, count, causal=False, seed=seed)
            | {"qk_scale": scale, "n_features": count, "seed": seed}
            for scale in (0.1, 0.25, 0.5, 0.75, 1.0, 1.5)
            for count in _COUNTS
            for seed in range(self.amounts["draws"])
        )
        small = table[table.qk_scale == 0.1].groupby("n_features").output_error.mean()
        assert abs(np.polyfit(np.log(_COUNTS[1:]), np.log(small.iloc[1:]), 1)[0] + 0.5) < 0.1  # as M^(-1/2)
        self.drawn = f"Gaussian q and k, head width 64, T=128, no mask, {self.amounts['draws']} draws"
        table = _beside_uniform(table.assign(kernel=[f"M = {count}" for count in table.n_features]))
        view = {"x": "qk_scale", "y": _SCORES, "by": "kernel", "log": ["output_error"]} | _BAR
        self.figure("scale", charts.lines, table, f"{self.drawn}; bands: their range", **view)

    def show_features(self) -> None:
        kinds: Any = "independent", "orthogonal", "antithetic"
        table = pd.DataFrame(
            on_gaussians(scale, count, kind, causal=False, seed=seed)
            | {"scale": f"scale {scale}", "n_features": count, "kernel": kind, "seed": seed}
            for scale in (0.1, 0.25, 0.5)
            for kind in kinds
            for count in _COUNTS
            for seed in range(self.amounts["draws"])
        )
        view = {"x": "n_features", "y": _SCORES, "by": "kernel", "across": "scale"} | _BAR
        view["log"] = ["n_features", "output_error"]
        self.figure(
            "features", charts.lines, _beside_uniform(table), f"{self.drawn}; bands: their range", **view
        )

    def show_training(self, study: Study) -> None:
        self.table("scores", study.runs.drop(columns="run_id"))
        few, tested = self.few(study), self.tested(study)
        runs = [{"ortho_lambda": 1e-3, "lr": rates(study)["favor-ortho"], "seed": seed} for seed in few]
        strong = self.sweep(runs, variant="favor-ortho").assign(variant="λ = 0.001")
        estimates = study.runs[~study.runs.variant.isin(["favor-twin", "baseline"])]
        trained = self.table("trained", _similarity(pd.concat([estimates, strong])).assign(scale=tested))
        names = {"favor": "no penalty", "favor-ortho": "λ = 0.0001", "λ = 0.001": "λ = 0.001"}
        table = trained.assign(penalty=trained.variant.map(names), kernel="FAVOR+")
        table = _beside_uniform(table.dropna(subset="penalty").drop(columns=["variant", "scale"]))
        table.loc[table.kernel == "uniform", "qk_scale"] = None
        view = {"x": "step", "y": ["attn_sim", "qk_scale"], "by": "kernel", "across": "penalty"} | _BAR
        caption = f"{tested} ({len(few)} seeds at λ = 0.001); bands: their range"
        self.result("training", charts.lines, table, caption, **view)

    def show_training_at_length(self) -> None:
        self.long = _similarity(self.runs_of("favor", "favor-ortho"))
        table = self.long.rename(columns={"variant": "model"}).assign(kernel="FAVOR+")
        view = {"x": "step", "y": "attn_sim", "by": "kernel", "across": "model"} | _BAR
        caption = f"{self.at_source}; bands: range over seeds"
        self.result("source_training", charts.lines, _beside_uniform(table), caption, **view)

    def explore_heads(self, study: Study) -> Explorer:
        """Any head of this run's FAVOR+ models, on validation text."""
        ids = self.data.valid[: min(24, study.settings["favor"]["max_seq_len"])].long()[None]
        calls = {name: sampled_calls(study.runs_of(name)[0].model, ids) for name in ("favor", "favor-local")}

        def draw(variant: str, layer: int, head: int) -> Any:
            kernel, q, k, _, _ = calls[variant][layer]
            ticks = [self.data.decode([i]) for i in ids[0]]
            return anatomy.heatmaps(_maps(q[:, [head]], k[:, [head]], kernel), **_AXES, ticks=ticks)

        size = study.settings["favor"]
        return Explorer(
            draw, variant=[*calls], layer=(range(size["n_layers"]), 0), head=(range(size["n_heads"]), 0)
        )

    def show_trade(self, study: Study, levers: Specs) -> None:
        few = self.few(study)
        shared = self.settings | {"variant": "favor", "lr": rates(study)["favor"]}
        runs = self.each_seed(levers, few, corpus=self.text, **shared)
        found = _similarity(runs[runs.variant != "softmax twin"])
        trade = _at_step(runs[["variant", "seed", "score", *COSTS]], found, self.settings["steps"])
        caption = f"{self.scale(study)}, seeds: {len(few)}, validation"
        self.result("trade", charts.points, trade, caption, x=["score", *_SCORES], by="variant", **_BAR)

    def show_local(self, variants: Specs) -> None:
        runs, control, self.local_scale = self.at_standard_size(variants)
        found = _similarity(runs[runs.variant != "favor-twin"])
        self.local = _at_step(runs[["variant", "seed", "lr", "score"]], found, control.settings.steps)
        view = {"x": ["score", "attn_sim"], "by": "variant"} | _BAR
        self.result("standard", charts.points, self.local, self.local_scale, **view)

    @property
    def recall(self) -> dict[str, Any]:
        """The arguments of `compare` for recall."""
        self.keeps_its_size("Recall")
        return {**self.how, **_RECALL, **self.amounts["recall"]}

    @property
    def linear_recall(self) -> dict[str, Any]:
        """Half the steps, and no tuning: every kernel is at `baseline`'s rate."""
        return {**self.recall, "tune": False, **self.amounts["linear_recall"]}

    def _recall_scale(self, study: Study) -> str:
        return f"{_RECALL_SHAPE.format(**study.settings[study.baseline])}, {self.sample(study)}"

    def show_recall(self, study: Study) -> None:
        answers = pd.concat(
            recall_by_distance(load_run(run.run_id), study.split).assign(kernel=run.variant, seed=run.seed)
            for run in study.runs[study.runs.status == "finished"].itertuples()
        )
        caption = f"{self._recall_scale(study)}; bands: range over seeds"
        self.result("recall", charts.lines, answers, caption, x="distance", y="accuracy", by="kernel")
        self.table("recall_scores", study.runs[["variant", "seed", "lr", "score", "accuracy", *COSTS]])

    def show_handed_over(self, study: Study) -> None:
        swaps: Any = {"softmax": {}} | {
            f"M = {m}": _FAVOR | {"n_features": m} for m in self.amounts["handed"]
        }
        runs = study.runs_of("softmax")[: self.amounts["few_seeds"]]
        handed = pd.DataFrame(
            {
                "kernel": name,
                "seed": run.settings["seed"],
                "accuracy": np.average(x.accuracy, weights=x.queries),
            }
            for run in runs
            for name, swap in swaps.items()
            for x in [recall_by_distance(run, study.split, **swap)]
        )
        caption = f"recall models trained with softmax, kernel swapped afterwards; seeds: {len(runs)}"
        caption += f", {study.split}"
        self.result("recall_swapped", charts.points, handed, caption, x=["accuracy"], by="kernel")

    def _standard_recall(self, name: str, variants: Specs, seeds: str) -> Measured:
        found = self.at_standard_size(variants, seeds, _RECALL_SHAPE, task="recall")
        table = found.runs[["variant", "seed", "lr", "score", "accuracy", *COSTS[:2]]]
        self.result(name, charts.points, table, found.scale, x=["accuracy"], by="variant")
        return found

    def show_standard_recall(self, variants: Specs) -> None:
        self.recalled = self._standard_recall("standard_recall", variants, "standard_seeds")

    def show_cost(self) -> None:
        cost = attention_cost(self.amounts["lengths"], n_heads=4, head_dim=32, n_features=128)
        caption = f"one causal forward and backward pass, H=4, head width 32, M=128, fp32 on {cost.device[0]}"
        self.result("cost", charts.lines, cost, caption, **_COST)

    def show_real_heads(self, study: Study) -> None:
        if name := self.amounts["pretrained"]:
            self.keeps_its_size("The pretrained model")
            model, text = load_pretrained(name), load_corpus("wikitext-2")
            ids: Any = pretrained_tokenizer(name).encode(text.decode(text.valid[:40_000]))
            self.whose = f"{name} on wikitext-2's validation text, by its own tokens"
        else:
            model, ids = study.runs_of("favor-twin")[0].model, self.data.valid
            self.whose = f"favor-twin, {self.scale(study)}"
        length, width = min(256, model.config.max_seq_len, len(ids) - 1), model.config.head_dim
        self.model, self.windows = model, torch.as_tensor(ids).long().unfold(0, length + 1, length)[:16]
        self.swaps: Any = {f"FAVOR+, M = {n * width}": _FAVOR | {"n_features": n * width} for n in (1, 4, 16)}
        self.swaps[f"window 16, M = {4 * width}"] = _FAVOR | _PAIRED | {"local_window": 16}
        self.swaps["window 16 only"] = _FAVOR | {"local_window": 16, "n_features": 0}
        kernels = {
            x: with_kernel(model, **swap).stack.blocks[0].attention.kernel for x, swap in self.swaps.items()
        }
        windows = self.windows[:5, None, :-1]
        heads = pd.concat(
            by_head(model, x, kernels).assign(window=number) for number, x in enumerate(windows)
        )
        self.real = (
            heads[heads.kernel == f"FAVOR+, M = {4 * width}"].groupby("window").mean(numeric_only=True)
        )
        table = (
            heads.drop(columns="window").groupby(["kernel", "layer", "head"], sort=False).mean().reset_index()
        )
        caption = f"{self.whose}; {len(windows)} windows of {length} tokens; a measurement is one head"
        self.result("real_heads", charts.points, table, caption, x=_SCORES, by="kernel", **_BAR)

    @torch.no_grad()
    def show_swapped(self, study: Study) -> None:
        def perplexity(model: Any) -> float:
            return (
                torch.stack([model.loss(x[None, :-1], x[None, 1:]) for x in self.windows]).mean().exp().item()
            )

        swaps = {"softmax": {}, **self.swaps, "uniform": {"qk_bound": 1e-6}}  # q and k of no length
        table = pd.DataFrame(
            {"kernel": name, "seed": seed, "perplexity": perplexity(with_kernel(self.model, seed, **swap))}
            for name, swap in swaps.items()
            for seed in (self.few(study) if "M =" in name else [0])
        )
        caption = f"{self.whose}; {self.windows[:, 1:].numel():,} tokens"
        caption += "; a measurement is one draw of the features"
        self.result(
            "swapped", charts.points, table, caption, x=["perplexity"], by="kernel", log=["perplexity"]
        )

    def show_linear_recall(self, study: Study) -> None:
        table = study.runs[["variant", "seed", "lr", "score", "accuracy", *COSTS[:2]]]
        self.result(
            "linear_recall", charts.points, table, self._recall_scale(study), x=["accuracy"], by="variant"
        )

    def show_standard_linear_recall(self, variants: Specs) -> None:
        self.linear_recalled = self._standard_recall(
            "standard_linear_recall", variants, "linear_recall_seeds"
        )

    def show_linear_cost(self) -> None:
        self.cost = linear_cost([length for length in self.amounts["lengths"] if 256 <= length <= 8192], 9)
        self.timed = (
            f"one causal forward and backward pass, H=4, head width 32, fp32 on {self.cost.device[0]}"
        )
        self.result("linear_cost", charts.lines, self.cost, self.timed, **_COST)

    def linear_claims(self, on_text: Study) -> list[dict[str, Any]]:
        accuracy, rows = by_seed(self.linear_recalled.runs, "accuracy"), []
        longest = self.cost[self.cost.length == self.cost.length.max()].set_index("kernel")
        for variant, name in {"gated-delta": "gated delta", "taylor": "Taylor"}.items():
            found = on_text.table.set_index("variant").loc[variant]
            near = _ours(f"{variant} keeps softmax's loss", "loss minus baseline's", None, "below", 0.03)
            fast = _ours(
                f"{variant} is fast on long text", "times as fast as fused softmax", None, "above", 4
            )
            recalls = _ours(f"{variant} recalls", "share of queries answered", None, "above", 0.95)
            rows += [
                recalls.assess(accuracy[variant], scale=self.linear_recalled.scale),
                near.assess_interval(
                    found.difference, found.ci_low, found.ci_high, found.seeds, self.tested(on_text)
                ),
                fast.assess(longest.speedup[name], scale=f"T={longest.length[name]:,}; {self.timed}"),
            ]
        return rows

    def source_claims(self) -> list[dict[str, Any]]:
        ended = _at_step(self.replicated, self.long, self.source["steps"]).set_index(["variant", "seed"])
        plain, penalised = ended.loc["favor"], ended.loc["favor-ortho"]
        test, its = "favor-ortho's minus favor's", "2 layers, 5,000 steps on WikiText-2"
        helps = Claim("The penalty raises AttnSim", "OKADFA", "", test, None, "above", 0, its)
        close = _faithful("of favor-ortho after training")
        return [
            self.judged(close, penalised.attn_sim, penalised.uniform_attn_sim),
            self.judged(helps, penalised.attn_sim - plain.attn_sim),
        ]

    def local_claims(self) -> list[dict[str, Any]]:
        local, window, tested = "favor-local", "window only", self.local_scale
        loss, similarity = by_seed(self.local), by_seed(self.local, "attn_sim")
        accuracy = by_seed(self.recalled.runs, "accuracy")
        close = _ours("favor-local matches softmax", "AttnSim after training", window, "above", 0.95)
        free = _ours("favor-local costs no loss", "loss minus the twin's", window, "below", 0.02)
        recalls = _ours("favor-local recalls like softmax", "accuracy lost", window, "below", 0.02)
        lost = accuracy.rsub(accuracy["favor-twin"], axis=0)
        return [
            close.assess(similarity[local], similarity[window], tested),
            free.assess(loss[local] - loss["favor-twin"], loss[window] - loss["favor-twin"], tested),
            recalls.assess(lost[local], lost[window], self.recalled.scale),
        ]

    def assess(self, linear: Study) -> None:
        def faithful(where: str, rows: pd.DataFrame, scale: str) -> dict[str, Any]:
            return _faithful(where).assess(rows.attn_sim, rows.uniform_attn_sim, scale)

        published = self.gaussian[self.gaussian.n_features == 256]
        rows = [
            faithful(f"on Gaussians of scale {x}", published[published.qk_scale == x], self.drawn)
            for x in (0.25, 1)
        ]
        rows += [
            faithful("on heads trained with softmax", self.real, f"{self.whose}, {len(self.real)} windows")
        ]
        self.claims([*rows, *self.source_claims(), *self.local_claims(), *self.linear_claims(linear)])
