import pytest


@pytest.fixture
def no_pictures(monkeypatch):
    """For tests of an export's text. Rendering its figures is most of its time."""
    for module in ("studies.export", "display.theme"):
        monkeypatch.setattr(f"archlab.{module}.rendered", lambda *_: b"")
