"""The published effects, in nats, and how well a protocol's measurements agree with them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from archlab.studies.compare import compare
from archlab.studies.record import DEFAULT, NEAR


class Result(NamedTuple):
    change: str
    variant: str
    control: str
    published: float  # the variant's loss minus its control's
    kind: str  # better, worse, borderline or same. Only the first two have a sign that counts
    source: str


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


def measure(result: Result, protocol: str = DEFAULT, **arguments: Any) -> dict[str, Any]:
    """One row, from the study that a user would run. `arguments` go to `compare`."""
    # Where the published change is part of `baseline`, the study takes it away, and the signs are turned.
    turned = result.variant == "baseline"
    control, variant = (result.variant, result.control) if turned else (result.control, result.variant)
    named = None if protocol == DEFAULT else protocol
    study = compare([control, variant], protocol=named, baseline=control, **arguments)
    row = study.table.set_index("variant").loc[variant]
    low, measured, high = sorted((-1 if turned else 1) * row[["ci_low", "difference", "ci_high"]])
    found = {"protocol": protocol, "measured": measured, "ci_low": low, "ci_high": high}
    found["verdict"] = _TURNED.get(str(row.verdict), row.verdict) if turned else row.verdict
    found |= {"runs": row.seeds, "corpus": study.corpus}
    return {"change": result.change, "kind": result.kind, "published": result.published} | found


def scored(table: pd.DataFrame) -> pd.DataFrame:
    """`measure`'s rows, with whether each has a sign that counts, has the right one, and is near."""
    signed = table.kind.isin(list(_TURNED))
    right = signed & (np.sign(table.measured) == np.sign(table.published))
    return table.assign(
        signed=signed, right_sign=right, near=(table.measured - table.published).abs() <= NEAR
    )


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each protocol: its record, as `studies/record.csv` keeps it."""
    return pd.DataFrame(
        {"protocol": protocol, "corpus": rows.corpus.iloc[0], "rows": len(rows)}
        | {name: int(rows[name].sum()) for name in ("signed", "right_sign", "near")}
        | {"rank_correlation": round(rows.published.corr(rows.measured, method="spearman"), 3)}
        for protocol, rows in scored(table).groupby("protocol", sort=False)
    )
