"""The protocols: named sizes whose verdicts are checked against known results. They never change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from archlab.errors import unknown
from archlab.runs.recipe import Recipe
from archlab.runs.variants import VARIANTS
from archlab.training.config import TrainingConfig


@dataclass(frozen=True)
class Protocol:
    corpus: str  # unless the user gives one
    minutes: float  # that a study may spend on each variant
    rate: float  # times each recipe's own learning rate. Narrower models and shorter runs want higher ones
    settings: Mapping[str, Any]


def _sized(d_model: int, **settings: Any) -> dict[str, Any]:
    # The usual 0.02 suits GPT-2's width of 768. In a narrow model it leaves every activation function on
    # its nearly straight part, so the weights start as large, for their width, as they do there.
    init_std = round(0.02 * (768 / d_model) ** 0.5, 3)
    return {"tokenizer": "bpe", "d_model": d_model, "init_std": init_std, "lookback": 1} | settings


_LAPTOP = _sized(96, vocab_size=2048, n_layers=4, n_heads=4, max_seq_len=64)
_GPU = _sized(384, vocab_size=8192, n_layers=8, n_heads=8, max_seq_len=512)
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
    unfit += ["lookback"] * ("model" in recipe.parts or own.get("task") == "parse")
    rate = protocol.rate * VARIANTS[recipe.base].get("lr", TrainingConfig.model_fields["lr"].default)
    sized = {key: value for key, value in protocol.settings.items() if key not in unfit}
    return sized | own | ({} if "lr" in {*recipe.changes, *given} else {"lr": rate})
