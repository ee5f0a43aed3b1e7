"""Weights and gates as functions of the time t (Tong et al., arXiv:2503.01329)."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.transformer import EPS

_WAVES, _CODE = 32, 64  # S and E
_EMBEDDING = 2 * _WAVES + 1


def time_embedding(times: Tensor, scale: float) -> Tensor:
    """[N] -> e(t) [N, 2S + 1], in float64, since a phase of 1000·t needs the digits."""
    phases = scale * times.double()[:, None] * 10000 ** (-torch.arange(_WAVES).double() / _WAVES)
    return torch.cat([times.double()[:, None], phases.sin(), phases.cos()], 1)


class Generator(nn.Module):
    """Anything that reads e(t). AdamW trains these, at `generator_lr_scale`."""

    parameter_roles: ClassVar = {"": "generator"}


class _Dense(Generator):
    """A linear layer whose stored weights are √(inputs) too large, so that a step moves its output gently."""

    def __init__(self, n_in: int, n_out: int, std: float = 1.0) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(std * torch.randn(n_out, n_in)),
            nn.Parameter(torch.zeros(n_out)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x * x.shape[-1] ** -0.5, self.weight, self.bias)


class Offsets(Generator):
    """e(t) [N, 2S + 1] -> for each name, [N, *its shape], linear in a z(t) of their own. All start at 0."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.shapes = dict(shapes)
        self.code = nn.Sequential(_Dense(_EMBEDDING, _CODE, 2.0), nn.SiLU(), _Dense(_CODE, _CODE))
        self.basis = nn.Parameter(torch.zeros(_CODE, sum(map(math.prod, self.shapes.values()))))

    def forward(self, e: Tensor) -> dict[str, Tensor]:
        parts = ((self.code(e) / _CODE) @ self.basis).split([*map(math.prod, self.shapes.values())], 1)
        return {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class Gates(Generator):
    """e(t) [N, 2S + 1] -> for each name, σ(g(e(t))) [N, its width]. All start at one half."""

    def __init__(self, widths: Mapping[str, int], hidden: bool) -> None:
        super().__init__()
        self.widths = dict(widths)
        first = [_Dense(_EMBEDDING, _CODE, 2.0), nn.SiLU()] if hidden else []
        self.g = nn.Sequential(*first, _Dense(_CODE if hidden else _EMBEDDING, sum(widths.values()), 0.0))

    def forward(self, e: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.widths, self.g(e).sigmoid().split([*self.widths.values()], 1), strict=True))


class GivenNorm(nn.Module):
    """A norm with no parameters. Its `gain` and `shift` are swapped in for each time."""

    gain: Tensor
    shift: Tensor

    def __init__(self, d_model: int, norm: str) -> None:
        super().__init__()
        self.centred = norm == "layer"
        self.register_buffer("gain", torch.ones(d_model), persistent=False)
        self.register_buffer("shift", torch.zeros(d_model), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.centred:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.shift, EPS)
        return F.rms_norm(x, x.shape[-1:], self.gain, EPS) + self.shift
