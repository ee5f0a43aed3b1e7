"""Every setting of a run: the core's and the ideas', in one flat class."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from archlab.data.corpus import DataConfig
from archlab.errors import ArchlabError, unknown
from archlab.model.config import ModelConfig
from archlab.model.slots import SLOTS
from archlab.plugins import ideas, with_ideas
from archlab.training.config import READ_AHEAD, TrainingConfig
from archlab.variant import own_parts, protocols, registry
from archlab.variant.built_in import SIZES, VARIANTS
from archlab.variant.idle import OF_OPTIMIZERS, refuse_idle, switched_off
from archlab.variant.recipe import Recipe, recorded_parts
from archlab.variant.sizes import check_sizes

_RECORDS = ("parts", "layers")  # the settings that hold a user's parts

if TYPE_CHECKING:
    _Composed = TrainingConfig
else:
    _Composed = with_ideas(
        "_Composed", __name__, [*(x.training for x in ideas().values()), ModelConfig, TrainingConfig]
    )


class Settings(_Composed):
    """Defaults are those of `classic`. They are part of run identity and must never change."""

    def idle(self) -> dict[str, str]:
        """Each setting that does nothing here, and the one that switches it off."""
        return switched_off(self)

    @property
    def model(self) -> ModelConfig:
        """The network's settings. Any other that a part asks for reaches it as an option."""
        values = self.model_dump(include=set(ModelConfig.model_fields))
        for part in recorded_parts(values):
            part["options"].update({name: getattr(self, name) for name in part["needs"] or ()})
        return ModelConfig(**values)

    def identity(self) -> dict[str, Any]:
        """What decides the result. Defaults are left out so that adding a setting renames no run."""
        # The corpus hash already stands for the data settings.
        moot = {*DataConfig.model_fields, *self.spelt_out(), "log_to"}
        values = self.model_dump(exclude_defaults=True, exclude=moot)
        for part in recorded_parts(values):
            part["options"] = part.pop("same_as", part["options"])
        return values | {"device": self.device.partition(":")[0]}


def variants() -> list[str]:
    """The names that `build`, `train` and `compare` take: the built-in ones, then those registered."""
    return registry.names()


def with_parts(recipe: Recipe, keywords: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    return recipe.taking(keywords, Settings.model_fields)


def split_options(
    variant: str, recipe: Recipe, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flat keywords as settings, with `size` spelt out, and the options of the variant's own parts."""
    settings, fields, own = dict(keywords), Settings.model_fields, recipe.arguments()
    options = settings.pop("options", None) or {}
    if not isinstance(options, Mapping):
        raise ArchlabError(f"options={options!r}: should be a dict of your part's options")
    if (size := settings.pop("size", None)) is not None:
        if not isinstance(size, str) or size not in SIZES:
            raise unknown("size", size, SIZES)
        settings = SIZES[size] | settings
    for name in options:
        if not recipe.takes(name):
            raise unknown(f"option of {variant}:", name, own)
    flat = [name for name in settings if name not in fields]
    if stray := [name for name in flat if not recipe.takes(name, fields)]:
        error = unknown("setting", stray[0], [*fields, *own, *SLOTS, "protocol"])
        hint = f" If it is your part's, pass options={{{stray[0]!r}: ...}}" * recipe.takes(stray[0])
        raise ArchlabError(f"{error}{hint}")
    for name in ("parts", "layers"):  # a part's own argument of either name is its option
        if settings.get(name) is not None and recipe.takes(name) and not recorded_parts(settings):
            flat.append(name)
    if "optimizer" in recipe.parts and not recorded_parts(settings):  # these could reach no other optimizer
        flat += [name for name in OF_OPTIMIZERS if name in settings and recipe.takes(name)]
    return settings, {name: settings.pop(name) for name in flat} | dict(options)


def resolve(variant: str, overrides: Mapping[str, Any]) -> Settings:
    """The settings that a call asks for, unless some of it would have no effect."""
    recipe, given = with_parts(registry.recipe(variant), overrides)
    settings = settings_of(variant, recipe, given)
    if not isinstance(given.get("parts"), list):  # a stored run's settings stand as they are
        changes, options = split_options(variant, recipe, {k: x for k, x in given.items() if k != "protocol"})
        check_sizes(variant, recipe, settings, {*recipe.options, *options})
        refuse_idle(variant, changes, recipe, settings)
    return settings


def settings_of(variant: str, recipe: Recipe, overrides: Mapping[str, Any]) -> Settings:
    recipe, overrides = with_parts(recipe, overrides)
    protocol = None if recipe.takes("protocol") else overrides.pop("protocol", None)
    overrides, options = split_options(variant, recipe, overrides)
    values = protocols.under(protocol, recipe, overrides)
    values = ({"causal": False} if values.get("task") in READ_AHEAD else {}) | values
    stored = {key: x for part in recorded_parts(values) for key, x in part["options"].items()}
    values |= recipe.recorded(stored | options, Settings.model_fields)
    if (task := recipe.parts.get("task")) and values.get("vocab_size") is None:
        values["vocab_size"] = own_parts.stated_vocabulary(task)
    return Settings.read(values)


def describe(variant: str, settings: Mapping[str, Any]) -> str:
    """How stored settings differ from their variant, or a user's from `baseline`, as `name=value` words."""
    usual = Settings.read(VARIANTS.get(variant, VARIANTS["baseline"])).model_dump()
    hidden = ("device", "precision", "log_to", *_RECORDS)
    changed: list[tuple[str, Any]] = []
    for part in recorded_parts(settings):
        changed += [(part["slot"], f"{part['name']}@{part['code'][:6]}"), *part["options"].items()]
    for entry in settings.get("layers") or ():
        changed += [(name, choice) for name, choice in entry.items() if isinstance(choice, str)]
    changed += [("layers", len(settings["layers"]))] if settings.get("layers") else []
    changed += [(name, x) for name, x in settings.items() if name not in hidden and x != usual.get(name, x)]
    words = (f"{name}={json.dumps(x, ensure_ascii=False).strip(chr(34))}" for name, x in changed)
    return " ".join(dict.fromkeys(words))
