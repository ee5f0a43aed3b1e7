import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.ideas.favor import kernel as favor
from archlab.ideas.favor.features import draw_directions
from archlab.ideas.favor.kernel import FavorKernel
from archlab.model.forward_pass import Cache, Mask
from archlab.model.transformer import bounded
from archlab.training.fast import computing
from helpers import SMALL, rng, shaken

KINDS = ["independent", "orthogonal", "antithetic"]


def qkv(length, scale=1.0, seed=0, width=8, dtype=torch.float64):
    q, k, v = torch.randn(3, 2, 2, length, width, generator=rng(seed), dtype=torch.float64)
    return [x.to(dtype).requires_grad_() for x in (scale * q, scale * k, v)]


def naive(q, k, v, omega, causal=True, padding=None, window=0):
    """The paper's formula, with nothing stabilised, chunked or shared with the library."""
    q, k = q * q.shape[-1] ** -0.25, k * k.shape[-1] ** -0.25
    phi_q, phi_k = ((x @ omega.T.to(x) - (x * x).sum(-1, keepdim=True) / 2).exp() for x in (q, k))
    back = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    weights = torch.where(back.abs() < window, (q @ k.mT).exp(), phi_q @ phi_k.mT / max(1, len(omega)))
    weights = weights * (back >= 0) if causal else weights
    weights = weights if padding is None else weights * ~padding[:, None, None]
    total = weights.sum(-1, keepdim=True)
    return weights @ v / (total + (total == 0))


def assert_same_value_and_gradient(one, other, inputs):
    torch.testing.assert_close(one, other, atol=1e-9, rtol=1e-7)
    ours, theirs = (torch.autograd.grad(out.sin().sum(), inputs) for out in (one, other))
    torch.testing.assert_close(ours, theirs, atol=1e-8, rtol=1e-6)


@pytest.mark.parametrize("length", [1, 63, 65, 150, 2048 + 71])
@pytest.mark.parametrize("causal", [True, False])
def test_equals_the_naive_twin_off_the_chunk_size(length, causal):
    inputs, kernel = [x[:1, :1] for x in qkv(length)], FavorKernel(8, 20)
    fast = kernel(*inputs, Mask(causal))
    assert_same_value_and_gradient(fast, naive(*inputs, kernel.directions, causal), inputs)


@given(
    st.integers(1, 70),
    st.sampled_from([0, 1, 5, 40]),
    st.sampled_from([0, 11]),
    st.booleans(),
    st.integers(0, 9),
)
def test_equals_it_with_padding_and_windows_across_chunks_and_segments(length, window, count, causal, seed):
    inputs, kernel = qkv(length, seed=seed), FavorKernel(8, count if window else 11, window=window)
    mask = Mask(causal, torch.rand(2, length, generator=rng(seed + 1)) < 0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(favor, "_CHUNK", 6)
        patch.setitem(favor._SEGMENT, "cpu", 20)
        fast = kernel(*inputs, mask)
    torch.testing.assert_close(fast, kernel.weights(*inputs[:2], mask) @ inputs[2])
    assert_same_value_and_gradient(
        fast, naive(*inputs, kernel.directions, causal, mask.padding, window), inputs
    )


def test_a_custom_mask_and_cross_attention():
    (q, k, v), kernel = qkv(9), FavorKernel(8, 16)
    future = torch.ones(9, 9, dtype=torch.bool).triu(1)
    whole = kernel(q, k, v, Mask(True))
    torch.testing.assert_close(kernel(q, k, v, Mask(custom=future)), whole)
    torch.testing.assert_close(kernel(q[..., 5:, :], k, v, Mask(True)), whole[..., 5:, :])
    torch.testing.assert_close(
        kernel(q[..., :4, :], k, v, Mask()), naive(q[..., :4, :], k, v, kernel.directions, False)
    )


def test_a_window_over_everything_is_softmax():
    inputs = qkv(50, 3.0)
    exact = F.scaled_dot_product_attention(*inputs, is_causal=True)
    assert_same_value_and_gradient(archlab.favor_attention(*inputs, 4, local_window=50), exact, inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimate_is_unbiased(kind):
    x = torch.full((4,), 0.4)  # along the diagonal, where QR without R's signs is biased
    estimates = (draw_directions(200_000, 4, kind, rng(0)) @ x).exp()
    assert estimates.mean().item() == pytest.approx((x @ x / 2).exp().item(), rel=0.01)


def test_rows_are_orthogonal_in_blocks_with_chi_lengths():
    omega = draw_directions(8 * 500 + 3, 8, "orthogonal", rng(0))
    blocks = F.normalize(omega[:-3], dim=1).view(-1, 8, 8)
    torch.testing.assert_close(blocks @ blocks.mT, torch.eye(8).expand(500, 8, 8))
    squares = omega.square().sum(1)
    assert [squares.mean().item(), squares.var().item()] == pytest.approx([8, 16], rel=0.08)


def error(count, kind, scale=0.2, draws=12):
    total = 0.0
    for seed in range(draws):
        q, k, v = (x.detach() for x in qkv(40, scale, seed, 16))
        estimate = archlab.favor_attention(q, k, v, count, seed=seed, feature_kind=kind)
        total += (estimate - F.scaled_dot_product_attention(q, k, v, is_causal=True)).square().mean().item()
    return (total / draws) ** 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_the_error_falls_as_the_root_of_the_features(kind):
    counts = [32, 128, 512, 2048]
    slope = np.polyfit(np.log(counts), np.log([error(count, kind) for count in counts]), 1)[0]
    assert slope == pytest.approx(-0.5, abs=0.06)


def test_coupled_features_are_more_accurate():
    independent, orthogonal, antithetic = (error(64, kind, draws=40) for kind in KINDS)
    assert antithetic < orthogonal < independent


@pytest.mark.parametrize("scale", [0.0, 1.0, 10.0, 100.0, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [0, 5])
def test_finite_causal_and_never_silent_at_any_scale(scale, dtype, window):
    q, k, v = qkv(150, scale, dtype=dtype)
    with computing(torch.device("cpu"), "bf16" if dtype == torch.bfloat16 else "fp32"):
        out = archlab.favor_attention(q, k, v, 32, local_window=window)
        ones = archlab.favor_attention(q, k, torch.ones_like(v), 32, local_window=window)
        for cut in (1, 37, 64, 100):
            later = (torch.arange(150) >= cut)[:, None]
            # Short keys have the largest features, so they would move a stabiliser shared with the past.
            other = archlab.favor_attention(
                q, k.masked_fill(later, 0), v.masked_fill(later, 1e3), 32, local_window=window
            )
            assert torch.equal(out[..., :cut, :], other[..., :cut, :])
    assert out.dtype == dtype
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))
    torch.testing.assert_close(ones, torch.ones_like(ones))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 4])
def test_padding_changes_nothing_whatever_it_holds(causal, window):
    inputs, options = qkv(70), {"causal": causal, "local_window": window}
    padded = [
        F.pad(x, (0, 0, 9, 5), value=fill) for x, fill in zip(inputs, (0, torch.nan, torch.inf), strict=True)
    ]
    padding = F.pad(torch.zeros(2, 70, dtype=torch.bool), (9, 5), value=True)
    out = archlab.favor_attention(*padded, padding_mask=padding, **options)
    assert_same_value_and_gradient(out[..., 9:-5, :], archlab.favor_attention(*inputs, **options), inputs)
    assert out.isfinite().all() and not (causal and out[..., :9, :].any())


@pytest.mark.parametrize("variant", ["favor", "favor-local"])
def test_generation_keeps_a_state_of_one_size(variant):
    model = shaken(archlab.build(variant, vocab_size=20, **SMALL | {"max_seq_len": 120})).eval()
    ids, cache, pieces, sizes = torch.randint(20, (2, 120), generator=rng(0)), Cache(), [], set()
    with torch.no_grad():
        for piece in ids.tensor_split([3, 80, *range(81, 120)], 1):
            pieces.append(model.features(piece, cache=cache))
            held = (x for slot in cache._slots for part in slot.values() for x in part)
            sizes.add(sum(x.untyped_storage().nbytes() for x in held))
        torch.testing.assert_close(torch.cat(pieces, 1), model.features(ids), atol=1e-4, rtol=1e-4)
    assert len(sizes) == 1


def test_the_bound_holds_and_spares_short_vectors():
    x = torch.randn(100, 16, generator=rng(0))
    assert (bounded(100 * x, 0.5).square().mean(-1).sqrt() <= 0.5).all()
    torch.testing.assert_close(bounded(x / 1000, 0.5), x / 1000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 5, 8)}, "batch, heads"),
        ({"v": torch.ones(2, 2, 5, 8, dtype=torch.long)}, "floating-point"),
        ({"k": torch.ones(2, 2, 6, 8)}, r"must be \[B, H, T, Dh\]"),
        ({"n_features": 0}, "local_window"),
        ({"n_features": 10**9}, "n_features"),
        ({"feature_kind": "sobol"}, "feature_kind"),
        ({"padding_mask": torch.zeros(2, 5)}, "boolean"),
        ({"padding_mask": torch.zeros(2, 4, dtype=torch.bool)}, "padding must be"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.favor_attention(**dict(zip("qkv", qkv(5), strict=True)) | change)
