"""A table as CSV, Markdown, LaTeX or HTML. In each, users' text stays text."""

import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from archlab.files import as_text, write_atomically


def csv_text(table: pd.DataFrame) -> str:
    text = io.StringIO()
    table.map(as_text).to_csv(text, index=False, float_format="%.6g", lineterminator="\n")
    return text.getvalue()


def write_table(table: pd.DataFrame, path: Path) -> None:
    write_atomically(path, csv_text(table).encode())


def _escaped(table: pd.DataFrame, escape: Callable[[Any], str]) -> pd.DataFrame:
    return table.astype(object).map(escape).rename(columns=escape)


def _as_markdown(text: Any) -> str:
    return re.sub(r"[\\|<*_`\[$~&]", r"\\\g<0>", " ".join(str(text).splitlines()))


def _as_latex(text: Any) -> str:
    """Converts ASCII, Greek and mathematics. Macros for other scripts would each need a package."""
    words = " ".join(str(text).splitlines())
    tex = re.sub("[ -~±·Α-ω←-⋿]+", lambda run: unicode_to_latex(run[0], unknown_char_warning=False), words)
    # pylatexenc passes what is special only in places: after a row's end, in a ligature, or in OT1 fonts.
    return re.sub(r"[\[\]*]|-(?=-)", r"{\g<0>}", tex).replace("|", r"{\textbar}")


def markdown(table: pd.DataFrame) -> str:
    cells = _escaped(table, _as_markdown)
    return f"{cells.to_markdown(index=False, tablefmt='github', stralign=None, disable_numparse=True)}\n"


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
    with pd.option_context("display.max_colwidth", None):
        cells: str = table.to_html(
            index=False, justify="left", na_rep="", float_format="{:.4g}".format, border=0
        )
    return cells.replace("<td>", '<td style="text-align: left">')
