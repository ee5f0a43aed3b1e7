"""Depth as time: one block serves every layer, with weights that depend on how deep it is."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.model.base_config import BaseConfig
from archlab.plugins import Fill, Idea
from archlab.training.config import TrainingConfig
from archlab.variant.baselines import BASELINE


class DepthConfig(BaseConfig):
    ssm_states: int = Field(64, ge=1, description="States of that layer.")
    depth: Literal["stacked", "tied", "gated", "ode"] = Field(
        "stacked", description="A block a layer, or one block: as it is, gated by time, or generated from it."
    )
    gates: Literal["linear", "mlp", "none"] = Field("linear", description="From time to the gates.")
    time_scale: float = Field(1000.0, gt=0, description="The fastest wave of e(t); small is smooth in time.")
    time_constant: bool = Field(False, description="Hold t at 1 in every layer.")

    def block_weights(self) -> int:
        d, ff = self.d_model, self.ssm_states if self.feed_forward == "ssm" else self.ff_width
        copies = {"stacked": self.n_layers, "ode": 65}.get(self.depth, 1)  # an ODE has a basis of 64 more
        return copies * (4 * d * d + 2 * d * ff)

    @model_validator(mode="after")
    def _depth_makes_sense(self) -> Self:
        if self.depth == "ode" and self.norm_position == "post":
            raise ValueError("an ODE's step adds a small change to x, which a post-norm would undo; use pre")
        if self.depth != "stacked" and self.layers:
            raise ValueError(f"depth={self.depth!r} has one block for all layers, so it takes no `layers`")
        if _timed(self) and (parts := self.user_parts("mixer", "feed_forward", "norm", "block")):
            raise ValueError(
                f"depth={self.depth!r} would act on the block's own weights, which the {parts[0].slot} "
                f"{parts[0].name} replaces; depth='tied' takes any part"
            )
        return self


class DepthTraining(TrainingConfig):
    generator_lr_scale: float = Field(1.0, gt=0, description="The weight generators' learning rate over lr.")


def _timed(settings: Any) -> bool:
    return settings.depth in ("gated", "ode")


# Half-open gates, or Euler's short steps, shrink a matrix's updates, so Muon's rate is doubled.
_TIME_INDEXED = BASELINE | {"depth": "gated", "muon_lr_scale": 5.0, "generator_lr_scale": 2.0}

IDEA = Idea(
    family="depth as time",
    fills={
        "stack": Fill("shared:Shared", lambda x: x.depth != "stacked"),
        "final_norm": Fill("shared:FinalNorm", _timed),
        "feed_forward": Fill("state_space:StateSpace", lambda x: x.feed_forward == "ssm"),
    },
    network=DepthConfig,
    training=DepthTraining,
    choices={"feed_forward": ["ssm"]},
    only_with={
        **dict.fromkeys(("time_scale", "time_constant", "generator_lr_scale"), ("depth", ["gated", "ode"])),
        "gates": ("depth", ["gated"]),
        "ssm_states": ("feed_forward", ["ssm"]),
    },
    variants={
        "tied": BASELINE | {"depth": "tied"},
        "time-constant": _TIME_INDEXED | {"time_constant": True},
        "time-indexed": _TIME_INDEXED,
        "time-indexed-ssm": _TIME_INDEXED | {"feed_forward": "ssm"},
        "neural-ode": BASELINE | {"depth": "ode", "muon_lr_scale": 5.0, "generator_lr_scale": 0.25},
    },
    labels={"n_steps": "steps through time", "real": "eigenvalue, real part"},
    benchmarks={"depth": "analysis.bench:depth"},
)
