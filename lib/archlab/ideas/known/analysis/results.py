"""The published effects, in nats, and how well a protocol's measurements agree with them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from archlab.errors import ArchlabError
from archlab.studies.record import NEAR
from archlab.studies.study import Study


class Result(NamedTuple):
    change: str
    variant: str
    control: str
    published: float  # the variant's loss minus its control's
    kind: str  # better, worse, borderline or same. Only the first two have a sign that counts
    source: str

    @property
    def pair(self) -> tuple[str, str]:
        """The control and the variant of its study. A change that `baseline` already has is taken away."""
        return (self.variant, self.control) if self.variant == "baseline" else (self.control, self.variant)


_NARANG, _HAVIV = "Narang et al., arXiv:2102.11972 (223M)", "Haviv et al., arXiv:2203.16634"
_ORVIETO, _RECORDS = "Orvieto and Gower, arXiv:2505.21829 (160M)", "modded-nanogpt's records (124M)"
_LEARNED, _ADAMW = "known-learned-positions", "known-adamw"

RESULTS = (
    Result("Muon, against AdamW", "baseline", _ADAMW, -0.065, "better", _RECORDS),
    Result("rotary, against learned positions", "baseline", _LEARNED, -0.050, "better", "EleutherAI (125M)"),
    Result("SwiGLU, against ReLU", "known-swiglu", "baseline", -0.049, "better", _NARANG),
    Result("ALiBi, against learned positions", "known-alibi", _LEARNED, -0.042, "better", f"{_HAVIV} (1.3B)"),
    Result("value residual", "known-value-residual", "baseline", -0.021, "better", _RECORDS),
    Result("RMSNorm, against LayerNorm", "baseline", "known-layer-norm", -0.017, "borderline", _NARANG),
    Result(
        "output gate",
        "known-output-gate",
        "baseline",
        -0.013,
        "borderline",
        "Qiu et al., arXiv:2505.06708 (1.7B)",
    ),
    Result("GELU, against ReLU", "known-gelu", "baseline", 0.0, "same", _NARANG),
    Result(
        "no positions, against learned", "known-no-positions", _LEARNED, 0.005, "same", f"{_HAVIV} (125M)"
    ),
    Result(
        "multi-query attention",
        "known-multi-query",
        "baseline",
        0.010,
        "borderline",
        "Shazeer, arXiv:1911.02150",
    ),
    Result("Signum, against AdamW", "known-signum", _ADAMW, 0.061, "worse", _ORVIETO),
    Result("ELU, against ReLU", "known-elu", "baseline", 0.094, "worse", _NARANG),
    Result(
        "linear attention",
        "known-linear-attention",
        "baseline",
        0.096,
        "worse",
        "Qin et al., arXiv:2210.10340 (156M)",
    ),
    Result("SGD, against AdamW", "known-sgd", _ADAMW, 0.55, "worse", _ORVIETO),
)
_TURNED = {"better": "worse", "worse": "better"}


def choose(rows: int | Iterable[int] | None) -> list[Result]:
    """The results with these row numbers, or all of them."""
    if rows is None:
        return list(RESULTS)
    numbers = list(rows) if isinstance(rows, Iterable) else [rows]
    for number in numbers:
        if number not in range(len(RESULTS)):
            raise ArchlabError(f"rows are numbered from 0 to {len(RESULTS) - 1}, so there is no {number!r}")
    return [RESULTS[number] for number in numbers]


def effect(result: Result, study: Study, protocol: str) -> dict[str, Any]:
    """What a study of `result.pair` measured, in the published direction. `protocol` names its size."""
    variant = result.pair[1]
    row = study.table.set_index("variant").loc[variant].to_dict()
    measured, low, high, verdict = row["difference"], row["ci_low"], row["ci_high"], row["verdict"]
    if variant != result.variant:
        measured, low, high, verdict = -measured, -high, -low, _TURNED.get(verdict, verdict)
    published = {"change": result.change, "kind": result.kind, "published": result.published}
    found = {"protocol": protocol, "measured": measured, "ci_low": low, "ci_high": high, "verdict": verdict}
    return published | found | {"runs": row["seeds"], "corpus": study.corpus}


def scored(table: pd.DataFrame) -> pd.DataFrame:
    """`effect`'s rows, with whether each has a sign that counts, has the right one, is near, and agrees."""
    signed = table.kind.isin(list(_TURNED))
    right_sign = signed & (np.sign(table.measured) == np.sign(table.published))
    near = (table.measured - table.published).abs() <= NEAR
    false_alarm = (table.kind == "same") & table.verdict.isin(list(_TURNED))
    agrees = near & (right_sign | ~signed) & ~false_alarm
    return table.assign(signed=signed, right_sign=right_sign, near=near, agrees=agrees)


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each protocol: its record, as `studies/record.csv` keeps it."""
    return pd.DataFrame(
        {"protocol": protocol, "corpus": rows.corpus.iloc[0], "rows": len(rows)}
        | {name: int(rows[name].sum()) for name in ("signed", "right_sign", "near")}
        | {"rank_correlation": round(rows.published.corr(rows.measured, method="spearman"), 3)}
        for protocol, rows in scored(table).groupby("protocol", sort=False)
    )
