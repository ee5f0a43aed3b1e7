"""Positive random features, whose inner products estimate exp(q·k/√Dh) without bias."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.ideas.favor import FeatureKind

# No feature is let fall further than this, in nats, under its vector's largest. Two vectors then always
# overlap, so a denominator needs no ε that could swamp it, and a product of two features is never denormal.
_FLOOR = -40.0


def draw_directions(n_features: int, width: int, kind: FeatureKind, generator: torch.Generator) -> Tensor:
    """Ω [M, Dh]. Each row alone is standard Gaussian; the kinds differ in how the rows are coupled."""
    if kind == "independent":
        return torch.randn(n_features, width, generator=generator)
    if kind == "antithetic":  # ω and -ω together cancel every odd term of the error
        half = draw_directions(-(-n_features // 2), width, "orthogonal", generator)
        return torch.stack([half, -half], 1).flatten(0, 1)[:n_features]
    blocks = torch.randn(-(-n_features // width), width, width, generator=generator, dtype=torch.float64)
    q, r = torch.linalg.qr(blocks)
    # Without R's signs, Q is not uniform over rotations and the estimate is biased.
    rows = (q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None, :]).mT.flatten(0, 1)[:n_features]
    return rows.float() * torch.randn(n_features, width, generator=generator).norm(dim=1, keepdim=True)


class Features(NamedTuple):
    """φ(x) = shape · exp(level), kept apart because exp(level) need not fit in a float."""

    shape: Tensor  # [..., T, M], at most 1
    level: Tensor  # [..., T, 1]


def features(x: Tensor, directions: Tensor) -> Features:
    """φ(x) = exp(Ωx′ − ‖x′‖²/2)/√M with x′ = x·Dh^(−1/4). Each row is scaled by itself, so none leaks."""
    n_features, width = directions.shape
    projected = F.linear(x, directions.to(x.dtype) * width**-0.25)
    peak = projected.detach().amax(-1, keepdim=True)
    level = peak - x.square().sum(-1, keepdim=True) * (width**-0.5 / 2)
    shifted = projected - peak
    shifted.detach().clamp_min_(
        _FLOOR
    )  # in one buffer; a floored feature's gradient, under 1e-17, is left in
    return Features(shifted.exp_(), level - math.log(n_features) / 2)
