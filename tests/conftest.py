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
def text(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text(prose(), "utf-8", newline="\n")
    return path
