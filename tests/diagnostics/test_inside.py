"""Looking inside a run, and taking its model out."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import archlab
from helpers import TINY


class Written(nn.Module):
    def forward(self, q, k, v, mask):
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask, -torch.inf).softmax(-1) @ v


class Previous(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.gate, self.out = nn.Sigmoid(), nn.Linear(d_model, d_model)

    def forward(self, x):
        earlier = F.pad(x, (0, 0, 1, 0))[:, :-1]
        return self.out(earlier * self.gate(earlier))


class Whole(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def test_a_users_kernel_has_the_maps_of_the_softmax_that_it_writes_out(text):
    run = archlab.train("baseline", text, kernel=Written, **TINY)
    inside = archlab.Inside(run, "the cat")
    attention, ids = run.model.stack.blocks[1].attention, torch.as_tensor(run.tokenizer.encode("the cat"))
    q, k, _ = attention.heads(inside.activations["stack.blocks.1.attention_norm"])
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(7, 7).triu(1).bool(), -torch.inf)
    maps = torch.tensor(inside.attention().query("layer == 1").weight.to_numpy()).float()
    torch.testing.assert_close(maps, scores.softmax(-1).flatten())
    assert inside.tokens == [*"the cat"]
    torch.testing.assert_close(inside.activations["head"], run.model(ids.long()[None]))


def test_a_mixer_and_a_whole_model_can_be_looked_into(text):
    seen = (
        archlab.Inside(archlab.train("baseline", text, mixer=Previous, **TINY))
        .attention()
        .query("weight > 0")
    )
    assert set(seen["head"]) == {-1} and set(seen["query"] - seen.key) == {1} and set(seen.layer) == {0, 1}
    inside = archlab.Inside(archlab.train("baseline", text, model=Whole, **TINY))
    last = inside.activations["model.own.layers.2"]
    assert inside.sizes().activation_rms.tolist()[2:] == pytest.approx([last.square().mean().sqrt().item()])
    with pytest.raises(archlab.ArchlabError, match="no module of this model"):
        inside.attention()


def test_sizes_count_a_shared_block_at_each_depth(text):
    inside = archlab.Inside(run := archlab.train("tied", text, **TINY), "a dog")
    ids, top = torch.as_tensor(run.tokenizer.encode("a dog")).long(), inside.activations["stack.own.block#2"]
    loss = F.cross_entropy(run.model.head(run.model.norm(top.requires_grad_()))[0, :-1], ids[1:])
    sizes = inside.sizes()
    assert sizes.layer.tolist() == [0, 1]
    assert sizes.gradient_rms[1] == pytest.approx(
        torch.autograd.grad(loss, top)[0].square().mean().sqrt().item()
    )


def test_knocking_out_a_head_is_zeroing_its_columns_and_differences_add_up(text):
    variants = {"baseline": {}, "previous": {"mixer": Previous}}
    study = archlab.compare(variants, text, 3, tune=False, audit=False, workers=1, **TINY)
    changes = []
    for run in study.runs_of("baseline"):
        run.model.stack.blocks[1].attention.out.weight.data[:, :8] = 0
        changes.append(run.evaluate()["loss"] - run.val_loss)
    table = study.knock_out("baseline").set_index("piece")
    assert len(table) == 4
    found = table.loc["block 1, head 0", ["ci_low", "ci_high"]].tolist()
    assert found == pytest.approx(stats.ttest_1samp(changes, 0).confidence_interval(), abs=1e-5)
    shut, silent = (
        study.knock_out("previous", name).change[0] for name in ("*.own.gate", "*.own.out.weight")
    )
    assert shut == pytest.approx(silent, abs=1e-6) and shut != 0
    with pytest.raises(archlab.ArchlabError, match=r"did you mean 'stack.blocks.0.attention.own.gate'"):
        study.knock_out("previous", "stack.blocks.0.attention.own.gat")
    tokens, row = study.differences("previous"), study.table.set_index("variant").loc["previous"]
    assert tokens.difference.is_monotonic_increasing
    assert tokens.difference.mean() == pytest.approx(row.difference, abs=0.01)  # but for the last window


def test_an_edited_model_is_scored_as_it_is_and_nothing_is_stored(text):
    run = archlab.train("baseline", text, **TINY)
    assert run.model and run.evaluate()["loss"] == run.val_loss
    with run.model.norm.register_forward_hook(lambda *call: 0 * call[2]):
        assert run.evaluate()["loss"] == pytest.approx(torch.tensor(run.tokenizer.vocab_size).log().item())
    run.model.embedding.weight.data.zero_()
    assert run.evaluate("test")["loss"] > run.val_loss
    again = archlab.load_run(run.id)
    assert again.evaluate()["loss"] == run.val_loss and not again.has_score("test")


@pytest.mark.parametrize("variant", ["baseline", "poh"])
def test_stored_weights_load_into_a_built_model_both_ways(text, variant):
    run, ids = archlab.train(variant, text, **TINY), torch.arange(8)[None]
    one, other = (
        archlab.build(variant, vocab_size=run.tokenizer.vocab_size, **TINY).eval() for _ in range(2)
    )
    one.load_state_dict(safetensors.torch.load_file(path := run.path / "weights.safetensors"))
    safetensors.torch.load_model(other, path)
    assert torch.equal(one(ids), run.model(ids)) and torch.equal(other(ids), run.model(ids))


@pytest.mark.parametrize("default", ["=0", "=0.0", "=1", "=0.5", "=None", "", ": float"])
def test_a_whole_number_is_one_run_however_it_is_written(text, default):
    from archlab.runs.job import Job

    exec(f"def act(x, shift{default}):\n    return x.relu() + shift", names := {})
    ids = [
        Job.read("baseline", text, TINY | {"activation": names["act"], "shift": x, "n_layers": 1}).id
        for x in (0, 0.0, 2, 2.0)
    ]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    model = archlab.build(vocab_size=2, activation=names["act"], shift=2)
    assert repr(model.config.own("activation").options) == "{'shift': 2}"  # the part gets what was given


def test_validation_estimates_are_kept_and_change_no_weight(text, monkeypatch, tmp_path):
    run = archlab.train("baseline", text, mixer=Previous, dropout=0.1, **TINY | {"steps": 30})
    assert run.history.dropna(subset="val_estimate").step.tolist() == [10, 20, 30]
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "without"))
    monkeypatch.setattr("archlab.runs.train.validation_curve", lambda *_: [])
    assert (
        archlab.train("baseline", text, mixer=Previous, dropout=0.1, **TINY | {"steps": 30}).val_loss
        == run.val_loss
    )


@pytest.mark.parametrize(
    "settings", [{"tokenizer": "bpe", "vocab_size": 270}, {"tokenizer": "word", "mixer": Previous}]
)
def test_an_exported_model_writes_the_same_text_without_archlab(text, tmp_path, settings):
    run = archlab.train("baseline", text, **TINY | {"steps": 40} | settings)
    script = run.export(tmp_path / "out") / "generate.py"
    code = "import runpy, sys; sys.modules['archlab'] = None; sys.argv[1:] = 'Zoë', '30'"
    code += f"; runpy.run_path({str(script)!r})"
    printed = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], capture_output=True, encoding="utf-8"
    )
    assert printed.stdout == run.generate("Zoë", 30, temperature=0) + "\n", printed.stderr
    with pytest.raises(archlab.ArchlabError, match="is there already"):
        run.export(tmp_path / "out")
