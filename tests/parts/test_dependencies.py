"""A run's id covers every module of the user's that ran and every file that it read."""

import importlib
import json
import runpy
import subprocess
import sys
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import archlab
from archlab.models.parts.fingerprint import Fingerprint
from helpers import TINY

EXACT = TINY | {"precision": "fp32", "steps": 6, "n_layers": 1}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes the user's package `acts`, as a new Python would then find it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "acts").mkdir()

    def forget():
        for name in ("acts", "acts.impl"):
            sys.modules.pop(name, None)

    def write(scale, restart=True):
        (tmp_path / "acts/__init__.py").write_text("from .impl import mine\nTABLE = {'mine': mine}\n")
        (tmp_path / "acts/impl.py").write_text(
            f"SCALE = {scale}\ndef mine(x):\n    return {scale} * x.relu()\n"
        )
        importlib.invalidate_caches()
        if restart:
            forget()

    yield write
    forget()


WAYS = {
    "getattr": "import acts\ndef act(x, kind='mine'): return getattr(acts, kind)(x)",
    "a table": "import acts\ndef act(x): return acts.TABLE['mine'](x)",
    "vars": "import acts\ndef act(x): return vars(acts)['mi' + 'ne'](x)",
    "an inner module": "import acts\ndef act(x, m='im'): return getattr(acts, m + 'pl').SCALE * x.relu()",
    "an import inside": "def act(x):\n    from acts.impl import mine\n    return mine(x)",
    "a constant imported inside": "def act(x):\n    from acts import impl\n    return impl.SCALE * x.relu()",
    "importlib": "import importlib as i\ndef act(x, m='impl'): return i.import_module(f'acts.{m}').mine(x)",
    "a constant by importlib": (
        "from importlib import import_module as get\n"
        "def act(x, m='impl'): return get('acts.' + m).SCALE * x.relu()"
    ),
    "sys.modules": "import sys, acts\ndef act(x): return sys.modules['acts.impl'].SCALE * x.relu()",
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_to_a_helper_makes_a_new_run_however_it_is_reached(way, package, text):
    def run(scale):
        package(scale)
        exec(WAYS[way], cell := {"__name__": "__main__"})
        row = archlab.sweep([{"activation": cell["act"]}], text, workers=1 + (scale == 3), **EXACT).iloc[0]
        return row.run_id, row.score

    first, edited, on_a_worker = run(1), run(9), run(3)
    assert run(1) == first and len({first[0], edited[0], on_a_worker[0]}) == 3
    for scale, found in ((9, edited), (3, on_a_worker)):
        plain = archlab.train("baseline", text, activation=lambda x, by=scale: by * x.relu(), **EXACT)
        assert found[1] == pytest.approx(plain.val_loss, abs=1e-5)


@pytest.mark.parametrize("way", ["getattr", "an import inside"])
def test_a_file_that_was_edited_but_not_imported_again_is_refused(way, package, text):
    package(1)
    exec(WAYS[way], cell := {})
    archlab.train("baseline", text, activation=cell["act"], **EXACT)
    package(2, restart=False)
    with pytest.raises(archlab.ArchlabError, match=r"mine in impl\.py was edited after it was imported"):
        archlab.train("baseline", text, activation=cell["act"], **EXACT)


def _opened(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("x").item()


def _save(value, path):
    safetensors.torch.save_file({"x": torch.tensor(value)}, path)


FILES = {
    "x.json": (lambda value, path: path.write_text(json.dumps(value)), lambda path: json.load(open(path))),  # noqa: SIM115
    "x.npy": (lambda value, path: np.save(path, value), lambda path: float(np.load(path))),
    "x.pt": (torch.save, torch.load),
    "x.safetensors": (_save, lambda path: safetensors.torch.load_file(path)["x"].item()),
    "opened.safetensors": (_save, _opened),
}


class Scaled(nn.Module):
    def __init__(self, read, path):
        super().__init__()
        self.scale = read(path)

    def forward(self, x):
        return self.scale * x.relu()


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_a_part_reads_counts_by_its_content(name, tmp_path, text):
    write, read = FILES[name]
    part, runs = partial(Scaled, read, str(tmp_path / name)), []
    for value in (1.0, 9.0, 1.0):
        write(value, tmp_path / name)
        runs.append(archlab.train("baseline", text, activation=part, **EXACT))
    assert runs[0].id == runs[2].id != runs[1].id and runs[0].val_loss != runs[1].val_loss
    assert runs[0].evaluate("test")["loss"] > 0
    with pytest.raises(archlab.ArchlabError, match=f"used the file .*{name}, which has changed"):
        runs[1].evaluate("test")


def test_a_file_that_is_read_as_a_part_is_imported_counts(tmp_path, text):
    source = "import pathlib\nK = float(pathlib.Path(__file__).with_name('k').read_text())\n"
    (tmp_path / "m.py").write_text(source + "def act(x): return K * x.relu()\n")
    losses = set()
    for value in "19":
        (tmp_path / "k").write_text(value)
        losses.add(archlab.train(f"activation={tmp_path}/m.py:act", text, **EXACT).val_loss)
    assert len(losses) == 2


def test_what_a_part_writes_and_what_a_callback_reads_do_not_count(tmp_path, text):
    log, cache = tmp_path / "log.txt", tmp_path / "cache.pt"

    def noting(model, step):
        with open(log, "a") as file:
            file.write(f"{step}\n")
        torch.save(model.embedding.weight, tmp_path / "dump.pt")

    def cached(path):
        if not cache.exists():
            cache.write_text("2")
        return float(cache.read_text())

    how = {
        "monitor": noting,
        "activation": partial(Scaled, cached, ""),
        "callbacks": [lambda *_: log.read_text()],
    }
    assert len({archlab.train("baseline", text, **how, **EXACT).id for _ in range(2)}) == 1


def test_something_that_is_first_used_late_is_refused_each_time(tmp_path, package, text):
    (path := tmp_path / "late.txt").write_text("2")
    package(1)

    def reads(model, step):
        if step == 3:
            model.embedding.weight.data *= float(path.read_text())

    def imports(model, step, name="impl"):
        if step > 3:
            importlib.import_module(f"acts.{name}").mine(model.embedding.weight)

    for hook in (reads, reads, imports):
        with pytest.raises(
            archlab.ArchlabError, match=r"first uses .*(late\.txt|acts.*) partway through training"
        ):
            archlab.train("baseline", text, before_step=hook, **EXACT)


def test_a_variable_of_the_environment_counts_and_reaches_a_worker(text, monkeypatch):
    exec("import os\ndef act(x): return float(os.environ.get('MY_GAIN', 1)) * x.relu()", cell := {})
    first = archlab.sweep([{"activation": cell["act"]}], text, workers=2, **EXACT)
    monkeypatch.setenv("MY_GAIN", "9")
    second = archlab.sweep([{"activation": cell["act"]}], text, workers=2, **EXACT)
    assert first.run_id[0] != second.run_id[0] and first.score[0] != second.score[0]


def test_a_module_and_its_functions_share_their_globals_in_a_copy(text):
    board = ModuleType("board")
    exec("last = 0\ndef note(x):\n    global last\n    last = x", vars(board))

    def through_the_board(x):
        board.note(x.relu())
        return board.last

    plain, found = (
        archlab.train("baseline", text, activation=x, **EXACT)
        for x in (lambda x: x.relu(), through_the_board)
    )
    assert found.val_loss == plain.val_loss


SOURCE = '''
import torch.nn.functional as F
from torch import nn

GAIN = 2.0

class Mine(nn.Module):
    """A feed-forward."""

    def __init__(self, d_model, d_ff):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(d_model, d_model) for _ in range(2)])

    def forward(self, x):
        """Gated,
        and scaled."""
        try:
            gate, value = [GAIN * F.silu(layer(x)) for layer in self.layers]
        except ValueError:
            return x
        return gate * value if x.ndim == 3 else F.relu(x)
'''


def test_the_same_code_has_one_fingerprint_in_a_file_in_cells_and_in_a_function():
    imports, _, rest = SOURCE.partition("GAIN = 2.0")
    exec(SOURCE, file := {})
    exec(imports + "GAIN = 2.0", cells := {})
    exec(rest.replace("Gated,", "Other words"), cells)
    exec("def make():" + SOURCE.replace("\n", "\n    ") + "return Mine", enclosed := {})
    assert len({Fingerprint(x).digest for x in (file["Mine"], cells["Mine"], enclosed["make"]())}) == 1


def test_repeating_a_study_from_a_notebook_trains_nothing(tmp_path, text):
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell({SOURCE!r}, store_history=True).raise_error()
import archlab
archlab.register("mine", feed_forward=shell.user_ns["Mine"])
archlab.compare(["mine"], {str(text)!r}, 2, tune=False, audit=False, workers=1, **{EXACT}).export("paper")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    study = runpy.run_path(str(tmp_path / "paper/repeat.py"))["study"]
    assert len(archlab.list_runs()) == 4 and len(study.tried().table) == 1


class Compiled(nn.Module):
    def __init__(self, d_model, d_ff, how="plain"):
        super().__init__()
        self.up, self.down = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)
        wrap = {"plain": lambda f: f, "lambda": lambda f: lambda x: f(x)}
        self.run = wrap.get(how, partial(torch.compile, backend="aot_eager"))(self.both)

    def both(self, x):
        return self.down(self.up(x).relu())

    def forward(self, x):
        return self.run(x)


@torch.compile(backend="aot_eager")
def compiled_relu(x):
    return x.relu()


def test_compiled_parts_and_closures_over_self_give_the_plain_value(text):
    specs = {how: {"feed_forward": Compiled, "how": how} for how in ("plain", "lambda", "compiled")}
    specs |= {"relu": {"activation": lambda x: x.relu()}, "decorated": {"activation": compiled_relu}}
    means = archlab.compare(specs, text, 2, tune=False, workers=2, **EXACT).table.set_index("variant")["mean"]
    assert [means["lambda"], means["compiled"], means["decorated"]] == pytest.approx(
        [means["plain"], means["plain"], means["relu"]], abs=1e-4
    )


def test_a_parametrised_weight_can_be_copied(text):
    def normed(d_model):
        return nn.utils.parametrizations.weight_norm(nn.Linear(d_model, d_model))

    assert archlab.train("baseline", text, feed_forward=normed, **EXACT).evaluate("test")["loss"] > 0
