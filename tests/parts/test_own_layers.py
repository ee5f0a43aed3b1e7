"""A user's kernel or mixer inside the model, against the built-in layer that it rewrites."""

import pytest
import torch
from torch import nn

import archlab
from archlab.runs.job import Job
from helpers import SMALL, TINY, shaken
from own_layers import Leaky, MaskedMixer, Mixer, Plain, Tempered

IDS = torch.randint(20, (3, 16), generator=torch.Generator().manual_seed(0))


def build(variant, **settings):
    return archlab.build(variant, vocab_size=20, **SMALL | settings)


def trainer(variant, text, **settings):
    return Job.read(variant, text, TINY | {"precision": "fp32"} | settings).trainer()


@pytest.mark.parametrize("settings", [{}, {"depth": "ode"}, {"inner_iters": 3, "halting": True}])
def test_a_plain_kernel_is_the_built_in_one(settings):
    archlab.register("mine", kernel=Plain)
    padding = torch.arange(16).expand(3, 16) >= torch.tensor([[16], [9], [3]])
    ours, theirs = (
        shaken(build(name, **settings))(IDS, padding_mask=padding) for name in ("mine", "baseline")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layer", [Mixer, MaskedMixer])
@pytest.mark.parametrize(
    "settings", [{}, {"depth": "tied"}, {"inner_iters": 3, "halting": True, "halt_threshold": 0.53}]
)
def test_a_plain_mixer_starts_as_its_twin(layer, settings):
    archlab.register("mine", mixer=layer)
    models = [build(name, init_std=0.3, **settings) for name in ("mine", "mixer-twin")]
    for model in models if "halting" in settings else ():
        model.passes.own.halt_weight.data.copy_(torch.linspace(-2, 2, 16))
    torch.testing.assert_close(models[0](IDS), models[1](IDS), atol=1e-4, rtol=1e-4)
    assert "halting" not in settings or len(models[0].passes.own.steps.unique()) > 1


def test_a_layers_own_start_is_kept():
    class Started(Mixer):
        def __init__(self, d_model, n_heads):
            super().__init__(d_model, n_heads)
            nn.init.eye_(self.v.weight)
            self.back.bias.data.fill_(2.0)

    archlab.register("mine", mixer=Started)
    own = build("mine").stack.blocks[0].attention.own
    assert torch.equal(own.v.weight, torch.eye(16)) and (own.back.bias == 2).all()
    assert not own.q.bias.any() and 0.015 < own.q.weight.std() < 0.025


def test_other_ways_of_starting_a_weight_are_kept_too():
    class Shut(nn.Linear):
        def reset_parameters(self):
            nn.init.zeros_(self.weight), nn.init.constant_(self.bias, 3.0)

    class Started(Mixer):
        def __init__(self, d_model, n_heads):
            super().__init__(d_model, n_heads)
            self.back, self.v.weight = Shut(d_model, d_model), nn.Parameter(torch.empty(d_model, d_model))
            nn.init.orthogonal_(self.v.weight)
            self.k.weight = nn.Parameter(torch.eye(d_model)).requires_grad_(False)

    archlab.register("mine", mixer=Started)
    own = build("mine").stack.blocks[0].attention.own
    assert (
        not own.back.weight.any() and (own.back.bias == 3).all() and torch.equal(own.k.weight, torch.eye(16))
    )
    torch.testing.assert_close(own.v.weight @ own.v.weight.T, torch.eye(16))


def test_torchs_attention_as_a_mixer_is_the_twin_in_loss_and_flops(text):
    class Stock(nn.MultiheadAttention):
        def __init__(self, d_model, n_heads):
            super().__init__(d_model, n_heads, batch_first=True)

        def forward(self, x, mask):
            return super().forward(x, x, x, attn_mask=mask, need_weights=False)[0]

    archlab.register("mine", mixer=Stock)
    ours, twin = (archlab.train(name, text, precision="fp32", **TINY) for name in ("mine", "mixer-twin"))
    assert ours.flops_per_token == twin.flops_per_token and ours.val_loss == pytest.approx(
        twin.val_loss, abs=1e-3
    )


def test_a_layer_that_cannot_be_scored_is_refused_before_it_trains(text):
    class Chunked(Mixer):
        def forward(self, x):
            return super().forward(x.view(len(x), -1, 8, x.shape[-1]).flatten(0, 1)).view_as(x)

    archlab.register("mine", mixer=Chunked)
    with pytest.raises(
        archlab.ArchlabError, match=r"scoring needs a window of \d+ tokens, on which Chunked fails"
    ):
        archlab.train("mine", text, **TINY)
    assert archlab.list_runs().empty


def test_complex_parameters_train_and_stored_settings_repeat_the_run(text):
    class Turning(Plain):
        def __init__(self, n_heads, head_dim, start=1.0):
            super().__init__(n_heads, head_dim)
            self.z = nn.Parameter(torch.full((1,), start + 1j))

        def forward(self, q, k, v, mask):
            return super().forward(q, k, v * self.z.abs(), mask)

    archlab.register("mine", kernel=Turning)
    run = archlab.train("mine", text, start=2.0, **TINY)
    assert archlab.train("mine", text, **run.settings).id == run.id
    assert run.model.stack.blocks[0].attention.kernel.own.z != 2 + 1j


def test_options_and_the_settings_that_a_layer_asks_for():
    class Asking(Plain):
        def __init__(self, n_heads, head_dim, max_seq_len, steps=1, window=2):
            super().__init__(n_heads, head_dim)
            self.got = n_heads, head_dim, max_seq_len, steps, window

    def got(**settings):
        return build("mine", **settings).stack.blocks[0].attention.kernel.own.got

    archlab.register("mine", kernel=Asking, steps=5)
    assert got() == got(steps=9) == (2, 8, 16, 5, 2)
    assert got(window=3, options={"steps": 7}) == (2, 8, 16, 7, 3)
    longer = Job.read("mine", "embedded", TINY).but(max_seq_len=5).trainer().model
    assert longer.stack.blocks[0].attention.kernel.own.got[2] == 5
    with pytest.raises(archlab.ArchlabError, match="did you mean 'window'"):
        got(windw=3)


def test_a_layer_with_any_options_does_not_swallow_a_misspelt_setting():
    class Open(Plain):
        def __init__(self, n_heads, head_dim, **options):
            super().__init__(n_heads, head_dim)
            self.options = options

    archlab.register("mine", kernel=Open, colour="red", n_layers=1)
    (block,) = archlab.build("mine", vocab_size=5, count=2).stack.blocks
    assert block.attention.kernel.own.options == {"colour": "red", "count": 2}
    with pytest.raises(archlab.ArchlabError, match="did you mean 'n_layers'"):
        build("mine", n_layer=3)


class Pulled(Plain):
    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.far = nn.Parameter(torch.tensor(3.0))

    def forward(self, q, k, v, mask):
        self.auxiliary_loss = self.far.square()
        return super().forward(q, k, v, mask)


@pytest.mark.parametrize(
    ("settings", "calls"),
    [({}, 1), ({"depth": "tied"}, 2), ({"inner_iters": 3}, 3), ({"grad_accum": 2}, 1)]
    + [({"learning_rule": rule}, 1) for rule in ("checkpointed", "hybrid", "pure")],
)
def test_each_call_adds_its_auxiliary_loss_to_the_gradient_and_not_to_the_score(text, settings, calls):
    archlab.register("mine", kernel=Pulled)
    ours, theirs = (
        trainer(name, text, grad_clip=0, max_seq_len=4, **settings) for name in ("mine", "baseline")
    )
    assert ours.step()["loss"] == pytest.approx(theirs.step()["loss"], abs=1e-5)
    assert {float(part.far.grad) for part in ours.model.modules() if isinstance(part, Pulled)} == {
        6.0 * calls
    }
    assert archlab.audit(ours.model).passed


def test_a_layer_chooses_its_optimizers(text):
    class Choosy(Mixer):
        optimizers = {"q": "adamw", "table": "muon"}  # noqa: RUF012

        def __init__(self, d_model, n_heads):
            super().__init__(d_model, n_heads)
            self.table, self.other = (nn.Parameter(torch.eye(d_model)) for _ in range(2))

        def forward(self, x):
            return super().forward(x @ self.table @ self.other)

    archlab.register("mine", mixer=Choosy)
    (running := trainer("mine", text)).step()
    by_muon = {
        key.split(".own.")[1]
        for key in running.optimizers.state()
        if "0.attention.own" in key and "momentum" in key
    }
    assert by_muon == {f"{name}/momentum" for name in ("k.weight", "v.weight", "back.weight", "table")}


@pytest.mark.parametrize("how", [{"kernel": Tempered}, {"mixer": Mixer}])
def test_it_passes_the_audit_trains_and_generates(text, how):
    archlab.register("mine", **how)
    assert archlab.audit(build("mine")).findings.empty
    run = archlab.train("mine", text, diagnostics_every=4, **TINY)
    assert run.val_loss < run.history.loss[0] - 0.3
    assert run.generate("the ", 10) == run.generate("the ", 10, cache=False)
    assert any(isinstance(part, *how.values()) for part in run.model.modules())


def test_a_leak_stops_a_comparison_before_it_trains(text):
    archlab.register("mine", kernel=Leaky)
    with pytest.raises(archlab.ArchlabError, match="mine fails the audit: changing tokens"):
        archlab.compare(["mine"], text, **TINY)
    assert archlab.list_runs().empty


class Flat(Plain):
    def forward(self, q, k, v, mask):
        return v.flatten(2)


class Broken(Plain):
    def forward(self, q, k, v, mask):
        return q @ k


class Unbuilt(Plain):
    def __init__(self, n_heads, head_dim, window):
        raise ValueError("no such window")


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        ("baseline", {"kernel": Plain}, "built-in"),
        ("mine", {"kernel": Plain(2, 2)}, "the class, not called"),
        ("mine", {"kernel": Mixer}, r"a kernel has forward\(self, q, k, v, mask\)"),
        ("mine", {"mixer": Plain}, r"a mixer has forward\(self, x\)"),
        ("mine", {"kernel": Plain, "mixer": Mixer}, "not both"),
        ("mine", {"kernel": Plain, "sharpnes": 2}, "did you mean 'sharpness'"),
        ("mine", {"kernel": Plain, "sharpness": print}, "is stored with each run"),
        ("mine", {"kernel": Plain, "base": "favor"}, "takes the place of the kernel"),
        ("mine", {"mixer": Mixer, "positions": "rotary"}, "write a kernel instead"),
        ("mine", {"mixer": Mixer, "task": "sort"}, "a `mask` argument"),
        ("mine", {"kernel": Unbuilt}, "needs its option window"),
        (
            "mine",
            {"kernel": Unbuilt, "window": 1},
            r"cannot be built at line \d+, in __init__: ValueError: no such",
        ),
        ("mine", {"kernel": Flat}, r"should return a tensor \[3, 2, 16, 8\], not \[3, 2, 128\]"),
        ("mine", {"kernel": Broken}, r"Broken fails at line \d+, in forward: RuntimeError"),
    ],
)
def test_mistakes_name_their_cause(name, how, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.register(name, **how)
        build(name)(IDS)
