"""What earlier releases stored of a user's part opens once that part is registered, and with no other.

The folders and files that these tests read are never regenerated.
"""

import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import archlab
from archlab.model.code import KNOWN

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a fingerprint is of one Python")
STORED = Path(__file__).parents[1] / "studies/format_1/own-store"
HELPER = "SCALE = 1.5\ndef squash(x):\n    return SCALE * x.tanh()\n"
CELL = """
import torch.nn.functional as F
import archlab

class Mine(archlab.FeedForward):
    def forward(self, x):
        import math
        return self.out(helper.squash(F.relu(self.up(x)))) * math.pi

def echo(batch_size, seq_len, generator, vocab_size=5):
    ids = torch.randint(vocab_size, (batch_size, seq_len), generator=generator)
    return ids, ids.roll(1, 1)
"""


def register(cell=CELL, helper=HELPER):
    exec(helper, vars(module := ModuleType("helper")))
    exec(cell, names := {"__name__": "__main__", "helper": module, "torch": torch})
    archlab.register("mine", feed_forward=names["Mine"], task=names["echo"])
    return names


@pytest.fixture
def stored(tmp_path):
    """A store with one study, and what its writer read from it."""
    KNOWN.clear()
    shutil.copytree(STORED, tmp_path / "runs")
    return json.loads((STORED / "expected.json").read_text())


def test_a_run_gives_its_logits_and_a_new_score(stored, recwarn):
    register()
    run = archlab.load_run(stored["run"])
    assert run.model(torch.arange(5)[None])[0, -1].tolist() == pytest.approx(stored["logits"], abs=1e-5)
    assert run.evaluate("test")["loss"] == pytest.approx(stored["test loss"], abs=1e-5)
    on_disk = json.loads((run.path / "run.json").read_text())  # the release that wrote it can still read it
    assert "test" in on_disk["scores"] and on_disk["settings"]["parts"]["task"]["kind"] == "task"
    assert not [x for x in recwarn if x.category is archlab.ArchlabWarning]


@pytest.mark.parametrize(
    "edit", [{"cell": CELL.replace("relu", "gelu")}, {"helper": HELPER.replace("tanh", "sin")}]
)
def test_other_code_under_the_same_name_is_not_taken_for_it(edit, stored):
    register(**edit)
    with pytest.raises(archlab.ArchlabError, match="needs the feed_forward Mine as it was written then"):
        archlab.load_run(stored["run"]).generate("1 2")


def test_a_study_has_its_table_and_can_be_scored_again_and_confirmed(stored):
    study = archlab.load_study(stored["study"], workers=1, progress=False)
    assert study.table["mean"].tolist() == stored["means"]
    assert study.caveats[0].endswith("audited only before it was trained; compare it again.")
    register()
    assert study.at_length(4).runs.run_id.equals(study.runs.run_id) and len(archlab.list_runs()) == 4
    assert not study.confirm().caveats
