"""A run's id covers every module of the user's that ran and every file that it read."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from archlab.model import fingerprint
from archlab.model.fingerprint import Fingerprint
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


@pytest.fixture(scope="module")
def plain_losses():
    """By scale, so that each is trained once for all the ways."""
    return {}


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_to_a_helper_makes_a_new_run_however_it_is_reached(way, package, text, plain_losses):
    def run(scale):
        package(scale)
        exec(WAYS[way], cell := {"__name__": "__main__"})
        row = archlab.sweep([{"activation": cell["act"]}], text, workers=1 + (scale == 3), **EXACT).iloc[0]
        return row.run_id, row.score

    first, edited, on_a_worker = run(1), run(9), run(3)
    assert run(1) == first and len({first[0], edited[0], on_a_worker[0]}) == 3
    for scale, found in ((9, edited), (3, on_a_worker)):
        if scale not in plain_losses:
            plain = archlab.train("baseline", text, activation=lambda x, by=scale: by * x.relu(), **EXACT)
            plain_losses[scale] = plain.val_loss
        assert found[1] == pytest.approx(plain_losses[scale], abs=1e-5)


@pytest.mark.parametrize("way", ["getattr", "an import inside", "an inner module"])
def test_a_file_that_was_edited_but_not_imported_again_is_refused(way, package, text):
    package(1)
    exec(WAYS[way], cell := {})
    archlab.train("baseline", text, activation=cell["act"], **EXACT)
    package(2, restart=False)
    with pytest.raises(archlab.ArchlabError, match=r"mine in impl\.py was edited after it was imported"):
        archlab.train("baseline", text, activation=cell["act"], **EXACT)


def test_a_constant_that_was_edited_but_not_imported_again_is_refused(package, text, tmp_path):
    package(1)
    exec("from acts import impl\ndef act(x): return impl.SCALE * x.relu()", cell := {})
    first, file = archlab.train("baseline", text, activation=cell["act"], **EXACT), tmp_path / "acts/impl.py"
    file.write_text(file.read_text() + "OTHER = 3  # which nothing uses\n")
    assert archlab.train("baseline", text, activation=cell["act"], **EXACT).id == first.id
    file.write_text(file.read_text().replace("SCALE = 1", "SCALE = 25"))
    with pytest.raises(archlab.ArchlabError, match=r"SCALE in impl\.py was edited after it was imported"):
        archlab.train("baseline", text, activation=cell["act"], **EXACT)
    importlib.reload(cell["impl"])
    assert archlab.train("baseline", text, activation=cell["act"], **EXACT).val_loss != first.val_loss


def test_a_lookup_in_the_notebook_itself_is_refused():
    source = "import sys\ndef act(x, kind='f'): return getattr(sys.modules[__name__], kind)(x)"
    exec(source, cell := {"__name__": "__main__"})
    with pytest.raises(archlab.ArchlabError, match="looks a name up in its own script or notebook"):
        archlab.register("mine", activation=cell["act"])


def test_a_package_that_was_installed_from_a_folder_counts_by_its_files(tmp_path, monkeypatch):
    (about := tmp_path / "site-packages/mine-0.1.dist-info").mkdir(parents=True)
    (about / "direct_url.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
    module.__file__, digests = str(about.with_name("mine.py")), set()
    for checksum in "aba":
        (about / "RECORD").write_text(f"mine.py,sha256={checksum},9\n")
        fingerprint._local_build.cache_clear()  # as a restart does
        digests.add(Fingerprint(lambda x: module.act(x)).digest)
    assert len(digests) == 2


class Marked(nn.Module):
    def __init__(self, how="plain"):
        super().__init__()
        self.how, self.gain, self.me = how, nn.Parameter(torch.ones(())), weakref.ref(self)
        self.gain.times = 5
        self.by_id = {id(self): 5}

    def forward(self, x):
        times = {"mark": getattr(self.gain, "times", 1), "id": self.by_id.get(id(self), 1)}.get(self.how, 5)
        training = (self.me() if self.how == "weak reference" else self).training
        return F.dropout(x.relu(), 0.5, training) * self.gain * times


def test_the_copy_that_is_scored_is_the_model_that_was_trained(text):
    ways = "plain", "mark", "weak reference"
    assert (
        len({archlab.train("baseline", text, activation=Marked, how=x, **EXACT).val_loss for x in ways}) == 1
    )
    with pytest.raises(archlab.ArchlabError, match="a copy of the model with Marked gives other logits"):
        archlab.train("baseline", text, activation=Marked, how="id", **EXACT)


def _opened(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("x").item()


def _in_its_folder(path):
    folder = os.path.dirname(path)
    del path
    return torch.from_file(f"{folder}/x.bin", size=1).item()


def _by_path(path):
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("mine", path))
    spec.loader.exec_module(module)
    return module.X


def _save(value, path):
    safetensors.torch.save_file({"x": torch.tensor(value)}, path)


FILES = {
    "x.json": (lambda value, path: path.write_text(json.dumps(value)), lambda path: json.load(open(path))),  # noqa: SIM115
    "x.npy": (lambda value, path: np.save(path, value), lambda path: float(np.load(path))),
    "x.pt": (torch.save, torch.load),
    "x.safetensors": (_save, lambda path: safetensors.torch.load_file(path)["x"].item()),
    "opened.safetensors": (_save, _opened),
    "x.bin": (lambda x, path: np.float32(x).tofile(path), _in_its_folder),
    "thread.npy": (
        lambda x, path: np.save(path, x),
        lambda x: float(ThreadPoolExecutor().submit(np.load, x).result()),
    ),
    "cached.npy": (lambda x, path: np.save(path, x), cache(lambda path: float(np.load(path)))),
    "x.py": (lambda value, path: path.write_text(f"X = {value}"), _by_path),
}


class Scaled(nn.Module):
    def __init__(self, read, path):
        super().__init__()
        self.scale = read(path)

    def forward(self, x):
        return self.scale * x.relu()


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_a_part_reads_counts_by_its_content(name, tmp_path, text, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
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
    source = "import os\ndef knob(name): return float(os.getenv('MY_' + name, 1))\n"
    exec(source + "def act(x): return knob('GAIN') * x.relu()", cell := {})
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


def test_repeating_a_study_from_a_notebook_trains_nothing(tmp_path, text, no_pictures):
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell({SOURCE!r}, store_history=True).raise_error()
import archlab, archlab.studies.export
archlab.studies.export.rendered = lambda *_: b""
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


def test_a_part_with_no_constructor_is_still_built_once_anything_was_compiled():
    class Bare(nn.Module):
        def forward(self, x):
            return x

    compiled_relu(torch.ones(1))
    assert archlab.build(vocab_size=5, norm=Bare)


def test_a_parametrised_weight_can_be_copied(text):
    def normed(d_model):
        return nn.utils.parametrizations.weight_norm(nn.Linear(d_model, d_model))

    assert archlab.train("baseline", text, feed_forward=normed, **EXACT).evaluate("test")["loss"] > 0
