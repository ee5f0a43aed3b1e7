import pytest


@pytest.fixture
def shared_store(own_folders, tmp_path_factory, monkeypatch):
    """For tests that do not look at what else is stored, so that they train a common run once."""
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path_factory.getbasetemp() / "shared-runs"))


@pytest.fixture
def no_pictures(monkeypatch):
    """For tests of an export's text. Rendering its figures is most of its time."""
    for module in ("studies.export", "display.theme"):
        monkeypatch.setattr(f"archlab.{module}.rendered", lambda *_: b"")
