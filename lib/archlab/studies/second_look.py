"""A confirmation counts because its test data had no part in any choice. That holds for the first alone."""

from contextlib import suppress
from typing import Any

from archlab.errors import ArchlabError
from archlab.studies import shelf
from archlab.studies.plan import read_job
from archlab.studies.tried import identity

SECOND_LOOK = "its test scores had been seen before, so this is a second look and no independent confirmation"


def tested_before(study: Any) -> list[str]:
    """The variants that an earlier confirmation judged beside this control, even if edited since."""
    ours = {label: identity(job, tuned=True) for label, job in study._jobs.items()}
    seen: set[str] = set()
    for record in shelf.records():
        with suppress(LookupError, TypeError, ValueError, ArchlabError):  # unfinished, or damaged
            if (result := record["result"])["split"] != "test":
                continue
            if (
                result["runs"]["run_id"] == [*study.runs.run_id]
                and result["score_length"] == study.score_length
            ):
                break  # this very confirmation, asked for again
            theirs = {label: identity(read_job(job), tuned=True) for label, job in result["jobs"].items()}
            if ours[study.baseline] in theirs.values():
                seen |= {label for label, its in ours.items() if label in theirs or its in theirs.values()}
    return sorted(seen - {study.baseline})
