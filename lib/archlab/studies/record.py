"""How often each protocol has agreed with known results. `record.csv` is notebook 09's summary."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from archlab.runs.job import Job
from archlab.studies.grids import SCALE
from archlab.studies.request import Request
from archlab.variant.baselines import BASELINE
from archlab.variant.protocols import PROTOCOLS, Belief
from archlab.variant.registry import resolve
from archlab.variant.settings import Settings

DEFAULT = "default"  # stands for a study that names no protocol
NEAR = 0.03  # nats from the published effect
_SIZES = (*SCALE[1:], "task", "tokenizer", "vocab_size", "embed_previous", "init_std", "score_tokens")


@cache
def records() -> dict[Any, dict[Any, Any]]:
    return pd.read_csv(Path(__file__).with_name("record.csv"), index_col="protocol").to_dict("index")


def in_words(protocol: str | None, changed: Collection[str] = (), corpus: str = "") -> str:
    """One sentence. `changed` names the settings in which a study left its protocol."""
    who = f"the {protocol} protocol" if protocol else "the default size"
    if (row := records().get(protocol or DEFAULT)) is None:
        return f"Record: {who} has not been checked against known results."
    words = (
        f"Record: on {row['rows']} published results, {who} found the right sign for {row['right_sign']} of "
        f"the {row['signed']} clear ones and came within {NEAR} nats on {row['near']}, with a rank "
        f"correlation of {row['rank_correlation']:.2f}"
    )
    other = [*changed, *["corpus"] * (corpus not in ("", row["corpus"]))]
    return words + f"; this study differs from those runs in its {', '.join(other)}" * bool(other) + "."


def _other_sizes(protocol: str | None, control: Job) -> list[str]:
    usual = _usual(protocol)
    return [name for name in _SIZES if getattr(control.settings, name) != getattr(usual, name)]


def _usual(protocol: str | None) -> Settings:
    return resolve("baseline", {"protocol": protocol} if protocol in PROTOCOLS else {}).settings


def belief_for(protocol: str | None, control: Job, corpus: str, score_length: int | None) -> Belief:
    """A protocol's noise was measured at its own size, on its corpus, under Muon. Elsewhere it is learned."""
    under_muon = control.settings.optimizer == "muon" and not control.settings.own("optimizer")
    if protocol is None or score_length or not under_muon or _other_sizes(protocol, control):
        return Belief()
    return PROTOCOLS[protocol].belief if corpus == PROTOCOLS[protocol].corpus else Belief()


def of_study(request: Request, control: Job) -> str:
    changed, usual = _other_sizes(request.protocol, control), _usual(request.protocol)
    if any(getattr(control.settings, name) != getattr(usual, name) for name in BASELINE.keys() - {"lr"}):
        changed.append("recipe")
    unusual = {"tuning": not request.tune, "budget": request.equal != "steps"}
    changed += [name for name, x in (unusual | {"score_length": request.score_length}).items() if x]
    return in_words(request.protocol, changed, control.corpus.name)
