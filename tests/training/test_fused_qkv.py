"""An optimizer sees a fused q, k and v as three matrices, so fusing them changes no result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from archlab.training.roles import fused_qkv
from helpers import TINY, same_weights
from null_ideas import FeedForward, Mixer, MuonAndAdamW

EXACT = TINY | {"precision": "fp32", "steps": 10, "n_layers": 1}
WIDTH = EXACT["d_model"]


def having_gradients(optimizer):
    return [
        (x, group["lr"]) for group in optimizer.param_groups for x in group["params"] if x.grad is not None
    ]


def unit(gradient):
    """A matrix is scaled as a whole, so a fused one and its three parts would get different steps."""
    return gradient / (gradient.norm() + 1e-4) if gradient.ndim == 2 else gradient


class Assigning(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    def step(self):
        for weight, lr in having_gradients(self):
            state = self.state[weight]
            state["momentum"] = 0.5 * state.get("momentum", 0) + weight.grad
            weight.data = weight.data - 5 * lr * unit(state["momentum"])


class SharpnessAware(Assigning):
    """As SAM is usually written: it moves the weights in place, and assigns their copies back."""

    def step(self, closure):
        before = {weight: weight.data.clone() for weight, _ in having_gradients(self)}
        for weight in before:
            weight.data.add_(0.05 * unit(weight.grad))
        closure()
        for weight, value in before.items():
            weight.data = value
        super().step()


class Uncopied(Assigning):
    """The same with no copies, which it does not need, since it never writes into a weight."""

    def step(self, closure):
        before = {weight: weight.data for weight, _ in having_gradients(self)}
        for weight, value in before.items():
            weight.data = value + 0.05 * unit(weight.grad)
        closure()
        for weight, value in before.items():
            weight.data = value
        super().step()


@pytest.mark.parametrize(
    ("optimizer", "near"),
    [
        ("muon", 1e-4),
        (MuonAndAdamW, 3e-3),  # torch's Muon rounds to bf16
        (Assigning, 1e-5),
        (SharpnessAware, 1e-5),
        (Uncopied, 1e-5),
    ],
)
def test_a_fused_weight_moves_as_separate_layers_do(optimizer, near, text):
    fused, apart = (
        archlab.train("baseline", text, optimizer=optimizer, **EXACT, **x) for x in ({}, {"mixer": Mixer})
    )
    start = archlab.build(vocab_size=fused.model.vocab_size, **EXACT)
    before, after = (model.stack.blocks[0].attention.qkv.weight for model in (start, fused.model))
    own = apart.model.stack.blocks[0].attention.own
    torch.testing.assert_close(
        after, torch.cat([own.q.weight, own.k.weight, own.v.weight]), atol=near, rtol=0
    )
    assert all(moved.abs().max() > 5 * near for moved in (after - before).chunk(3))
    assert fused.val_loss == pytest.approx(apart.val_loss, abs=near)


@pytest.mark.parametrize("optimizer", ["muon", Assigning, SharpnessAware])
def test_a_run_resumes_exactly(optimizer, text, tmp_path, monkeypatch):
    settings, steps = EXACT | {"optimizer": optimizer}, []
    whole = archlab.train("baseline", text, **settings)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    with pytest.raises(ZeroDivisionError):
        archlab.train("baseline", text, callbacks=[lambda _, row: 1 / (row["step"] - 4)], **settings)
    resumed = archlab.train(
        "baseline", text, callbacks=[lambda _, row: steps.append(row["step"])], **settings
    )
    assert steps[0] == 5 and same_weights(resumed.model, whole.model)


class Stock(nn.MultiheadAttention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads, batch_first=True)

    def forward(self, x, mask):
        return super().forward(x, x, x, attn_mask=mask, need_weights=False)[0]


class NanoGPT(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.c_proj(F.scaled_dot_product_attention(*self.c_attn(x).chunk(3, -1), is_causal=True))


class Telling(torch.optim.SGD):
    """Refuses to be built, with the shapes of the matrices that it was given."""

    def __init__(self, groups, lr):
        shapes = [[*x.shape] for group in groups if group["role"] == "matrix" for x in group["params"]]
        raise ValueError(sorted(shapes))


@pytest.mark.parametrize("how", [{}, {"feed_forward": FeedForward}, {"mixer": Stock}, {"mixer": NanoGPT}])
def test_attention_is_split_and_a_feed_forward_of_the_same_shape_is_not(how, text):
    with pytest.raises(archlab.ArchlabError) as caught:
        archlab.train("baseline", text, optimizer=Telling, d_ff=3 * WIDTH, **EXACT, **how)
    assert str([*[[WIDTH, WIDTH]] * 4, [WIDTH, 3 * WIDTH], [3 * WIDTH, WIDTH]]) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "outputs", "back", "rows"),
    [("to_qkv", 96, 32, [32, 32, 32]), ("qkv", 24, 16, [16, 4, 4]), ("up", 48, 24, None)],
)
def test_q_is_as_wide_as_the_layer_that_leads_back(name, outputs, back, rows):
    holder = torch.nn.ModuleDict({name: torch.nn.Linear(16, outputs), "out": torch.nn.Linear(back, 16)})
    model = archlab.build(vocab_size=9, d_model=16, n_heads=2, n_layers=1)
    model.stack.blocks[0].extra = holder
    assert fused_qkv(model).get(holder[name].weight) == rows
