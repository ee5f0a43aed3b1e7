"""Learning rules: how a batch's loss becomes gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from archlab.model.network import auxiliary_losses
from archlab.training.config import TrainingConfig
from archlab.training.fast import computing
from archlab.training.hooks import Hook, hooks

RULE_STATE = "feedback"  # what a rule's matrices are called in a checkpoint and in a run's folder
Batch = tuple[Tensor, ...]
Loss = Callable[[Any, Batch], Tensor]


class Rule(ABC):
    def __init__(self, settings: TrainingConfig) -> None:
        self.settings = settings
        self.matrices: dict[str, Tensor] = {}  # what a rule must store
        self.auxiliary: list[Tensor] = []  # the auxiliary losses of the step, for its history
        self._computing = partial(computing, torch.device(settings.device), settings.precision, settings.fast)

    @abstractmethod
    def backward(self, model: Any, batch: Batch, parts: float = 1, step: int | None = None) -> Tensor:
        """Add the batch's gradients to `.grad` and return its loss, both over the step's number of `parts`.

        Without a `step` it is a measurement, and the rule stays as it was.
        """

    def _sum(self, extras: list[Tensor], parts: float) -> Tensor:
        """A batch's auxiliary losses, as its share of the step's."""
        total = sum(extras[1:], extras[0]) / parts
        self.auxiliary.append(total.detach())
        return total


class Backprop(Rule):
    """One forward pass. A user's `hook(model, loss)` may then fill the gradients in place of `backward`."""

    def __init__(self, loss: Loss, settings: TrainingConfig, hook: Hook | None = None) -> None:
        super().__init__(settings)
        self._loss, self.hook = loss, hook

    def backward(self, model: Any, batch: Batch, parts: float = 1, step: int | None = None) -> Tensor:
        with self._computing(), auxiliary_losses(model) as extras:
            loss = self._loss(model, batch) / parts
        total = loss + self._sum(extras, parts) if extras else loss
        if self.hook is None:
            total.backward()
            return loss.detach()
        earlier = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}
        model.zero_grad()  # a rule may assign to `.grad`, which would lose the step's earlier batches
        self.hook(model, total, batch=batch, step=step)
        if all(weight.grad is None for weight in model.parameters()):
            raise self.hook.fault("should leave gradients in the parameters' `.grad`,")
        for weight, gradient in earlier.items():
            weight.grad = gradient if weight.grad is None else gradient + weight.grad
        return loss.detach()


def make_rule(model: Any, loss: Loss, settings: TrainingConfig, loaded: Mapping[str, Any] = {}) -> Rule:
    """A subclass of `Rule` takes the whole step over. Its constructor may ask for `model`."""
    for hook in hooks("learning_rule", settings, loaded, model=model):
        return hook.own if isinstance(hook.own, Rule) else Backprop(loss, settings, hook)
    return Backprop(loss, settings)
