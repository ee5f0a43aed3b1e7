"""Whatever plain torch allows gives plain torch's value, on the fast path and in the ideas' kernels."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import archlab
from archlab.ideas.curvature.kernel import GeometricKernel
from archlab.ideas.favor.kernel import FavorKernel
from archlab.ideas.linear_attention.delta import chunked_delta, naive_delta
from archlab.model.forward_pass import Mask
from archlab.model.transformer import linear_cross_entropy
from archlab.training.fast import computing, linear, loss
from helpers import SMALL, shaken

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
CPU, CAUSAL = torch.device("cpu"), Mask(causal=True)
TOLERANCE = {"fp32": 2e-4, "bf16": 4e-2}
TARGETS = torch.tensor([3, 1, -100, 4, 19, 0])


@pytest.fixture(autouse=True)
def every_form_on_any_processor(monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(linear, "_WORTH_IT", 1)
    monkeypatch.setattr(loss, "_SMALL_VOCABULARY", 10)


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_close(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype and one.shape == other.shape
        assert (one.float() - other.float()).norm() <= tolerance * (other.float().norm() + 1e-2)


def number(y):
    return y.double().sin().sum()


# Each use takes a function, its inputs, and the context of a forward pass.


def second_derivative(f, xs, forward):
    with forward():
        y = number(f(*xs))
    first = torch.autograd.grad(y, xs, create_graph=True)
    return *first, *torch.autograd.grad(y + sum(x.square().sum() for x in first), xs)


def gradient_within_the_pass(f, xs, forward):
    with forward():
        slope, *_ = torch.autograd.grad(number(f(*xs)), xs, create_graph=True)
        ordinary = torch.autograd.grad(number(f(*xs)), xs)
    return *ordinary, *torch.autograd.grad(slope.square().sum(), xs)


def one_input_from_another(f, xs, forward):
    with forward():
        y = number(f(xs[0] + xs[1].mean(), *xs[1:]))
    return torch.autograd.grad(y, xs, create_graph=True)


def two_backward_passes(f, xs, forward):
    with forward():
        y = f(*xs)
    return *torch.autograd.grad(number(y), xs, retain_graph=True), *torch.autograd.grad(y.sum(), xs)


def batched_gradients(f, xs, forward):
    with forward():
        y = f(*xs)
    pushes = drawn((2, *y.shape))[0].detach().to(y.dtype)
    mapped = torch.vmap(lambda push: torch.autograd.grad(y, xs, push, retain_graph=True))(pushes)
    return *mapped, *torch.autograd.grad(y, xs, pushes, is_grads_batched=True)


def forward_mode(f, xs, forward):
    with forward(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(x, x.detach().cos()) for x in xs)))


def transforms(f, xs, forward):
    with forward():
        rows = torch.stack([xs[0], xs[0] / 2])
        each = torch.vmap(torch.func.grad(lambda x: number(f(x, *xs[1:]))))(rows)
        return each, *torch.func.jvp(f, tuple(xs), tuple(x.cos() for x in xs))


def checkpointed(f, xs, forward, reentrant):
    with forward():
        y = checkpoint(f, *xs, use_reentrant=reentrant)
    number(y).backward()
    return y, *(x.grad for x in xs)


def hooked_and_edited(f, xs, forward):
    given = [x * 1 for x in xs]
    given[1].register_hook(lambda grad: 3 * grad)
    with forward():
        y = f(*given)
    y.register_hook(torch.neg)
    return torch.autograd.grad(number(y.clone().mul_(2)), xs, create_graph=True)


def compiled(f, xs, forward):
    torch.compiler.reset()
    with forward():
        y = torch.compile(lambda *given: f(*given), backend="aot_eager", fullgraph=True)(*xs)
    return y, *torch.autograd.grad(number(y), xs)


def nested_autocast(f, xs, forward, **inner):
    with forward(), torch.autocast("cpu", **inner):
        y = f(*xs)
    return y, *torch.autograd.grad(number(y), xs)


USES = {
    use.__name__: use
    for use in (
        second_derivative,
        gradient_within_the_pass,
        one_input_from_another,
        two_backward_passes,
        batched_gradients,
        forward_mode,
        transforms,
        hooked_and_edited,
        compiled,
    )
}
USES |= {f"checkpoint, reentrant={x}": partial(checkpointed, reentrant=x) for x in (False, True)}
USES |= {"autocast off": partial(nested_autocast, enabled=False)}
USES |= {"autocast to fp16": partial(nested_autocast, dtype=torch.float16)}
FORMS = {
    "linear": (F.linear, [(2, 3, 8), (5, 8), (5,)]),
    "norm": (lambda x, gain: F.rms_norm(x, (8,), gain), [(2, 3, 8), (8,)]),
    "attention": (partial(F.scaled_dot_product_attention, is_causal=True), [(1, 2, 5, 4)] * 3),
    "short attention": (partial(F.scaled_dot_product_attention, is_causal=True), [(1, 2, 8, 8)] * 3),
    "loss": (lambda x, weight: linear_cross_entropy(x, weight / 4, TARGETS), [(6, 8), (20, 8)]),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", FORMS)
def test_a_fast_form_gives_what_torch_gives(form, use, precision):
    f, shapes = FORMS[form]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel has only a first derivative
        found, expected = (
            USES[use](f, drawn(*shapes), partial(computing, CPU, precision, fast)) for fast in (True, False)
        )
    assert_close(found, expected, TOLERANCE[precision])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_a_result_can_be_viewed_and_edited_as_torchs_can(form, precision):
    def result(fast):
        xs = drawn(*shapes)
        with computing(CPU, precision, fast):
            y = f(*(x.transpose(-2, -3).contiguous().transpose(-2, -3) if x.ndim > 2 else x for x in xs))
        strides = y.stride()[1:]
        y = y if "attention" in form else y.mul_(2)  # torch's own attention keeps its result for backward
        return strides, torch.autograd.grad(number(y), xs)

    f, shapes = FORMS[form]
    (ours, found), (theirs, expected) = result(True), result(False)
    assert ours == theirs
    assert_close(found, expected, TOLERANCE[precision])


def test_an_input_that_torch_would_not_keep_can_be_edited():
    x, weight, gain = drawn((3, 8), (8, 8), (8,))
    learning, fixed = x * 1, x.detach().clone()
    with computing(CPU):
        y = F.linear(learning, weight.detach()) + F.rms_norm(fixed, (8,), gain)
    learning += 1
    fixed += 1
    expected = weight.sum(0).expand(3, 8), F.rms_norm(x, (8,)).sum(0)
    assert_close(torch.autograd.grad(y.sum(), (x, gain)), expected, 1e-5)


def test_compiled_code_with_a_break_compiles_no_more_than_without_the_fast_path():
    def broken(x, gain):
        y = F.rms_norm(x.cos(), (8,), gain)
        return y[y > 0].sum() * len(y.tolist()) + y.sin().mean()

    def counting(graph, _):
        graphs[-1] += 1
        return graph

    graphs, found = [], []
    for fast in (True, False):
        graphs.append(0)
        torch.compiler.reset()
        xs = drawn((3, 8), (8,))
        with computing(CPU, fast=fast):
            found.append(torch.autograd.grad(torch.compile(broken, backend=counting)(*xs), xs))
    assert graphs[0] == graphs[1]
    assert_close(*found, 1e-5)


def test_a_flop_counter_sees_every_product():
    x, weight = drawn((3, 8), (5, 8))
    with computing(CPU), FlopCounterMode(display=False) as counter:
        F.linear(x, weight)
    assert counter.get_total_flops() == 2 * 3 * 8 * 5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("learning", [True, False])
@pytest.mark.parametrize("scale", [1, 100])  # at 100, the targets' probabilities are too small for a float
def test_the_chunked_loss_with_ignored_and_hopeless_targets(learning, scale, precision):
    x, weight = drawn((6, 8), (20, 8))
    with computing(CPU, precision), torch.set_grad_enabled(learning):
        found = linear_cross_entropy(scale * x, weight, TARGETS)
    assert not learning or "_ChunkedLoss" in found.grad_fn.name()
    assert_close([found], [F.cross_entropy(scale * x @ weight.T, TARGETS)], TOLERANCE[precision])


def test_a_batch_with_no_target_has_no_gradient():
    xs = drawn((6, 8), (20, 8))
    with computing(CPU):
        found = linear_cross_entropy(*xs, torch.full((6,), -100))
    assert not any(grad.any() for grad in torch.autograd.grad(found, xs))


class Written(nn.Module):
    """A kernel by its written-out weights."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, q, k, v, mask):
        return self.kernel.weights(q, k, mask) @ v


def curved(written):
    kernel = GeometricKernel(torch.zeros(3), scale=0.4)
    module, name = (Written(kernel), "kernel.rho") if written else (kernel, "rho")
    signs = torch.tensor([-0.3, 0.0, 0.3])
    return lambda q, rho, k, v: functional_call(module, {name: signs * rho.exp()}, (q, k, v, CAUSAL))


def favor(written):
    kernel = FavorKernel(4, 8)

    def by_definition(q, k, v):
        ours, theirs = (
            (x @ kernel.directions.T / 4**0.25 - x.square().sum(-1, True) / 4).exp() for x in (q, k)
        )
        weights = (ours @ theirs.mT).tril()
        return weights @ v / weights.sum(-1, keepdim=True)

    return by_definition if written else lambda q, k, v: kernel(q, k, v, CAUSAL)


def delta(written):
    rule = naive_delta if written else chunked_delta
    return lambda q, k, v, a, b: rule(q, F.normalize(k, dim=-1), v, -F.softplus(a) / 8, b.sigmoid())[0]


KERNELS = {
    curved: [(1, 3, 35, 4), (3,), (1, 3, 35, 4), (1, 3, 35, 4)],
    favor: [(1, 2, 70, 4)] * 3,
    delta: [(1, 2, 35, 4)] * 3 + [(1, 2, 35, 1)] * 2,
}


@pytest.mark.parametrize("use", [use for use in USES if "autocast" not in use])
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_ideas_kernel_gives_what_its_plain_twin_gives(kernel, use):
    found = USES[use](kernel(False), drawn(*KERNELS[kernel]), partial(computing, CPU))
    if use == "compiled":  # compiling the twin would only take time
        xs = drawn(*KERNELS[kernel])
        y = kernel(True)(*xs)
        expected = y, *torch.autograd.grad(number(y), xs)
    else:
        expected = USES[use](kernel(True), drawn(*KERNELS[kernel]), nullcontext)
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    "variant",
    ["baseline", "favor-local", "geometric", "gated-delta", "taylor", "poh-full", "time-indexed-ssm"],
)
def test_a_models_hessian_is_the_slope_of_its_gradient(variant):
    def gradient(step, **options):
        weights = {name: x + step * direction[name] for name, x in model.named_parameters()}
        with computing(CPU), sdpa_kernel(SDPBackend.MATH):
            y = number(functional_call(model, weights, (ids,)))
        return torch.autograd.grad(y, [*model.parameters()], materialize_grads=True, **options)

    smooth = {"routing": "soft", "share_router": False} if variant == "poh-full" else {}
    model = shaken(archlab.build(variant, vocab_size=12, **SMALL, **smooth)).double()
    ids = torch.randint(12, (2, 8), generator=torch.Generator().manual_seed(0))
    names, weights = zip(*model.named_parameters(), strict=True)
    direction = {
        name: x.detach().double() for name, x in zip(names, drawn(*(x.shape for x in weights)), strict=True)
    }
    along = sum(
        (x * y).sum() for x, y in zip(gradient(0, create_graph=True), direction.values(), strict=True)
    )
    found = torch.cat([x.flatten() for x in torch.autograd.grad(along, weights, materialize_grads=True)])
    expected = torch.cat(
        [(x - y).flatten() / 2e-7 for x, y in zip(gradient(1e-7), gradient(-1e-7), strict=True)]
    )
    assert_close([found], [expected], 1e-4)


class Relay(nn.Module):
    """Each layer hands its values on to the next."""

    def __init__(self, n_heads, head_dim):
        super().__init__()

    def forward(self, q, k, v, mask, shared):
        earlier = shared.setdefault("values", [])
        mixed = v * earlier[-1].cos() if earlier else v
        earlier.append(v)
        return F.scaled_dot_product_attention(q, k, mixed, attn_mask=~mask)


class Stack(nn.Module):
    def __init__(self, make_block, n_layers, reentrant=None, together=1, tied=False):
        super().__init__()
        blocks = [make_block()] * 4 if tied else [make_block() for _ in range(4)]
        self.stretches = nn.ModuleList(
            nn.Sequential(*blocks[i : i + together]) for i in range(0, 4, together)
        )
        self.reentrant = reentrant

    def forward(self, x):
        for blocks in self.stretches:
            x = blocks(x) if self.reentrant is None else checkpoint(blocks, x, use_reentrant=self.reentrant)
        return x


class Passes(nn.Module):
    def __init__(self, d_model, reentrant=None):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, stack, x):
        for _ in range(2):
            x = stack(x) if self.reentrant is None else checkpoint(stack, x, use_reentrant=self.reentrant)
        return x


def gradients_of_two_passes(precision, fast, **settings):
    model = shaken(archlab.build(vocab_size=12, dropout=0.1, **SMALL, **settings))
    ids = torch.randint(12, (2, 8), generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng(), computing(CPU, precision, fast):
        torch.manual_seed(0)
        y = number(model(ids, padding_mask=torch.arange(8).expand(2, 8) % 3 == 1)) + number(model(ids))
    y.backward(retain_graph=True)
    y.backward()
    return [torch.cat([x.grad.flatten() for x in model.parameters()])]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "reentrant, settings",
    [
        (True, {"stack": Stack}),
        (True, {"stack": Stack, "together": 2}),
        (True, {"passes": Passes}),
        (False, {"stack": Stack}),
        (False, {"stack": Stack, "kernel": Relay}),
        (False, {"stack": Stack, "kernel": Relay, "together": 2, "tied": True}),
        (False, {"passes": Passes, "kernel": Relay}),
    ],
)
def test_checkpointed_blocks_get_the_mask_and_shared_of_their_own_pass(reentrant, settings, precision):
    found = gradients_of_two_passes(precision, True, reentrant=reentrant, **settings)
    expected = gradients_of_two_passes(precision, False, **settings)
    assert_close(found, expected, 1e-4 if precision == "fp32" else 0.1)


def test_a_reentrant_checkpoint_is_refused_where_it_would_lose_gradients():
    with pytest.raises(archlab.ArchlabError, match="use_reentrant=False"):
        gradients_of_two_passes("fp32", True, stack=Stack, kernel=Relay, reentrant=True)
