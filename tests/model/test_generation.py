import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import archlab
from archlab.data.tokenizers import BpeTokenizer, ByteTokenizer, CharTokenizer
from archlab.model.generation import Sampling, continue_text, next_token_odds, sample
from helpers import SMALL, shaken
from null_ideas import NULL

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0.6}, [0, 0.5, 0, 0.25]),  # the token that crosses p stays
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),  # p is a share of what top-k left
    ],
)
def test_odds(options, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    odds = next_token_odds(LOGITS, Sampling(**options))
    torch.testing.assert_close(odds, expected / expected.sum(), atol=1e-6, rtol=0)


@given(st.integers(0, 999), st.integers(1, 30), st.floats(0.05, 0.99), st.floats(0.3, 2))
def test_odds_equal_transformers(seed, top_k, top_p, temperature):
    import transformers as hf

    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    warp = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k), hf.TopPLogitsWarper(top_p)]
    ours = next_token_odds(logits[0], Sampling(top_k=top_k, top_p=top_p, temperature=temperature))
    torch.testing.assert_close(ours, hf.LogitsProcessorList(warp)(None, logits.clone()).softmax(-1)[0])


@pytest.mark.parametrize("prompt", [[1], [1, 2, 3, 4, 5], list(range(20))])
@pytest.mark.parametrize(
    "settings",
    [{}, {"positions": "learned"}, {"positions": "sinusoidal", "norm_position": "post"}, {"causal": False}],
)
def test_cached_equals_uncached_equals_a_naive_loop_past_the_context(settings, prompt):
    model = shaken(archlab.build(vocab_size=20, dropout=0.5, **SMALL, **settings))
    cached, uncached = (
        list(sample(model, prompt, Sampling(max_new_tokens=30, cache=c))) for c in (True, False)
    )
    assert cached == uncached and len(set(cached)) > 3
    assert model.training
    ids = list(prompt)
    for _ in range(30):
        ids.append(int(model.eval()(torch.tensor([ids[-16:]]))[0, -1].argmax()))
    assert list(sample(model, prompt, Sampling(max_new_tokens=30, temperature=0))) == ids[len(prompt) :]


def test_stop_strings_cut_the_continuation_and_ignore_the_prompt():
    codec = CharTokenizer.fit(["abcd\n"], None)
    model, options = archlab.build(vocab_size=5, **SMALL), Sampling(max_new_tokens=60)
    whole = continue_text(model, codec, "abcd", options)
    stop = whole[20:22]
    assert len(whole) == 60
    assert continue_text(model, codec, "abcd", options, ["never", stop]) == whole[: whole.index(stop)]
    assert continue_text(model, codec, "abcd", Sampling(max_new_tokens=60, seed=1)) != whole
    assert len(continue_text(model, codec, "", options)) == 60
    with pytest.raises(archlab.ArchlabError, match="'xé' never occur"):
        continue_text(model, codec, "aéx", options)


def fed_while_sampling(model, prompt, **options):
    fed = []

    def hook(layer, inputs):  # which a copy of the model carries too
        fed.extend([inputs[0].shape[1]] * (layer is model.embedding))

    with model.embedding.register_forward_pre_hook(hook):
        return list(sample(model, prompt, Sampling(**options))), fed


def test_a_stride_keeps_the_cache_of_use_past_the_window():
    model, ids, start = shaken(archlab.build(vocab_size=20, **SMALL)).eval(), list(range(14)), 0
    found, fed = fed_while_sampling(model, ids, max_new_tokens=12, stride=4, temperature=0)
    assert fed == [14, 1, 1, 13, 1, 1, 1, 13, 1, 1, 1, 13]
    assert (
        list(sample(model, ids, Sampling(max_new_tokens=12, stride=4, temperature=0, cache=False))) == found
    )
    for _ in range(12):
        start += 4 * (len(ids) - start > 16)
        ids.append(int(model(torch.tensor([ids[start:]]))[0, -1].argmax()))
    assert found == ids[14:]


class RunningMean(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.out = nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.out(x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None])


class CachedMean(RunningMean):
    def forward_cached(self, x, state):
        sums = state.get("sum", 0) + x.cumsum(1)
        counts = state.get("count", 0) + torch.arange(1, x.shape[1] + 1)
        state.update(sum=sums[:, -1:], count=counts[-1])
        return self.out(sums / counts[:, None])


class EarlyShift(nn.Linear):
    """Only its fifth position reads another."""

    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_model)

    def forward(self, x):
        return super().forward(x + x[:, :1] * (torch.arange(x.shape[1]) == 4)[:, None])


class WrongMean(RunningMean):
    def forward_cached(self, x, state):
        return self(x)


@pytest.mark.parametrize(
    ("variant", "parts", "cached", "audit"),
    [(f"known-{name}", {}, True, "pass") for name in ("swiglu", "alibi", "value-residual", "multi-query")]
    + [("baseline", {slot: NULL[slot]}, True, "pass") for slot in ("norm", "positions", "kernel")]
    + [("baseline", {"mixer": CachedMean}, True, "pass"), ("baseline", {"mixer": RunningMean}, False, "pass")]
    + [
        ("baseline", {"mixer": WrongMean}, False, "warn"),
        ("baseline", {"feed_forward": EarlyShift}, False, "pass"),
    ],
)
def test_a_users_part_is_cached_when_that_changes_nothing(variant, parts, cached, audit):
    model = shaken(archlab.build(variant, vocab_size=20, **SMALL, **parts))
    found, fed = fed_while_sampling(model, [1, 2, 3], max_new_tokens=20, stride=4)
    assert fed[:3] == ([3, 1, 1] if cached else [3, 4, 5])
    assert found == list(sample(model, [1, 2, 3], Sampling(max_new_tokens=20, stride=4, cache=False)))
    if not cached or parts.get("mixer"):  # the audit's check is the one that sampling has just passed
        assert archlab.audit(model).checks.set_index("check").status["cache"] == audit


@pytest.mark.parametrize("codec", [ByteTokenizer(None), BpeTokenizer.fit(["a"], 256)], ids=["byte", "bpe"])
def test_text_never_ends_inside_a_character(codec, monkeypatch):
    ids = codec.encode("é你🙂").tolist()
    monkeypatch.setattr("archlab.model.generation.sample", lambda _, __, asked: ids[: asked.max_new_tokens])
    found = [continue_text(None, codec, "a", Sampling(max_new_tokens=count)) for count in range(10)]
    assert found == ["", "", "é", "é", "é", *["é你"] * 4, "é你🙂"]
