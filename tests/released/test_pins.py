"""Run ids, weight names, starting weights and first losses, as release c282824 gave them.

`pins.json` was written by that release and is never regenerated: if this fails, users' stored runs no longer
stand for what the code would train. The source digests are left out, so updating one cannot silence it.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

import archlab
from archlab.files import json_hash
from archlab.training.train import Job
from helpers import TINY
from released import user_layers

PINS = json.loads(Path(__file__).with_name("pins.json").read_text())
PINS |= json.loads(Path(__file__).with_name("later_pins.json").read_text())  # of what was added since


def measure(recipe, text):
    recipe = dict(recipe)
    corpus = {None: text, "parse": "generated"}.get(recipe.get("task"), "embedded")
    for slot in recipe.keys() & {"kernel", "mixer"}:
        recipe[slot] = getattr(user_layers, recipe[slot])
    archlab.register("pinned", **recipe)
    job = Job.read("pinned", corpus, TINY | {"precision": "fp32", "dropout": 0.1, "steps": 4})
    trainer = job.trainer()
    weights = trainer.model.state_dict()
    waves = [float(x.double().flatten() @ torch.arange(x.numel()).double().cos()) for x in weights.values()]
    rows = [trainer.step() for _ in range(4)]
    return {
        "id": json_hash([job.settings.identity(), job.corpus.hash, {"numerics": 1, "torch": "2.13.0"}])[:16],
        "names": json_hash(list(weights))[:16],
        "columns": json_hash(sorted(rows[-1]))[:16],
        "start": round(sum(waves), 5),
        "losses": [round(row["loss"], 6) for row in rows],
    }


@pytest.mark.parametrize("name", PINS)
def test_a_run_is_as_released(name, text):
    pin, found = PINS[name], measure(PINS[name]["recipe"], text)
    assert (found["names"], found["columns"]) == (pin["names"], pin["columns"])
    assert found["start"] == pytest.approx(pin["start"], abs=1e-3)
    assert found["losses"] == pytest.approx(pin["losses"], abs=2e-4)
    # A fingerprint follows bytecode, which belongs to one version of Python.
    if sys.version_info[:2] == (3, 11) or not pin["recipe"].keys() & {"kernel", "mixer"}:
        assert found["id"] == pin["id"]


def test_every_variant_is_pinned():
    assert set(archlab.variants()) <= PINS.keys()
