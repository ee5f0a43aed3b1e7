"""Running a notebook's cells in this process, as a reader might have edited them."""

import sys
from contextlib import suppress
from types import ModuleType

import nbformat
import pytest

from archlab.workbook.page import Page
from helpers import ROOT

NOTEBOOKS = {path.name[:2]: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}


class _DrawnError(Exception):
    """The last of the wanted pictures has been asked for, so no later cell need run."""


def code_cells(number):
    return [cell for cell in nbformat.read(NOTEBOOKS[number], 4).cells if cell.cell_type == "code"]


def _tags(cell):
    return cell.metadata.get("tags", [])


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Gives the notebook's variables. Its `pictured` has the table of each picture, and none is drawn.

    It runs the cells down to the profiles, and after those the ones whose code can be edited and trained.
    With `until`, it runs every cell until it has those pictures, or to the end if there are none.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("archlab.workbook.page._show_picture", lambda *_: None)

    def run(number, old="", new="", parameters="", until=None):
        cells, notebook = code_cells(number), ModuleType("__main__")
        if until is None:
            opening = [*map(_tags, cells)].index(["profiles"]) + 1
            cells[opening:] = [cell for cell in cells[opening:] if "trainable" in _tags(cell)]
        assert not old or sum(cell.source.count(old) for cell in cells) == 1
        notebook.pictured = {}

        def save(page, name, plot, table, *_, **options):
            notebook.pictured[name] = table
            if until and {*until} <= notebook.pictured.keys():
                raise _DrawnError

        monkeypatch.setattr(Page, "save", save)
        monkeypatch.setitem(sys.modules, "__main__", notebook)
        with suppress(_DrawnError):
            for cell in cells:
                exec(cell.source.replace(old, new), vars(notebook))
                exec(parameters * ("parameters" in _tags(cell)), vars(notebook))
        return notebook

    return run
