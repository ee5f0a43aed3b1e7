"""Which optimizer trains which parameter, and at what rate on each step."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from archlab.models.attention.routing import HeadRouter
from archlab.models.block import Block
from archlab.models.depth.generators import Generator
from archlab.models.depth.recurrent import RecurrentBlock
from archlab.models.own.layers import Own
from archlab.training.muon import Muon
from archlab.training.settings import Settings


def lr_at(step: int, settings: Settings) -> float:
    """The learning rate of step 0, 1, ..., steps - 1."""
    warm = round(settings.warmup * settings.steps)
    start = max(warm, round(settings.hold * settings.steps))
    if step < warm:
        return settings.lr * (step + 1) / warm
    if step < start or settings.schedule == "constant":
        return settings.lr
    done = (step - start) / (settings.steps - start)
    left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr * (settings.final_lr_scale + (1 - settings.final_lr_scale) * left)


def _roles(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The blocks' matrices are `hidden`, which Muon trains. A router's are too narrow for that."""
    blocks = (block for block in model.modules() if isinstance(block, Block | RecurrentBlock))
    layers = (
        layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear | nn.LSTM)
    )
    role = {id(weight): "hidden" for layer in layers for weight in layer.parameters() if weight.ndim == 2}
    for layer in model.modules():
        if isinstance(layer, HeadRouter):
            role |= {id(weight): "router" for weight in layer.parameters()}
        if isinstance(layer, Generator):
            role |= {id(weight): "generator" for weight in layer.parameters()}
    role |= {id(layer.weight): "embedding" for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for layer in model.modules():
        if isinstance(layer, Own):
            role |= {id(weight): "matrix" for weight in layer.parameters() if weight.ndim > 1}
            role |= {id(weight): "hidden" for weight in layer.for_muon()}
    roles = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            roles[role.get(id(parameter), "matrix" if parameter.ndim > 1 else "vector")].append(parameter)
    return roles


class Optimizers:
    """All of a model's optimizers, stepped and stored as one."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._parameters = dict(model.named_parameters())
        self._parts: list[torch.optim.Optimizer] = []
        roles = _roles(model)
        if settings.optimizer == "muon" and "hidden" in roles:
            dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
            muon = Muon(roles.pop("hidden"), settings.lr, settings.momentum, settings.weight_decay, dtype)
            muon.param_groups[0]["scale"] = settings.muon_lr_scale
            self._parts.append(muon)
        scales = {"embedding": settings.embedding_lr_scale, "vector": settings.vector_lr_scale}
        scales |= {"router": settings.router_lr_scale, "generator": settings.generator_lr_scale}
        groups = [
            {
                "params": parameters,
                "scale": scales.get(role, 1.0),
                "weight_decay": 0.0 if role == "vector" else settings.weight_decay,
            }
            for role, parameters in roles.items()
        ]
        if settings.optimizer == "sgd":
            self._parts.append(torch.optim.SGD(groups, momentum=settings.momentum))
        else:
            kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
            fused = settings.fast and not any(weight.is_complex() for weight in model.parameters())
            self._parts.append(kind(groups, betas=(settings.beta1, settings.beta2), fused=fused or None))

    def step(self, lr: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr * group["scale"]
            part.step()

    def state(self) -> dict[str, Tensor]:
        """Flat tensors named `parameter/moment`, which safetensors can hold."""
        return {
            f"{name}/{moment}": value
            for part in self._parts
            for name, parameter in self._parameters.items()
            for moment, value in part.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        by_parameter: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            name, moment = key.split("/")
            by_parameter[id(self._parameters[name])][moment] = value
        for part in self._parts:
            owned = [id(parameter) for group in part.param_groups for parameter in group["params"]]
            saved = {index: by_parameter[key] for index, key in enumerate(owned) if key in by_parameter}
            part.load_state_dict(part.state_dict() | {"state": saved})
