import pandas as pd
import pytest
from bs4 import BeautifulSoup

import archlab
from archlab.display import plots
from archlab.display.theme import png
from archlab.workbook import widgets
from archlab.workbook.inside import look_inside
from archlab.workbook.page import Page
from helpers import TINY, wait_until


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    pictures = []
    monkeypatch.setattr(widgets, "display", lambda thing, **_: pictures.append(thing))
    return pictures


def curve(slope, name="a"):
    if slope < 0:
        raise ValueError("<b>downhill</b>")
    return plots.curves(pd.DataFrame({"variant": name, "step": [1, 2], "loss": [1, slope]}))


def test_an_explorer_redraws_and_shows_errors_as_text(shown):
    explorer = widgets.Explorer(curve, slope=([-1, 2, 3], 2))
    explorer.controls["slope"].value = 3
    assert (shown[0]["image/png"], bytes(explorer.picture.value)) == (png(curve(2)), png(curve(3)))
    explorer.controls["slope"].value = -1
    assert "&lt;b&gt;downhill" in explorer.message.value
    with pytest.raises(ValueError, match="downhill"):
        widgets.Explorer(curve, slope=[-1])


def test_no_later_cell_changes_a_picture_and_an_idle_control_says_so():
    notebook = {"__name__": "__main__", "curve": curve, "Explorer": widgets.Explorer}
    cell = "name = 'a'\ndef named(slope): return curve(slope, name)\n"
    exec(f"{cell}explorer = Explorer(lambda slope, idle: named(slope), slope=[2, 3], idle=True)", notebook)
    exec("name = 'b'", notebook)
    explorer = notebook["explorer"]
    explorer.controls["slope"].value = 3
    assert bytes(explorer.picture.value) == png(curve(3, "a")) and not explorer.message.value
    explorer.controls["idle"].value = False
    assert "change of idle leaves the picture" in explorer.message.value


def test_the_train_button_stops_and_the_prompt_box_finds_its_run(tmp_path):
    (tmp_path / "tags.txt").write_text("<b>bold</b> & more\n" * 99)
    box = widgets.PromptBox(prompt="<b>")
    box.generate.click()
    assert "no run is stored yet" in box.output.value
    button = widgets.TrainButton(lambda: TINY | {"corpus": tmp_path / "tags.txt", "steps": 10**7})
    button.start.click()
    wait_until(lambda: button.bar.value >= 5)
    button.stop.click()
    button.thread.join()
    assert "Stopped" in button.message.value and not button.start.disabled
    box.refresh.click()
    box.generate.click()
    expected = archlab.load_run(box.runs.value).generate("<b>", 200, temperature=0.8)
    assert BeautifulSoup(box.output.value, "html.parser").text == expected and "<b>" not in box.output.value


def test_users_text_stays_text_in_figures_and_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = r"_$\frac{$"
    assert name in curve(2, name).legends[0].texts[0].get_text()
    table = pd.DataFrame({"variant": [name, "=1+1"], "step": 1, "loss": -0.5, "corpus": name})
    saved = Page("toy").save("curves", plots.curves, table, name)
    assert saved.read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(saved.with_suffix(".csv"))[["variant", "loss"]].values.tolist() == [
        [name, -0.5],
        ["'=1+1", -0.5],
    ]


def test_each_kind_of_view_inside_a_model_is_drawn(text):
    explorer = look_inside(archlab.Inside(archlab.train("baseline", text, **TINY | {"steps": 2}), "the cat"))
    menu = explorer.controls["view"]
    assert menu.options[1:3] == ("attention in layer 1", "size of activations and gradients")
    for view in (*menu.options[1:3], menu.options[-1]):
        menu.value = view
        assert not explorer.message.value
