"""Notebook 09."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from archlab.chapters.chapter import Chapter
from archlab.display import charts, plots
from archlab.errors import ArchlabError
from archlab.ideas.known.analysis.plots import agreement
from archlab.ideas.known.analysis.results import RESULTS, measure, scored, summary
from archlab.studies.calibration import error_rates
from archlab.studies.record import DEFAULT
from archlab.studies.study import Study
from archlab.workbook.page import Page
from archlab.workbook.widgets import Explorer

_TINY = {"corpus": "embedded", "d_model": 16, "n_layers": 1, "max_seq_len": 16, "batch_size": 8, "steps": 8}
_TINY |= {"tokenizer": "char", "score_tokens": 1024, "seeds": 4, "audit": False}


@dataclass(frozen=True)
class Plan:
    protocols: Sequence[str]
    rows: Sequence[int]  # of RESULTS
    simulated: int  # studies in each simulated world
    probing: Mapping[str, Any]  # the arguments of `report_card`
    given: Mapping[str, Any]  # and those of `compare`

    @property
    def best(self) -> str | None:
        """The last protocol, as `compare` takes it."""
        return None if self.protocols[-1] == DEFAULT else self.protocols[-1]

    def arguments(self, protocol: str | None) -> dict[str, Any]:
        """The default size reads by character, and was chosen on tiny Shakespeare."""
        return ({"corpus": "tinyshakespeare"} if protocol in (None, DEFAULT) else {}) | dict(self.given)

    def caption(self, table: pd.DataFrame) -> str:
        def runs(counts: pd.Series) -> str:
            return " to ".join(map(str, sorted({counts.min(), counts.max()})))

        return "; ".join(
            f"{protocol}: {rows.corpus.iloc[0]}, {runs(rows.runs)} runs of each change"
            for protocol, rows in table.groupby("protocol", sort=False)
        )


_ALL = range(len(RESULTS))
_PLANS = {
    "quick": Plan(["screen"], [2, 12], 10, {"probes": ["length", "rate"]}, _TINY),
    "reference": Plan([DEFAULT, "screen", "standard"], _ALL, 5000, {}, {}),
    "large": Plan(["gpu"], _ALL, 5000, {}, {}),
}


def _plan_for(profile: str, protocols: Any, rows: Any, given: Mapping[str, Any]) -> Plan:
    """A profile's plan, under those of the notebook's parameters that are not None."""
    plan = _PLANS[profile]
    protocols, rows = ([x] if isinstance(x, str | int) else x for x in (protocols, rows))
    if stray := [row for row in rows or () if row not in _ALL]:
        raise ArchlabError(f"rows are numbered from 0 to {len(RESULTS) - 1}, so there is no {stray[0]!r}")
    chosen = {name: value for name, value in given.items() if value is not None}
    return replace(
        plan, protocols=protocols or plan.protocols, rows=rows or plan.rows, given={**plan.given, **chosen}
    )


class KnownResults(Chapter):
    NOTEBOOK = "09_known_results"

    def __init__(self, profile: str = "quick", protocols: Any = None, rows: Any = None, **given: Any) -> None:
        Page.__init__(self, self.NOTEBOOK, profile)  # its sizes are those of the protocols
        self.chosen = _plan_for(profile, protocols, rows, given)
        asked = given | {"protocols": protocols, "rows": rows}
        self.changed = [
            name for name, x in asked.items() if x is not None and name not in ("workers", "cluster")
        ]

    @property
    def budget(self) -> dict[str, Any]:
        return {"protocol": self.chosen.best} | self.chosen.arguments(self.chosen.best)

    def published(self) -> pd.DataFrame:
        return pd.DataFrame(RESULTS)

    def measure(self) -> None:
        plan = self.chosen
        self.measured = pd.DataFrame(
            measure(RESULTS[row], protocol, **plan.arguments(protocol))
            for protocol in plan.protocols
            for row in plan.rows
        )
        self.save("agreement", agreement, self.measured, plan.caption(self.measured))
        best = self.measured[self.measured.protocol == plan.protocols[-1]]
        self.save("best_agreement", agreement, best, plan.caption(best))
        self.numbers("record", summary(self.measured))

    def explore_record(self) -> Explorer:
        known = self.reference("agreement", self.measured) if self.leads_with_reference else self.measured
        self.known = known
        return Explorer(
            lambda protocol: agreement(known if protocol == "all" else known[known.protocol == protocol]),
            protocol=[*known.protocol.unique()[::-1], "all"],
        )

    def misses(self) -> pd.DataFrame:
        wrong = scored(self.known).query("not near or (signed and not right_sign)")
        wrong = wrong[wrong.protocol == self.known.protocol.iloc[-1]]
        return wrong[["protocol", "change", "published", "measured", "ci_low", "ci_high", "verdict"]].round(3)

    def show_simulation(self) -> None:
        count = self.chosen.simulated
        view = {"x": ["false", "covered"], "by": "world", "claimed": {"false": 0.05, "covered": 0.95}}
        self.result(
            "simulation", charts.points, error_rates(count), f"{count} simulated studies of each kind", **view
        )

    def show_rates(self, study: Study) -> None:
        self.result("rates", plots.tuning, study.tuning, study.scope)
        self.numbers(
            "rescaled", study.table[["variant", "lr", "difference", "ci_low", "ci_high", "verdict", "seeds"]]
        )

    def show_forecast(self, study: Study, gain: pd.DataFrame, ahead: pd.DataFrame) -> None:
        self.numbers("gain", gain, ["in_words"])
        lengths = {"at_quarter": 0.25, "at_half": 0.5, "difference": 1, "ci_low": 4, "ci_high": 4}
        trend = self.table("forecast", ahead).melt("variant", list(lengths), "run_length", "loss_change")
        trend["run_length"] = trend.run_length.map(lengths)
        view = {"x": "run_length", "y": "loss_change", "by": "variant", "log": ["run_length"]}
        self.result("trend", charts.lines, trend, study.scope, **view)

    def show_report_card(self, study: Study) -> None:
        card = study.report_card(**self.chosen.probing)
        caption = " ".join([f"{study.scope}.", *card.notes])[:-1]
        self.result("report_card", plots.report_card, card.table, caption)
