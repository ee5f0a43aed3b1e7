"""What would do nothing is refused, and a request that does something is not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from archlab.studies.entrants import enter, read_variants
from helpers import SMALL, TINY, resolve


class Gated(nn.Module):
    def __init__(self, d_model, d_ff, sharpness=1.0, forgotten=1):
        super().__init__()
        self.up, self.down = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)
        self.sharpness, self.forgotten = sharpness, forgotten

    def forward(self, x):
        return self.down(F.silu(self.sharpness * self.up(x)))


class Asking(Gated):
    def __init__(self, d_model, d_ff, activation):
        super().__init__(d_model, d_ff)


class Holding(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.inner = archlab.FeedForward(d_model, d_ff)

    def forward(self, x):
        return self.inner(x)


class Routed(Holding):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        self.parameter_roles = {"inner.up": "router"}


class Turning(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.out = nn.Linear(d_model, d_model)

    def forward(self, x, rotate):
        return self.out(rotate(x[:, None])[:, 0])


class Bigram(nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)


def planned(variants, text, grid=None, equal="steps", **settings):
    return enter(read_variants(variants), text, TINY | settings, grid=grid, equal=equal)[0]


IDLE = [
    ({"feed_forward": Gated}, {"activation": "gelu"}),
    ({"feed_forward": Gated}, {"ff_bias": False}),
    ({"feed_forward": Gated}, {"router_lr_scale": 0.5}),
    ({"layers": [{"feed_forward": Gated}]}, {"activation": "gelu"}),
    ({"layers": [{"activation": "relu2"}]}, {"activation": "gelu"}),
    ({"mixer": Turning}, {"qk_bound": 2.0}),
    ({"mixer": Turning}, {"attention_bias": False}),
    ({"block": Turning}, {"norm_position": "post"}),
    ({"model": Bigram}, {"dropout": 0.3}),
    ({"model": Bigram}, {"tie_embeddings": False}),
    ({"optimizer": torch.optim.AdamW}, {"beta1": 0.1}),
    ({"positions": "none"}, {"rotary_base": 50}),
    ({"task": "parse", "encoder": "bilstm"}, {"activation": "gelu"}),
    ({}, {"n_features": 8}),
]
ACTING = [
    ({"feed_forward": Asking}, {"activation": "gelu"}),
    ({"feed_forward": Holding}, {"activation": "gelu"}),
    ({"feed_forward": Routed}, {"router_lr_scale": 0.5}),
    ({"layers": [{"feed_forward": Gated}, {}]}, {"activation": "gelu"}),
    ({}, {"layers": [{"mixer": Turning, "activation": "gelu"}, {}]}),
    ({"mixer": Turning}, {"rotary_base": 50}),
    ({"mixer": Turning}, {"qk_norm": False}),
    ({"model": Bigram}, {"d_model": 32}),
    ({"task": "parse"}, {"activation": "gelu"}),
]


@pytest.mark.parametrize(("variant", "setting"), IDLE)
def test_an_idle_setting_is_refused_at_every_door(variant, setting):
    refused = partial(
        pytest.raises, archlab.ArchlabError, match=f"{min(setting)} has no effect.*leave it out"
    )
    with refused():
        archlab.register("mine", **variant, **setting)
    with refused():
        archlab.train(**TINY, **variant, **setting)
    with refused():
        archlab.sweep([variant | setting], **TINY)


@pytest.mark.parametrize(("variant", "setting"), ACTING)
def test_a_setting_that_is_used_is_not_refused(variant, setting):
    archlab.register("mine", **variant, **setting)
    resolve("baseline", SMALL | variant | setting)


def test_a_layers_idle_choice_is_refused():
    with pytest.raises(archlab.ArchlabError, match="activation has no effect on its layer"):
        archlab.register("mine", layers=[{"feed_forward": Gated, "activation": "gelu"}, {}])


def test_a_stored_runs_settings_give_that_run_again_even_if_its_part_was_never_registered():
    stored = resolve("baseline", SMALL | {"feed_forward": Gated, "sharpness": 2.0}).model_dump()
    assert resolve("baseline", stored).model_dump() == stored


def test_a_studys_setting_goes_to_the_variants_that_it_acts_on(text):
    archlab.register("mine", feed_forward=Gated)
    variants = ["baseline", "mine", "favor"]
    given = {x.label: x.job for x in planned(variants, text, activation="gelu", n_features=8)}
    plain = {x.label: x.job for x in planned(variants, text)}
    assert given["mine"].id == plain["mine"].id
    assert [x.settings.activation for x in given.values()] == ["gelu", "relu", "gelu", "gelu"]
    assert [x.settings.n_features for x in given.values()] == [None, None, 8, None]
    with pytest.raises(archlab.ArchlabError, match="n_features has no effect"):
        planned(["baseline", "mine"], text, n_features=8)


def test_a_grid_tries_a_setting_only_where_it_acts(text):
    variants = {"baseline": {}, "mine": {"feed_forward": Gated}}
    found = planned(variants, text, grid={"activation": ["relu", "gelu"]})
    assert [(x.label, x.point) for x in found] == [
        ("baseline", {"activation": "relu"}),
        ("baseline", {"activation": "gelu"}),
        ("mine", {}),
    ]
    variants = {"baseline": {}, "slow": {"beta2": 0.5}}
    found = planned(variants, text, grid={"optimizer": ["adamw", "sgd"], "momentum": [0.5, 0.9]})
    assert [tuple(x.point.values()) for x in found] == [("adamw",), ("sgd", 0.5), ("sgd", 0.9)] * 2
    with pytest.raises(archlab.ArchlabError, match="beta2 has no effect"):
        planned(variants, text, grid={"momentum": [0.5, 0.9]}, optimizer="sgd")


def test_variants_that_come_to_the_same_thing_are_refused(text):
    archlab.register("gelu", activation="gelu")
    with pytest.raises(archlab.ArchlabError, match="differ only in activation"):
        planned({"a": {"feed_forward": Gated}, "gelu": {"feed_forward": Gated}}, text)
    with pytest.raises(archlab.ArchlabError, match="gives both the same depth"):
        planned(["baseline", "tied"], text, depth="stacked")
    with pytest.raises(archlab.ArchlabError, match="gelu was registered with activation='gelu'"):
        planned(["baseline", "gelu"], text, activation="relu2")


def test_a_deliberate_repeat_and_a_levelled_twin_are_let_be(text):
    planned({"baseline": {}, "again": {}, "relu": {"activation": "relu"}, "same": {"d_model": 16}}, text)
    planned(["baseline", "geometric"], text, qk_norm=False)
    archlab.register("mine", feed_forward=Gated, d_ff=24, init_std=0.1)
    planned(["mine"], text, equal="parameters")


def test_training_shows_an_option_that_is_never_used(text):
    how = TINY | {"seeds": 2, "steps": 2, "tune": False, "audit": False, "workers": 1}
    options = {"same": {}, "again": {}, "used": {"sharpness": 2.0}, "unused": {"forgotten": 2}}
    variants = {"baseline": {}} | {label: {"feed_forward": Gated, **x} for label, x in options.items()}
    with pytest.warns(archlab.ArchlabWarning, match="forgotten changed nothing"):
        table = archlab.compare(variants, text, **how).table
    assert [*table.variant[table.caveat.str.contains("very same loss")]] == ["unused"]
    with pytest.raises(archlab.ArchlabError, match="warmup had no effect"):
        archlab.compare({"baseline": {}, "warm": {"warmup": 0.01}}, text, **how)


@pytest.mark.parametrize(
    ("slot", "arguments", "cause"),
    [
        ("feed_forward", "d_model, mult=4", "gets d_ff as its `mult`"),
        ("feed_forward", "d_model, hidden_mult=4", "gets d_ff as its `hidden_mult`"),
        ("feed_forward", "d_model, kernel_size=3", "gets d_ff as its `kernel_size`"),
        ("mixer", "d_model, causal=True", "gets n_heads as its `causal`"),
        ("mixer", "d_model, head_dim=8", "gets n_heads as its `head_dim`"),
        ("norm", "eps=1e-5", "gets d_model as its `eps`"),
        ("norm", "d_model, layer_index=0", "default layer_index=0"),
        ("norm", "d_model, max_seq_len=4", "default max_seq_len=4"),
        ("feed_forward", "dim=8, hidden_dim=None", None),
        ("mixer", "dim, num_heads=8, max_seq_len=1024", None),
        ("feed_forward", "d, *, mult=4", None),
        ("feed_forward", "a, b", None),
    ],
)
def test_an_option_in_a_sizes_place_is_refused(slot, arguments, cause):
    part = eval(f"lambda {arguments}: torch.nn.Identity()")
    archlab.register("mine", **{slot: part})  # which a stored run of it needs
    if cause:
        with pytest.raises(archlab.ArchlabError, match=cause):
            resolve("mine", SMALL)
    else:
        resolve("mine", SMALL)


def test_layers_that_would_be_left_out_are_refused_once_the_depth_is_known():
    archlab.register("mine", layers=[{}] * 5 + [{"activation": "gelu"}])
    resolve("mine", {"n_layers": 6})
    with pytest.raises(archlab.ArchlabError, match="lists 6 layers"):
        resolve("mine", {})
