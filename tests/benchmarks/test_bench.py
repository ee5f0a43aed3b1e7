"""The benchmarks measure what they say. No speed or memory figure is asserted on."""

import pytest

from archlab.bench import Scale, workloads
from archlab.bench.measuring import NANOGPT
from archlab.bench.training import _fewest_steps, _job
from archlab.bench.turns import Entrant, train_in_turns
from archlab.studies.search import TUNING_SEED
from archlab.studies.sweeps import sweeper
from helpers import TINY


def test_same_model_entrants_follow_the_same_curve(text):
    job = _job("classic", str(text), **NANOGPT | TINY | {"precision": "fp32"})
    table = train_in_turns([Entrant("plain", "yardstick", job, "plain"), Entrant("ours", "same model", job)])
    assert len(table.curve[0]) == 12 and table.curve[1] == pytest.approx(table.curve[0], abs=1e-4)
    assert table.val_loss[1] == pytest.approx(table.val_loss[0], abs=1e-4)


@pytest.mark.parametrize("start", [10, 30])
def test_the_budget_search_finds_the_edge_from_either_side(text, start):
    job = _job("baseline", str(text), **TINY | {"seed": TUNING_SEED})
    with sweeper(1, None, False) as runner:
        target = runner.table([job.but(steps=18)], ["target"]).score[0]
        assert 17 <= _fewest_steps(job, target, start, runner) <= 20


def test_generation_compares_equal_texts():
    assert workloads.generate(Scale.of("quick")).same_text.all()
