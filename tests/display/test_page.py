"""What a notebook's page shows, and how it reads the notebook's parameters."""

import pandas as pd
import pytest

import archlab
from archlab.display import charts
from archlab.workbook import page as page_module
from archlab.workbook.page import Page, caption, listed
from archlab.workbook.run_tables import against_first, by_seed, sweep_seeds
from helpers import TINY


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """Each output: the text of a piece of HTML, or the bytes of a picture."""
    outputs = []

    def display(output, raw=False):
        outputs.append(output["image/png"] if raw else output.data)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page_module, "display", display)
    return outputs


def test_the_readers_picture_comes_first_and_each_is_titled_with_its_scale(shown):
    for profile, scale, score in [("reference", "5 seeds", 0.0), ("quick", "<2> seeds", 1.0)]:
        table = pd.DataFrame({"variant": ["a", "b"], "score": [score, 2.0]})
        Page("toy", profile).result("scores", charts.points, table, scale, x=["score"], by="variant")
    _, committed, own_title, own, other_title, other = shown
    assert "quick" in own_title and "&lt;2&gt; seeds" in own_title
    assert "committed" in other_title and "5 seeds" in other_title
    assert other == committed != own
    assert Page("toy").both("scores", table)["the reference run"].score[0] == 0
    assert list(Page("toy", "reference").both("scores", table)) == ["this run"]


def test_parameters_that_are_set_replace_a_profiles():
    page = Page("toy")
    assert page.overrides(corpus=[2024], tokenizer=None, steps=3) == {"corpus": "2024", "steps": 3}
    assert page.overrides(tokenizer="char") == {"tokenizer": "char", "vocab_size": None}
    assert listed(["a", "b", "a"]) == ["a", "b"] and listed(None) == []
    with pytest.raises(archlab.ArchlabError, match="toy studies one corpus, and was given 2"):
        page.overrides(corpus=["a", "b"])


def test_labelled_runs_keep_their_labels_and_their_caption_has_their_size(text):
    variants = {"plain": {}, "fast": {"lr": 0.02}}
    runs = sweep_seeds(variants, [3, 4], corpus=text, workers=1, audit=False, **TINY | {"steps": 2})
    assert by_seed(runs, "lr").fast.to_dict() == {3: 0.02, 4: 0.02}
    assert list(against_first(runs).variant) == ["plain", "fast"]
    assert caption(runs, "{steps} steps") == "2 steps, 2 seeds, validation"
