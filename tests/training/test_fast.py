"""Each fast form against the stock operation that it stands in for, in value and in gradient."""

import math
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.training.fast import compiled, computing, linear, loss
from archlab.training.hardware import threads
from archlab.training.optimizers import Muon, orthogonalise
from helpers import FAMILIES, TINY, shaken

CPU = torch.device("cpu")
TOLERANCE = {"fp32": 2e-5, "bf16": 2e-2}


@pytest.fixture(autouse=True)
def every_form_on_any_processor(monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(linear, "_WORTH_IT", 1)
    monkeypatch.setattr(loss, "_SMALL_VOCABULARY", 10)
    monkeypatch.setattr(loss, "_CPU_CHUNK_BYTES", 1)


def tensors(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_agrees(operation, inputs, precision, took=""):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = operation(*wide)
    with computing(CPU, precision):
        actual = operation(*inputs)
    assert took in type(actual.grad_fn).__name__
    push = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (
        torch.autograd.grad((y * push).sum(), xs) for y, xs in ((actual, inputs), (expected, wide))
    )
    for one, other in zip((actual, *ours), (expected, *theirs), strict=True):
        assert (one - other).norm() <= TOLERANCE[precision] * (other.norm() + 1)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_linear(rows, inner, outer, bias):
    assert_agrees(F.linear, tensors(rows, (2, rows, inner), (outer, inner), (outer,))[: 2 + bias], "fp32")


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(0, 1),
    "a slice": lambda x: x[1:, ..., ::2, :],
    "repeated": lambda x: x[:1].expand_as(x),
    "by columns": lambda x: x.mT.contiguous().mT,
}
has_a_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="the kernels are built on Linux, with cc"
)


@has_a_compiler
@given(st.lists(st.integers(2, 7), min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([*VIEWS]))
def test_rms_norm(rows, vectors, view):
    inputs = tensors(vectors, (*rows, 8 * vectors), (8 * vectors,))
    view = VIEWS[view if len(rows) > 1 else "whole"]
    assert_agrees(lambda x, gain: F.rms_norm(view(x), gain.shape, gain, 1e-5), inputs, "fp32", "_RmsNorm")


@has_a_compiler
@given(st.integers(1, 16), st.integers(1, 9), st.booleans(), st.sampled_from([*VIEWS]), st.floats(0.01, 1))
def test_compiled_attention(eighths, vectors, causal, view, scale):
    def attention(*qkv):
        return F.scaled_dot_product_attention(*map(VIEWS[view], qkv), is_causal=causal, scale=scale)

    inputs = tensors(eighths, *[(3, 2, 8 * eighths * (1 + (view == "a slice")), 8 * vectors)] * 3)
    assert_agrees(attention, inputs, "fp32", "_Attention")


@pytest.mark.parametrize("later", [1e30, torch.inf, torch.nan])
def test_no_later_key_reaches_an_earlier_query_and_a_bad_one_is_not_hidden(later):
    q, k, v = (x.detach() for x in tensors(0, *[(1, 1, 24, 8)] * 3))
    with computing(CPU):
        before = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        for cut in range(1, 24):
            after = F.scaled_dot_product_attention(
                q, k.index_fill(2, torch.tensor(cut), later), v, is_causal=True
            )
            assert torch.equal(after[:, :, :cut], before[:, :, :cut])
            assert math.isfinite(later) or after[:, :, cut:].isnan().all()


@has_a_compiler
def test_the_kernels_give_one_result_on_any_number_of_threads():
    def gradients(count):
        x, gain = tensors(0, (5, 3, 16, 8), (8,))
        with threads(count), computing(CPU):
            y = F.scaled_dot_product_attention(F.rms_norm(x, (8,), gain), x, x, is_causal=True)
            return torch.autograd.grad(y.square().sum(), (x, gain))

    assert all(map(torch.equal, gradients(1), gradients(2)))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", '"unclosed'])
def test_with_no_compiler_torchs_forms_serve(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(compiled, "library", cache(compiled.library.__wrapped__))
    assert_agrees(lambda x, gain: F.rms_norm(x, (8,), gain, 1e-5), tensors(0, (2, 8), (8,)), "fp32")
    assert compiled.library() is None and not [*tmp_path.iterdir()]


@has_a_compiler
def test_the_kernels_are_built_once_and_again_if_their_file_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr("ctypes.CDLL", lambda path: Path(path).read_bytes())
    whole = compiled.library.__wrapped__()
    (path,) = tmp_path.iterdir()
    path.write_bytes(whole[:5000])
    assert len(compiled.library.__wrapped__()) == len(whole)
    monkeypatch.delattr("subprocess.run")
    assert len(compiled.library.__wrapped__()) == len(whole)


@pytest.mark.parametrize(
    "operation", [lambda y: y.sgn(), lambda y: F.rms_norm(torch._neg_view(y), (8,), y[0])]
)
def test_a_tensor_whose_values_are_not_in_its_memory_goes_to_torch(operation):
    assert_agrees(lambda x, gain: operation(F.rms_norm(x, (8,), gain)), tensors(0, (2, 8), (8,)), "fp32")


@pytest.mark.parametrize("length", [1, 7, 64, 300])
@pytest.mark.parametrize("how", ["causal", "open", "masked", "biased", "blind"])
def test_attention(length, how):
    visible = torch.ones(length, length, dtype=torch.bool).triu()
    options = {"causal": {"is_causal": True}, "open": {"scale": 0.2}, "masked": {"attn_mask": visible}}
    options = (options | {"blind": {"attn_mask": visible.triu(1)}}).get(how)
    inputs = tensors(length, *[(2, 2, length, 8)] * 3, *[(2, length, length)] * (how == "biased"))
    assert_agrees(lambda *qkv: F.scaled_dot_product_attention(*qkv, **options or {}), inputs, "bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@given(rows=st.integers(1, 200), vocabulary=st.integers(11, 140))
def test_chunked_loss(precision, rows, vocabulary):
    target = torch.randint(vocabulary, (rows,), generator=torch.Generator().manual_seed(rows))
    inputs = tensors(rows, (rows, 8), (vocabulary, 8))
    assert_agrees(
        lambda x, weight: F.linear_cross_entropy(x, weight, target), inputs, precision, "_ChunkedLoss"
    )


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"reduction": "sum"}, {"ignore_index": 3}, {}])
def test_loss_options_that_the_chunked_form_lacks_go_to_torch(options):
    target = torch.tensor([3, 1, 4, 3 if options else -100])
    assert_agrees(
        lambda *xw: F.linear_cross_entropy(*xw, target, **options), tensors(0, (4, 8), (20, 8)), "fp32"
    )


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_whole_models_gradient(variant, precision):
    # Shaking makes q and k ten times longer, which would wind them round a sphere and magnify rounding.
    shorter = {"point_scale": 0.1} if variant == "geometric" else {}
    model = shaken(archlab.build(variant, vocab_size=50, **TINY, **shorter))
    ids, targets = torch.randint(50, (2, 8, 16), generator=torch.Generator().manual_seed(0))
    plain = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
    with computing(CPU, precision):
        fast = model.loss(ids, targets)
    one, other = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, model.parameters())]) for x in (fast, plain)
    )
    assert fast.item() == pytest.approx(plain.item(), rel=TOLERANCE[precision])
    assert (one - other).norm() <= 3 * TOLERANCE[precision] * other.norm()


@pytest.mark.parametrize("variant", FAMILIES)
def test_the_fast_path_trains_like_the_plain_one(text, variant):
    def losses(**how):
        return archlab.train(variant, text, **TINY | {"steps": 30}, **how).history.loss

    plain = losses(precision="fp32", fast=False)
    assert plain.iloc[-1] < plain.iloc[0] - 0.2
    assert (losses(precision="fp32") - plain).abs().max() < 2e-3
    assert (losses(precision="bf16") - plain).abs().mean() < 2e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batched_muon_equals_torchs(dtype):
    shapes = [(24, 8), (8, 24), (8, 8), (24, 8)]
    start, ours, theirs = (tensors(0, *shapes) for _ in range(3))
    optimizers = Muon(ours, 0.02, 0.9, 0.1, dtype), torch.optim.Muon(theirs, 0.02, 0.1, 0.9)
    for step in range(4):
        for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
            for weight, gradient in zip(weights, tensors(step + 1, *shapes), strict=True):
                weight.grad = gradient.detach()
            optimizer.step()
    for began, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.03 * (other - began).norm()  # torch's own rounding is bf16's


@pytest.mark.parametrize("rank", [1, 5, 64])
def test_muons_iteration_on_the_small_side_equals_the_plain_one_in_float64(rank):
    left, right, noise = (x.detach() for x in tensors(rank, (2, 64, rank), (2, rank, 192), (2, 64, 192)))
    x = left @ right + 1e-4 * noise
    expected = orthogonalise(x.double())
    assert (orthogonalise(x) - expected).norm() < 5e-4 * expected.norm()


def test_a_large_attention_bias_keeps_its_precision():
    place = torch.arange(256.0)
    bias = (0.7 * place).expand(256, 256).masked_fill(place[:, None] < place, -torch.inf)
    inputs = tensors(0, *[(1, 2, 256, 8)] * 3)
    assert_agrees(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype)), inputs, "bf16")
