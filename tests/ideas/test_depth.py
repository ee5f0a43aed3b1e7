import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.ideas.depth_as_time.analysis import dynamics
from archlab.ideas.depth_as_time.generators import Offsets, time_embedding
from archlab.ideas.depth_as_time.state_space import scan
from archlab.model.forward_pass import Mask
from helpers import SMALL, TINY, count_parameters, rng, shaken

PUBLISHED = {"vocab_size": 256, "d_model": 256, "n_layers": 6, "norm": "layer", "positions": "none"}
PUBLISHED |= {"attention_bias": False, "tie_embeddings": False, "qk_norm": False}
IDS, CAUSAL = torch.randint(20, (2, 9), generator=rng(0)), Mask(True)


def model_of(variant, **settings):
    return shaken(archlab.build(variant, vocab_size=20, **SMALL | {"n_layers": 3} | settings)).double()


def test_the_published_parameter_counts():
    assert count_parameters(archlab.build("time-indexed", d_ff=256, **PUBLISHED)) == 715_840
    assert count_parameters(archlab.build("neural-ode", **PUBLISHED)) == pytest.approx(51.5e6, rel=0.01)


def test_the_time_embedding():
    waves = [1000 * 0.25 * 10000 ** (-j / 32) for j in range(32)]
    wanted = [0.25, *map(math.sin, waves), *map(math.cos, waves)]
    assert time_embedding(torch.tensor([0.25]), 1000)[0].tolist() == pytest.approx(wanted)


def temporal_norm(offsets, e, x):
    gain, shift = (part[0] for part in offsets(e).values())
    return (1 + gain) * F.layer_norm(x, [16]) + shift


@pytest.mark.parametrize("settings", [{}, {"gates": "mlp"}, {"time_constant": True}])
def test_gates_folded_into_weights_equal_gates_on_activations(settings):
    model = model_of("time-indexed", norm="layer", **settings)
    stack, block, x = model.stack.own, model.stack.own.block, model.embed(IDS)
    for t in [1, 1, 1] if model.config.time_constant else [1 / 3, 2 / 3, 1]:
        e = time_embedding(torch.tensor([t], dtype=torch.float64), 1000)
        g1, g2, g3, g4 = stack.gates(e).values()
        x = x + g2 * block.attention(g1 * temporal_norm(stack.offsets[0], e, x), CAUSAL)
        hidden = block.feed_forward.up(g3 * temporal_norm(stack.offsets[1], e, x)).relu()
        x = x + block.feed_forward.out(g4 * hidden)
    wanted, found = model.head(temporal_norm(model.norm.own.offsets, e, x)), model(IDS)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), model.parameters()) for y in (found, wanted))
    )


@pytest.mark.parametrize("steps", [3, 5])
def test_the_ode_takes_euler_steps_with_parallel_branches(steps):
    model = model_of("neural-ode", norm="layer")
    stack, x = model.stack.own, model.embed(IDS)
    for i in range(steps):
        e, block = (
            time_embedding(torch.tensor([(i + 1) / steps], dtype=torch.float64), 1000),
            model_of("neural-ode", norm="layer").stack.own.block,
        )
        for offsets in stack.offsets[2:]:
            for name, part in offsets(e).items():
                block.get_parameter(name).data += part[0]
        a, b = (temporal_norm(offsets, e, x) for offsets in stack.offsets[:2])
        x = x + (block.attention(a, CAUSAL) + block.feed_forward(b)) / steps
    torch.testing.assert_close(dynamics.with_steps(model, steps).stack(model.embed(IDS)), x)


def test_tied_is_a_stack_of_equal_blocks():
    tied, stacked = model_of("tied"), model_of("baseline")
    for block in stacked.stack.blocks:
        block.load_state_dict(tied.stack.own.block.state_dict())
    torch.testing.assert_close(tied.stack(tied.embed(IDS)), stacked.stack(tied.embed(IDS)))


def recurrence(u, rate):
    states = [0 * u[..., 0]]
    for step in u.unbind(-1):
        states.append(rate.exp()[:, None] * states[-1] + step)
    return torch.stack(states[1:], -1)


@given(st.sampled_from([1, 2, 31, 32, 33, 64, 100, 1060]), st.integers(0, 9))
def test_the_scan_equals_its_recurrence_in_value_and_gradient(length, seed):
    u, pull = torch.randn(2, 4, 2, length, generator=rng(seed), dtype=torch.float64)
    inputs = (
        u.requires_grad_(),
        torch.tensor([-1e-4, -0.05, -2, -80], dtype=torch.float64, requires_grad=True),
    )
    found, wanted = scan(*inputs), recurrence(*inputs) + 0 * inputs[1].sum()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, pull) for y in (found, wanted)))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_state_space_layer_is_its_formula_and_stable_at_length_4096(bf16):
    layer = model_of("baseline", feed_forward="ssm", ssm_states=8).stack.blocks[0].feed_forward.own
    layer.interval.data[:2], layer.decay.data[:2] = torch.tensor([-30.0, 30.0]), torch.tensor([-30.0, 30.0])
    x, interval = torch.randn(1, 4096, 16, generator=rng(0)).double(), F.softplus(layer.interval) + 1e-4
    with torch.no_grad():
        h = recurrence((interval * layer.up(x)).permute(2, 0, 1), -interval * F.softplus(layer.decay))
        wanted = layer.out(h.permute(1, 2, 0)) + layer.skip * x
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        found = layer.float()(x.float(), CAUSAL)
    assert (found - wanted).norm() < (2e-2 if bf16 else 1e-5) * wanted.norm()
    assert all(g.isfinite().all() for g in torch.autograd.grad(found.square().mean(), layer.parameters()))


@pytest.mark.parametrize("kernel", [{"attention": "favor"}, {"attention": "geometric", "qk_norm": False}])
@pytest.mark.parametrize("variant", ["time-indexed-ssm", "neural-ode"])
def test_schemes_combine_with_kernels(text, variant, kernel):
    run = archlab.train(variant, text, **TINY | kernel | {"steps": 20})
    assert run.val_loss < run.history.loss[0] - 0.3
    assert run.generate("the", 12) == run.generate("the", 12, cache=False)


def test_generation_makes_its_weights_once_and_never_keeps_stale_ones(text, monkeypatch):
    run, calls, usual = archlab.train("neural-ode", text, **TINY), [], Offsets.forward
    monkeypatch.setattr(Offsets, "forward", lambda self, e: calls.append(self) or usual(self, e))
    run.generate("the", 40)  # past the context, where there is no cache
    assert len(calls) == len(set(calls)) == 7
    with torch.no_grad():
        assert not torch.equal(run.model(IDS), shaken(run.model)(IDS)) and len(calls) == 21


def test_lyapunov_exponents_of_a_linear_system():
    rates, basis = torch.tensor([0.7, -0.2, -1.5]).double(), torch.randn(3, 3, generator=rng(0)).double()
    system = basis @ rates.diag() @ basis.inverse()
    found = dynamics.lyapunov_exponents(system.expand(10_000, 3, 3), 0.1)
    torch.testing.assert_close(found, (1 + 0.1 * rates).log() / 0.1, atol=5e-3, rtol=0)
    for steps in (6, 1000):  # in a short time too, when the axes are not the directions that stretch
        shear = torch.tensor([[0, 0.1], [0.1, 0]]).expand(steps, 2, 2)
        assert dynamics.lyapunov_exponents(shear, 1 / steps).tolist() == pytest.approx([0.1, -0.1], abs=1e-3)
    spiral = torch.tensor([[-0.3, 2.0], [-2.0, -0.3]]).expand(100, 2, 2)
    assert dynamics.lyapunov_exponents(spiral, 1e-4).tolist() == pytest.approx([-0.3, -0.3], abs=1e-3)


def test_jacobians_and_spectra_equal_the_direct_ones():
    model = model_of("neural-ode")
    weights, x = model.stack.own.schedule()[0], model.embed(IDS[:1]).detach()
    whole = torch.autograd.functional.jacobian(lambda x: 3 * (model.stack.own.step(weights, x) - x)[0, -1], x)
    torch.testing.assert_close(dynamics.token_jacobians(model, IDS[0])[0], whole[:, 0].transpose(0, 1))
    at = {name: value[0].detach() for name, value in model.stack.own.weights_at(torch.tensor([0.5])).items()}
    (q, k, v), out = (
        (part[8:] for part in at["attention.qkv.weight"].chunk(3)),
        at["attention.out.weight"][:, 8:],
    )
    table = dynamics.circuit_spectra(model, [0.5]).query("head == 1")
    for circuit, matrix in {"QK": q.T @ k, "OV": out @ v}.items():
        wanted = sorted(torch.linalg.eigvals(matrix).tolist(), key=abs)[8:]
        assert sorted(table[table.circuit == circuit].real) == pytest.approx(sorted(z.real for z in wanted))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: model_of("tied", learning_rule="hybrid"), "depth='tied'"),
        (lambda: model_of("neural-ode", norm_position="post"), "post-norm"),
        (lambda: model_of("neural-ode", ortho_lambda=1), "generates them"),
        (lambda: model_of("time-indexed-ssm")(IDS, mask=torch.eye(9) > 0), "custom mask"),
        (lambda: dynamics.with_steps(model_of("baseline"), 2), "not a time"),
    ],
)
def test_what_makes_no_sense_is_refused(call, cause):
    with pytest.raises(archlab.ArchlabError, match=cause):
        call()
