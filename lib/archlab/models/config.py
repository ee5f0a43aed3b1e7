"""The settings that shape a network."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.models.attention.features import FeatureKind
from archlab.models.attention.geometric import CurvatureStart
from archlab.options import Options

# Trained weights keep their meaning when these change.
KERNEL_SETTINGS = ("attention", "qk_bound", "n_features", "feature_kind", "local_window")


class Layer(Options):
    """A user's layer. `code` is its fingerprint, and `masked` says that a mixer takes a mask."""

    kind: Literal["kernel", "mixer"]
    name: str
    code: str
    options: dict[str, Any]
    masked: bool


class ModelConfig(Options):
    """Defaults are those of `classic`. They are part of run identity and must never change."""

    d_model: int = Field(128, ge=1, description="Width of the residual stream.")
    n_heads: int = Field(4, ge=1, description="Attention heads; must divide d_model.")
    n_layers: int = Field(4, ge=1, le=1024, description="Blocks.")
    d_ff: int | None = Field(None, ge=1, description="Feed-forward width; 4 * d_model if unset.")
    max_seq_len: int = Field(64, ge=1, description="Context length, and the length trained on.")
    dropout: float = Field(0.0, ge=0, lt=1, description="On the embedding and each branch's output.")
    attention_dropout: float = Field(0.0, ge=0, lt=1, description="On the attention weights.")
    norm: Literal["rms", "layer"] = Field("rms", description="RMSNorm or LayerNorm.")
    norm_position: Literal["pre", "post"] = Field("pre", description="Before a branch or after its sum.")
    positions: Literal["learned", "sinusoidal", "rotary", "none"] = Field(
        "learned", description="How order is encoded."
    )
    rotary_base: float = Field(10000.0, ge=1, description="About the longest rotary wavelength, over 2π.")
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2"] = Field(
        "gelu", description="gelu_tanh is GPT-2's approximation; relu2 is ReLU squared."
    )
    bias: bool = Field(True, description="Biases in the blocks' linear layers and in LayerNorm.")
    attention_bias: bool = Field(True, description="Off drops attention's biases alone.")
    ff_bias: bool = Field(True, description="Off drops the feed-forward's biases alone.")
    tie_embeddings: bool = Field(True, description="The output head shares the token embedding.")
    qk_norm: bool = Field(False, description="RMS-normalise each head's queries and keys.")
    zero_init: bool = Field(False, description="Start each branch's output projection at zero.")
    init_std: float = Field(0.02, gt=0, description="Standard deviation of the initial weights.")
    causal: bool = Field(True, description="Hide the future. Switch off only to study a leak.")
    attention: Literal["softmax", "favor", "geometric"] = Field(
        "softmax", description="The kernel; favor is FAVOR+, and geometric scores by geodesic distance."
    )
    qk_bound: float | None = Field(None, gt=0, description="Keep the RMS of each query and key under this.")
    n_features: int | None = Field(
        None, ge=0, le=2**16, description="FAVOR+'s random features; 4 * d_model / n_heads if unset."
    )
    feature_kind: FeatureKind = Field("orthogonal", description="antithetic is orthogonal, in ± pairs.")
    local_window: int = Field(0, ge=0, le=2**16, description="Nearest keys that FAVOR+ weighs exactly.")
    curvature_start: CurvatureStart = Field("published", description="Each head's curvature at step 0.")
    learn_curvature: bool = Field(True, description="Off keeps each head's curvature at its start.")
    point_scale: float = Field(1.0, gt=0, description="About the length of geometric's q and k at step 0.")
    distance_temperature: float = Field(1.0, gt=0, description="Each head's τ at step 0; it is learned.")
    routing: Literal["none", "soft", "topk", "uniform"] = Field(
        "none", description="How each token weighs the heads; uniform is the control, with no router."
    )
    route_topk: int = Field(2, ge=1, description="Heads that a token keeps under topk routing.")
    route_temp: float = Field(1.0, gt=0, description="Divides the router's scores.")
    share_router: bool = Field(True, description="One router serves every block.")
    inner_iters: int = Field(1, ge=1, le=1024, description="Passes through the stack; the most, if halting.")
    outer_residual: bool = Field(False, description="Each pass moves h a learned share α of the way.")
    rezero: bool = Field(False, description="Start that α at 0, not 1.")
    halting: bool = Field(False, description="Each token learns when to stop its passes.")
    halt_threshold: float = Field(0.99, gt=0, le=1, description="A token stops once its odds sum to this.")
    ponder_penalty: float = Field(0.01, ge=0, description="What a pass costs in the loss, under halting.")
    feed_forward: Literal["mlp", "ssm"] = Field("mlp", description="ssm is a diagonal state-space layer.")
    ssm_states: int = Field(64, ge=1, description="States of that layer.")
    depth: Literal["stacked", "tied", "gated", "ode"] = Field(
        "stacked", description="A block a layer, or one block: as it is, gated by time, or generated from it."
    )
    gates: Literal["linear", "mlp", "none"] = Field("linear", description="From time to the gates.")
    time_scale: float = Field(1000.0, gt=0, description="The fastest wave of e(t); small is smooth in time.")
    time_constant: bool = Field(False, description="Hold t at 1 in every layer.")
    layer: Layer | None = Field(None, description="Set by `register`, or by a FILE.py:Class variant.")

    @property
    def has_mixer(self) -> bool:
        return self.layer is not None and self.layer.kind == "mixer"

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def ff_width(self) -> int:
        return self.d_ff or 4 * self.d_model

    @property
    def feature_count(self) -> int:
        return 4 * self.head_dim if self.n_features is None else self.n_features

    @model_validator(mode="after")
    def _kernel_makes_sense(self) -> Self:
        if self.attention == "favor" and self.attention_dropout:
            raise ValueError(
                "FAVOR+ never forms the attention weights, so attention_dropout cannot drop them"
            )
        if self.attention == "favor" and not self.feature_count and not self.local_window:
            raise ValueError("n_features=0 leaves only the exact window, so it needs local_window")
        if self.attention == "geometric" and self.qk_norm:
            raise ValueError(
                "qk_norm gives every point one length, which makes curvature meaningless; use qk_norm=False"
            )
        return self

    @property
    def refines(self) -> bool:
        return self.inner_iters > 1 or self.outer_residual

    @model_validator(mode="after")
    def _passes_make_sense(self) -> Self:
        if self.routing == "topk" and self.route_topk > self.n_heads:
            raise ValueError(f"route_topk={self.route_topk} is more than n_heads={self.n_heads}")
        if self.routing in ("soft", "topk") and self.n_heads == 1:
            raise ValueError("a router has nothing to choose between with n_heads=1")
        if self.halting and self.inner_iters == 1:
            raise ValueError("halting chooses among passes, so it needs inner_iters of 2 or more")
        if self.rezero and not self.outer_residual:
            raise ValueError("rezero is where the outer residual's α starts, so it needs outer_residual")
        if self.rezero and self.zero_init:
            raise ValueError("with both rezero and zero_init, each keeps the other's gradient at 0; drop one")
        return self

    @model_validator(mode="after")
    def _depth_makes_sense(self) -> Self:
        if self.depth == "ode" and self.norm_position == "post":
            raise ValueError("an ODE's step adds a small change to x, which a post-norm would undo; use pre")
        return self

    @model_validator(mode="after")
    def _own_layer_fits(self) -> Self:
        if self.layer is None:
            return self
        name = self.layer.name
        if self.attention != "softmax":
            raise ValueError(
                f"{name} takes the place of the kernel, so there is no attention={self.attention!r}"
            )
        if self.attention_dropout:
            raise ValueError(f"attention_dropout cannot reach inside {name}; drop its weights there")
        unfit = {
            "rotary positions": self.positions == "rotary",
            "qk_norm": self.qk_norm,
            "qk_bound": self.qk_bound,
            "zero_init": self.zero_init,
            "head routing": self.routing != "none",
            f"depth={self.depth!r}": self.depth in ("gated", "ode"),
        }
        if self.has_mixer and any(unfit.values()):
            raise ValueError(
                f"{next(what for what, found in unfit.items() if found)} would act on attention's "
                f"projections and heads, which the mixer {name} replaces; write a kernel instead"
            )
        if self.has_mixer and not (self.causal or self.layer.masked):
            raise ValueError(f"{name} cannot be told to read ahead; give its forward a `mask` argument")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.d_model % self.n_heads:
            raise ValueError(f"d_model={self.d_model} is not divisible by n_heads={self.n_heads}")
        if self.positions == "rotary" and self.head_dim % 2:
            raise ValueError(
                f"rotary positions turn pairs of features, so d_model / n_heads must be even, "
                f"not {self.head_dim}"
            )
        return self
