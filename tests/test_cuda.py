"""The CUDA path against the CPU's. Skipped without an NVIDIA GPU."""

import pytest
import torch

import archlab
from archlab.diagnostics.resources import peak_mib
from archlab.ideas.feedback.analysis.gradients import gradients
from archlab.seeding import stream
from helpers import SMALL, TINY, shaken
from null_ideas import NULL
from own_layers import Leaky, MaskedMixer, Mixer, Tempered

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ON_GPU = TINY | {"device": "cuda"}


@pytest.mark.parametrize("variant", archlab.variants())
def test_training_follows_the_cpus(text, variant):
    cpu, gpu = (archlab.train(variant, text, precision="fp32", **where) for where in (TINY, ON_GPU))
    assert list(gpu.history.loss) == pytest.approx(list(cpu.history.loss), abs=5e-3)
    assert archlab.train(variant, text, **ON_GPU).val_loss == pytest.approx(cpu.val_loss, abs=0.05)
    assert gpu.evaluate("test")["loss"] == pytest.approx(cpu.evaluate("test")["loss"], abs=5e-3)


@pytest.mark.parametrize(
    "variant", ["baseline", "favor", "favor-local", "geometric", "poh-full", "time-indexed-ssm"]
)
def test_the_audit_passes_and_can_fail(variant):
    report = archlab.audit(archlab.build(variant, vocab_size=20, device="cuda", **SMALL))
    assert report.findings.empty, report
    assert not archlab.audit(archlab.build(variant, vocab_size=20, device="cuda", causal=False, **SMALL))


@pytest.mark.parametrize("window", [0, 7])
def test_favor_across_segments(window):
    qkv = torch.randn(3, 1, 2, 8192 + 100, 16, generator=stream(0))
    on_gpu = archlab.favor_attention(*qkv.cuda(), 32, local_window=window)
    torch.testing.assert_close(
        on_gpu.cpu(), archlab.favor_attention(*qkv, 32, local_window=window), atol=1e-4, rtol=1e-3
    )


def test_a_block_is_run_again_with_the_same_dropout():
    model = shaken(archlab.build("favor", vocab_size=20, dropout=0.3, **SMALL)).cuda()
    found = []
    for rule in ("backprop", "checkpointed"):
        torch.manual_seed(0)
        found.append(gradients(model, *torch.randint(20, (2, 4, 16)), learning_rule=rule)[0])
    torch.testing.assert_close(*found)


def test_resuming(text, monkeypatch, tmp_path):
    settings = ON_GPU | {"dropout": 0.1, "refit_every": 5, "precision": "fp32"}
    whole = archlab.train("dfa-fitted", text, **settings)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    with pytest.raises(ZeroDivisionError):
        archlab.train("dfa-fitted", text, callbacks=[lambda _, row: 1 / (row["step"] - 7)], **settings)
    assert archlab.train("dfa-fitted", text, **settings).val_loss == pytest.approx(whole.val_loss, abs=1e-4)


def test_the_peak_counts_a_known_allocation():
    assert peak_mib(lambda: torch.empty(2**20, device="cuda"), torch.device("cuda")) == 4


@pytest.mark.parametrize("encoder", ["bilstm", "transformer", "poh"])
def test_parsing_follows_the_cpus(encoder):
    small = {"d_model": 32, "n_layers": 1, "steps": 60, "batch_size": 4}
    cpu, gpu = (
        archlab.train_parser("generated", encoder, device=where, **small) for where in ("cpu", "cuda")
    )
    assert gpu.evaluate("test")["las"] == pytest.approx(cpu.evaluate("test")["las"], abs=8)
    assert gpu.flops_per_token == cpu.flops_per_token


@pytest.mark.parametrize("layer", [{"kernel": Tempered}, {"mixer": Mixer}, {"mixer": MaskedMixer}])
def test_a_users_layer_follows_the_cpus(text, layer):
    archlab.register("mine", **layer)
    test_training_follows_the_cpus(text, "mine")
    report = archlab.audit(archlab.build("mine", vocab_size=20, device="cuda", **SMALL))
    assert report.findings.empty, report


@pytest.mark.parametrize("slot", NULL)
def test_every_slot_follows_the_cpus(text, slot):
    archlab.register("mine", **{slot: NULL[slot]})
    test_training_follows_the_cpus(text, "mine")
    assert archlab.audit(archlab.build("mine", vocab_size=20, device="cuda", **SMALL)).passed


def test_a_users_state_resumes_and_opens_on_the_cpu(text, monkeypatch, tmp_path):
    class Averaging(NULL["norm"]):
        level = 1.0

        def forward(self, x):
            if self.training:
                self.level = 0.9 * self.level + 0.1 * x.detach().float().std((0, 1))
            return super().forward(x) * self.level

    settings = ON_GPU | {"norm": Averaging, "optimizer": NULL["optimizer"], "precision": "fp32"}
    whole = archlab.train("baseline", text, **settings)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    with pytest.raises(ZeroDivisionError):
        archlab.train("baseline", text, callbacks=[lambda _, row: 1 / (row["step"] - 7)], **settings)
    steps = []
    resumed = archlab.train("baseline", text, callbacks=[lambda _, row: steps.append(row)], **settings)
    assert len(steps) == 5 and resumed.val_loss == pytest.approx(whole.val_loss, abs=1e-3)
    assert resumed.evaluate("test")["loss"] > 0 and resumed.generate("the", 3)


def test_a_users_study_in_workers_and_a_leak_refused(text):
    archlab.register("mine", kernel=Tempered)
    archlab.register("leaky", kernel=Leaky)
    with pytest.raises(archlab.ArchlabError, match="leaky fails the audit"):
        archlab.compare(["baseline", "leaky"], text, 2, **ON_GPU)
    cpu, gpu = (
        archlab.compare(["baseline", "mine"], text, 2, tune=False, precision="fp32", **where).at_length(32)
        for where in (TINY | {"workers": 1}, ON_GPU)
    )
    assert list(gpu.runs.score) == pytest.approx(list(cpu.runs.score), abs=5e-3)
    assert (gpu.step_seconds() > 0).all()
