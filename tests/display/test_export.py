"""A study's files, read back by other readers."""

import ast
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

QUICK = TINY | {"tune": False, "audit": False, "workers": 1, "n_layers": 1}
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


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_an_export_says_how_it_stands_and_is_kept_if_the_next_one_differs(text, tmp_path):
    study = archlab.compare(["baseline", "classic"], text, 2, **QUICK | {"steps": 20})
    study.export(folder := tmp_path / "paper")
    first = contents(folder)
    for words in ("depth 1, 20 steps", "baseline 0.008, classic 0.002", "Not confirmed", "settles nothing"):
        assert words in first["table.tex"].decode()
    seconds = pd.read_csv(folder / "table.csv").seconds
    assert seconds.tolist() == pytest.approx([20 * x for x in study.measured["step_seconds"].values()], 1e-4)
    archlab.load_study(study.id).export(folder)
    assert contents(folder) == first
    (folder / "repeat.py").write_text("mine")
    with pytest.warns(archlab.ArchlabWarning, match="now in earlier-1"):
        study.against("classic").export(folder)
    assert contents(folder / "earlier-1") == first | {"repeat.py": b"mine"}
    assert ".against('classic')" in (folder / "repeat.py").read_text("utf-8")
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(archlab.ArchlabError, match="is not from an export"):
        study.export(tmp_path)
    assert (tmp_path / "table.tex").read_text() == "mine"


def test_control_characters_in_labels_break_no_file(text, tmp_path):
    labels = {"a\nb\x1b": r"a\nb\x1b", "gelu\r": r"gelu\r", "nul\0": r"nul\x00"}
    variants = dict(zip(labels, [{}, {"activation": "gelu"}, {"variant": "classic"}], strict=True))
    study = archlab.compare(variants, text, 2, **QUICK)
    report = study.export(folder := tmp_path / "paper")
    shown = [*labels.values()]
    assert pd.read_csv(folder / "table.csv").variant.tolist() == ["a\nb\x1b", "gelu\r", shown[2]]
    assert len(pd.read_csv(folder / "runs.csv")) == 6
    assert (
        first_column(MarkdownIt().enable("table").render((folder / "table.md").read_text("utf-8"))) == shown
    )
    assert first_column(report.read_text("utf-8")) == first_column(study._repr_html_()) == shown
    for path in (
        report,
        *folder.glob("*.svg"),
        folder / "table.tex",
        folder / "table.md",
        folder / "repeat.py",
    ):
        assert not set(path.read_bytes()) & set(b"\r\0\x1b"), path.name
    assert all(ElementTree.parse(path).getroot().tag.endswith("svg") for path in folder.glob("*.svg"))
    written = ast.walk(ast.parse((folder / "repeat.py").read_bytes()))
    assert {node.value for node in written if isinstance(node, ast.Constant)} >= labels.keys()
