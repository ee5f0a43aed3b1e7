"""The training recipes that variants start from. They are part of the release, and never change."""

from typing import Any

BASELINE: dict[str, Any] = {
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
}
# For ideas that normalised q and k, or Muon, would defeat.
WITH_ADAMW = BASELINE | {"qk_norm": False, "optimizer": "adamw", "lr": 2e-3, "embedding_lr_scale": 30.0}
WITH_ADAMW |= {"diagnostics_every": 100}
# A mixer that does not ask for `rotate` would have no positions at all.
FOR_MIXERS = {"positions": "learned", "qk_norm": False, "zero_init": False}
# Every parser has this recipe, and an encoder of this size.
PARSER = {
    "variant": "baseline",
    "task": "parse",
    "d_model": 128,
    "n_layers": 3,
    "dropout": 0.2,
    "batch_size": 16,
}
