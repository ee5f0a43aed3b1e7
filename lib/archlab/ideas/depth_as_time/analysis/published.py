"""qkvflow's own test: its models, its recipe, and their losses at equal time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from archlab.errors import ArchlabError
from archlab.model.config import ModelConfig
from archlab.model.cost import count_parameters
from archlab.model.transformer import LanguageModel
from archlab.runs.run import load_run

_NETWORK = {"norm": "layer", "positions": "none", "attention_bias": False, "tie_embeddings": False}
_RECIPE = {"variant": "classic", "optimizer": "adam", "lr": 3e-4, "schedule": "constant", "warmup": 0}
_RECIPE |= {"weight_decay": 0, "grad_clip": 0, "beta2": 0.999}
# Our generators store their weights too large. At this rate a gate's matrix takes a plain layer's steps.
# No one rate does that for every part: biases move 8 times as far, and `Offsets.basis` an eighth as far.
_PLAIN_STEPS = {"generator_lr_scale": 8.0}


def forms(width: int) -> dict[str, dict[str, Any]]:
    """The settings of each published network, and of two controls: an ordinary transformer, and `tied`."""
    gated = {"depth": "gated", "d_ff": width}
    schemes: dict[str, dict[str, Any]] = {
        "unshared": {},
        "tied": {"depth": "tied", "d_ff": width},
        "time-constant": gated | {"time_constant": True},
        "time-indexed": gated,
        "time-indexed-ssm": {"depth": "gated", "feed_forward": "ssm"},
        "neural-ode": {"depth": "ode"},
    }
    return {name: _NETWORK | {"d_model": width} | own for name, own in schemes.items()}


def parameters_of(form: dict[str, Any], vocab_size: int, **shape: int) -> int:
    """Of one of the `forms`, with such settings as `n_layers`. No weights are made, so any size is quick."""
    with torch.device("meta"):
        return count_parameters(LanguageModel(ModelConfig.read(form | shape), vocab_size))


def published(width: int) -> dict[str, dict[str, Any]]:
    """The same with the published recipe, as runs for `sweep`."""
    return {
        name: _RECIPE | form | (_PLAIN_STEPS if form.get("depth") in ("gated", "ode") else {})
        for name, form in forms(width).items()
    }


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """DataFrame[variant, seed, step, seconds, loss]: the validation estimates of a sweep's finished runs.

    `seconds` counts every step at its variant's median time, which a busy spell of the machine leaves alone.
    """
    if (runs := runs[runs.status == "finished"]).empty:
        raise ArchlabError("every run diverged, so there are no curves to compare")
    table = pd.concat(
        load_run(run.run_id).history.assign(variant=run.variant, seed=run.seed) for run in runs.itertuples()
    ).reset_index(drop=True)
    took = table.groupby(["variant", "seed"]).seconds.diff().fillna(table.seconds)
    table = table.assign(seconds=table.step * took.groupby(table.variant).transform("median"))
    return table.assign(loss=table.val_loss)[["variant", "seed", "step", "seconds", "loss"]].dropna()


def at_equal_time(table: pd.DataFrame, variants: Sequence[str]) -> pd.DataFrame:
    """Of `curves`, each seed's losses at the time when the first of these variants finishes.

    The rate is constant, so a run that is read early is the same as a shorter run.
    """
    table = table[table.variant.isin(variants)]
    allowed = table.groupby("variant").seconds.max().min()
    read = table.groupby(["seed", "variant"])[["seconds", "loss"]]
    losses = read.apply(lambda run: np.interp(allowed, run.seconds, run.loss))
    return losses.unstack().reindex(columns=variants)
