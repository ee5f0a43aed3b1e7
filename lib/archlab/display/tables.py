"""A table as CSV, Markdown, LaTeX or HTML. In each, users' text stays text."""

import re
from collections.abc import Callable, Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from archlab.display.outputs import write_files
from archlab.files import as_text, visible

_IN_CSV = "".join(map(chr, range(1, 0x2070)))  # all but NUL, and what is no character at all


def _as_cell(value: Any) -> Any:
    """Only what readers of CSV cannot take is escaped, so that a cell is read back as it was."""
    return as_text(visible(value, keep=_IN_CSV)) if isinstance(value, str) else value


def csv_text(table: pd.DataFrame) -> str:
    # The writer quotes only the characters that its rows end with, so they end with both until it is done.
    text = table.map(_as_cell).to_csv(index=False, float_format="%.6g", lineterminator="\r\n")
    return re.sub('("[^"]*")|\r\n', lambda found: found[1] or "\n", text)


def write_table(table: pd.DataFrame, path: Path) -> None:
    write_files(path.parent, {path.name: csv_text(table).encode()})


def _escaped(table: pd.DataFrame, escape: Callable[[Any], str]) -> pd.DataFrame:
    return table.astype(object).map(escape).rename(columns=escape)


def _as_markdown(text: Any) -> str:
    return re.sub(r"[\\|<*_`\[$~&]", r"\\\g<0>", visible(text))


def _as_latex(text: Any) -> str:
    """Converts ASCII, Greek and mathematics. Macros for other scripts would each need a package."""
    words = visible(text)
    tex = re.sub("[ -~±·Α-ω←-⋿]+", lambda run: unicode_to_latex(run[0], unknown_char_warning=False), words)
    # pylatexenc passes what is special only in places: after a row's end, in a ligature, or in OT1 fonts.
    return re.sub(r"[\[\]*]|-(?=-)", r"{\g<0>}", tex).replace("|", r"{\textbar}")


def as_html(text: Any) -> str:
    return escape(visible(text))


def markdown(table: pd.DataFrame, notes: Iterable[str] = ()) -> str:
    """Each of `notes` is a paragraph under the table."""
    cells = _escaped(table, _as_markdown)
    body = cells.to_markdown(index=False, tablefmt="github", stralign=None, disable_numparse=True)
    return "\n\n".join([body, *map(_as_markdown, notes)]) + "\n"


def latex(parts: Iterable[pd.DataFrame], caption: str) -> str:
    """A `table` with a `tabular` for each part, shrunk to the line if need be. Numbers align right."""
    lines = [r"% \usepackage{booktabs,graphicx}", r"\begin{table}", r"\centering\small"]
    lines.append(f"\\caption{{{_as_latex(caption)}}}")
    for table in parts:
        numeric = (table[name].astype(str).str.fullmatch(r"([-−+<]?\d.*)?").all() for name in table)
        align = "l" + "".join("r" if number else "l" for number in numeric)[1:]
        lines.append(r"\par\medskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        lines.append(_escaped(table, _as_latex).to_latex(index=False, column_format=align).rstrip() + "}")
    return "\n".join([*lines, r"\end{table}", ""])


def html(table: pd.DataFrame) -> str:
    spelled = table.map(lambda x: visible(x) if isinstance(x, str) else x).rename(columns=visible)
    with pd.option_context("display.max_colwidth", None):
        cells: str = spelled.to_html(
            index=False, justify="left", na_rep="", float_format="{:.4g}".format, border=0
        )
    return cells.replace("<td>", '<td style="text-align: left">')


def _number(value: Any, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form).replace("-", "−")


def _difference(row: Mapping[str, Any], name: str = "difference", prefix: str = "") -> str:
    mean, low, high = (_number(row[prefix + part], "+z.3f") for part in (name, "ci_low", "ci_high"))
    return f"{mean} ({low}, {high})" if low else mean


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else _number(value)


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """A study's table with the lowest loss first, and a ladder's so at each rung."""
    rung = table.groupby("rung", sort=False).ngroup() if "rung" in table else 0
    return table.loc[table[["mean"]].assign(rung=rung).sort_values(["rung", "mean"]).index].reset_index(
        drop=True
    )


def for_print(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """A study's table, rounded and headed for a reader."""
    return pd.DataFrame([_printed_row(row, level) for row in table.to_dict("records")])


def _printed_row(row: Mapping[str, Any], level: float) -> dict[str, str]:
    cells = {name: row[name] for name in ("rung", "variant", "options") if name in row}
    cells["loss"] = _number(row["mean"])
    if pd.notna(row["sd"]):
        cells["loss"] += f" ± {_number(row['sd'])}"
    for name in ("bits_per_byte", "accuracy"):
        if name in row:
            cells[name.replace("_", " ")] = _number(row[name])
    cells[f"difference ({level * 100:g}% CI)"] = _difference(row)
    cells["p"] = _p(row["p_holm"])
    cells["verdict"] = row["verdict"]
    if row["diverged"]:
        cells["verdict"] += f", {row['diverged']} diverged"
    if "against_best" in row:
        cells["against the best"] = row["against_best"]
    if "twin" in row:
        against = f"{row['twin_verdict']}, {_difference(row, prefix='twin_')}".removesuffix(", ")
        cells["against its twin"] = "" if pd.isna(row["twin"]) else against
    if "scale_low" in row:
        low, high = (_number(row[f"scale_{end}"], "+z.3f") for end in ("low", "high"))
        cells["at scale (80%)"] = low and f"{low} to {high}"
    if "time_ratio" in row:
        ratio, low, high = (_number(row[f"time_ratio{end}"], ".2f") for end in ("", "_low", "_high"))
        cells["step time"] = f"{ratio} ({low}, {high})" if low != high else ratio
    cells["params"] = f"{row['parameters']:,}"
    cells["FLOPs"] = f"{row['flops_per_token']:,}"
    cells["time (s)"] = _number(row.get("seconds", row["train_seconds"]), ".1f")
    return cells


def trend_for_print(trend: pd.DataFrame) -> pd.DataFrame:
    """A ladder's trend, rounded and headed for a reader."""
    shown = trend[["variant"]].copy()
    shown["change in its difference"] = [_difference(row, "change") for row in trend.to_dict("records")]
    shown["p"] = trend.p_holm.map(_p)
    shown["gain"] = trend.gain
    if "twin_gain" in trend:
        shown["gain over its twin"] = trend.twin_gain
    return shown
