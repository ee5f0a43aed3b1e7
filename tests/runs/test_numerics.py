"""A tripwire, not an oracle: stored runs are reused only while the same settings give the same losses."""

import pytest

import archlab
from archlab import plugins
from archlab.runs import numerics
from helpers import TINY

# For each NUMERICS: the losses of steps 1, 5 and 9, the validation loss, and the run's id.
RECORDED = {
    1: {
        "classic": ([3.09372, 3.0435, 3.00481, 2.99134], "2a96a485fe8257c4"),
        "baseline": ([3.1028, 2.83679, 2.46334, 2.3511], "bdbb2467726d2f50"),
    }
}


@pytest.mark.parametrize("variant", RECORDED[numerics.NUMERICS])
def test_training_gives_the_recorded_losses_under_the_recorded_id(text, variant, monkeypatch):
    monkeypatch.setattr(numerics, "RUNNING", numerics.RELEASED)
    run = archlab.train(variant, text, precision="fp32", dropout=0.1, **TINY)
    losses, run_id = RECORDED[numerics.NUMERICS][variant]
    assert [*run.history.loss[::4], run.val_loss] == pytest.approx(losses, abs=1e-3)
    assert run.id == run_id


def test_the_released_digest_is_this_codes():
    advice = f"the training code was edited: set RELEASED = {numerics.RUNNING!r} in runs/numerics.py"
    assert numerics.RELEASED == numerics.RUNNING, advice
    assert not plugins.edited_ideas(), (
        f"an idea was edited: put {plugins.edited_ideas()} in ideas/__init__.py"
    )
