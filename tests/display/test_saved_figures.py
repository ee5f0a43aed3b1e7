"""Figures, drawn again from their CSVs."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import archlab
from archlab.display import charts, text_plots
from archlab.display.theme import captioned, png
from archlab.workbook import saved_figures
from helpers import ROOT


def test_a_redraw_is_the_picture_of_the_table_itself(tmp_path):
    tokens = ["NA", "", " ", "\n", "1", "-", "'-", "=a", '"', "é"]
    table = pd.DataFrame({"line": "null", "token": tokens, "value": np.arange(10.0)})
    saved_figures.save(
        tmp_path, "a", text_plots.shaded, table, "ours", {"scale": "$x_1$", "levels": np.arange(10).tolist()}
    )
    (tmp_path / "a.png").unlink()
    saved_figures.redraw(tmp_path)
    expected = captioned(text_plots.shaded(table, "$x_1$", list(range(10))), "ours")
    assert (tmp_path / "a.png").read_bytes() == png(expected)

    (tmp_path / "a.csv").write_text("other\n1\n")
    with pytest.raises(archlab.ArchlabError, match="cannot draw a from"):
        saved_figures.redraw(tmp_path)


def test_a_figure_replaces_only_what_archlab_wrote(tmp_path):
    def save(y):
        table = pd.DataFrame({"x": [1, 2], "y": [3, y], "by": "a"})
        saved_figures.save(tmp_path, "a", charts.lines, table, "ours", {"x": "x", "y": "y", "by": "by"})

    save(4)
    save(5)
    assert not list(tmp_path.glob("earlier-*"))
    (tmp_path / "a.png").write_text("retouched")
    (tmp_path / "a.csv").write_text(edited := "x,y,by\n1,3,b\n2,9,b\n")
    with pytest.warns(archlab.ArchlabWarning, match="a.png .* kept in earlier-1"):
        saved_figures.redraw(tmp_path)
    with pytest.warns(archlab.ArchlabWarning, match="a.csv .* kept in earlier-1"):
        save(6)
    kept = {path.name: path.read_text() for path in tmp_path.glob("earlier-*/*")}
    assert kept == {"a.png": "retouched", "a.csv": edited}
    assert pd.read_csv(tmp_path / "a.csv").y.tolist() == [3, 6]


def test_a_users_own_plot_is_saved_and_not_listed(tmp_path):
    table = pd.DataFrame({"x": [1, 2], "y": [3, 4], "by": "a"})
    saved_figures.save(tmp_path, "a", lambda rows: charts.lines(rows, "x", "y", "by"), table, "ours", {})
    assert (tmp_path / "a.png").exists() and json.loads((tmp_path / saved_figures.INDEX).read_text()) == {}


@pytest.mark.parametrize("folder", sorted(ROOT.glob("figures/reference/*")), ids=lambda folder: folder.name)
def test_each_committed_figure_is_that_of_its_csv(folder):
    redrawn = dict(saved_figures.figures_of(folder))
    assert redrawn.keys() == set(folder.glob("*.png"))
    for path, figure in redrawn.items():
        # Coarsely, since another build of the font library shades letters a little differently.
        ours, theirs = (
            np.asarray(Image.open(x).convert("L").reduce(8), float) for x in (io.BytesIO(png(figure)), path)
        )
        assert ours.shape == theirs.shape and np.abs(ours - theirs).mean() < 1, path.name
