"""A table as CSV, Markdown, LaTeX or HTML. In each, users' text stays text."""

import re
from collections.abc import Callable, Iterable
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
