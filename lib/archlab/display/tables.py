"""A table as CSV, Markdown, LaTeX or HTML. In each, users' text stays text."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from archlab.files import as_text, write_atomically

_TEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
_TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "±": r"$\pm$"}
_TEX |= {mark: "\\" + mark for mark in "&%$#_{}"} | {mark: f"{{{mark}}}" for mark in "[]*"}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
)
_GREEK += " upsilon phi chi psi omega"
_TEX |= {chr(ord("α") + i): "o" if name == "o" else f"$\\{name}$" for i, name in enumerate(_GREEK.split())}
_SYMBOLS = "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega leq geq neq approx surd infty rightarrow cdot"
_TEX |= {mark: f"$\\{name}$" for mark, name in zip("ΓΔΘΛΞΠΣΦΨΩ≤≥≠≈√∞→·", _SYMBOLS.split(), strict=True)}


def csv_text(table: pd.DataFrame) -> str:
    text = io.StringIO()
    table.map(as_text).to_csv(text, index=False, float_format="%.6g", lineterminator="\n")
    return text.getvalue()


def write_table(table: pd.DataFrame, path: Path) -> None:
    write_atomically(path, csv_text(table).encode())


def markdown(table: pd.DataFrame) -> str:
    def line(cells: Iterable[Any]) -> str:
        escaped = (re.sub(r"([\\|<*_`\[$~&])", r"\\\1", " ".join(str(cell).splitlines())) for cell in cells)
        return "| " + " | ".join(escaped) + " |\n"

    return "".join(map(line, [table.columns, ["---"] * table.shape[1], *table.to_numpy()]))


def latex(parts: Iterable[pd.DataFrame], caption: str) -> str:
    """A `table` with a `tabular` for each part, shrunk to the line if need be. Numbers align right."""

    def escaped(text: Any) -> str:
        return "".join(_TEX.get(letter, letter) for letter in str(text)).replace("--", "-{}-")

    def line(cells: Iterable[Any]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [r"% \usepackage{booktabs,graphicx}", r"\begin{table}", r"\centering\small"]
    lines.append(f"\\caption{{{escaped(caption)}}}")
    for table in parts:
        numeric = (table[name].astype(str).str.fullmatch(r"([-−+<]?\d.*)?").all() for name in table)
        align = "l" + "".join("r" if number else "l" for number in numeric)[1:]
        lines.append(r"\par\medskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        lines += [f"\\begin{{tabular}}{{{align}}}", r"\toprule", line(table.columns), r"\midrule"]
        lines += [*map(line, table.to_numpy()), r"\bottomrule", r"\end{tabular}}"]
    return "\n".join([*lines, r"\end{table}", ""])


def html(table: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        cells: str = table.to_html(
            index=False, justify="left", na_rep="", float_format="{:.4g}".format, border=0
        )
    return cells.replace("<td>", '<td style="text-align: left">')
