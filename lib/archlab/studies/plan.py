"""A study before it is trained, and its jobs as plain data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, cast

from archlab.data.corpus import DataConfig
from archlab.errors import ArchlabError
from archlab.runs import migrate
from archlab.runs.dependencies import Dependencies
from archlab.runs.migrate import with_todays_fingerprints
from archlab.runs.store import stored_data
from archlab.runs.train import Job
from archlab.studies.script import Script
from archlab.studies.statistics import Rule
from archlab.studies.tuning import Search
from archlab.tasks.selection import load_data
from archlab.variant.settings import Settings


class NamedData(NamedTuple):
    """What a saved job knows of its corpus, which is enough for everything but training."""

    name: str
    origin: str
    hash: str
    vocab_size: int


def job_record(job: Job) -> dict[str, Any]:
    found = {"variant": job.variant, "settings": job.settings.model_dump(), "corpus": job.corpus_record}
    return found | {"dependencies": dict(job.dependencies.digests)}


def read_job(record: Mapping[str, Any]) -> Job:
    values = migrate.settings(record["settings"])
    settings = Settings.read({k: x for k, x in values.items() if k in Settings.model_fields})
    data: Any = NamedData(**record["corpus"])
    return Job(record["variant"], settings, data, None, Dependencies(record.get("dependencies", {})))


def revived(job: Job) -> Job:
    """With its corpus loaded, and with the user's code if that very code is registered."""
    if not isinstance(cast(Any, job.corpus), NamedData):
        return job
    data = stored_data(job.corpus_record, job.settings)
    if data.hash != job.corpus.hash:
        raise ArchlabError(f"{data.name} is no longer the text that this study was trained on")
    settings = with_todays_fingerprints(job.settings)
    data = load_data(None, settings) if settings.own("task") else data
    if edited := job.dependencies.changed():
        raise ArchlabError(f"this study used the {edited}, which has changed; put that back, or compare anew")
    return replace(job, settings=settings, corpus=data).with_code()


def source_of(job: Job, loaded: bool) -> dict[str, Any]:
    """The arguments of `compare` that find a job's data again. A `loaded` corpus brought its own settings."""
    found = {"corpus": job.corpus.origin} if job.settings.task in ("language", "parse") else {}
    own = job.settings.model_dump(include={*DataConfig.model_fields}, exclude_none=True)
    return found | (own if loaded else {})


@dataclass(frozen=True)
class Plan:
    searches: list[Search]
    baseline: str
    twins: dict[str, str]
    protocol: str | None
    minutes: float | None  # for each variant, in a study that adds runs as it goes
    seeds: list[int]
    rule: Rule
    equal: str
    tune: bool
    audit: bool
    length: int | None  # of the windows scored
    script: Script
    notes: dict[str, list[str]] = field(default_factory=dict)  # caveats that it took the user's code to find

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each variant with the baseline, and with its twin."""
        others = (search.label for search in self.searches if search.label != self.baseline)
        return [*dict.fromkeys([*((label, self.baseline) for label in others), *self.twins.items()])]

    def record(self) -> dict[str, Any]:
        searches = [
            {"label": s.label, "point": s.point, "job": job_record(s.job), "fixed": s.fixed, "wide": s.wide}
            for s in self.searches
        ]
        return vars(self) | {
            "searches": searches,
            "rule": self.rule.model_dump(),
            "script": asdict(self.script),
        }

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Plan":
        searches = [Search(**s | {"job": read_job(s["job"])}) for s in record["searches"]]
        read = {"searches": searches, "rule": Rule.read(record["rule"]), "script": Script(**record["script"])}
        return cls(**{**record, **read})
