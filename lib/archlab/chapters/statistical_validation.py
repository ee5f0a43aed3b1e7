"""Notebook 05."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from archlab.chapters.chapter import LARGE, QUICK, REFERENCE, Chapter, by_seed
from archlab.display import plots
from archlab.runs.run import load_run
from archlab.studies.power import power, seeds_needed
from archlab.studies.statistics import judge, means
from archlab.studies.study import Study
from archlab.workbook.widgets import Explorer


def _gathered(studies: Sequence[Study], table_of: Callable[[Study], pd.DataFrame]) -> pd.DataFrame:
    """One table from each corpus's study, stacked."""
    return pd.concat([table_of(study).assign(corpus=study.corpus) for study in studies], ignore_index=True)


def _verdict(baseline: np.ndarray, other: np.ndarray, level: float) -> str:
    scores = pd.DataFrame({"baseline": baseline, "other": other}).rename_axis("seed").reset_index()
    return str(judge(scores.melt("seed", None, "variant", "score"), margin=0, level=level).verdict[0])


class StatisticalValidation(Chapter):
    NOTEBOOK = "05_statistical_validation"
    PLANS: ClassVar = {
        "quick": QUICK
        | {"steps": 15, "size": {"d_model": 32, "n_heads": 2, "n_layers": 1, "max_seq_len": 32}}
        | {"deals": 100, "trials": 100},
        "reference": REFERENCE
        | {"corpus": ["tinyshakespeare", "wikitext-2"], "steps": 300, "size": {"d_model": 128, "n_layers": 2}}
        | {"deals": 500, "trials": 400},
        "large": LARGE
        | {"size": {"d_model": 256, "max_seq_len": 256, "batch_size": 64}, "deals": 500, "trials": 400},
    }

    @property
    def corpora(self) -> list[str]:
        return [*self.amounts["corpus"]]

    @property
    def budget(self) -> dict[str, Any]:
        return self.settings | self.where | {"audit": self.how["audit"]}

    def _scale(self, studies: Sequence[Study]) -> str:
        return " and ".join([*(study.corpus for study in studies[:-1]), self.scale(studies[-1])])

    def show_tuning(self, studies: Sequence[Study]) -> None:
        table = _gathered(studies, lambda study: study.tuning.drop(columns="run_id"))
        self.result("tuning", plots.tuning, table, f"{self._scale(studies)}, 1 tuning seed")

    def show_seeds(self, studies: Sequence[Study]) -> None:
        level = studies[0].level
        table = _gathered(studies, lambda x: x.runs[["variant", "seed", "score"]].merge(means(x.runs, level)))
        caption = f"{self._scale(studies)}, {self.sample(studies[0])}, {level:.0%} intervals"
        self.result("seeds", plots.seed_scores, table, caption)

    def show_verdicts(self, name: str, studies: Sequence[Study]) -> None:
        first, table = studies[0], _gathered(studies, lambda study: study.table)
        caption = f"{self._scale(studies)}, {self.sample(first)}"
        self.result(name, plots.verdicts, table, caption, margin=first.margin, level=first.level)

    def explore_fragility(self, studies: Sequence[Study], confirmed: Sequence[Study]) -> Explorer:
        def scored(study: Study) -> pd.DataFrame:
            return study.runs[["variant", "seed"]].assign(
                score=[load_run(x).val_loss for x in study.runs.run_id]
            )

        self.pool = self.table("all_seeds", _gathered([*studies, *confirmed], scored))
        self.level, self.scope, first = studies[0].level, self._scale(studies), studies[0]
        pool = self.reference("all_seeds", self.pool) if self.leads_with_reference else self.pool

        def draw(seeds: int, margin: float, level: float) -> Any:
            tables = (
                judge(rows.groupby("variant").head(seeds), margin=margin, level=level).assign(corpus=corpus)
                for corpus, rows in pool.groupby("corpus", sort=False)
            )
            return plots.verdicts(pd.concat(tables), margin, level)

        count = pool.seed.nunique()
        return Explorer(
            draw,
            seeds=(range(2, count + 1), count // 2),
            margin=(sorted({0, 0.005, 0.01, 0.02, 0.05, 0.1, first.margin}), first.margin),
            level=(sorted({0.8, 0.9, 0.95, 0.99, 0.999, first.level}), first.level),
        )

    def _pairs(self) -> list[tuple[dict[str, str], np.ndarray, np.ndarray]]:
        """For each corpus and rival: their names, the rival's scores, and the baseline's."""
        return [
            ({"corpus": corpus, "variant": name}, wide[name].to_numpy(), wide["baseline"].to_numpy())
            for corpus, rows in self.pool.groupby("corpus", sort=False)
            for wide in [by_seed(rows)]
            for name in rows.variant.unique()
            if name != "baseline"
        ]

    def show_seeds_needed(self) -> None:
        table = pd.DataFrame(
            names
            | {"spread": spread, "effect": effect, "seeds": seeds_needed(effect, spread, 1 - self.level)}
            for names, ours, theirs in self._pairs()
            if (spread := pd.Series(ours - theirs).std()) > 0
            for effect in (0.002, 0.005, 0.01, 0.02, 0.05)
        )
        caption = (
            f"spreads from {self.pool.seed.nunique()} seeds, one comparison at the {self.level:.0%} level"
        )
        self.result("seeds_needed", plots.seeds_needed, table, f"{self.scope}, {caption}")

    def show_wrong_winners(self) -> None:
        rows = []
        for names, ours, theirs in self._pairs():
            gaps, same = np.subtract.outer(ours, theirs), np.eye(len(ours), dtype=bool)
            wrong = gaps * np.nanmean(gaps) < 0
            rows.append({**names, "same_seed": wrong[same].mean(), "other_seeds": wrong[~same].mean()})
        caption = f"{self.scope}, {self.pool.seed.nunique()} seeds, validation"
        self.result("wrong_winner", plots.wrong_winners, pd.DataFrame(rows), caption)

    def show_against_itself(self) -> None:
        rng, rows = np.random.default_rng(0), []
        for corpus, runs in self.pool.groupby("corpus", sort=False):
            scores = by_seed(runs)["baseline"].to_numpy()
            assert _verdict(scores, scores, self.level) == "equivalent" or np.isnan(scores).any()
            halves = (rng.permutation(scores).reshape(2, -1) for _ in range(self.amounts["deals"]))
            deals = [_verdict(one, other, self.level) for one, other in halves]
            row = {"sd between seeds": scores.std(ddof=1), "deals": len(deals)}
            rows.append(
                row | {"called different": np.isin(deals, ["better", "worse"]).mean(), "corpus": corpus}
            )
        self.numbers("against_itself", pd.DataFrame(rows))

    def show_calibration(self, seeds: int) -> None:
        rng, trials, rows = np.random.default_rng(0), self.amounts["trials"], []
        for size in (0, 0.5, 1, 1.5, 2, 2.5, 3):
            verdicts = [
                _verdict(np.zeros(seeds), rng.normal(size, 1, seeds), self.level) for _ in range(trials)
            ]
            rate, theory = 1 - verdicts.count("inconclusive") / trials, power(size, seeds, 1 - self.level)
            error = (theory * (1 - theory) / trials) ** 0.5
            assert abs(rate - theory) < 4 * error + 2 / trials
            rows.append({"effect_size": size, "rate": rate, "error": error, "theory": theory})
        caption = f"{trials} simulated studies of {seeds} seeds"
        self.figure("calibration", plots.calibration, pd.DataFrame(rows), caption)
