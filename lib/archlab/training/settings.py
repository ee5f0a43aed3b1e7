"""Every setting of a run."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.data.corpus import DataConfig
from archlab.data.generated import SYMBOLS
from archlab.errors import ArchlabError, unknown, warn
from archlab.models.config import ModelConfig
from archlab.models.own.layers import named_arguments
from archlab.training import registry
from archlab.training.variants import SIZES, VARIANTS

READ_AHEAD = ("sort", "parse")  # the tasks with no causal mask


class Settings(DataConfig, ModelConfig):
    """Defaults are those of `classic`. They are part of run identity and must never change."""

    steps: int = Field(300, ge=1, description="Optimizer steps.")
    batch_size: int = Field(12, ge=1, description="Sequences in one forward pass.")
    grad_accum: int = Field(1, ge=1, description="Forward passes in one step.")
    seed: int = Field(0, ge=0, description="Seeds initialisation, batch order and dropout, separately.")
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = Field(
        "adamw", description="muon trains the blocks' matrices and leaves the rest to AdamW."
    )
    lr: float = Field(2e-3, gt=0, le=1e12, description="Peak learning rate; scales every parameter group.")
    muon_lr_scale: float = Field(1.0, gt=0, description="Muon's learning rate over lr.")
    embedding_lr_scale: float = Field(1.0, gt=0, description="The embeddings' learning rate over lr.")
    vector_lr_scale: float = Field(1.0, gt=0, description="The gains' and biases' learning rate over lr.")
    router_lr_scale: float = Field(1.0, gt=0, description="The head routers' learning rate over lr.")
    generator_lr_scale: float = Field(1.0, gt=0, description="The same, of all that is made from time.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Adam's first-moment decay.")
    beta2: float = Field(0.99, ge=0, lt=1, description="Adam's second-moment decay.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Of Muon and SGD.")
    weight_decay: float = Field(0.1, ge=0, description="On matrices only; decoupled except in adam and sgd.")
    grad_clip: float = Field(1.0, ge=0, description="Largest gradient norm; 0 does not clip.")
    schedule: Literal["constant", "cosine", "linear"] = Field("cosine", description="Decay after warm-up.")
    warmup: float = Field(0.05, ge=0, le=1, description="Share of the steps spent warming up.")
    hold: float = Field(0.0, ge=0, le=1, description="Share of the steps before decay starts.")
    final_lr_scale: float = Field(0.1, ge=0, le=1, description="Where decay ends, over lr.")
    eval_every: int | None = Field(None, ge=1, description="Steps between validation estimates.")
    eval_tokens: int = Field(16384, ge=1, description="Tokens in an estimate; the final score uses all.")
    patience: int | None = Field(
        None, ge=1, description="Stop after this many estimates with no gain, and keep the best weights."
    )
    task: Literal["language", "recall", "sort", "parse"] = Field(
        "language",
        description="Predict a corpus's next token, recall pairs, rank items, or parse a treebank.",
    )
    sort_items: int = Field(16, ge=2, le=SYMBOLS, description="Items to rank in each sequence.")
    encoder: Literal["transformer", "bilstm"] = Field("transformer", description="Under a parser's head.")
    tags: bool = Field(True, description="A parser reads UPOS, XPOS and FEATS as well as the forms.")
    recall_pairs: int = Field(8, ge=1, le=SYMBOLS, description="Pairs to remember in each sequence.")
    redraw_every: int = Field(1000, ge=0, description="Steps between draws of FAVOR+'s features; 0 is never.")
    learning_rule: Literal["backprop", "checkpointed", "hybrid", "pure"] = Field(
        "backprop", description="hybrid sends feedback to each block, and pure to each linear layer."
    )
    feedback: Literal["random", "identity", "fitted", "none"] = Field(
        "random", description="The matrices B; with none, only the head and backprop_blocks learn."
    )
    feedback_source: Literal["features", "logits"] = Field(
        "features", description="Where δ is taken: at the last block's output, or at the logits."
    )
    backprop_blocks: int = Field(0, ge=0, description="Top blocks that get true errors, not feedback.")
    refit_every: int = Field(20, ge=1, description="Steps between the backprop steps that refit B.")
    ortho_lambda: float = Field(0.0, ge=0, description="Weight of the orthogonality penalty on W_Q and W_K.")
    ortho_warmup: float = Field(0.1, ge=0, le=1, description="Share of the steps over which it grows.")
    ortho_values: bool = Field(False, description="Penalise W_V too.")
    diagnostics_every: int | None = Field(
        None,
        ge=1,
        description="Log GradError, AttnSim and curvature this often, and OrthoViolation every step.",
    )
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="auto is bf16 where it is native.")
    fast: bool = Field(True, description="Use the fast path; off runs stock PyTorch operations only.")

    @model_validator(mode="after")
    def _patience_has_estimates(self) -> Self:
        if self.patience and not self.eval_every:
            raise ValueError("patience counts validation estimates, so it needs eval_every")
        return self

    @model_validator(mode="after")
    def _feedback_makes_sense(self) -> Self:
        if not self.uses_feedback:
            return self
        if self.backprop_blocks > self.n_layers:
            raise ValueError(f"backprop_blocks={self.backprop_blocks} is more than n_layers={self.n_layers}")
        if self.learning_rule == "pure" and self.norm_position == "post":
            raise ValueError(
                "a post-norm feeds the next block, which pure feedback cuts off; use pre or hybrid"
            )
        if self.feedback in ("identity", "fitted") and self.learning_rule == "pure":
            raise ValueError(
                f"feedback={self.feedback!r} follows the residual path, on which single layers do not lie; "
                "use learning_rule='hybrid'"
            )
        if self.feedback in ("identity", "fitted") and self.feedback_source == "logits":
            raise ValueError(
                f"feedback={self.feedback!r} needs a δ as wide as the model; use feedback_source='features'"
            )
        return self

    @model_validator(mode="after")
    def _rule_fits(self) -> Self:
        unfit = {"a parser": self.task == "parse", "inner_iters or outer_residual": self.refines}
        unfit[f"depth={self.depth!r}"] = self.depth != "stacked"
        if self.learning_rule != "backprop" and any(unfit.values()):
            raise ValueError(
                f"learning_rule={self.learning_rule!r} takes a language model's blocks one at a time, once "
                f"each, so it does not suit {next(what for what, found in unfit.items() if found)}"
            )
        if self.learning_rule == "pure" and self.feed_forward == "ssm":
            raise ValueError(
                "pure feedback reaches only linear layers, not a state space's rates; use hybrid"
            )
        if self.learning_rule == "pure" and self.routing in ("soft", "topk"):
            raise ValueError("pure feedback has no error for a router's layers; use hybrid")
        if self.has_mixer and (self.learning_rule == "pure" or self.ortho_lambda):
            what = "the penalty" if self.ortho_lambda else "pure feedback"
            raise ValueError(
                f"{what} acts on attention's projections, which a mixer replaces; write a kernel"
            )
        if self.ortho_lambda and self.depth == "ode":
            raise ValueError(
                "the penalty needs one W_Q and W_K a layer, and depth='ode' generates them from t"
            )
        return self

    @model_validator(mode="after")
    def _task_fits(self) -> Self:
        if self.task in READ_AHEAD and self.causal:
            raise ValueError(f"task={self.task!r} reads the whole sequence, so it needs causal=False")
        if self.task == "sort" and self.sort_items > self.max_seq_len:
            raise ValueError(f"sort_items={self.sort_items} is more than max_seq_len={self.max_seq_len}")
        if self.encoder == "bilstm" and self.task != "parse":
            raise ValueError("encoder='bilstm' reads both ways, so it is only for task='parse'")
        if self.encoder == "bilstm" and (
            (self.attention, self.routing, self.depth, self.feed_forward)
            != ("softmax", "none", "stacked", "mlp")
            or self.refines
            or self.layer
            or self.ortho_lambda
        ):
            raise ValueError(
                "a BiLSTM is no transformer: it takes no kernel, routing, depth scheme or penalty"
            )
        if self.task == "recall" and 3 * self.recall_pairs > self.max_seq_len:
            raise ValueError(
                f"recall_pairs={self.recall_pairs} and their queries take {3 * self.recall_pairs} tokens, "
                f"more than max_seq_len={self.max_seq_len}"
            )
        return self

    @property
    def uses_feedback(self) -> bool:
        return self.learning_rule in ("hybrid", "pure")

    def idle(self) -> dict[str, str]:
        """Each setting that does nothing here, and the one that switches it off."""
        return {
            name: switch
            for name, (switch, values) in _ONLY_WITH.items()
            if not (getattr(self, switch) if values is None else getattr(self, switch) in values)
        }

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(**self.model_dump(include=set(ModelConfig.model_fields)))

    def identity(self) -> dict[str, Any]:
        """What decides the result. Defaults are left out so that adding a setting renames no run."""
        # The corpus hash already stands for the data settings.
        values = self.model_dump(exclude_defaults=True, exclude=set(DataConfig.model_fields))
        if self.d_ff == 4 * self.d_model:
            del values["d_ff"]
        if self.n_features == 4 * self.head_dim:
            del values["n_features"]
        return values | {"device": self.device.partition(":")[0]}


_FEEDBACK = ("learning_rule", ["hybrid", "pure"])
# A comparison of a setting that does nothing would find it `equivalent`.
_ONLY_WITH: dict[str, tuple[str, list[str] | None]] = {
    "rotary_base": ("positions", ["rotary"]),
    "muon_lr_scale": ("optimizer", ["muon"]),
    "momentum": ("optimizer", ["muon", "sgd"]),
    **dict.fromkeys(("beta1", "beta2"), ("optimizer", ["adamw", "adam", "muon"])),
    **dict.fromkeys(("hold", "final_lr_scale"), ("schedule", ["cosine", "linear"])),
    **dict.fromkeys(("n_features", "feature_kind", "local_window", "redraw_every"), ("attention", ["favor"])),
    **dict.fromkeys(("feedback", "feedback_source", "backprop_blocks"), _FEEDBACK),
    **dict.fromkeys(("ortho_warmup", "ortho_values"), ("ortho_lambda", None)),  # None: any but 0
    **dict.fromkeys(
        ("curvature_start", "learn_curvature", "point_scale", "distance_temperature"),
        ("attention", ["geometric"]),
    ),
    "refit_every": ("feedback", ["fitted"]),
    "route_topk": ("routing", ["topk"]),
    **dict.fromkeys(("route_temp", "share_router", "router_lr_scale"), ("routing", ["soft", "topk"])),
    **dict.fromkeys(("halt_threshold", "ponder_penalty"), ("halting", None)),
    **dict.fromkeys(("ff_bias", "attention_bias"), ("bias", None)),
    **dict.fromkeys(("time_scale", "time_constant", "generator_lr_scale"), ("depth", ["gated", "ode"])),
    "gates": ("depth", ["gated"]),
    "ssm_states": ("feed_forward", ["ssm"]),
    **dict.fromkeys(("d_ff", "activation"), ("feed_forward", ["mlp"])),
    "sort_items": ("task", ["sort"]),
    "tags": ("task", ["parse"]),
    "recall_pairs": ("task", ["recall"]),
}


def variants() -> list[str]:
    """The names that `build`, `train` and `compare` take: the built-in ones, then those registered."""
    return registry.names()


def split_options(
    variant: str, recipe: registry.Recipe, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flat keywords as settings, with `size` spelt out, and the options of the variant's own layer."""
    settings, fields = dict(keywords), Settings.model_fields
    options = settings.pop("options", None) or {}
    if not isinstance(options, Mapping):
        raise ArchlabError(f"options={options!r}: should be a dict of your layer's options")
    if (size := settings.pop("size", None)) is not None:
        if not isinstance(size, str) or size not in SIZES:
            raise unknown("size", size, SIZES)
        settings = SIZES[size] | settings
    own = named_arguments(recipe.layer) if recipe.layer else {}
    for name in options:
        if not recipe.takes(name, ()):
            raise unknown(f"option of {variant}:", name, own)
    flat = [name for name in settings if name not in fields]
    if stray := [name for name in flat if not recipe.takes(name, fields)]:
        error = unknown("setting", stray[0], [*fields, *own])
        hint = f" If it is your layer's, pass options={{{stray[0]!r}: ...}}" * recipe.takes(stray[0], ())
        raise ArchlabError(f"{error}{hint}")
    return settings, {name: settings.pop(name) for name in flat} | dict(options)


def resolve(variant: str, overrides: Mapping[str, Any]) -> Settings:
    return settings_of(variant, registry.recipe(variant), overrides)


def settings_of(variant: str, recipe: registry.Recipe, overrides: Mapping[str, Any]) -> Settings:
    overrides, options = split_options(variant, recipe, overrides)
    values = recipe.settings | overrides
    values = ({"causal": False} if values.get("task") in READ_AHEAD else {}) | values
    settings, usual = Settings.read(values), Settings.read(VARIANTS[recipe.base])
    if recipe.layer:
        stored = settings.layer.options if settings.layer else {}  # from a run's own settings
        settings = Settings.read(values | {"layer": recipe.describe(stored | options)})
    for name, switch in settings.idle().items():
        if getattr(settings, name) != getattr(usual, name):
            warn(f"{name} has no effect on {variant} with {switch}={getattr(settings, switch)!r}")
    return settings


def describe(variant: str, settings: Mapping[str, Any]) -> str:
    """How stored settings differ from their variant, or a user's from `baseline`, as `name=value` words."""
    usual = Settings.read(VARIANTS.get(variant, VARIANTS["baseline"])).model_dump()
    shown = {name: value for name, value in settings.items() if name not in ("device", "precision")}
    changed = [(name, value) for name, value in shown.items() if name != "layer" and value != usual.get(name)]
    if layer := shown.get("layer"):
        changed[:0] = [(layer["kind"], f"{layer['name']}@{layer['code'][:6]}"), *layer["options"].items()]
    return " ".join(
        f"{name}={json.dumps(value, ensure_ascii=False).strip(chr(34))}" for name, value in changed
    )
