"""The settings that shape a network: the core's, and those of every idea."""

from typing import TYPE_CHECKING

from archlab.model.base_config import BaseConfig
from archlab.plugins import ideas, with_ideas

if TYPE_CHECKING:
    ModelConfig = BaseConfig
else:
    ModelConfig = with_ideas("ModelConfig", __name__, [*(x.network for x in ideas().values()), BaseConfig])

# Trained weights keep their meaning when these change.
KERNEL_SETTINGS = ("attention", "qk_bound", *(name for x in ideas().values() for name in x.kernel_settings))
