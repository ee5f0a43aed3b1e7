"""Every setting of a run: the core's and the ideas', in one flat class."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from archlab.data.corpus import DataConfig
from archlab.model.config import ModelConfig
from archlab.plugins import ideas, with_ideas
from archlab.training.config import TrainingConfig
from archlab.variant.built_in import VARIANTS

# A setting, its switch, and the values of that switch under which it acts (None: any but 0 or False).
ONLY_WITH: dict[str, tuple[str, list[str] | None]] = {
    "rotary_base": ("positions", ["rotary"]),
    "muon_lr_scale": ("optimizer", ["muon"]),
    "momentum": ("optimizer", ["muon", "sgd"]),
    **dict.fromkeys(("beta1", "beta2"), ("optimizer", ["adamw", "adam", "muon"])),
    **dict.fromkeys(("hold", "final_lr_scale"), ("schedule", ["cosine", "linear"])),
    **dict.fromkeys(("ff_bias", "attention_bias"), ("bias", None)),
    **dict.fromkeys(("d_ff", "activation"), ("feed_forward", ["mlp"])),
    "sort_items": ("task", ["sort"]),
    "score_tokens": ("task", ["language"]),
    "tags": ("task", ["parse"]),
    "recall_pairs": ("task", ["recall"]),
    **{name: switch for idea in ideas().values() for name, switch in idea.only_with.items()},
}

if TYPE_CHECKING:
    _Composed = TrainingConfig
else:
    _Composed = with_ideas(
        "_Composed", __name__, [*(x.training for x in ideas().values()), ModelConfig, TrainingConfig]
    )


class Settings(_Composed):
    """Defaults are those of `classic`. They are part of run identity and must never change."""

    def idle(self) -> dict[str, str]:
        """Each setting that ONLY_WITH shows to be idle in every layer, and the switch that is the cause."""

        def cause(name: str) -> str | None:
            if name not in ONLY_WITH:
                return None
            switch, values = ONLY_WITH[name]
            found = (getattr(layer, switch) for layer in layers)
            return cause(switch) if any(x if values is None else x in values for x in found) else switch

        layers = self.each_layer()
        idle = {name: switch for name in ONLY_WITH if (switch := cause(name))}
        if self.parts or self.layers:  # a user's part may have a router
            idle.pop("router_lr_scale", None)
        return idle

    @property
    def model(self) -> ModelConfig:
        """The network's settings. Any other that a part asks for reaches it as an option."""
        values = self.model_dump(include=set(ModelConfig.model_fields))
        for part in values["parts"]:
            part["options"].update({name: getattr(self, name) for name in part["needs"] or ()})
        return ModelConfig(**values)

    def identity(self) -> dict[str, Any]:
        """What decides the result. Defaults are left out so that adding a setting renames no run."""
        # The corpus hash already stands for the data settings.
        moot = {*DataConfig.model_fields, *self.spelt_out(), "log_to"}
        values = self.model_dump(exclude_defaults=True, exclude=moot)
        for part in values.get("parts", ()):
            part["options"] = part.pop("same_as", part["options"])
        return values | {"device": self.device.partition(":")[0]}


def describe(variant: str, settings: Mapping[str, Any]) -> str:
    """How stored settings differ from their variant, or a user's from `baseline`, as `name=value` words."""
    usual = Settings.read(VARIANTS.get(variant, VARIANTS["baseline"])).model_dump()
    hidden = ("device", "precision", "log_to", "parts", "layers")
    changed: list[tuple[str, Any]] = []
    for part in settings["parts"]:
        changed += [(part["slot"], f"{part['name']}@{part['code'][:6]}"), *part["options"].items()]
    for entry in settings.get("layers") or ():
        changed += entry.items()
    changed += [("layers", len(settings["layers"]))] if settings.get("layers") else []
    changed += [(name, x) for name, x in settings.items() if name not in hidden and x != usual.get(name, x)]
    words = (f"{name}={json.dumps(x, ensure_ascii=False).strip(chr(34))}" for name, x in changed)
    return " ".join(dict.fromkeys(words))
