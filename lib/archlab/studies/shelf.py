"""Saved studies on disk: one JSON file each. docs/run-format.md describes it; keep the two in step."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils._pytree import tree_map

from archlab.errors import ArchlabError, warn
from archlab.files import json_hash, read_json, runs_dir, torchrun_rank, write_atomically
from archlab.model.slots import name_of
from archlab.studies.plan import Plan, job_record

FORMAT = 1
_KEYS = {"format": int, "id": str, "created": str, "plan": dict, "result": dict | None, "measured": dict}
_FIELDS = (
    "baseline",
    "corpus",
    "split",
    "margin",
    "level",
    "twins",
    "chosen",
    "score_length",
    "protocol",
    "record",
    "left_out",
)


class NewerError(ArchlabError):
    """A later archlab wrote this file, so it is left as it is."""


def folder() -> Path:
    return runs_dir() / ".studies"


def _plain(value: Any) -> Any:
    """As JSON has it: a part is its name, and a number that is not finite is null."""

    def one(x: Any) -> Any:
        x = x.item() if type(x).__module__ == "numpy" else x
        return name_of(x) if callable(x) else None if isinstance(x, float) and not math.isfinite(x) else x

    return tree_map(one, value)


def _id(plan: Plan, *more: Any) -> str:
    searches = [(s.label, s.job.id, s.fixed) for s in plan.searches]
    how = {k: x for k, x in plan.record().items() if k not in ("searches", "script", "notes")}
    return json_hash(_plain([searches, how, *more]))[:12]


def read(path: Path) -> dict[str, Any]:
    try:
        record = read_json(path.read_bytes())
        if record["format"] > FORMAT:
            raise NewerError(
                f"{path} has study format {record['format']}, and this archlab reads up to {FORMAT}"
            )
        if all(isinstance(record[key], kind) for key, kind in _KEYS.items()):
            return dict(record)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise damaged(path)


def damaged(path: Path) -> ArchlabError:
    return ArchlabError(f"{path} is not a whole saved study; the same call of compare writes it again")


def _update(study_id: str, changes: dict[str, Any]) -> dict[str, Any]:
    """A study is not lost to a store that cannot be written: it is still returned, with a warning."""
    path = folder() / f"{study_id}.json"
    try:
        before = read(path)
    except NewerError as error:
        warn(f"this study is not saved: {error}")
        return {"id": "", "measured": {}}
    except ArchlabError:
        created = datetime.now(UTC).isoformat(timespec="milliseconds")
        before = {"format": FORMAT, "id": study_id, "created": created, "result": None, "measured": {}}
    record = before | json.loads(json.dumps(_plain(changes)))
    if record != before and "plan" in record and not torchrun_rank():
        try:
            write_atomically(path, json.dumps(record, allow_nan=False).encode())
        except ArchlabError as error:
            warn(f"this study is not saved: {error}")
    return record


def begin(plan: Plan) -> None:
    _update(_id(plan), {"plan": plan.record()})


def note(study_id: str, measured: dict[str, Any]) -> None:
    if study_id:
        _update(study_id, {"measured": measured})


def _rows(table: pd.DataFrame) -> dict[str, Any]:
    return {str(name): column.tolist() for name, column in table.items()}


def saved(study: Any) -> Any:
    """The study with its id, and with whatever was measured when it was last asked for."""
    confirmed = [study.seeds, study.baseline, study.score_length] if study.split == "test" else []
    result = {name: getattr(study, name) for name in _FIELDS} | {
        "runs": _rows(study.runs),
        "tuning": _rows(study.tuning),
        "audits": {label: _rows(report.checks) for label, report in study.audits.items()},
        "jobs": {label: job_record(job) for label, job in study._jobs.items()},
        "notes": study._notes,
        "ratios": {label: [*ratio] for label, ratio in study._ratios.items()},
        "design": (design := getattr(study, "_design", None))
        and [design.family, design.minutes, design.runs],
        "verdicts": _rows(
            study.table[["variant", "difference", "ci_low", "ci_high", "verdict"]].assign(p=_p(study))
        ),
    }
    record = _update(_id(study.plan, *confirmed), {"plan": study.plan.record(), "result": result})
    return replace(study, id=record["id"], _measured=record["measured"] | study._measured)


def _p(study: Any) -> pd.Series:
    """For each variant, had it been the only one. It still allows for any stopping rule."""
    if design := getattr(study, "_design", None):
        return (study.table.p_holm / design.family).where(study.table.p_holm < 1, 1.0)
    return study.table.p_value


def records() -> Iterator[dict[str, Any]]:
    """Oldest first. An unreadable one is reported and passed over."""
    found = []
    for path in folder().glob("*.json"):
        try:
            found.append(read(path))
        except ArchlabError as error:
            warn(str(error))
    return iter(sorted(found, key=lambda record: record["created"]))
