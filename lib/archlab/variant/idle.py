"""Settings that would do nothing. A comparison would call one `equivalent`, so each is refused."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from pydantic import ValidationError

from archlab.errors import ArchlabError
from archlab.model.config import ModelConfig
from archlab.model.slots import NETWORK_SLOTS, SLOTS, name_of, positional, unset_arguments
from archlab.model.tracing import throwaway
from archlab.model.transformer import make_language_model
from archlab.plugins import ideas
from archlab.seeding import seeded
from archlab.tasks.parsing.network import Parser
from archlab.training.hardware import memory_needed, within_memory
from archlab.training.roles import by_role
from archlab.variant.built_in import VARIANTS
from archlab.variant.recipe import Recipe

OF_OPTIMIZERS = ("momentum", "beta1", "beta2")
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
# Training reads these, and they shape a twin, even if the model itself does not.
_SIZES = ("d_model", "n_heads", "n_layers", "d_ff", "max_seq_len")
_AROUND_A_MODEL = {*_SIZES, "causal", "init_std", "zero_init", "parts", "layers"}
_READ_BY_A_MODEL = ModelConfig.model_fields.keys() - _AROUND_A_MODEL | {"router_lr_scale"}
MAY_BE_IDLE = {*ONLY_WITH, *_READ_BY_A_MODEL}
_TRIAL_VOCABULARY, _TRIAL_LENGTH = 256, 16
_noted: ContextVar[set[str]] = ContextVar("noted")


def switched_off(settings: Any) -> dict[str, str]:
    """Each setting that ONLY_WITH shows to be idle in every layer, and the switch that is the cause."""

    def cause(name: str) -> str | None:
        if name not in ONLY_WITH:
            return None
        switch, values = ONLY_WITH[name]
        found = (getattr(layer, switch) for layer in layers)
        return cause(switch) if any(x if values is None else x in values for x in found) else switch

    layers = settings.each_layer()
    idle = {name: switch for name in ONLY_WITH if (switch := cause(name))}
    if settings.parts or settings.layers:  # a user's part may have a router
        idle.pop("router_lr_scale", None)
    return idle


def idle_among(names: Iterable[str], recipe: Recipe, settings: Any) -> dict[str, str]:
    """Those of these settings that do nothing, each with the reason and the remedy."""
    names = MAY_BE_IDLE.intersection(names) - _asked_for(recipe)
    idle = {
        name: f"with {switch}={getattr(settings, switch)!r}; leave it out, or change {switch}"
        for name, switch in switched_off(settings).items()
    }
    remedy = "leave it out, or have your part ask for it, as an argument with no default"
    if optimizer := recipe.parts.get("optimizer"):
        idle |= dict.fromkeys(OF_OPTIMIZERS, f"since {name_of(optimizer)} does not take it; {remedy}")
    for name in ("attention", "feed_forward", "activation") if settings.layers else ():
        if all(name in entry for entry in recipe.layers or [{}]):
            idle[name] = "since every entry of `layers` makes its own choice; leave it out"
    own = dict.fromkeys(part.name for part in settings.user_parts(*NETWORK_SLOTS))
    unusual = own or settings.layers or settings.task == "parse" or settings.feed_forward != "mlp"
    if unusual and names & _READ_BY_A_MODEL - idle.keys():
        encoder = settings.encoder if settings.task == "parse" else None
        why = f"with {' and '.join(own)} reads it; {remedy}" if own else "reads it; leave it out"
        idle = dict.fromkeys(_unread(settings.model, encoder), f"since nothing in the model {why}") | idle
    return {name: idle[name] for name in sorted(names & idle.keys())}


def refuse_idle(variant: str, names: Collection[str], recipe: Recipe, settings: Any) -> None:
    """`names` are what a call gave. One that only repeats the variant's own value asks for nothing."""
    fields = type(settings).model_fields
    changed = (
        name
        for name in MAY_BE_IDLE.intersection(names)
        if all(
            getattr(settings, name) != usual.get(name, fields[name].default)
            for usual in (recipe.settings, VARIANTS[recipe.base])
        )
    )
    for name, reason in idle_among(changed, recipe, settings).items():
        if name == "qk_norm" and not settings.qk_norm:  # true of the model, and it makes the twin fair
            continue
        option = f", or pass options={{{name!r}: ...}}" * (name in recipe.arguments())
        raise ArchlabError(f"{name} has no effect on {variant} {reason}{option}")
    for entry, layer in zip(settings.layers or (), settings.each_layer(), strict=False):
        chosen = (name for name, x in entry.items() if isinstance(x, str) and x != getattr(settings, name))
        with suppress(ValidationError):  # not every layer would make a model by itself
            for name, reason in idle_among(chosen, recipe, layer).items():
                raise ArchlabError(f"{name} has no effect on its layer of {variant} {reason}")


def _asked_for(recipe: Recipe) -> set[str]:
    """The settings that the parts are handed. One that takes them all may read any, at any time."""
    names = {*filter(recipe.takes, OF_OPTIMIZERS)} if "optimizer" in recipe.parts else set()
    for slot, part in recipe.filled():
        its = {*positional(part, slot), *unset_arguments(part, slot, ())}
        if its & {"config", "settings"}:
            its |= {*ModelConfig.model_fields} if SLOTS[slot].in_network else MAY_BE_IDLE
        names |= its
    return names


class _Watched(ModelConfig):
    """Notes each setting that is read, from it or from any copy."""

    def __getattribute__(self, name: str) -> Any:
        _noted.get(set()).add(name)
        return super().__getattribute__(name)


@lru_cache(maxsize=256)
def _unread(config: ModelConfig, encoder: str | None) -> set[str]:
    """The settings that building this network and passing through it never look at."""
    watched, noted = _Watched.model_construct(**dict(config)), set[str]()
    needed = memory_needed(config, _TRIAL_VOCABULARY)
    _noted.set(noted)
    try:
        with throwaway(), seeded("idle", libraries=True), within_memory(needed, torch.device("cpu")):
            if encoder:
                model = Parser(watched, _TRIAL_VOCABULARY, 2, [0.0], encoder)
            else:
                model = make_language_model(watched, _TRIAL_VOCABULARY)
            shape = 2, min(_TRIAL_LENGTH, config.max_seq_len), *model.token_shape
            model.rehearse(torch.randint(_TRIAL_VOCABULARY, shape))
    except ArchlabError:  # which shows nothing idle, and is for the real model to report
        return set()
    return _READ_BY_A_MODEL - noted - ({"router_lr_scale"} if "router" in by_role(model) else set())
