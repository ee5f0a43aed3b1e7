import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.data.tokenizers import CharTokenizer
from archlab.models.attention.softmax import SoftmaxKernel
from archlab.models.generation import Sampling, continue_text, next_token_odds, sample
from helpers import SMALL, shaken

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


def test_the_cache_feeds_one_token_and_a_kernel_without_one_recomputes(monkeypatch):
    model, fed = shaken(archlab.build(vocab_size=20, **SMALL)), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    with_cache = list(sample(model, [1, 2, 3], Sampling(max_new_tokens=3)))
    monkeypatch.delattr(SoftmaxKernel, "step")
    assert list(sample(model, [1, 2, 3], Sampling(max_new_tokens=3))) == with_cache
    assert fed == [3, 1, 1, 3, 4, 5]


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
