"""The protocols: named sizes whose verdicts are checked against known results. They never change."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from archlab.errors import unknown
from archlab.training.config import TrainingConfig
from archlab.variant.built_in import VARIANTS
from archlab.variant.recipe import Recipe


@dataclass(frozen=True)
class Protocol:
    corpus: str  # unless the user gives one
    minutes: float  # that a study may spend on each variant
    rate: float  # times each recipe's own learning rate. Narrower models and shorter runs want higher ones
    settings: Mapping[str, Any]


_BOTH = {"tokenizer": "bpe", "embed_previous": 1}
_LAPTOP = _BOTH | {"vocab_size": 2048, "d_model": 96, "n_layers": 4, "n_heads": 4, "max_seq_len": 64}
_GPU = _BOTH | {"vocab_size": 8192, "d_model": 384, "n_layers": 8, "n_heads": 8, "max_seq_len": 512}
# docs/protocols.md gives the reason for each choice.
PROTOCOLS = {
    "screen": Protocol(
        "wikitext-2", 2, 1.5, _LAPTOP | {"batch_size": 16, "steps": 320, "score_tokens": 32768}
    ),
    "standard": Protocol(
        "wikitext-2", 15, 1.25, _LAPTOP | {"batch_size": 24, "steps": 1200, "score_tokens": 131072}
    ),
    "gpu": Protocol("wikitext-103", 60, 0.5, _GPU | {"batch_size": 32, "steps": 7000}),
}


def find_protocol(name: Any) -> Protocol:
    if not isinstance(name, str) or name not in PROTOCOLS:
        raise unknown("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


def under(name: Any, recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """A protocol's settings, with the recipe's laid over them, and then the `given` ones."""
    own = recipe.settings | dict(given)
    if name is None:
        return own
    protocol = find_protocol(name)
    is_text = own.get("task", "language") == "language" and "task" not in recipe.parts
    unfit = [] if is_text else ["tokenizer", "vocab_size", "score_tokens"]
    unfit += ["vocab_size"] * (own.get("tokenizer", "bpe") != "bpe")
    unfit += ["embed_previous"] * ("model" in recipe.parts or own.get("task") == "parse")
    rate = protocol.rate * VARIANTS[recipe.base].get("lr", TrainingConfig.model_fields["lr"].default)
    sized = {key: value for key, value in protocol.settings.items() if key not in unfit}
    # The usual 0.02 suits GPT-2's width of 768. In a narrow model it leaves every activation function on
    # its nearly straight part, so the weights start as large, for their width, as they do there.
    with suppress(TypeError, ValueError, ArithmeticError):  # a bad width is reported with the other settings
        sized["init_std"] = round(0.02 * math.sqrt(768 / float((sized | own)["d_model"])), 3)
    return sized | own | ({} if "lr" in {*recipe.changes, *given} else {"lr": rate})
