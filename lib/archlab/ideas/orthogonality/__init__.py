"""A penalty that keeps each head's projections orthogonal."""

from typing import Any, Self

from pydantic import Field, model_validator

from archlab.plugins import Fill, Idea
from archlab.training.config import TrainingConfig

_REPLACING = ("mixer", "block", "model")  # the slots that take attention's projections with them


class OrthogonalityTraining(TrainingConfig):
    ortho_lambda: float = Field(0.0, ge=0, description="Weight of the orthogonality penalty on W_Q and W_K.")
    ortho_warmup: float = Field(0.1, ge=0, le=1, description="Share of the steps over which it grows.")
    ortho_values: bool = Field(False, description="Penalise W_V too.")

    @model_validator(mode="after")
    def _penalty_fits(self) -> Self:
        if self.ortho_lambda and (parts := self.user_parts(*_REPLACING)):
            raise ValueError(
                f"the penalty acts on attention's projections, which a {parts[0].slot} replaces; "
                "write a kernel"
            )
        if self.ortho_lambda and _generated(self):
            raise ValueError(
                "the penalty needs one W_Q and W_K a layer, and depth='ode' generates them from t"
            )
        return self


def _generated(settings: Any) -> bool:
    return getattr(settings, "depth", None) == "ode"


def _measured(settings: Any) -> bool:
    """On any run with diagnostics, so that those without the penalty can be its controls."""
    lacking = settings.encoder == "bilstm" or _generated(settings) or settings.user_parts(*_REPLACING)
    return bool(settings.diagnostics_every) and not lacking


IDEA = Idea(
    family="FAVOR+ and feedback",
    fills={
        "penalty": Fill("penalty:penalty", lambda x: x.ortho_lambda),
        "monitor": Fill("penalty:ortho_violation", _measured),
    },
    training=OrthogonalityTraining,
    only_with=dict.fromkeys(("ortho_warmup", "ortho_values"), ("ortho_lambda", None)),
    labels={"ortho_violation": "OrthoViolation, ‖WᵀW − I‖²", "ortho_lambda": "penalty weight λ"},
)
