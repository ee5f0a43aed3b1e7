"""A study's files, read back by other readers."""

import base64
import io
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from PIL import Image

import archlab
from helpers import TINY

ODD = r"=[<b>a_b</b>] & $5% | \x{ #~^ λé"


@pytest.fixture
def study(text):
    variants = {"baseline": {}, ODD: {"variant": "favor"}, "lost": {"variant": "classic", "lr": 1e4}}
    with pytest.warns(archlab.ArchlabWarning, match="diverged"):
        return archlab.compare(variants, text, [3, 17], tune=False, workers=1, **TINY | {"max_seq_len": 4})


def first_column(page):
    return [row.td.text for row in BeautifulSoup(page, "html.parser").table.tbody.find_all("tr")]


def test_every_file_holds_the_study_and_text_stays_text(study, tmp_path):
    report = study.export(folder := tmp_path / "mon étude")
    names = list(study.table.variant)
    table = pd.read_csv(folder / "table.csv")
    assert table.variant[1] == f"'{ODD}"
    assert table["mean"].tolist() == pytest.approx(study.table["mean"].tolist(), rel=1e-5, nan_ok=True)
    markdown = (folder / "table.md").read_text("utf-8")
    assert first_column(MarkdownIt().enable("table").render(markdown)) == names
    assert f"{study.table['mean'][0]:.3f}" in markdown and "2 diverged" in markdown
    tex = r"={[}\ensuremath{<}b\ensuremath{>}a\_b\ensuremath{<}/b\ensuremath{>}{]} \& \$5\% {\textbar}"
    tex += r" {\textbackslash}x\{ \#{\textasciitilde}{\textasciicircum} \ensuremath{\lambda}é &"
    assert tex in (folder / "table.tex").read_text("utf-8")
    for name in ("verdicts", "seeds", "curves"):
        assert Image.open(folder / f"{name}.png").width > 1000
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert ElementTree.parse(folder / f"{name}.svg").getroot().tag.endswith("svg")

    page = report.read_text("utf-8")
    soup = BeautifulSoup(page, "html.parser")
    assert first_column(page) == names and not soup.select("b, script, link, a") and str(tmp_path) not in page
    for image in soup.find_all("img"):
        Image.open(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,")))).verify()
    wanted = [
        "seeds 3, 17",
        "d_model=16",
        "baseline: passed",
        "earlier logits stood still",
        *study.runs.run_id,
    ]
    assert all(
        words in soup.text for words in [*wanted, torch.__version__.partition("+")[0], "not confirmed"]
    )

    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
        paper += r"\begin{document}\input{table}\end{document}"
        done = subprocess.run(
            ["pdflatex", "-halt-on-error", paper], cwd=folder, capture_output=True, input=b""
        )
        assert done.returncode == 0 and b"Overfull" not in done.stdout

    (folder / "tuning.png").write_text("of an earlier export")
    (folder / ".exported").write_text((folder / ".exported").read_text() + "tuning.png\n")
    assert study.export(folder) == report and not (folder / "tuning.png").exists()
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(archlab.ArchlabError, match="is not from an export"):
        study.export(tmp_path)
    assert (tmp_path / "table.tex").read_text() == "mine"
