"""The panel, without a browser. Its study runs in a real process of its own."""

import threading

import psutil
import pytest
import torch.nn.functional as F
from bs4 import BeautifulSoup
from torch import nn

import archlab
from archlab.data import catalogue
from archlab.variant.registry import REGISTERED
from archlab.workbook.background import Background
from archlab.workbook.panel import Panel
from helpers import TINY, wait_until

QUICK = TINY | {"tune": False, "audit": False, "workers": 1, "n_layers": 1}


class Wrapping(nn.Module):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k.roll(1, -2), v, attn_mask=~mask)


@pytest.fixture(autouse=True)
def no_study_is_left_running(own_folders):
    background = Background()
    yield
    if background.busy:
        psutil.Process(int(background.read("process"))).kill()


def words(box):
    return BeautifulSoup(box.value, "html.parser").text


def until(panel, status):
    wait_until(lambda: panel.refresh() or status in words(panel.status))


def test_it_runs_the_call_that_it_shows_and_confirms_only_code_that_is_unchanged(text, tmp_path, no_pictures):
    archlab.register("mine", activation=lambda x: x.sin())
    panel, first = archlab.panel("mine", text, seeds=2, **QUICK), REGISTERED["mine"]
    assert "Expect about" in words(panel.expected) and panel.export.disabled and panel.confirm.disabled
    panel.run.click()
    process = Background().read("process")
    panel.run.click()
    assert Background().read("process") == process
    until(panel, "Finished.")
    exec(words(panel.call), names := {"archlab": archlab})
    assert names["study"].id == panel.study.id and "mine" in words(panel.result) and panel.curves.value

    archlab.register("mine", activation=lambda x: x.cos())
    panel.confirm.click()
    assert "mine has been edited" in words(panel.answer) and Background().read("process") == process
    REGISTERED.clear()
    panel.confirm.click()
    assert "run the cell that registers mine" in words(panel.answer)
    REGISTERED["mine"] = first
    panel.confirm.click()
    until(panel, "Finished.")
    assert panel.study.split == "test" and panel.confirm.disabled

    answers = []
    panel.answer.observe(lambda _: answers.append(words(panel.answer)), "value")
    panel.folder.value = str(tmp_path / "paper")
    panel.export.click()
    assert answers[0] == "Export: working…" and answers[-1].startswith("Wrote")
    assert "x.sin()" in (tmp_path / "paper/repeat.py").read_text()


def test_any_panel_shows_the_study_under_way_and_a_later_one_leaves_nothing_of_it(text):
    began = archlab.panel("classic", text, seeds=2, **QUICK | {"steps": 10**6})
    began.run.click()
    archlab.register("leaky", kernel=Wrapping)
    panel = archlab.panel("leaky", text, seeds=2, **QUICK | {"audit": True})
    until(panel, "Training.")
    assert "Under way" in words(panel.heading) and "steps=1000000" in words(panel.heading)
    assert panel.variants.value == ("classic",) and panel.run.disabled
    wait_until(lambda: panel.refresh() or panel.curves.value)
    panel.stop.click()
    until(began, "Stopped. Press Run")
    assert archlab.list_studies().status.tolist() == ["unfinished"]

    panel.variants.value, panel.numbers["steps"].value = ["leaky"], "5"
    panel.run.click()
    until(panel, "Not finished")
    assert "k.roll(1, -2)" in words(panel.status) and 'alt="The leak"' in panel.result.value
    assert panel.study is None and not panel.curves.value


def test_it_shows_warnings_and_a_second_stop_ends_a_study_that_hangs(text, monkeypatch):
    panel = archlab.panel("classic", text, "screen", d_model=8, n_layers=1, steps=10**6, audit=False, runs=7)
    assert panel.numbers["runs"].value == "7" and "up to 7 runs" in words(panel.expected)
    panel.run.click()
    held = len(archlab.load_corpus(text, "bpe", vocab_size=2048).train)
    wait_until(lambda: panel.refresh() or f"enough for {held // (16 * 64)} steps" in words(panel.warnings))
    psutil.Process(int(Background().read("process"))).suspend()
    monkeypatch.setattr("archlab.workbook.background._SECOND_CLICK_SECONDS", -1)
    panel.stop.click()
    assert "press Stop again" in words(panel.status)
    panel.stop.click()
    until(panel, "Its process was ended")
    assert not panel.run.disabled


@pytest.mark.parametrize(
    ("control", "value", "why"),
    [
        ("corpus", "no-such-file.txt", "no-such-file.txt"),
        ("corpus", "short.txt", "short.txt"),
        ("steps", "<i>", "steps should be a whole number or blank, not '<i>'"),
        ("d_model", "7", "d_model"),
        ("variants", [], "choose a variant"),
    ],
)
def test_it_promises_no_time_for_what_it_would_refuse(control, value, why, text, monkeypatch):
    monkeypatch.chdir(text.parent)
    text.with_name("short.txt").write_text("ab")
    panel = archlab.panel("classic", text, seeds=2, **QUICK)
    (panel.numbers.get(control) or getattr(panel, control)).value = value
    assert words(panel.expected).startswith("This cannot run") and why in words(panel.expected)
    assert panel.run.disabled


def test_a_part_that_the_panel_gives_to_all_is_shown_by_name_and_confirmed_only_unchanged(text):
    def capped(x):
        return x.tanh()

    first = archlab.panel("classic", text, seeds=2, logits=capped, **QUICK)
    assert "logits=capped" in words(first.call)
    first.run.click()
    until(first, "Finished.")
    edited = archlab.panel("classic", text, seeds=2, logits=lambda x: x.sin(), **QUICK)
    edited.confirm.click()
    assert "has been edited" in words(edited.answer) and edited.study.split == "valid"

    text.write_text("ab")
    first.run.click()
    assert "Run was refused" in words(first.answer) and first.study is None
    first.corpus.value = "embedded"
    assert first.study.id == edited.study.id and not first.answer.value and not first.export.disabled


def test_what_it_promises_follows_an_edit(text, monkeypatch):
    archlab.register("mine", activation=lambda x: x.sin())
    archlab.compare(["baseline", "mine"], "embedded", seeds=2, **QUICK)
    monkeypatch.setattr(Panel, "_newest", panel := archlab.panel("mine", "embedded", seeds=2, **QUICK))
    assert "stored already" in words(panel.expected)
    monkeypatch.setitem(catalogue.CATALOGUE, "far", [catalogue.File("far.txt", catalogue.Download("", ""))])
    panel.corpus.value = "far"  # for which the embedded text stands in
    assert "2 of baseline, 2 of mine" in words(panel.expected)
    panel.corpus.value = "embedded"

    archlab.register("mine", activation=lambda x: x.cos())
    panel._after_a_cell()
    assert "(2 of mine)" in words(panel.expected)
    lock = threading.Lock()
    archlab.register("mine", activation=lambda x: x.cos() + lock.locked())
    panel._after_a_cell()
    assert "cannot be copied" in words(panel.expected) and panel.run.disabled


def test_it_starts_at_the_standard_protocol_and_lists_a_new_variant_first(text):
    size = {name: x for name, x in QUICK.items() if name != "protocol"}
    panel = archlab.panel("classic", text, tokenizer="char", **size)
    assert panel.protocol.value == "standard" and "up to 8 runs" in panel.expected.value
    panel.protocol.value = ""
    assert "protocol=None" in panel.call.value and "up to" not in panel.expected.value
    archlab.register("leaky", kernel=Wrapping)
    panel._after_a_cell()
    assert panel.variants.options[0] == "leaky" and panel.variants.value == ("classic",)
