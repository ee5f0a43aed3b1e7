"""What counts as an edit to a user's code, and how that code reaches other processes."""

import json
import subprocess
import sys
import threading
from functools import partial
from types import ModuleType

import pytest
import torch

import archlab
from archlab.model.code import KNOWN, capture
from archlab.model.fingerprint import Fingerprint, is_installed_file
from helpers import TINY

CELL = """
import dataclasses, enum, functools, re
import numpy as np, torch
from torch import nn

SHARP, TABLE, NAMES, ARRAY, UNUSED = 1.0, torch.ones(2), {"a", "b", "c"}, np.ones(2), 1
PATTERN = re.compile("a+")

class Mode(enum.Enum):
    ON = 1

@dataclasses.dataclass
class Extra:
    gain: float = 1.0

EXTRA = Extra()

def maker(factor):
    return lambda x: x * factor

closed = maker(1)
partly = functools.partial(torch.mul, other=1)

@functools.lru_cache
def cached():
    return 1 + 0

@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def decorated():
    return 3 - 2

def inner(x, by=1):
    return x * by

def helper(x):
    return partly(closed(inner(x))) * SHARP * TABLE[0] * float(ARRAY[0]) * cached() * decorated() * EXTRA.gain

class Base(nn.Module):
    shift = 0

    @property
    def one(self):
        return (len(NAMES) - 2) * Mode.ON.value * bool(PATTERN)

class Mine(Base):
    def __init__(self, n_heads, head_dim):
        super().__init__()

    def forward(self, q, k, v, mask):
        scores = helper(q @ k.mT) * self.one + self.shift
        return scores.masked_fill(mask, -torch.inf).softmax(-1) @ v
"""
EDITS = [
    ("= 1.0, torch", "= 2.0, torch"),
    ("torch.ones(2)", "torch.zeros(2)"),
    ("np.ones(2)", "np.zeros(2)"),
    ('"c"}', '"d"}'),
    ('"a+"', '"b+"'),
    ("ON = 1", "ON = 2"),
    ("Extra()", "Extra(2.0)"),
    ("maker(1)", "maker(2)"),
    ("other=1", "other=2"),
    ("torch.mul", "torch.add"),
    ("1 + 0", "2 + 0"),
    ("enabled=False", "enabled=True"),
    ("3 - 2", "4 - 2"),
    ("by=1", "by=2"),
    ("x * by", "x + by"),
    ("shift = 0", "shift = 1"),
    ("- 2)", "- 1)"),
    ("softmax(-1)", "softmax(-2)"),
    (".softmax(", ".log_softmax("),
]


@pytest.fixture
def cell(monkeypatch):
    """Runs source as a notebook does: in one `__main__` with no file."""
    main = ModuleType("__main__")

    def run(source):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main)
            exec(source, vars(main))
        return main.Mine

    return run


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_to_anything_that_it_reaches_is_seen(cell, old, new):
    assert CELL.count(old) == 1
    assert Fingerprint(cell(CELL)).digest != Fingerprint(cell(CELL.replace(old, new))).digest


def test_a_class_made_by_exec_in_a_bare_namespace_is_the_users_too():
    spaces = [{}, {}, {}]
    for space, source in zip(spaces, (CELL, CELL, CELL.replace("x * by", "x + by")), strict=True):
        exec(source, space)
    first, same, edited = (capture(space["Mine"]) for space in spaces)
    assert first == same != edited and KNOWN[frozenset(first)].copy


def test_layout_and_unused_names_and_use_are_no_edit(cell):
    before = Fingerprint(cell(CELL)).digest
    layer = cell("\n# a note\n" + CELL.replace("np.ones(2), 1", "np.ones(2), 7").replace("\n\n", "\n\n\n"))
    archlab.register("mine", kernel=layer)
    assert archlab.audit(archlab.build("mine", vocab_size=5, d_model=8, n_layers=1, max_seq_len=4))
    assert Fingerprint(layer).digest == before


def test_a_copy_keeps_the_old_code_and_leaves_the_live_class_free(cell):
    layer = cell(CELL.replace("@functools.lru_cache", ""))  # what has a cache is always copied
    (key,) = capture(layer)
    code = KNOWN[frozenset([key])]
    assert code.load()[key] is layer
    cell("SHARP = 5.0")
    assert code.load()[key].forward.__globals__["helper"].__globals__["SHARP"] == 1.0
    cell("def helper(x): return 7")
    assert layer.forward.__globals__["helper"](0) == 7


SCRIPT = f"""
import json, sys, archlab
exec(sys.stdin.read())
archlab.register("mine", kernel=Mine)
study = archlab.compare(["mine"], sys.argv[1], 2, tune=False, audit=False, workers=1, **{TINY})
print(json.dumps([list(study.runs.run_id), len(archlab.list_runs())]))
"""


def test_a_restart_trains_nothing_and_an_edit_retrains_that_variant_only(text, cell, monkeypatch):
    archlab.register("mine", kernel=cell(CELL))
    options = TINY | {"tune": False, "audit": False}
    first = archlab.compare(["mine"], text, 2, workers=2, **options)
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    again = subprocess.run([sys.executable, "-c", SCRIPT, text], input=CELL, text=True, capture_output=True)
    assert json.loads(again.stdout) == [list(first.runs.run_id), 4], again.stderr

    cell("def inner(x): return 0 * x")  # the same workers get the new helper, with no second `register`
    edited = archlab.compare(["mine"], text, 2, workers=2, **options)
    assert list(edited.runs.run_id != first.runs.run_id) == list(first.runs.variant == "mine")
    assert list(edited.runs.score != first.runs.score) == list(first.runs.variant == "mine")

    # A study goes on with the code that it began with, here as in a worker.
    confirmed = first.confirm(workers=1).runs.set_index("variant").loc["mine"]
    archlab.register("mine", kernel=cell(CELL))
    monkeypatch.setenv("ARCHLAB_RUNS", str(text.parent / "elsewhere"))
    expected = archlab.train("mine", text, seed=confirmed.seed.iloc[0], **TINY).evaluate("test")["loss"]
    assert confirmed.score.iloc[0] == pytest.approx(expected, abs=1e-5)


def test_a_run_opens_without_its_code_and_says_what_its_model_needs(text, cell):
    archlab.register("mine", kernel=cell(CELL))
    run = archlab.train("mine", text, **TINY)
    KNOWN.clear()
    assert archlab.load_run(run.id).generate("the", 5) == run.generate("the", 5)
    KNOWN.clear()
    cell("SHARP = 3.0")
    old = archlab.load_run(run.id)
    assert (
        old.val_loss == run.val_loss and len(old.history) == 12 and "kernel=Mine" in old.summary()["changes"]
    )
    with pytest.raises(archlab.ArchlabError, match="needs the kernel Mine as it was written then"):
        old.generate("the")
    forced = archlab.load_run(run.id, layer=cell(""))
    with pytest.warns(archlab.ArchlabWarning, match="trained with other code"):
        assert len(forced.generate("the", 2)) == 5
    with pytest.raises(archlab.ArchlabError, match="as it was written then"):
        forced.evaluate("test")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("class Mine(Base):\n    def forward(self, q, k, v, mask): return v", "Mine"),
        ("class Base(nn.Module):\n    shift, one = 1, 1", "Base"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda kind: kind, partial], ids=["plain", "partial"])
def test_a_class_that_was_defined_again_but_not_registered_is_refused(edit, named, wrap, monkeypatch):
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(CELL, vars(main))
    archlab.register("mine", kernel=wrap(main.Mine))
    exec(CELL, vars(main))  # the same cell again is no edit
    assert archlab.build("mine", vocab_size=5)
    exec(edit, vars(main))
    with pytest.raises(archlab.ArchlabError, match=f"{named} was edited after 'mine' was registered"):
        archlab.build("mine", vocab_size=5)


def test_two_versions_stand_side_by_side_only_under_two_names(monkeypatch):
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)

    def written(factor, *names):
        exec(f"def act(x): return {factor} * x", vars(main))
        for name in names:
            archlab.register(name, activation=main.act)

    written(1, "first", "again")
    written(2, "second")
    assert archlab.build("first", vocab_size=5) and archlab.build("second", vocab_size=5)
    written(3, "first")
    with pytest.raises(archlab.ArchlabError, match="act was edited after 'again'"):
        archlab.build("again", vocab_size=5)


def test_what_cannot_be_copied_trains_here_and_is_named_for_workers(text, cell):
    layer = cell(CELL.replace("scores = helper", "LOCK.locked(); scores = helper"))
    layer.forward.__globals__["LOCK"] = threading.Lock()
    archlab.register("mine", kernel=layer)
    assert archlab.train("mine", text, **TINY).status == "finished"
    with pytest.raises(archlab.ArchlabError, match=r"cannot be copied \(.*lock"):
        archlab.sweep([{"variant": "mine", "seed": 1}], text, workers=2, **TINY)


FILE = """
import torch
import bits_of_mine
class Mine(torch.nn.Module):
    def __init__(self, n_heads, head_dim):
        super().__init__()
    def forward(self, q, k, v, mask):
        return bits_of_mine.scores(q, k).masked_fill(mask, -torch.inf).softmax(-1) @ v
"""


def test_files_keep_their_own_helpers_and_reach_workers_that_cannot_import_them(text, tmp_path):
    def write(folder, scale):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "mine.py").write_text(FILE, "utf-16", newline="\r\n")
        (tmp_path / folder / "bits_of_mine.py").write_text(
            f"def scores(q, k):\n    return {scale} * q @ k.mT\n"
        )
        return {"variant": f"{tmp_path / folder}/mine.py:Mine"}

    first = archlab.sweep([write("mes idées", 1), write("v2", 0)], text, workers=2, **TINY)
    assert first.score[0] != first.score[1]
    assert archlab.sweep([write("v2", 1)], text, workers=2, **TINY).run_id[0] == first.run_id[0]


def test_a_scripted_helper_counts_and_a_lookup_by_name_is_refused(cell):
    def scripted(factor):
        layer = cell(CELL)
        unit = torch.jit.CompilationUnit(f"def inner(x):\n    return x * {factor}\n")
        layer.forward.__globals__["inner"] = unit.inner
        return Fingerprint(layer).digest

    assert scripted(1) == scripted(1) != scripted(2)
    with pytest.raises(archlab.ArchlabError, match=r"inner uses globals\(\)"):
        Fingerprint(cell(CELL.replace("x * by", "globals()['closed'](x)")))


@pytest.mark.parametrize("by_pip", [True, False])
def test_a_package_is_installed_wherever_pip_put_it_and_its_neighbours_are_not(by_pip, tmp_path):
    files = {"tool/core.py": "", "mine.py": "", "tool-1.dist-info/RECORD": "tool/core.py,,\n"}
    for name, content in (files | ({"tool-1.dist-info/INSTALLER": "pip\n"} if by_pip else {})).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert is_installed_file(str(tmp_path / "tool/core.py")) == by_pip
    assert not is_installed_file(str(tmp_path / "mine.py"))
    assert not is_installed_file(str(tmp_path / "tool/added.py"))
