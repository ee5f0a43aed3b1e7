"""The audit as a comparison's first step: a variant that fails it is not trained."""

import json
from contextlib import suppress

import pandas as pd

from archlab.diagnostics.audit import Report, audit
from archlab.errors import ArchlabError, warn
from archlab.files import json_hash, runs_dir, write_atomically
from archlab.models.language_model import LanguageModel
from archlab.training.hardware import memory_needed, pick_device, within_memory
from archlab.training.numerics import digest, numerics
from archlab.training.settings import READ_AHEAD
from archlab.training.train import Job

_AUDIT_VOCABULARY = 256
_AUDITOR = digest("diagnostics/*.py")


def audited(label: str, job: Job) -> Report:
    """The audit of a job's network, stored so that asking again is instant."""
    network = job.settings.model
    if job.settings.task in READ_AHEAD:  # so their blocks are tried as a decoder's
        network = network.model_copy(update={"causal": True})
    config = network.model_dump(exclude_defaults=True)
    path = runs_dir() / ".audits" / f"{json_hash([config, numerics(), _AUDITOR])[:16]}.json"
    report = None
    with suppress(OSError, ValueError):
        report = Report(pd.DataFrame(json.loads(path.read_bytes())))
    if report is None:
        # A leak does not depend on the vocabulary's size, and the audit's cost does.
        device = pick_device("cpu" if job.settings.device == "cpu" else "auto")  # not a cluster's GPU
        with within_memory(memory_needed(job.settings, _AUDIT_VOCABULARY, job.settings.max_seq_len), device):
            model = LanguageModel(network, _AUDIT_VOCABULARY).to(device)
            report = audit(model, seq_len=max(2, job.settings.max_seq_len))
        write_atomically(path, json.dumps(report.checks.to_dict("records")).encode())
    for finding in report.findings.to_dict("records"):
        if finding["status"] == "fail":
            raise ArchlabError(
                f"{label} fails the audit: {finding['detail']}; audit=False compares it anyway"
            )
        warn(f"the audit of {label} warns: {finding['detail']}")
    return report
