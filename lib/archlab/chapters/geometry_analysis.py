"""Notebook 04."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from archlab.chapters.chapter import LARGE, QUICK, REFERENCE, by_seed, rates
from archlab.chapters.replication import Replication
from archlab.diagnostics.history import logged
from archlab.diagnostics.leaks import influence
from archlab.diagnostics.measures import repetition
from archlab.display import anatomy, charts
from archlab.ideas.curvature.analysis import graphs, plots
from archlab.ideas.curvature.analysis.geometry import FLAT_WITHIN, KINDS, curvature_edits, head_geometry, kind
from archlab.model.generation import Sampling, sample
from archlab.runs.run import Run, load_run
from archlab.runs.train import build
from archlab.studies.claims import Claim, lowers_loss
from archlab.studies.compare import compare
from archlab.studies.study import Study
from archlab.studies.sweeps import sweep
from archlab.workbook.widgets import Explorer, SideBySide

STARTS = ["published", "zero", "positive", "negative"]
_FULL = {"windows": 64, "fits": (5, 500), "sampled": 300, "source_seeds": 3, "longer": 2}
# The rate stays at its peak for most of the run, since any curvature stops moving when that falls to 0.
_TEST = {"corpus": "wikitext-2", "tokenizer": "bpe", "d_model": 128, "n_layers": 6, "n_heads": 8, "hold": 0.7}
_TOY = {"corpus": "embedded", "tokenizer": "char", "d_model": 32, "n_layers": 2, "n_heads": 4, "steps": 12}
_SOURCE = {
    "quick": _TEST | _TOY | {"max_seq_len": 32},
    "reference": _TEST | {"vocab_size": 2048, "max_seq_len": 64, "steps": 1200, "score_tokens": 131072},
    "large": _TEST | {"max_seq_len": 256, "batch_size": 32, "steps": 3000},
}
_SOURCE_SCALE = "d=128, L=6, H=8 on WikiText-2 by GPT-2's tokens, 3 epochs, 1 seed"


def _claim(
    statement: str, reported: str, test: str, side: Any, threshold: float, control: Any = None
) -> Claim:
    source, scale = ("geo-att", _SOURCE_SCALE) if reported else ("archlab", "")
    return Claim(statement, source, reported, test, control, side, threshold, scale)


def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).reshape(-1, 2)


class GeometryAnalysis(Replication):
    NOTEBOOK, READINGS = "04_geometry_analysis", 15
    HEEDED = ("corpus", "tokenizer", "steps")
    EVERY: ClassVar = {"diagnostics_every": 24}
    SHAPE = "d={d_model}, L={n_layers}, H={n_heads}, T={max_seq_len}, {steps} steps"
    PLANS: ClassVar = {
        "quick": QUICK
        | {
            "steps": 12,
            "readings": 4,
            "size": {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 32},
        }
        | {"windows": 4, "fits": (1, 100), "sampled": 20, "source_seeds": 2, "source": _SOURCE["quick"]}
        | {"longer": 1},
        "reference": REFERENCE
        | _FULL
        | {"steps": 300, "size": {"d_model": 64, "n_heads": 8, "n_layers": 2}}
        | {"source": _SOURCE["reference"]},
        "large": LARGE
        | _FULL
        | {"size": {"size": "base", "max_seq_len": 256, "batch_size": 32}}
        | {"source": _SOURCE["large"]},
    }

    def explore_disc(self, distance: Callable[[Tensor, Tensor, float], Tensor]) -> Explorer:
        rings = _polar(torch.linspace(0.05, 2, 20)[:, None], torch.arange(48) * torch.pi / 24)
        keys = _polar(2 * torch.linspace(0.01, 1, 60).sqrt(), torch.arange(60) * 2.4)  # an even spiral

        def seen_from(κ: float, query_length: float) -> pd.DataFrame:
            query, tables = torch.tensor([[query_length, 0.0]]), []
            for role, points in {"query": query, "grid": rings, "key": keys}.items():
                apart = distance(query, points, κ)[0]
                columns = {"x": points[:, 0], "y": points[:, 1], "distance": apart, "role": role}
                tables.append(pd.DataFrame(columns | {"weight": (-apart / 0.5).softmax(0)}))
            return pd.concat(tables, ignore_index=True)

        self.save("disc", plots.disc, seen_from(-1.0, 1.5), "a two-dimensional head with κ = -1 and τ = 0.5")
        return Explorer(
            lambda κ, query_length: plots.disc(seen_from(κ, query_length)),
            κ=([n / 4 for n in range(-8, 9)], -1.0),
            query_length=([0.0, 0.5, 1.0, 1.5, 2.0], 1.5),
        )

    def show_known_geometry(self) -> None:
        shapes = {"tree": graphs.tree(63), "ring": graphs.cycle(64), "plane": graphs.plane(64)}
        draws, steps = self.amounts["fits"]
        origins: dict[str, float] = {"from κ = -1": -1, "from κ = 0": 0, "from κ = 1": 1}
        self.fits = pd.concat(
            graphs.fit_graph(distances, starts, draws, learn=learn, steps=steps).assign(graph=name)
            for name, distances in shapes.items()
            for starts, learn in ((origins, True), ({"held flat": 0}, False))
        ).reset_index(drop=True)
        self.fits["fit"] = self.fits.graph + ", " + self.fits.start
        self.fitted = f"graphs of 63 or 64 nodes, head width 4, {steps} steps, seeds: {draws}"
        view = {"x": ["effective_curvature", "misfit"], "by": "fit"}
        self.result("known_geometry", charts.points, self.fits, self.fitted, **view)

    def show_equal_time(self, study: Study) -> None:
        rated = {name: {"lr": rate} for name, rate in rates(study).items()}
        timed = compare(rated, baseline=study.baseline, equal="time", **self.budget | {"tune": False})  # type: ignore[arg-type]
        self.verdicts("equal_time", self.confirmed(timed), "the time of the twin's steps")

    def show_paths(self, curved: dict[str, Any]) -> None:
        """Longer runs of `geometric`: every seed from the published start, and one from each other start."""
        size, count = self.source_size, self.amounts["windows"]
        length = min(size["max_seq_len"], len(self.source_data.valid) - 1)
        windows = self.source_data.valid.long().unfold(0, length + 1, length)
        windows = windows[:: max(1, len(windows) // count)][:count]
        self.ids, self.targets = windows[:, :-1], windows[:, 1:]
        begun = [("published", seed) for seed in self.source_seeds]
        begun += [(start, self.source_seeds[0]) for start in STARTS[1:]]
        # The claims are indexed by this, so that a diverged run counts too.
        self.every_run = pd.MultiIndex.from_tuples(begun, names=["start", "seed"])
        longer = {name: self.amounts["longer"] * self.source[name] for name in ("steps", *self.EVERY)}
        specs = [curved | {"curvature_start": start, "seed": seed} for start, seed in begun]
        runs, self.steps = sweep(specs, **self.source | longer | self.where), longer["steps"]
        self.heads = pd.concat(map(self._through_training, map(load_run, runs.run_id)), ignore_index=True)
        self.heads["kind"] = kind(self.heads.curvature)
        self.first, shape = self.heads[self.heads.seed == self.source_seeds[0]], self.source_shape(**longer)
        self.one_path, self.seeded = f"{shape}, 1 seed", f"{shape}, {len(self.source_seeds)} seeds"
        self.counted = f"{self.seeded}; 1 for each start but the published one"
        self.result("paths", plots.paths, self.first, self.one_path)

    def show_settling(self) -> None:
        """Over the heads, the mean of κ and of its size, until the rate starts to fall and after."""
        heads = self.heads.assign(curvature_size=self.heads.curvature.abs())
        measures, self.held = ["curvature", "curvature_size"], self.source["hold"] * self.steps
        table = heads.groupby(["start", "seed", "step"], sort=False)[measures].mean().reset_index()
        caption = f"{self.counted}; the rate falls from step {self.held:.0f}"
        self.result("settling", charts.lines, table, caption, x="step", y=measures, by="start")

    def _drift(self) -> pd.Series:
        """For each run, how far a head moved on average between the last two quarters at the full rate."""
        quarter = np.ceil(4 * self.heads.step / self.held).rename("quarter")
        means = self.heads.groupby([quarter, "start", "seed", "layer", "head"]).curvature.mean().unstack(0)
        late = means.reindex(columns=[3, 4])
        return (late[4] - late[3]).abs().groupby(["start", "seed"]).mean()

    def _through_training(self, run: Run) -> pd.DataFrame:
        """Every head, from the untrained model on."""
        untrained = build(
            "geometric", **{**run.settings, "vocab_size": self.source_data.vocab_size, "device": "cpu"}
        )
        later = logged(run.history, "curvature", "effective_curvature", "temperature", "clamped")
        table = pd.concat([head_geometry(untrained, self.ids[:2]).assign(step=0)[later.columns], later])
        return table.assign(start=run.settings["curvature_start"], seed=run.settings["seed"])

    def explore_map(self) -> Explorer:
        def placed(table: pd.DataFrame, start: str, step: int) -> pd.DataFrame:
            cells = table[(table.start == start) & (table.step == step)]
            return anatomy.grids(
                {f"{start} start, step {step}": cells.pivot_table("curvature", "layer", "head")}
            )

        look: Any = {"x": "head", "y": "block", "value": "curvature κ", "limit": 2}
        last = pd.concat(placed(self.first, x, self.steps).assign(panel=f"{x} start") for x in STARTS)
        self.save("map", anatomy.heatmaps, last, f"{self.one_path}, last step", **look)
        shown = self.reference("paths", self.first) if self.leads_with_reference else self.first
        steps = sorted(shown.step.unique().tolist())
        return Explorer(
            lambda start, step: anatomy.heatmaps(placed(shown, start, step), **look),
            start=STARTS,
            step=(steps, steps[-1]),
        )

    def show_census(self) -> None:
        ends = self.heads[self.heads.step.isin([0, self.steps])]
        counts = pd.crosstab([ends.start, ends.step, ends.seed], ends.kind).reindex(
            columns=KINDS, fill_value=0
        )
        self.counts = counts.loc[STARTS]
        self.result("census", plots.census, self.counts.reset_index(), self.counted)

    def show_edits(self) -> None:
        curved = self.runs_of("geometric").query("status == 'finished'")
        models = {run.seed: load_run(run.run_id).model for run in curved.itertuples()}
        self.habits = pd.concat(head_geometry(x, self.ids).assign(seed=seed) for seed, x in models.items())
        edits = pd.concat(
            curvature_edits(x, self.ids, self.targets).assign(seed=seed) for seed, x in models.items()
        )
        kinds = self.habits[["seed", "layer", "head", "kind"]].astype({"layer": float, "head": float})
        edits = edits.merge(kinds, "left")
        edits["what"] = ("one " + edits.kind + " head").fillna("every head") + ", " + edits.edit
        self.scored = f"{self.source_shape()}, {len(self.source_seeds)} seeds"
        self.scored += f"; {self.targets.numel():,} validation tokens"
        self.result(
            "edits", charts.points, edits.sort_values("what"), self.scored, x=["loss_change"], by="what"
        )

    def show_habits(self) -> None:
        looks, caption = self.habits.sort_values("curvature", ignore_index=True), self.scored
        view = {"x": ["look_back", "entropy"], "by": "kind"}
        self.result("habits", charts.points, looks, f"{caption}; a measurement is one head", **view)

    def show_causality(self) -> None:
        self.pair = {x: load_run(self.runs_of(x).run_id.iloc[0]) for x in ("geometric", "geometric-twin")}
        moves = influence(self.pair["geometric"].model, self.ids[0, :24], self.source_data.vocab_size)
        self.one_seed = f"{self.source_shape()}, 1 seed"
        self.leak = moves[moves.position < moves.changed].change.max()
        assert self.leak == 0
        table = anatomy.grids({"geometric": moves.pivot_table("change", "changed", "position")})
        labels = {
            "x": "position of the logits",
            "y": "position of the changed token",
            "value": "largest change",
        }
        self.figure("causality", anatomy.heatmaps, table, self.one_seed, **labels)

    def prompt_both(self) -> SideBySide:
        return SideBySide(self.pair, self.source_data.decode(self.ids[0, :16]))

    def show_repetition(self) -> None:
        rows, count, valid = [], self.amounts["sampled"], self.source_data.valid
        for seed, start in enumerate(np.linspace(0, max(0, len(valid) - count - 8), 5, dtype=int)):
            rows.append({"source": "real text", **repetition(valid[start + 8 :][:count].tolist())})
            for how, temperature in {"sampled": 1.0, "greedy": 0.0}.items():
                for name, run in self.pair.items():
                    sampling = Sampling.read(
                        {"max_new_tokens": count, "temperature": temperature, "seed": seed}
                    )
                    written = list(sample(run.model, valid[start : start + 8].tolist(), sampling))
                    rows.append({"source": f"{name}, {how}", **repetition(written)})
        self.repeats, self.sampled = pd.DataFrame(rows), f"{self.one_seed}; 5 samples of {count} tokens"
        self.result(
            "repetition", charts.points, self.repeats, self.sampled, x=[*self.repeats][1:], by="source"
        )

    def assess(self) -> None:
        shares = self.counts.div(self.counts.sum(axis=1), axis=0)
        last, first = (shares.xs(x, level="step").reindex(self.every_run) for x in (self.steps, 0))
        perplexity, loss = by_seed(self.replicated, "perplexity"), by_seed(self.replicated)
        ratio, curved = perplexity.div(perplexity["geometric-twin"], axis=0), ["hyperbolic", "spherical"]
        lower = _claim(
            "Perplexity is 29% lower", "3,675 against 5,180", "over the twin's", "below", 0.71, "flat"
        )
        rows = [self.judged(lower, ratio.geometric, ratio["geometric-flat"])]
        split, rarer = ("Heads split half and half", "24 / 1 / 23"), last[curved].min(axis=1)
        kept = _claim(
            *split, "share of the rarer curved kind, published start", "above", 0.4, "before training"
        )
        reached = _claim(*split, "the same from the three other starts", "above", 0.4)
        rows += [
            self.judged(kept, rarer["published"], first.loc["published", curved].min(axis=1), self.seeded),
            self.judged(reached, rarer[STARTS[1:]], scale=f"{self.one_path} for each start"),
        ]
        flat = _claim(
            "Few heads are flat", "under 2%", "their share, published start", "below", 0.02, "before training"
        )
        causal = _claim("It is causal", "0", "largest change in earlier logits", "below", 1e-12)
        varied = _claim(
            "Samples do not collapse", "no collapse", "share of the commonest token", "below", 0.5
        )
        test = "a head's mean change in κ between the last two quarters at the full rate"
        still = _claim("The curvatures have settled", "", test, "below", FLAT_WITHIN)
        drift = self._drift().reindex(self.every_run)
        helps = lowers_loss("Learned curvature beats none", "archlab", "test loss minus geometric-flat's")
        top_share = self.repeats.set_index("source").top_share["geometric, sampled"]
        rows += [
            self.judged(flat, last.loc["published"].Euclidean, first.loc["published"].Euclidean, self.seeded),
            self.judged(causal, self.leak, scale=self.one_seed),
            self.judged(varied, top_share, scale=self.sampled),
            self.judged(still, drift, scale=self.counted),
            self.judged(helps, loss.geometric - loss["geometric-flat"]),
        ]
        known = self.fits[self.fits.start == "from κ = 0"].set_index("graph").effective_curvature
        for graph, name, side in (("tree", "hyperbolic", "below"), ("ring", "spherical", "above")):
            finds = _claim(
                f"A head finds that a {graph} is {name}", "", "effective curvature from κ = 0", side, 0
            )
            rows.append(finds.assess(known[[graph]], scale=self.fitted))
        self.claims(rows)
