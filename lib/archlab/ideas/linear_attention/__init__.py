"""Attention in linear time that can still recall: the gated delta rule, and a Taylor kernel."""

from typing import Any, Self

from pydantic import Field, model_validator

from archlab.model.base_config import BaseConfig
from archlab.plugins import Fill, Idea
from archlab.variant.baselines import BASELINE

KERNELS = ["delta", "taylor"]


class LinearConfig(BaseConfig):
    conv_taps: int = Field(4, ge=1, le=64, description="Positions in a linear kernel's short convolution.")
    taylor_width: int = Field(16, ge=1, le=64, description="Width to which the Taylor kernel cuts q and k.")

    @model_validator(mode="after")
    def _nothing_to_drop(self) -> Self:
        if self.attention in KERNELS and self.attention_dropout:
            raise ValueError("a linear kernel never forms all its weights, so it takes no attention_dropout")
        return self


def _chosen(settings: Any) -> bool:
    return settings.attention in KERNELS


# The convolution gives these kernels their sense of order, and each normalises q and k in its own way.
_PLAIN = BASELINE | {"positions": "none", "qk_norm": False}

IDEA = Idea(
    family="linear attention",
    fills={"kernel": Fill("kernels:make_kernel", _chosen)},
    network=LinearConfig,
    choices={"attention": KERNELS},
    only_with={"conv_taps": ("attention", KERNELS), "taylor_width": ("attention", ["taylor"])},
    variants={"gated-delta": _PLAIN | {"attention": "delta"}, "taylor": _PLAIN | {"attention": "taylor"}},
    benchmarks={"linear_attention": "analysis.bench:linear_attention"},
)
