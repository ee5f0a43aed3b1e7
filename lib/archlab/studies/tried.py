"""All the ideas that were tried against one control. Among many, one will look good by luck."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from archlab.errors import ArchlabError
from archlab.files import json_hash
from archlab.runs.train import Job
from archlab.studies import shelf
from archlab.studies.plan import read_job
from archlab.studies.statistics import holm

_COLUMNS = ["variant", "difference", "ci_low", "ci_high", "verdict", "p", "confirmed", "study", "caveat"]


@dataclass(frozen=True, repr=False, eq=False)
class Tried:
    """`table` has each idea's latest result. A difference that `survives` allows for them all."""

    table: pd.DataFrame
    control: str

    @property
    def summary(self) -> str:
        count, better = len(self.table), self.table[self.table.verdict == "better"]
        noted = (self.table.caveat != "").sum()
        return (
            f"{count} {'idea was' if count == 1 else 'ideas were'} tried against {self.control}, "
            f"counting each edit of one as another. Called better: {len(better)}. "
            f"Still better after allowing for all {count}: {better.survives.sum()}."
        ) + f" With a caveat: {noted}." * bool(noted)

    def _repr_html_(self) -> str:
        from archlab.display import cards

        return cards.tried(self)

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.table.to_string(index=False, na_rep='', float_format='{:.4g}'.format)}"


def identity(job: Job, tuned: bool) -> str:
    """What makes it this idea at this size, whatever its name, seed, machine or tuned rate."""
    moot = "seed", "device", "precision", "lr" * tuned
    own = {name: x for name, x in job.settings.identity().items() if name not in moot}
    return json_hash([own, job.corpus.hash, job.dependencies.identity])


def _caveat(study: Any, label: str) -> str:
    """Its own, and its control's, on which its verdict rests as much."""
    notes = dict(zip(study.table.variant, study.table.get("caveat", ()), strict=False))
    own, controls = notes.get(label), notes.get(study.baseline)
    return "; ".join(filter(None, [own, controls and controls != own and f"on {study.baseline}, {controls}"]))


def tried_against(control: str, label: str, length: int | None, level: float) -> Tried:
    from archlab.studies.saved import reopened

    latest: dict[str, dict[Any, Any]] = {}
    for record in shelf.records():
        with suppress(LookupError, TypeError, ValueError, ArchlabError):  # unfinished, or damaged
            result = record["result"]
            tuned = bool(result["tuning"]["lr"])
            jobs = {name: identity(read_job(job), tuned) for name, job in result["jobs"].items()}
            if jobs[result["baseline"]] != control or result["score_length"] != length:
                continue
            study, confirmed = reopened(record)[1], result["split"] == "test"
            for row in pd.DataFrame(result["verdicts"]).to_dict("records"):
                key, caveat = jobs[row["variant"]], _caveat(study, row["variant"])
                is_idea = row["verdict"] != "control" and row["variant"] not in result["twins"].values()
                if is_idea and (confirmed or not (key in latest and latest[key]["confirmed"])):
                    latest[key] = row | {"confirmed": confirmed, "study": record["id"], "caveat": caveat}
    table = pd.DataFrame(latest.values(), columns=_COLUMNS).sort_values("difference", ignore_index=True)
    corrected = holm(table.pop("p").to_numpy(float, na_value=np.nan))
    table.insert(5, "p_among_all", corrected)
    table.insert(6, "survives", table.verdict.isin(["better", "worse"]) & (corrected < 1 - level))
    return Tried(table, label)
