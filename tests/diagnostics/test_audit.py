import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from archlab.cli import main
from archlab.diagnostics.leaks import influence
from archlab.model.forward_pass import Cache
from archlab.model.transformer import SoftmaxKernel
from helpers import DISTINCT_NETWORKS, FAMILIES, SMALL, same_weights

V, T, D = 23, 32, 16


def attend(x, hidden):
    return (x @ x.mT / D).masked_fill(hidden, -math.inf).softmax(-1) @ x


def future(x, offset=1):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(offset)


def honest(self, x):
    return attend(x, future(x))


class Toy(nn.Module):
    """An outside model whose mixing across positions is the function under test."""

    def __init__(self, mix, **extras):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.embed, self.head = mix, nn.Embedding(V, D), nn.Linear(D, V)
        for name, extra in extras.items():
            setattr(self, name, extra)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mix(self, x))


def in_chunks(self, x):
    chunk = torch.arange(x.shape[1]) // 8
    return attend(x, chunk[None] > chunk[:, None])


def one_pair(self, x):
    hidden = future(x)
    hidden[17:18, 18:19] = False
    return attend(x, hidden)


def linear_attention(x, epsilon):
    features = (x - x.max().detach()).exp()
    weights = (features @ features.mT).tril()
    return weights @ x / (weights.sum(-1, keepdim=True) + epsilon)


def maximum_over_keys(self, x):
    features = (x - x.amax((1, 2), keepdim=True).detach()).exp()
    weights = (features @ features.mT).tril()
    return weights @ x / (weights.sum(-1, keepdim=True) + 1e-6)


def by_fft(self, x):
    n = x.shape[1]
    taps = torch.fft.rfft(0.5 ** torch.arange(n, dtype=x.dtype), 2 * n)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, 2 * n, dim=1) * taps, dim=1)[:, :n]


def zeroed():
    return (
        nn.Linear(D, D)
        .requires_grad_(True)
        .apply(lambda layer: [nn.init.zeros_(p) for p in layer.parameters()])
    )


def remembering(self, x):
    self.last = honest(self, x)
    return self.last


def gate():
    return nn.Parameter(torch.zeros(()))


FAULTS = {
    "no mask": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 999)))),
    "mask off by one": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 2)))),
    "pooling over the sequence": ("causal", lambda: Toy(lambda s, x: honest(s, x) + x.mean(1, keepdim=True))),
    "faint pooling": ("causal", lambda: Toy(lambda s, x: honest(s, x) + 1e-5 * x.mean(1, keepdim=True))),
    "a detached global maximum": ("causal", lambda: Toy(maximum_over_keys)),
    "inside chunks only": ("causal", lambda: Toy(in_chunks)),
    "at one position only": ("causal", lambda: Toy(one_pair)),
    "in train mode only": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 1 + s.training)))),
    "in eval mode only": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 2 - s.training)))),
    "without gradients only": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 2 - x.requires_grad)))),
    "at odd lengths only": ("causal", lambda: Toy(lambda s, x: attend(x, future(x, 1 + x.shape[1] % 2)))),
    "behind a zero layer": (
        "causal",
        lambda: Toy(lambda s, x: honest(s, x) + s.out(x.flip(1)), out=zeroed()),
    ),
    "behind a zero gate": (
        "causal",
        lambda: Toy(lambda s, x: honest(s, x) + s.gate * x.flip(1), gate=gate()),
    ),
    "behind a one-way gate": (
        "causal",
        lambda: Toy(lambda s, x: honest(s, x) + s.gate.relu() * x.flip(1), gate=gate()),
    ),
    "across the batch": ("batch", lambda: Toy(lambda s, x: honest(s, x) - x.mean(0))),
    "from the previous row": ("batch", lambda: Toy(lambda s, x: honest(s, x) + x.cumsum(0))),
    "batch norm": ("batch", lambda: Toy(lambda s, x: s.norm(honest(s, x).mT).mT, norm=nn.BatchNorm1d(D))),
    "an unused layer": ("learning", lambda: Toy(honest, spare=nn.Linear(D, D))),
    "two zeros in a row": (
        "learning",
        lambda: Toy(lambda s, x: s.gate * s.out(honest(s, x)), gate=gate(), out=zeroed()),
    ),
    "NaN logits": ("finite", lambda: Toy(lambda s, x: x.log())),
    "NaN gradients": ("finite", lambda: Toy(lambda s, x: honest(s, x) + (x - x).square().sum().sqrt())),
    "unseeded noise": ("repeatable", lambda: Toy(lambda s, x: x * int.from_bytes(os.urandom(4)) / 2**32)),
}
HONEST = {
    "attention": lambda: Toy(honest),
    "dropout": lambda: Toy(lambda s, x: F.dropout(honest(s, x), 0.5, s.training)),
    "a maximum that cancels": lambda: Toy(lambda s, x: linear_attention(x, 0)),
    "convolution by FFT": lambda: Toy(by_fft),
    "FFT held in fp32": lambda: Toy(lambda s, x: by_fft(s, x.float()).to(x.dtype)),
    "an LSTM": lambda: Toy(lambda s, x: s.lstm(x)[0], lstm=nn.LSTM(D, D, batch_first=True)),
    "a zero layer": lambda: Toy(lambda s, x: s.out(honest(s, x)), out=zeroed()),
    "a frozen mask and a positive scale": lambda: Toy(
        lambda s, x: attend(x * s.tau.sqrt(), s.seen[: x.shape[1], : x.shape[1]] == 0),
        seen=nn.Parameter(torch.ones(T, T).tril(), requires_grad=False),
        tau=nn.Parameter(torch.tensor(0.01)),
    ),
    "bf16 weights": lambda: Toy(honest).bfloat16(),
    "keeping its last output": lambda: Toy(remembering),
    "torch's encoder layer": lambda: Toy(
        lambda s, x: s.layer(x, future(x)), layer=nn.TransformerEncoderLayer(D, 2, 32, batch_first=True)
    ),
}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_fails_its_check(fault, seed):
    check, make = FAULTS[fault]
    report = archlab.audit(make(), V, T, seed=seed)
    assert not report.passed
    assert check in set(report.findings[report.findings.status == "fail"].check)


@pytest.mark.parametrize("name", HONEST)
def test_honest_outside_models_pass_and_are_left_untouched(name):
    model = HONEST[name]().eval()
    model(torch.zeros(1, T, dtype=torch.long))
    state = torch.get_rng_state()
    with torch.no_grad():
        report = archlab.audit(model, V, T)
    assert report.passed, report
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training and same_weights(model, HONEST[name]())


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_transformers_models_pass(family):
    import transformers

    sizes = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vocab_size=V, **sizes)
    report = archlab.audit(transformers.AutoModelForCausalLM.from_config(config), V, T)
    assert report.findings.empty, report


@pytest.mark.parametrize("variant", DISTINCT_NETWORKS)
def test_built_in_variants_pass_with_no_findings(variant):
    report = archlab.audit(archlab.build(variant, vocab_size=V, **SMALL))
    assert report.findings.empty, report
    assert "cache" in set(report.checks.check)


@pytest.mark.parametrize("variant", ["classic", "baseline"])
@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "layer", "norm_position": "post", "positions": "sinusoidal", "activation": "relu"},
        {"positions": "none", "dropout": 0.2, "attention_dropout": 0.2, "zero_init": True},
        {"tie_embeddings": False, "bias": False},
    ],
)
def test_the_decoders_options_pass_too(variant, settings):
    report = archlab.audit(archlab.build(variant, vocab_size=V, **SMALL, **settings))
    assert report.findings.empty, report


@pytest.mark.parametrize("variant", FAMILIES)
def test_built_in_variants_fail_without_their_mask(variant):
    model = archlab.build(variant, vocab_size=V, causal=False, **SMALL)
    assert list(archlab.audit(model).findings.check) == ["causal"]


def test_a_broken_generation_cache_fails(monkeypatch):
    monkeypatch.setattr(Cache, "with_earlier", lambda self, k, v: (k, v))
    assert list(archlab.audit(archlab.build(vocab_size=V, **SMALL)).findings.check) == ["cache"]


def test_a_kernel_that_teaches_its_queries_nothing_fails(monkeypatch):
    usual = SoftmaxKernel.forward
    monkeypatch.setattr(SoftmaxKernel, "forward", lambda self, q, *rest: usual(self, q.detach(), *rest))
    (detail,) = archlab.audit(archlab.build("classic", vocab_size=V, **SMALL)).findings.detail
    assert detail.startswith("the q part of stack.blocks.0.attention.qkv.weight")


def test_warnings_are_reported_and_do_not_fail():
    swamped, loud = archlab.build("classic", vocab_size=V, **SMALL), Toy(lambda s, x: 30 * honest(s, x))
    swamped.stack.blocks[1].attention.kernel.register_forward_hook(lambda _, __, mixed: 1e-6 * mixed)
    for model, words in (
        (swamped, "blocks.1.attention"),
        (loud, "ln V"),
        (Toy(lambda s, x: x), "earlier tokens"),
    ):
        report = archlab.audit(model, V, 16)
        assert report.passed and any(words in detail for detail in report.findings.detail), report


def test_influence_is_triangular_only_for_a_causal_model():
    for mix, leaks in ((honest, False), (in_chunks, True)):
        table = influence(Toy(mix), torch.arange(10), V)
        assert (table[table.position < table.changed].change > 0).any() == leaks
        assert (table[table.position >= table.changed].change > 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("baseline", V, T), "takes an nn.Module"),
        ((Toy(honest),), "vocab_size=None"),
        ((Toy(honest), V + 50, T), "fails on token ids"),
        ((nn.Embedding(V, 4), V, T), r"should map ids \[2, 32\] to logits \[2, 32, 23\]"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.audit(*arguments)


def test_too_long_an_audit_is_refused_and_lack_of_memory_is_not_the_models_fault(monkeypatch, capsys):
    class Hungry(nn.Embedding):
        def forward(self, ids):
            return torch.empty(2**50)

    with pytest.raises(archlab.ArchlabError, match=r"^ran out of memory"):
        archlab.audit(Hungry(V, V), V, 8)
    monkeypatch.setattr(archlab, "build", None, raising=False)
    with pytest.raises(SystemExit):
        main(["audit", "--max-seq-len", "10000000"])
    assert "at most 65,536 tokens" in capsys.readouterr().err
