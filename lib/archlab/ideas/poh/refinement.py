"""Running one stack several times, for a fixed count or until each token halts (Graves, arXiv:1603.08983)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.forward_pass import Mask, TokenSubset
from archlab.model.transformer import EPS

Pass = Callable[[Tensor, Mask], Tensor]
# After each pass: what the output would be if that were the last, and which tokens [B, T] have halted.
Watcher = Callable[[Tensor, Tensor], None]


class Refinement(nn.Module):
    """h ← h + α·(stack(h) − h), up to `iterations` times. Without an `alpha` to start from, h ← stack(h).

    Under halting, a call leaves `steps` [B, T], the `shares` [passes, B, T] in which its passes were
    mixed, and `auxiliary_loss`, which is the ponder cost times `penalty`.
    """

    raw_inputs = True

    def __init__(
        self,
        d_model: int,
        iterations: int,
        alpha: float | None,
        halting: bool,
        threshold: float,
        penalty: float,
    ) -> None:
        super().__init__()
        self.iterations, self.threshold, self.penalty = iterations, threshold, penalty
        self.alpha = None if alpha is None else nn.Parameter(torch.tensor([alpha]))
        # Plain parameters, so that every token starts with the same leaning to go on, whatever the seed.
        self.halt_weight = nn.Parameter(torch.zeros(d_model)) if halting else None
        self.halt_bias = nn.Parameter(torch.tensor([-1.0])) if halting else None
        self.watcher: Watcher | None = None
        self.steps: Tensor | None = None
        self.shares: Tensor | None = None
        self.auxiliary_loss: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"auxiliary_loss": None}  # a tensor in a graph cannot be copied

    @contextmanager
    def at_full_cost(self) -> Iterator[None]:
        """No token halts."""
        threshold, self.threshold = self.threshold, torch.inf
        try:
            yield
        finally:
            self.threshold = threshold

    def _move(self, x: Tensor, target: Tensor) -> Tensor:
        return target if self.alpha is None else x + self.alpha * (target - x)

    def forward(self, stack: Pass, x: Tensor, mask: Mask) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        if self.halt_weight is not None:
            return self._until_halted(stack, x, mask, caching=False)
        for _ in range(self.iterations):
            x = self._move(x, stack(x, mask))
            if self.watcher:
                self.watcher(x, x.new_zeros(x.shape[:2], dtype=torch.bool))
        return x

    def forward_cached(self, stack: Pass, x: Tensor, mask: Mask, state: dict[str, Any]) -> Tensor:
        if self.halt_weight is None:
            return self(stack, x, mask)
        return self._until_halted(stack, x, mask, caching=True)

    def _halting_odds(self, x: Tensor) -> Tensor:
        """[N, D] -> [N]. The scale keeps one optimizer step from deciding for every token at once."""
        assert self.halt_weight is not None and self.halt_bias is not None
        score = (F.rms_norm(x, x.shape[-1:], eps=EPS) * self.halt_weight).sum(-1) * x.shape[-1] ** -0.5
        return (score + self.halt_bias).sigmoid()

    def _until_halted(self, stack: Pass, x: Tensor, mask: Mask, caching: bool) -> Tensor:
        shape, subset = x.shape, TokenSubset(x.shape[0], x.shape[1])
        padding = None if mask.padding is None else mask.padding[:, -shape[1] :].expand(shape[:2]).flatten()
        # From here on, of the tokens still going. Under autocast, shares need more digits than bf16's.
        x = x.flatten(0, 1).to(next(self.parameters()).dtype)
        rows, left = torch.arange(len(x), device=x.device), torch.ones_like(x[:, 0])
        output, steps, remainder, shares = torch.zeros_like(x), torch.zeros_like(rows), 0 * left, []
        for number in range(1, self.iterations + 1):
            x = self._move(x, stack(x[None], replace(mask, subset=subset))[0])
            odds = self._halting_odds(x)
            stop = (1 - left + odds >= self.threshold) | (number == self.iterations)
            stop = stop if padding is None else stop | padding[rows]
            share = left.where(stop, odds)
            output = output.index_add(0, rows, share[:, None] * x)
            remainder, steps[rows] = remainder.index_add(0, rows, left * stop), number
            shares.append(torch.zeros_like(remainder).index_copy_(0, rows, share.detach()))
            going = (~stop).nonzero()[:, 0]
            rows, x, left = rows[going], x[going], (left - odds)[going]
            subset.next_pass(rows)
            if self.watcher:
                halted = torch.ones_like(steps, dtype=torch.bool).index_fill_(0, rows, False)
                self.watcher(output.index_add(0, rows, left[:, None] * x).view(shape), halted.view(shape[:2]))
            # A cache still needs this token's keys for every pass, since a later token may run them all.
            if not len(rows) and not caching:
                break
        ponder = steps + remainder if padding is None else (steps + remainder)[~padding]
        self.auxiliary_loss = self.penalty * ponder.sum() / max(1, len(ponder))
        self.steps, self.shares = steps.view(shape[:2]), torch.stack(shares).unflatten(1, shape[:2])
        return output.view(shape)


def make_refinement(
    d_model: int,
    *,
    inner_iters: int,
    outer_residual: bool,
    rezero: bool,
    halting: bool,
    halt_threshold: float,
    ponder_penalty: float,
) -> Refinement:
    alpha = float(not rezero) if outer_residual else None
    return Refinement(d_model, inner_iters, alpha, halting, halt_threshold, ponder_penalty)
