import math

import geoopt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import archlab
from archlab import ArchlabError, geodesic_distance
from archlab.ideas.curvature.kernel import GeometricKernel
from archlab.model.forward_pass import Mask
from archlab.seeding import stream
from helpers import SMALL, TINY, resolve, shaken

CURVATURES = [-2, -1, -0.3, -1e-2, -1e-4, -1e-9, 0, 1e-9, 1e-4, 1e-2, 0.3, 1, 2]


def drawn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(*shape, generator=stream(seed), dtype=dtype)


def by_geoopt(u, v, kappa):
    space = geoopt.Stereographic(torch.as_tensor(kappa, dtype=torch.float64))
    return space.dist(space.expmap0(u / 2)[..., :, None, :], space.expmap0(v / 2)[..., None, :, :])


def kernel_with(kappas, **options):
    return GeometricKernel(torch.tensor(kappas, dtype=torch.float64).div(2).atanh(), **options)


@pytest.mark.parametrize("kappa", CURVATURES)
@pytest.mark.parametrize("scale", [0.01, 0.3, 1.0])
def test_distances_match_geoopt(kappa, scale):
    u, v = scale * drawn(2, 30, 5), scale * drawn(2, 17, 5, seed=1)
    v[:, 0], v[:, 1], v[:, 2], u[:, 5] = u[:, 0], -u[:, 1], 0, 0
    assert (geodesic_distance(u, v, kappa) - by_geoopt(u, v, kappa)).abs().max() < 1e-6


def test_closed_forms():
    x, y = torch.eye(2, dtype=torch.float64).split(1)
    u, v = drawn(6, 3), drawn(4, 3, seed=1)
    torch.testing.assert_close(geodesic_distance(u, v, 0), torch.cdist(u, v))
    assert geodesic_distance(math.pi / 2 * x, math.pi / 2 * y, 1).item() == pytest.approx(math.pi / 2)
    assert geodesic_distance(math.pi / 2 * x, -math.pi / 2 * x, 1).item() == pytest.approx(math.pi)
    assert geodesic_distance(3 * x, -3 * x, 1).item() == pytest.approx(2 * math.pi - 6)  # round the back
    assert geodesic_distance(x, y, -1).item() == pytest.approx(math.acosh(math.cosh(1) ** 2))
    for far in (30, 1e4):
        assert geodesic_distance(far * x, far * y, -1).item() == pytest.approx(2 * far - math.log(2))
        assert geodesic_distance(far * x, 0 * y, -1).item() == pytest.approx(far)
        assert geodesic_distance(far * x, far * x, -1).item() == 0


@given(st.floats(-2, 2), st.floats(0.1, 1.5), st.integers(0, 99))
def test_it_is_a_metric_and_scale_acts_like_curvature(kappa, c, seed):
    u = drawn(8, 3, seed=seed)
    d = geodesic_distance(u, u, kappa)
    assert not d.diagonal().any() and torch.allclose(d, d.T, atol=1e-7)
    assert (d[:, None, :] <= d[:, :, None] + d[None, :, :] + 1e-7).all()
    scaled = c * geodesic_distance(u, u, kappa * c**2)
    torch.testing.assert_close(geodesic_distance(c * u, c * u, kappa), scaled, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kappa", CURVATURES)
def test_gradients_match_finite_differences(kappa):
    inputs = (0.6 * drawn(3, 4), 0.6 * drawn(2, 4, seed=1), torch.tensor(kappa, dtype=torch.float64))
    inputs[0][0] = 0
    assert torch.autograd.gradcheck(geodesic_distance, [x.requires_grad_() for x in inputs])


def test_a_curvature_for_each_head():
    u, kappa = drawn(2, 3, 5, 4), torch.tensor([-1.0, 0.0, 1.0])
    each = torch.stack([geodesic_distance(u[:, h], u[:, h], float(kappa[h])) for h in range(3)], 1)
    for shaped in (kappa, kappa[:, None, None], kappa.view(1, 3, 1, 1)):
        torch.testing.assert_close(geodesic_distance(u, u, shaped), each)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kappa", [-1.999, -1e-2, -1e-5, 0.0, 1e-5, 1.0, 1.999])
@pytest.mark.parametrize("norm", [0, 1e-20, 1e-4, 1, math.pi / 2, math.pi, 30, 1e3, 1e8])
def test_values_and_gradients_are_finite_at_the_singular_places(kappa, norm, bf16):
    ray = torch.nn.functional.normalize(drawn(3, 8, dtype=torch.float32), dim=-1) * norm
    u = torch.cat([ray, -ray, 0 * ray, torch.eye(8)[:1] * norm])[None, None]  # equal, opposite and zero
    q, k, curvature = (x.clone().requires_grad_() for x in (u, u, torch.tensor(kappa)))
    kernel, values = kernel_with([kappa]).float(), drawn(1, 1, 10, 8, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        given = [x.bfloat16() if bf16 else x for x in (q, k, values)]
        results = [geodesic_distance(*given[:2], curvature), kernel(*given, Mask())]
        results.append(kernel.weights(*given[:2], Mask()))
    sum((x.float() * drawn(*x.shape).float()).sum() for x in results).backward()
    for x in (*results, q.grad, k.grad, curvature.grad, kernel.rho.grad, kernel.log_temperature.grad):
        assert x.isfinite().all()


MASKS = {
    "none": Mask(),
    "causal": Mask(True),
    "padding": Mask(True, padding=torch.arange(9) < torch.tensor([[0], [3]])),
    "custom": Mask(custom=drawn(2, 6, 9, 9) > 0.5),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("learn", [True, False])
def test_the_kernel_equals_softmax_of_geoopts_distances_in_value_and_gradient(mask, learn):
    kernel = kernel_with([-1.5, 0.7, 1.9, -2e-3, 5e-4, 0], learn=learn, temperature=0.4, scale=0.5)
    q, k, v = (x.requires_grad_() for x in drawn(3, 2, 6, 9, 4))
    hidden, temperature = MASKS[mask].dense(9, 9), kernel.log_temperature.exp()[:, None, None]
    scores = -geodesic_distance(q / 2, k / 2, kernel.curvature) / temperature
    outside = [
        by_geoopt(q[:, h] / 2, k[:, h] / 2, kappa) for h, kappa in enumerate(kernel.curvature.tolist())
    ]
    torch.testing.assert_close(scores, -torch.stack(outside, 1) / temperature)
    wanted = scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0) @ v
    inputs = [x for x in (q, k, v, *kernel.parameters()) if x.requires_grad]
    pull = drawn(*wanted.shape, seed=1)
    expected = torch.autograd.grad(wanted, inputs, pull)
    for found in (kernel(q, k, v, MASKS[mask]), kernel.weights(q, k, MASKS[mask]) @ v):
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(torch.autograd.grad(found, inputs, pull), expected)


def same_in_value_and_gradient(found, wanted, inputs):
    pull = drawn(*wanted.shape, seed=1)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, pull) for x in (found, wanted)))


@pytest.mark.parametrize("n_queries, n_keys", [(70, 70), (33, 80), (1, 65), (64, 64), (70, 40)])
@pytest.mark.parametrize("kind", ["causal", "open", "padded"])
@pytest.mark.parametrize("length", [1, 12, 200])  # round the sphere, and past the hyperbolic reach
def test_long_inputs_in_bands_equal_the_naive_twin(n_queries, n_keys, kind, length):
    kernel = kernel_with([-1.5, -0.2, 0.7, 5e-4, 1.9], temperature=3.0, scale=0.5)
    q, (k, v) = length * drawn(2, 5, n_queries, 4, seed=2), drawn(2, 2, 5, n_keys, 4)
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    padding = torch.arange(n_keys) < torch.tensor([[0], [35]]) if kind == "padded" else None
    mask = Mask(kind != "open" and n_queries <= n_keys, padding)
    wanted = kernel.weights(q, k, mask) @ v
    same_in_value_and_gradient(kernel(q, k, v, mask), wanted, [q, k, v, *kernel.parameters()])


def test_dropout_drops_the_same_weights_on_the_way_back():
    kernel = kernel_with([-1.5, 0.7, 0.0], dropout=0.3).train()
    q, k, v = (x.requires_grad_() for x in drawn(3, 2, 3, 40, 4))
    torch.manual_seed(0)
    kept = torch.nn.functional.dropout(torch.ones(3, 2, 40, 40, dtype=q.dtype), 0.3).transpose(0, 1)
    torch.manual_seed(0)
    found, wanted = kernel(q, k, v, Mask(True)), (kernel.weights(q, k, Mask(True)) * kept) @ v
    same_in_value_and_gradient(found, wanted, [q, k, v, *kernel.parameters()])


def test_fp32_keeps_the_gradient_of_a_small_curvature():
    kappas, qkv, found = [-2e-3, -1e-6, 0, 1e-6, 2e-3, 1], drawn(3, 4, 6, 32, 8), []
    for dtype in (torch.float32, torch.float64):
        kernel = kernel_with(kappas, scale=0.4).to(dtype)
        kernel(*qkv.to(dtype), Mask(True)).square().sum().backward()
        found.append(kernel.rho.grad.double())
    torch.testing.assert_close(*found, rtol=0.02, atol=0)


def test_clamped_pairs_are_counted():
    q = (
        torch.tensor([[math.pi / 2, 0], [0, 0.3]], dtype=torch.float64).expand(1, 3, 2, 2)
        * torch.tensor([1, 1, 100])[:, None, None]
    )
    k = torch.stack([-q[..., 0, :], q[..., 1, :]], -2)
    described = kernel_with([1, 0, -1]).describe(q, k, Mask())
    assert described["clamped"].tolist() == [0.5, 0.25, 0.25]  # antipodes and equals; equals; equals
    assert (
        kernel_with([1, 0, -1]).float().describe(q.float(), k.float(), Mask())["clamped"][2] == 1
    )  # out of fp32's reach
    assert described["effective_curvature"][0] == pytest.approx((math.pi**2 / 4 + 0.09) / 2)


@pytest.mark.parametrize("kappa", [-1, 0, 1])
def test_no_tensor_has_a_head_width_for_each_pair(kappa):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    qkv = drawn(3, 1, 1, 64, 16).requires_grad_()
    with Sizes() as sizes:
        kernel_with([kappa])(*qkv, Mask(True)).sum().backward()
    assert sizes.largest == 64 * 64


def curvatures(model):
    return torch.stack([block.attention.kernel.own.curvature for block in model.stack.blocks]).detach()


@pytest.mark.parametrize(
    ("variant", "counts"),
    [
        ("geometric", (24, 0, 24)),
        ("geometric-frozen", (24, 0, 24)),
        ("geometric-flat", (0, 48, 0)),
        ("geometric-zero", (0, 48, 0)),
        ("geometric-positive", (0, 0, 48)),
        ("geometric-negative", (48, 0, 0)),
    ],
)
def test_the_starts(variant, counts):
    kappa = curvatures(archlab.build(variant, vocab_size=65, n_layers=6, n_heads=8))
    assert ((kappa < -0.1).sum(), (kappa.abs() <= 0.1).sum(), (kappa > 0.1).sum()) == counts


@pytest.mark.parametrize("size", [{"d_model": 32, "n_heads": 2}, {"d_model": 256, "n_heads": 4}])
def test_points_start_at_length_one(text, size):
    history = archlab.train("geometric", text, **TINY | size | {"steps": 1, "lr": 1e-9}).history
    assert history["effective_curvature/0/0"][0] / history["curvature/0/0"][0] == pytest.approx(1, abs=0.3)


def test_curvature_learns_from_zero_and_the_controls_stay(text):
    moved = curvatures(archlab.train("geometric-zero", text, **TINY).model)
    assert moved.abs().min() > 1e-3
    for variant in ("geometric-flat", "geometric-frozen"):
        start = curvatures(archlab.build(variant, vocab_size=9, **SMALL))
        assert torch.equal(curvatures(archlab.train(variant, text, **TINY).model), start)


def test_padding_and_later_tokens_change_nothing():
    model, ids = shaken(archlab.build("geometric", vocab_size=20, **SMALL)), torch.arange(12)[None]
    assert torch.equal(model(ids)[:, :7], model(ids.index_fill(1, torch.arange(7, 12), 19))[:, :7])
    padded = model(torch.cat([ids[:, :3], ids], 1), padding_mask=torch.arange(15)[None] < 3)
    torch.testing.assert_close(padded[:, 3:], model(ids), atol=1e-4, rtol=1e-4)


def test_cached_generation_gives_the_same_text(text):
    run = archlab.train("geometric", text, **TINY)
    assert run.model.can_cache and run.generate("the", 12) == run.generate("the", 12, cache=False)


@pytest.mark.parametrize(
    ("size", "shape"),
    [("tiny", (128, 1, 2)), ("small", (256, 2, 4)), ("base", (768, 6, 12)), ("large", (1024, 6, 16))],
)
def test_the_published_sizes_and_their_twins(size, shape):
    for variant in ("geometric", "geometric-twin"):
        settings = resolve(variant, {"size": size})
        assert (settings.d_model, settings.n_layers, settings.n_heads) == shape


def test_a_size_yields_to_a_setting_and_the_twin_lacks_only_two_numbers_a_head(text):
    ours, twin = (
        archlab.build(name, vocab_size=65, size="tiny", n_layers=3)
        for name in ("geometric", "geometric-twin")
    )
    assert sum(p.numel() for p in ours.parameters()) - sum(p.numel() for p in twin.parameters()) == 3 * 2 * 2
    table = archlab.sweep([{"size": "tiny"}, {}], text, workers=1, **TINY | {"steps": 1})
    assert table["size"][0] == "tiny"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: geodesic_distance(torch.ones(3), torch.ones(3), 1), "length, width"),
        (lambda: geodesic_distance(torch.ones(2, 3), torch.ones(2, 4), 1), r"v \[2, 4\]"),
        (
            lambda: geodesic_distance(torch.ones(2, 2, 3), torch.ones(2, 2, 3), torch.ones(5)),
            r"curvature \[5\]",
        ),
        (lambda: geodesic_distance(torch.ones(2, 3), torch.ones(2, 3), math.nan), "finite"),
        (lambda: geodesic_distance(torch.ones(2, 3), torch.ones(2, 3), "flat"), "should be a number"),
        (lambda: archlab.build("geometric", vocab_size=9, qk_norm=True), "one length"),
        (lambda: archlab.build("geometric", vocab_size=9, size="smal"), "did you mean 'small'"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ArchlabError, match=cause):
        call()
