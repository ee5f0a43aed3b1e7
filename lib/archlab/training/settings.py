"""Every setting of a run, and the named variants."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.data.corpus import DataConfig
from archlab.errors import unknown, warn
from archlab.models.config import ModelConfig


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
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="auto is bf16 where it is native.")
    fast: bool = Field(True, description="Use the fast path; off runs stock PyTorch operations only.")

    @model_validator(mode="after")
    def _patience_has_estimates(self) -> Self:
        if self.patience and not self.eval_every:
            raise ValueError("patience counts validation estimates, so it needs eval_every")
        return self

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(**self.model_dump(include=set(ModelConfig.model_fields)))

    def identity(self) -> dict[str, Any]:
        """What decides the result. Defaults are left out so that adding a setting renames no run."""
        # The corpus hash already stands for the data settings.
        values = self.model_dump(exclude_defaults=True, exclude=set(DataConfig.model_fields))
        if self.d_ff == 4 * self.d_model:
            del values["d_ff"]
        return values | {"device": self.device.partition(":")[0]}


# A variant's settings are part of the release: a better recipe gets a new name.
VARIANTS: dict[str, dict[str, Any]] = {
    "classic": {},
    "baseline": {
        "positions": "rotary",
        "rotary_base": 100.0,
        "qk_norm": True,
        "activation": "relu",
        "zero_init": True,
        "optimizer": "muon",
        "lr": 8e-3,
        "muon_lr_scale": 2.5,
        "embedding_lr_scale": 3.0,
        "vector_lr_scale": 1.5,
        "beta1": 0.8,
        "momentum": 0.8,
        "weight_decay": 0.05,
        "grad_clip": 0.25,
        "schedule": "linear",
        "warmup": 0.02,
        "hold": 0.2,
        "final_lr_scale": 0.0,
    },
}


# A comparison of a setting that does nothing would find it `equivalent`.
_ONLY_WITH = {
    "rotary_base": ("positions", ["rotary"]),
    "muon_lr_scale": ("optimizer", ["muon"]),
    "momentum": ("optimizer", ["muon", "sgd"]),
    **dict.fromkeys(("beta1", "beta2"), ("optimizer", ["adamw", "adam", "muon"])),
    **dict.fromkeys(("hold", "final_lr_scale"), ("schedule", ["cosine", "linear"])),
}


def variants() -> list[str]:
    """The names that `build`, `train` and `compare` take."""
    return list(VARIANTS)


def resolve(variant: str, overrides: Mapping[str, Any]) -> Settings:
    if not isinstance(variant, str) or variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    settings, usual = Settings.read({**VARIANTS[variant], **overrides}), Settings.read(VARIANTS[variant])
    for name, (switch, values) in _ONLY_WITH.items():
        if getattr(settings, name) != getattr(usual, name) and getattr(settings, switch) not in values:
            warn(f"{name} has no effect on {variant} with {switch}={getattr(settings, switch)!r}")
    return settings


def describe(variant: str, settings: Mapping[str, Any]) -> str:
    """How stored settings differ from their variant, as `name=value` words."""
    usual = Settings.read(VARIANTS.get(variant, {})).model_dump()
    shown = (name for name in settings if name not in ("device", "precision"))
    return " ".join(
        f"{name}={json.dumps(settings[name]).strip(chr(34))}"
        for name in shown
        if settings[name] != usual.get(name)
    )
