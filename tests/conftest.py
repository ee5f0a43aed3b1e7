import gc
import os
import signal

import pytest
from hypothesis import settings

from archlab.variant.registry import REGISTERED
from helpers import prose

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# No test reaches a hub or a tracking service.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

# A background job starts with SIGINT ignored, and the tests of interrupts would then train for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Every library is imported by now, and the garbage collector need not walk through them again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test sees the user's corpora or runs, and none can download from the real catalogue."""
    monkeypatch.setenv("ARCHLAB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("ARCHLAB_LOG_SECONDS", "1e9")  # or a slow machine would add lines to stderr
    monkeypatch.setattr("archlab.data.catalogue.CATALOGUE", {})
    monkeypatch.setattr("archlab.data.catalogue.TREEBANKS", {})
    yield
    REGISTERED.clear()


@pytest.fixture
def shared_store(own_folders, tmp_path_factory, monkeypatch):
    """For tests that do not look at what else is stored, so that they train a common run once."""
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path_factory.getbasetemp() / "shared-runs"))


@pytest.fixture
def shared_audits(tmp_path, tmp_path_factory):
    """For tests that need a store of their own, so that they audit a common control once."""
    (kept := tmp_path_factory.getbasetemp() / "audits").mkdir(exist_ok=True)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / ".audits").symlink_to(kept, target_is_directory=True)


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
