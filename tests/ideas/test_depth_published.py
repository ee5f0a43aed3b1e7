"""The forms and the recipe of qkvflow's own test, and its losses at equal time."""

import math

import pandas as pd
import pytest
import torch

import archlab
from archlab.ideas.depth_as_time.analysis.published import at_equal_time, curves, published

SIZE = {"n_heads": 2, "n_layers": 2, "max_seq_len": 8, "batch_size": 4, "device": "cpu", "precision": "fp32"}
FORMS = published(16)


def test_a_run_read_early_is_a_shorter_run(text):
    runs = [FORMS["time-indexed"] | {"steps": steps, "seed": 0} for steps in (3, 6)]
    found = archlab.sweep(runs, str(text), workers=1, eval_every=3, eval_tokens=64, **SIZE)
    table = curves(found.assign(variant=["short", "long"]))
    short, long = (table[table.variant == name] for name in ("short", "long"))
    assert [*long.step] == [3, 6] and long.loss.iloc[0] == short.loss.item() != long.loss.iloc[1]
    assert long.seconds.iloc[1] == pytest.approx(2 * long.seconds.iloc[0])
    assert 0 < long.seconds.iloc[1] <= 2 * archlab.load_run(found.run_id[1]).train_seconds
    with pytest.raises(archlab.ArchlabError, match="every run diverged"):
        curves(found.assign(status="diverged"))


def test_the_gates_first_step_is_that_of_a_plain_linear_layer_under_adam(text):
    run = archlab.train(corpus=text, **FORMS["time-indexed"] | SIZE | {"steps": 1})
    layer = run.model.stack.own.gates.g[0]
    with torch.no_grad():
        plain = layer(torch.eye(65)) - layer.bias  # its matrix, which started at 0
    assert plain.abs().max().item() == pytest.approx(3e-4, rel=0.01)  # Adam's first step is its rate


def test_equal_time_reads_the_slower_variant_between_its_estimates():
    table = pd.DataFrame(
        {"variant": name, "seed": seed, "seconds": step * each, "loss": 9.0 - step + seed}
        for name, each, seeds in (("fast", 1.0, (0, 1)), ("slow", 1.6, (0,)), ("other", 0.1, (0, 1)))
        for seed in seeds
        for step in range(1, 5)
    )
    found = at_equal_time(table, ["slow", "fast"])
    assert [*found.fast] == [5, 6] and found.slow[0] == pytest.approx(9 - 4 / 1.6)
    assert math.isnan(found.slow[1])  # a run that diverged has no curve
