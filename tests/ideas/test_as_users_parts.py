"""A built-in idea's parts are ordinary parts: handed in as a user's, they make the very same model."""

from functools import partial

import pytest
import torch

import archlab
from archlab import plugins
from archlab.model.slots import NETWORK_SLOTS, unset_arguments
from helpers import SMALL, same_weights, shaken

CASES = {
    "favor": {"attention": "favor", "local_window": 2},
    "delta": {"attention": "delta"},
    "taylor": {"attention": "taylor"},
    "geometric": {"attention": "geometric"},
    "routing": {"routing": "topk"},
    "halting": {"inner_iters": 3, "halting": True, "halt_threshold": 0.53},
    "state space": {"feed_forward": "ssm"},
    "gated depth": {"depth": "gated"},
    "ode": {"depth": "ode"},
}
SIZES = SMALL | {"vocab_size": 12, "qk_norm": False}
IDS = torch.randint(12, (2, 16), generator=torch.Generator().manual_seed(0))


def as_users_parts(config):
    """The ideas' parts under these settings, by slot, each with the settings that it asks for."""
    parts = {}
    for slot in NETWORK_SLOTS:
        for part in plugins.provided(slot, config):
            asked = {*unset_arguments(part, slot, ())} - {"common"}
            parts[slot] = partial(part, **{name: getattr(config, name) for name in asked})
    return parts


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_an_ideas_parts_give_the_same_logits_as_its_setting(settings):
    by_setting = archlab.build(**SIZES, **settings)
    by_parts = archlab.build(**SIZES, **as_users_parts(by_setting.config))
    assert by_parts.config.parts and not by_setting.config.parts
    assert same_weights(by_parts, by_setting)
    padding = torch.arange(16) >= torch.tensor([[16], [9]])
    logits = [shaken(model)(IDS, padding_mask=padding) for model in (by_parts, by_setting)]
    assert torch.equal(*logits)


def test_the_cases_cover_every_slot_of_a_network_that_an_idea_fills():
    configs = [archlab.build(**SIZES, **settings).config for settings in CASES.values()]
    covered = {
        (x, slot) for slot in NETWORK_SLOTS for config in configs for x in plugins.filling(slot, config)
    }
    declared = {(name, slot) for name, idea in plugins.ideas().items() for slot in idea.fills}
    assert covered == {(name, slot) for name, slot in declared if slot in NETWORK_SLOTS}
