"""Attention by geodesic distance, in which each head learns the curvature of its space."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.model.base_config import BaseConfig
from archlab.plugins import Fill, Idea
from archlab.variant.baselines import BASELINE

CurvatureStart = Literal["published", "zero", "positive", "negative"]


class CurvatureConfig(BaseConfig):
    curvature_start: CurvatureStart = Field("published", description="Each head's curvature at step 0.")
    learn_curvature: bool = Field(True, description="Off keeps each head's curvature at its start.")
    point_scale: float = Field(1.0, gt=0, description="About the length of geometric's q and k at step 0.")
    distance_temperature: float = Field(1.0, gt=0, description="Each head's τ at step 0; it is learned.")

    @model_validator(mode="after")
    def _points_have_lengths(self) -> Self:
        if self.attention == "geometric" and self.qk_norm:
            raise ValueError(
                "qk_norm gives every point one length, which makes curvature meaningless; use qk_norm=False"
            )
        return self


def _chosen(settings: Any) -> bool:
    return bool(settings.attention == "geometric")


_TWIN = BASELINE | {"qk_norm": False}
_CURVED = _TWIN | {"attention": "geometric", "diagnostics_every": 100}

IDEA = Idea(
    family="curvature",
    fills={
        "kernel": Fill("kernel:make_kernel", _chosen),
        "monitor": Fill("kernel:by_head", lambda x: _chosen(x) and x.diagnostics_every),
    },
    network=CurvatureConfig,
    choices={"attention": ["geometric"]},
    only_with=dict.fromkeys(CurvatureConfig.__annotations__, ("attention", ["geometric"])),
    variants={
        "geometric": _CURVED,
        "geometric-frozen": _CURVED | {"learn_curvature": False},
        "geometric-flat": _CURVED | {"learn_curvature": False, "curvature_start": "zero"},
        **{
            f"geometric-{start}": _CURVED | {"curvature_start": start}
            for start in ("zero", "positive", "negative")
        },
    },
    twin=("geometric-twin", _TWIN),
    labels={
        "curvature": "curvature κ",
        "effective_curvature": "effective curvature κ·mean‖u‖²",
        "curvature_size": "size of the curvature, |κ|",
        "look_back": "mean distance back (tokens)",
        "misfit": "KL from the wanted weights (nats)",
    },
    plots="analysis.plots",
    benchmarks={"curvature": "analysis.bench:curvature"},
)
