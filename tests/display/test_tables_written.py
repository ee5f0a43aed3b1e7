"""Labels and numbers come out of each format as they went in."""

import io
import shutil
import subprocess

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from archlab.display import tables

LABELS = ["a|b", "1e5", "007", "1.50", "[x]", "*", "--", "True", "a\\", "{x}", "&amp;", "λ", "日本語", "мир"]


def rows(page):
    found = BeautifulSoup(page, "html.parser").find_all("tr")
    return [[cell.text for cell in row.find_all(["th", "td"])] for row in found]


@pytest.mark.parametrize("label", LABELS)
def test_a_label_is_read_back_from_a_heading_and_a_cell(label):
    table = pd.DataFrame({label: [label], "n": [1234567890]})
    expected = [[label, "n"], [label, "1234567890"]]
    assert rows(MarkdownIt().enable("table").render(tables.markdown(table))) == expected
    assert rows(tables.html(table)) == expected
    assert pd.read_csv(io.StringIO(tables.csv_text(table)), dtype=str).iloc[0, 0].removeprefix("'") == label


@pytest.mark.parametrize("code", [*range(1, 32), 0x7F, 0x85, 0x2028, 0x202E])
def test_a_control_character_is_kept_by_csv_and_spelled_out_for_a_reader(code):
    label = f'a{chr(code)}\r\n"{chr(code)}'
    table, spelled = pd.DataFrame({"label": [label], "n": [1]}), ascii(label)[1:-1]
    assert pd.read_csv(io.StringIO(tables.csv_text(table))).values.tolist() == [[label, 1]]
    assert rows(MarkdownIt().enable("table").render(tables.markdown(table)))[1:] == [[spelled, "1"]]
    assert rows(tables.html(table))[1:] == [[spelled, "1"]]


def test_numbers_keep_their_digits_and_cells_are_not_padded():
    table = pd.DataFrame({"count": [7, 12345678], "value": [0.123456789, 1e-09]})
    assert tables.markdown(table).endswith("| 7 | 0.123456789 |\n| 12345678 | 1e-09 |\n")
    assert "7 & 0.123456789 \\\\\n12345678 & 1e-09 \\\\\n" in tables.latex([table], "")


@pytest.mark.parametrize(
    ("label", "tex"),
    [
        ("a|b", r"a{\textbar}b"),
        ("[x]", "{[}x{]}"),
        ("*", "{*}"),
        ("---", "{-}{-}-"),
        ("one\n\ntwo", r"one{\textbackslash}n{\textbackslash}ntwo"),
        ("Δ≤−1", r"\ensuremath{\Delta}\ensuremath{\leq}\ensuremath{-}1"),
        *((same, same) for same in ["1e5", "007", "日本語", "мир", "Ű", "a‑b"]),
    ],
)
def test_latex_escapes_a_caption_a_heading_and_a_cell_alike(label, tex):
    written = tables.latex([pd.DataFrame({label: [label]})], label)
    assert f"\\caption{{{tex}}}" in written and written.splitlines().count(tex + r" \\") == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_the_packages_that_it_names(tmp_path):
    labels = [*map(chr, range(33, 127)), *"αβεοςωΓΔΩ±·−≤≥≠≈√∞→∈é"]
    (tmp_path / "table.tex").write_text(tables.latex([pd.DataFrame({"a": labels})], "".join(labels)), "utf-8")
    paper = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0
