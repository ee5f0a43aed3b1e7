"""A stored run is reused only by the code that trained it."""

import pytest

import archlab
from archlab.runs import numerics
from helpers import TINY


@pytest.mark.parametrize(
    ("edited", "renamed"), [("core", {"baseline", "geometric", "own"}), ("curvature", {"geometric", "own"})]
)
def test_an_edit_to_archlab_renames_the_runs_that_it_can_reach(edited, renamed, text, monkeypatch):
    def ids():
        own = {"activation": lambda x: x.tanh()}
        asked = {"baseline": ("baseline", {}), "geometric": ("geometric", {}), "own": ("baseline", own)}
        short = TINY | {"steps": 1}
        return {name: archlab.train(base, text, **short, **more).id for name, (base, more) in asked.items()}

    before = ids()
    if edited == "core":
        monkeypatch.setattr(numerics, "CORE", "other")
    else:
        monkeypatch.setitem(numerics.IDEAS, edited, "other")
    assert {name for name, found in ids().items() if found != before[name]} == renamed
