import json
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import archlab
from archlab.workbook.findings import findings_page
from archlab.workbook.runner import declared_parameters, parse_value, run_notebooks
from helpers import ROOT

PARAMETERS = 'profile = "quick"\nsizes, label = [1], None\nfail: bool = False'
BODY = """\
import json, os, pathlib
pathlib.Path("seen.json").write_text(json.dumps([profile, sizes, label, os.environ["ARCHLAB_RUNS"]]))
print("hello")"""


@pytest.fixture
def book(tmp_path, monkeypatch):
    cells = [new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}), new_code_cell(BODY)]
    cells.append(new_code_cell("assert not fail, 'it broke'"))
    (tmp_path / "notebooks").mkdir()
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(
        new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "notebooks/03_toy.ipynb"
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_parameters_arrive_as_values_and_text_stays_text(book):
    label, before = 'a "b"\n\'); import os #\\ é 😀', (book / "notebooks/03_toy.ipynb").read_bytes()
    list(run_notebooks(["3"], "large", {"sizes": parse_value("[2, 3]"), "label": parse_value(label)}))
    assert json.loads((book / "seen.json").read_text()) == ["large", [2, 3], label, str(book / "runs")]
    assert (book / "notebooks/03_toy.ipynb").read_bytes() == before


def test_an_edited_findings_page_or_executed_notebook_is_kept(book):
    (book / "docs").mkdir()
    (book / "docs/findings.md").write_text("my notes")
    with pytest.warns(archlab.ArchlabWarning, match="findings.md .* kept in earlier-1"):
        list(run_notebooks([], "reference", {}))
    list(run_notebooks([], "reference", {}))
    (book / "figures/executed/reference/03_toy.ipynb").write_text("my cells")
    with pytest.warns(archlab.ArchlabWarning, match="03_toy.ipynb .* kept in earlier-1"):
        list(run_notebooks([], "reference", {}))
    assert sorted(path.read_text() for path in book.rglob("earlier-*/*")) == ["my cells", "my notes"]


def test_a_failing_cell_is_named(book):
    with pytest.raises(
        archlab.ArchlabError, match=r"03_toy.ipynb failed in code cell 3 \(assert not fail.*it broke"
    ):
        list(run_notebooks([], "quick", {"fail": True}))


def test_refresh_stores_outputs_and_no_paths(book):
    list(run_notebooks(["toy"], "quick", {}, refresh=True))
    stored = (book / "notebooks/03_toy.ipynb").read_text()
    assert nbformat.reads(stored, 4).cells[1].outputs[0].text == "hello\n" and str(book) not in stored


@pytest.mark.parametrize(
    ("names", "parameters", "message"),
    [
        ([], {"size": 1}, "did you mean 'sizes'"),
        (["07"], {}, "unknown notebook '07'"),
        ([], {"profile": 1}, "--profile"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(book, names, parameters, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        list(run_notebooks(names, "quick", parameters))
    assert not (book / "seen.json").exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("1e-3", 0.001),
        ("false", False),
        ("None", None),
        ("wikitext-2", "wikitext-2"),
        ("[a, 2]", ["a", 2]),
        ("[[1,none],[2,a]]", [[1, None], [2, "a"]]),
        ("0.1,0.2", [0.1, 0.2]),
        ("{'a': (1, 2)}", {"a": [1, 2]}),
        ("1j", "1j"),
        ("{{1}}", "{{1}}"),
    ],
)
def test_values(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_committed_notebooks_are_small_executed_and_free_of_local_paths(path):
    notebook = nbformat.read(path, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "profile" in declared_parameters(path) and path.stat().st_size < 1_000_000
    pictures = sum(output.get("data", {}).pop("image/png", None) is not None for output in outputs)
    assert pictures >= (4 if path.stem == "10_race" else 5)
    assert not re.search(r"/(home|Users|root|work|tmp)/|site-packages", json.dumps(notebook))


def test_each_committed_figure_has_its_table():
    figures = list(ROOT.glob("figures/reference/*/*.png"))
    assert figures and all(figure.with_suffix(".csv").exists() for figure in figures)


def test_the_findings_page_is_that_of_the_committed_claims():
    assert (ROOT / "docs/findings.md").read_text("utf-8") == findings_page(ROOT / "figures/reference")


def test_notebooks_that_share_the_cores_report_a_failure_by_name(book, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    second = nbformat.read(book / "notebooks/03_toy.ipynb", 4)
    second.cells[-1].source = "1 / 0"
    nbformat.write(second, book / "notebooks/04_toy.ipynb")
    folders = run_notebooks([], "quick", {})
    assert next(folders).name == "03_toy"
    with pytest.raises(archlab.ArchlabError, match=r"04_toy.ipynb failed in code cell 3.*ZeroDivision"):
        next(folders)
