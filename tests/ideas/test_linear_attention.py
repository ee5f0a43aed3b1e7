"""The linear kernels' fast forms, against loops and written-out weights."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.ideas.linear_attention import kernels
from archlab.ideas.linear_attention.delta import chunked_delta, naive_delta
from archlab.ideas.linear_attention.taylor import chunked_taylor, naive_taylor
from archlab.model.forward_pass import Mask
from helpers import shaken

CAUSAL = Mask(causal=True)
KINDS = [kernels.DeltaKernel, kernels.TaylorKernel]


def drawn(seed, length, width=6):
    return torch.randn(
        3, 2, 2, length, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )


def with_gradients(outputs, inputs):
    return outputs, torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs)


@given(st.integers(0, 99), st.integers(1, 70), st.sampled_from([0.01, 1.0, 50.0]))
def test_the_chunked_delta_rule_is_the_loop(seed, length, fading):
    q, k, v = drawn(seed, length)
    gates = drawn(seed + 1, length, 1).sigmoid()
    inputs = [q, F.normalize(k, dim=-1), v, -fading * gates[0], gates[1], drawn(seed + 2, 6)[0]]
    inputs = [x.clone().requires_grad_() for x in inputs]
    fast, slow = (with_gradients(rule(*inputs), inputs) for rule in (chunked_delta, naive_delta))
    torch.testing.assert_close(fast, slow, atol=1e-9, rtol=1e-9)


def test_a_full_write_replaces_what_a_key_held():
    k = torch.eye(3)[[0, 1, 0]][None, None]
    v = torch.tensor([[1.0, 0, 0], [0, 2, 0], [0, 0, 3]])[None, None]
    _, state = chunked_delta(k, k, v, torch.zeros(1, 1, 3, 1), torch.ones(1, 1, 3, 1))
    assert state[0, 0].tolist() == [[0, 0, 3], [0, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize("length", [1, 128, 129, 300])
def test_the_chunked_taylor_kernel_is_the_written_out_one(length):
    inputs = [x.clone().requires_grad_() for x in drawn(0, length) / 2]
    fast, slow = chunked_taylor(*inputs)[0], naive_taylor(*inputs)
    torch.testing.assert_close(with_gradients([fast], inputs), with_gradients([slow], inputs))


def test_taylor_weights_approach_softmax_for_small_scores():
    q, k, v = drawn(1, 20)
    sums = naive_taylor(q / 10, k / 10, F.pad(v, (0, 1), value=1.0))
    exact = F.scaled_dot_product_attention(q / 10, k / 10, v, is_causal=True, scale=1)
    torch.testing.assert_close(sums[..., :-1] / sums[..., -1:], exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("taps", [1, 4])
def test_segments_steps_and_padding_all_give_the_one_pass(kind, taps, monkeypatch):
    kernel, (q, k, v) = shaken(kind(2, 6, taps)).double(), drawn(2, 45)
    whole, state, pieces, sizes = kernel(q, k, v, CAUSAL), {}, [], set()
    for parts in zip(*(x.split([30, *[1] * 15], 2) for x in (q, k, v)), strict=True):
        pieces.append(kernel.forward_cached(*parts, CAUSAL, state))
        sizes.add(sum(x.numel() for x in state.values()))
    torch.testing.assert_close(torch.cat(pieces, 2), whole)
    assert len(sizes) == 1
    monkeypatch.setitem(kernels._SEGMENT, "cpu", 16)
    padded = [F.pad(x, (0, 0, 5, 0), value=torch.nan) for x in (q, k, v)]
    found = kernel(*padded, Mask(causal=True, padding=(torch.arange(50) < 5)[None]))
    torch.testing.assert_close(found[:, :, 5:], whole)


@pytest.mark.parametrize("variant", ["gated-delta", "taylor"])
def test_what_has_no_linear_form_is_refused(variant):
    ids = torch.zeros(1, 4, dtype=torch.long)
    with pytest.raises(archlab.ArchlabError, match="only causal and padding masks"):
        archlab.build(variant, vocab_size=5)(ids, mask=torch.eye(4, dtype=torch.bool))
    with pytest.raises(archlab.ArchlabError, match="no attention_dropout"):
        archlab.build(variant, vocab_size=5, attention_dropout=0.1)
