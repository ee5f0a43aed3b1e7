"""A confirmation counts because its test data had no part in any choice. That holds for the first alone."""

from contextlib import suppress
from typing import Any

from archlab.errors import ArchlabError
from archlab.runs.job import Job
from archlab.studies import shelf
from archlab.studies.plan import read_job
from archlab.studies.tried import identity

SECOND_LOOK = "its test scores had been seen before, so this is a second look and no independent confirmation"


def _idea(label: str, job: Job) -> set[str]:
    """What a variant is still known by after an edit, a new label or a change of size."""
    parts = (f"{part.slot}={part.name}" for part in job.settings.user_parts() if part.slot != "task")
    return {f"label {label}", identity(job, tuned=True), *(x for x in parts if "<lambda>" not in x)}


def tested_before(study: Any) -> list[str]:
    """The variants that an earlier confirmation has judged on the same test data."""
    control, seen = study._jobs[study.baseline], set[str]()
    ladder = study.plan.script.arguments.get("ladder")
    for record in shelf.records():
        with suppress(LookupError, TypeError, ValueError, ArchlabError):  # unfinished, or damaged
            if (result := record["result"])["split"] != "test":
                continue
            same_runs = result["runs"]["run_id"] == [*study.runs.run_id]
            if same_runs and result["score_length"] == study.score_length:
                break  # this very confirmation, asked for again
            jobs = {label: read_job(job) for label, job in result["jobs"].items()}
            theirs = jobs.pop(result["baseline"])
            one_ladder = ladder and record["plan"]["script"]["arguments"].get("ladder") == ladder
            other_rung = one_ladder and identity(theirs, tuned=True) != identity(control, tuned=True)
            if theirs.corpus.hash == control.corpus.hash and not other_rung:
                seen.update(*(_idea(*pair) for pair in jobs.items()))
    seen -= _idea(study.baseline, control)
    return [label for label, job in study._jobs.items() if _idea(label, job) & seen]
