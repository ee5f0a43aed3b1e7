import gc
import os
import signal

import pytest
from hypothesis import settings

from archlab.variant.registry import REGISTERED
from helpers import prose

pytest_plugins = ["notebook_cells"]

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# No test reaches a hub or a tracking service.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

# A background job starts with SIGINT ignored, and the tests of interrupts would then train for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for another process."""
    return os.cpu_count() + 1


@pytest.fixture(autouse=True, scope="module")
def older_objects_left_alone():
    """They are mostly the libraries, which the garbage collector need not walk through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def audits_folder(tmp_path_factory, worker_id):
    """Where the tests keep the audits that passed, so that a common control is audited once."""
    base = tmp_path_factory.getbasetemp()
    (folder := (base if worker_id == "master" else base.parent) / ".audits").mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def own_folders(tmp_path, audits_folder, monkeypatch):
    """No test sees the user's corpora or runs, and none can download from the real catalogue."""
    monkeypatch.setenv("ARCHLAB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("ARCHLAB_LOG_SECONDS", "1e9")  # or a slow machine would add lines to stderr
    monkeypatch.setattr("archlab.data.catalogue.CATALOGUE", {})
    monkeypatch.setattr("archlab.data.catalogue.TREEBANKS", {})
    monkeypatch.setattr("archlab.studies.audits.runs_dir", lambda: audits_folder.parent)
    monkeypatch.setattr("archlab.studies.workers._IDLE_SECONDS", 3600)  # a new one takes seconds to start
    yield
    REGISTERED.clear()


@pytest.fixture
def shared_store(own_folders, tmp_path_factory, monkeypatch):
    """For tests that do not look at what else is stored, so that they train a common run once."""
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path_factory.getbasetemp() / "shared-runs"))


@pytest.fixture
def shared_audits(tmp_path, audits_folder):
    """For tests whose other processes should find those audits too."""
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / ".audits").symlink_to(audits_folder, target_is_directory=True)


@pytest.fixture
def no_pictures(monkeypatch):
    """For tests of an export's text. Rendering its figures is most of its time."""
    for module in ("studies.export", "display.theme"):
        monkeypatch.setattr(f"archlab.{module}.rendered", lambda *_: b"")


@pytest.fixture
def only_svg(monkeypatch):
    """For tests of the words in a figure, which they read from its SVG."""
    from archlab.display.theme import rendered

    for module in ("studies.export", "display.theme"):
        monkeypatch.setattr(
            f"archlab.{module}.rendered",
            lambda x, kind, dpi: rendered(x, kind, dpi) if kind == "svg" else b"",
        )


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text(prose(), "utf-8", newline="\n")
    return path
