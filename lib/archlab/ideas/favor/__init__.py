"""FAVOR+, which estimates softmax attention from random features, and the variants of OKADFA built on it."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.model.base_config import BaseConfig
from archlab.plugins import Fill, Idea
from archlab.training.config import TrainingConfig
from archlab.variant.baselines import WITH_ADAMW

FeatureKind = Literal["orthogonal", "independent", "antithetic"]


class FavorConfig(BaseConfig):
    n_features: int | None = Field(
        None, ge=0, le=2**16, description="FAVOR+'s random features; 4 * d_model / n_heads if unset."
    )
    feature_kind: FeatureKind = Field("orthogonal", description="antithetic is orthogonal, in ± pairs.")
    local_window: int = Field(0, ge=0, le=2**16, description="Nearest keys that FAVOR+ weighs exactly.")

    def spelt_out(self) -> set[str]:
        return super().spelt_out() | ({"n_features"} if self.n_features == 4 * self.head_dim else set())

    @model_validator(mode="after")
    def _features_make_sense(self) -> Self:
        if self.attention == "favor" and self.attention_dropout:
            raise ValueError(
                "FAVOR+ never forms the attention weights, so attention_dropout cannot drop them"
            )
        if self.attention == "favor" and self.n_features == 0 and not self.local_window:
            raise ValueError("n_features=0 leaves only the exact window, so it needs local_window")
        return self


class FavorTraining(TrainingConfig):
    redraw_every: int = Field(1000, ge=0, description="Steps between draws of FAVOR+'s features; 0 is never.")


def _chosen(settings: Any) -> bool:
    return bool(settings.attention == "favor")


# Normalised q and k would start FAVOR+ where it is poorest and undo the penalty, and Muon would hide
# feedback's errors of scale. Random feedback also needs a head that learns much faster than the blocks:
# otherwise they all drift along the mean of δ, and the model gets no further than letter frequencies.
_FAVOR, _ORTHO = WITH_ADAMW | {"attention": "favor"}, {"ortho_lambda": 1e-4}
_PURE = {"learning_rule": "pure", "feedback_source": "logits", "lr": 1e-3}

IDEA = Idea(
    family="FAVOR+ and feedback",
    fills={
        "kernel": Fill("kernel:make_kernel", _chosen),
        "before_step": Fill("kernel:redraw", lambda x: _chosen(x) and x.redraw_every),
        "monitor": Fill("monitor:by_layer", lambda x: _chosen(x) and x.diagnostics_every),
    },
    network=FavorConfig,
    training=FavorTraining,
    choices={"attention": ["favor"]},
    only_with=dict.fromkeys(
        ("n_features", "feature_kind", "local_window", "redraw_every"), ("attention", ["favor"])
    ),
    kernel_settings=("n_features", "feature_kind", "local_window"),
    variants={
        "favor": _FAVOR,
        "favor-ortho": _FAVOR | _ORTHO,
        "favor-dfa": _FAVOR | _PURE,
        "okadfa": _FAVOR | _PURE | _ORTHO,
        "okadfa-values": _FAVOR | _PURE | _ORTHO | {"ortho_values": True},
        "okadfa-hybrid": _FAVOR | _PURE | _ORTHO | {"learning_rule": "hybrid"},
        "favor-local": _FAVOR | {"local_window": 16, "qk_bound": 1.25, "feature_kind": "antithetic"},
    },
    twin=("favor-twin", WITH_ADAMW),
    labels={
        "attn_sim": "AttnSim (cosine with softmax)",
        "output_error": "output error (over softmax's norm)",
        "qk_scale": "scale of q and k (RMS)",
        "n_features": "random features M",
    },
    benchmarks={"attention": "analysis.bench:attention"},
)
