"""The named variants: the core's, and those of every idea. A better recipe gets a new name."""

from typing import Any

from archlab.plugins import ideas
from archlab.training.config import TrainingConfig
from archlab.variant.baselines import BASELINE, FOR_MIXERS, PARSER

VARIANTS: dict[str, dict[str, Any]] = {"classic": {}, "baseline": BASELINE}
TWINS: dict[str, str] = {}  # the plain model that differs from a variant only by its idea. `compare` adds it
FAMILIES: dict[str, str] = {}
PARSERS: dict[str, dict[str, Any]] = {"bilstm": PARSER | {"encoder": "bilstm"}, "transformer": PARSER}

_KNOWN = {*TrainingConfig.model_fields, *(name for idea in ideas().values() for name in idea.settings)}
for _idea in ideas().values():
    _twin, _control = _idea.twin or ("baseline", BASELINE)
    VARIANTS[_twin] = _control
    PARSERS |= _idea.parsers
    for _name, _settings in _idea.variants.items():
        if _settings.keys() <= _KNOWN:  # or else it draws on another idea, which has been removed
            VARIANTS[_name], TWINS[_name], FAMILIES[_name] = _settings, _twin, _idea.family
VARIANTS["mixer-twin"] = BASELINE | FOR_MIXERS
FAMILIES = dict.fromkeys(VARIANTS, "softmax controls") | FAMILIES

# What `size=` gives to any variant.
SIZES = {
    "tiny": {"d_model": 128, "n_layers": 1, "n_heads": 2},
    "small": {"d_model": 256, "n_layers": 2, "n_heads": 4},
    "base": {"d_model": 768, "n_layers": 6, "n_heads": 12},
    "large": {"d_model": 1024, "n_layers": 6, "n_heads": 16},
}
