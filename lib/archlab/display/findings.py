"""Claims as a reader sees them: in a notebook, and together on the findings page."""

from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from archlab.display.tables import markdown

_OPENING = """\
# Findings

Each outcome is computed by a notebook under the `reference` profile, by [one rule](statistics.md#claims),
and holds for the scale beside it. These models are far smaller, and trained for far less, than those of the
sources. Brackets are 95% intervals over seeds. `archlab figures --profile reference --redraw` writes this
page, and the figures, from the CSVs in `figures/reference/`.
"""
_CHART = "08_your_own_variant/all_variants"


def readable(claims: pd.DataFrame) -> pd.DataFrame:
    """`Claim.assess`'s rows, with each cell in words."""

    def figure(row: Any, of: str) -> str:
        mean, low, high = (row[of + part] for part in ("measured", "low", "high"))
        return (
            "" if pd.isna(mean) else f"{mean:.3g}" + ("" if pd.isna(low) else f" ({low:.3g} to {high:.3g})")
        )

    blank = dict.fromkeys(("reported", "control", "scale"), "")
    return pd.DataFrame(
        {
            "claim": row["statement"],
            "source": f"{row['source']}: {row['reported']}" if row["reported"] else row["source"],
            "test": f"{row['test']}: {row['side']} {row['threshold']:g}",
            "measured": figure(row, "") + (f"; {row['diverged']} diverged" if row["diverged"] else ""),
            "control": f"{row['control']}: {figure(row, 'control_')}" if row["control"] else "",
            "scale": row["scale"],
            "outcome": row["outcome"],
        }
        for row in claims.astype(dict.fromkeys(blank, object)).fillna(blank).to_dict("records")
    )


def findings_page(reference: Path) -> str:
    claims = {path.parent.name: pd.read_csv(path) for path in sorted(reference.glob("*/claims.csv"))}
    outcomes = Counter(outcome for table in claims.values() for outcome in table.outcome)
    page = _OPENING + "\n" + markdown(pd.DataFrame(outcomes.most_common(), columns=["outcome", "claims"]))
    if (reference / f"{_CHART}.png").exists():
        page += "\n## Every variant, by loss and cost\n\n"
        page += f"![Loss against training time](../figures/reference/{_CHART}.png)\n\n"
        page += f"[Its table](../figures/reference/{_CHART}.csv) also has parameters and FLOPs. "
        page += "Read each idea against its twin, whose recipe it shares. `mine` is notebook 08's example.\n"
    for name, rows in claims.items():
        page += f"\n## {name.replace('_', ' ')}\n\n"
        page += (
            f"[Notebook](../notebooks/{name}.ipynb), [figures and tables](../figures/reference/{name}).\n\n"
        )
        page += markdown(readable(rows))
    return page
