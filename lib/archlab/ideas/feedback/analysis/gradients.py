"""The gradients that a learning rule gives, outside training."""

from typing import Any

from torch import Tensor

from archlab.model.copying import private_copy
from archlab.model.transformer import LanguageModel
from archlab.training.loop import make_rule
from archlab.variant.settings import Settings


def gradients(
    model: LanguageModel, ids: Tensor, targets: Tensor, **rule: Any
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each parameter's gradient on one batch, by name, and the matrices B. `model` is left as it was.

    `rule` is settings such as `learning_rule="hybrid"`. A parameter that the rule passes over is left out.
    """
    device = model.head.weight.device
    usual = {"device": str(device), "precision": "fp32", "fast": False}
    settings = Settings.read(model.config.model_dump() | usual | rule)
    twin = private_copy(model)
    twin.zero_grad()
    way = make_rule(twin, lambda net, batch: net.loss(*batch), settings)
    way.backward(twin, (ids.to(device).long(), targets.to(device).long()))
    return {
        name: weight.grad for name, weight in twin.named_parameters() if weight.grad is not None
    }, way.matrices
