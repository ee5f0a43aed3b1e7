"""Trained weights under another attention kernel."""

import copy
from typing import Any

from archlab.errors import unknown
from archlab.model.attention.layer import Attention, make_kernel
from archlab.model.config import KERNEL_SETTINGS, ModelConfig
from archlab.model.language_model import LanguageModel


def with_kernel(model: LanguageModel, seed: int = 0, **settings: Any) -> LanguageModel:
    """The same weights, shared, under other kernel settings such as `attention`; in eval mode."""
    if stray := settings.keys() - set(KERNEL_SETTINGS):
        raise unknown("kernel setting", min(stray), KERNEL_SETTINGS)
    config = ModelConfig.read(model.config.model_dump() | settings)
    changed = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    changed.config = config
    for layer in (layer for layer in changed.modules() if isinstance(layer, Attention)):
        layer.kernel, layer.qk_bound = make_kernel(config).to(layer.qkv.weight.device), config.qk_bound
    changed.redraw(seed, 0)
    return changed.eval()
