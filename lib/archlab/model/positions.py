"""Positions that are computed, not learned."""

import torch
from torch import Tensor, nn


def angles(length: int, width: int, base: float = 10000.0) -> Tensor:
    """[length, ceil(width / 2)]: position times a geometric ladder of frequencies."""
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.arange(length, dtype=torch.float64)[:, None] * frequencies


def sinusoids(length: int, width: int) -> Tensor:
    """[length, width], sines and cosines interleaved (Vaswani et al., arXiv:1706.03762)."""
    theta = angles(length, width)
    return torch.stack([theta.sin(), theta.cos()], -1).flatten(1)[:, :width].float()


def matched_sinusoids(x: Tensor, spread: float, start: int = 0) -> Tensor:
    """[T, D] for x [B, T, D]. Waves of amplitude 1 would drown tokens that start at `spread`; match it."""
    return sinusoids(start + x.shape[1], x.shape[2])[start:].to(x) * (spread * 2**0.5)


class Rotary(nn.Module):
    """Turns each pair of features by an angle proportional to position (Su et al., arXiv:2104.09864)."""

    turns: Tensor

    def __init__(self, head_dim: int, length: int, base: float) -> None:
        super().__init__()
        self.head_dim, self.base = head_dim, base
        self.register_buffer("turns", self._table(length), persistent=False)

    def _table(self, length: int) -> Tensor:
        theta = angles(length, self.head_dim, self.base)
        return torch.stack([theta.cos(), theta.sin()], -1).float()

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        """[B, H, T, Dh] -> the same, with row i taken to be at position start + i."""
        stop = start + x.shape[-2]
        turns = self.turns if stop <= len(self.turns) else self._table(stop).to(self.turns)
        wide = torch.promote_types(x.dtype, torch.float32)
        # One complex product is a rotation, and is a single pass over memory.
        pairs = torch.view_as_complex(x.to(wide).unflatten(-1, (-1, 2)))
        turned = pairs * torch.view_as_complex(turns[start:stop].to(wide))
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)
