"""The matrices B that carry the error δ straight to each place that learns from it."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.ideas.feedback import FeedbackTraining
from archlab.seeding import stream
from archlab.training.config import IGNORED
from archlab.training.fast.linear import product

_CHUNK_BYTES = {"cpu": 8 << 20}  # of logits at a time
_LARGE_CHUNK_BYTES = 16 << 20
_RIDGE = 1e-2  # over δ's mean variance; directions that a batch leaves open keep their last fit


class Feedback:
    """B [width, d_final] for each place. The error that a place gets is δ·Bᵀ."""

    def __init__(self, widths: Mapping[str, int], vocab_size: int, settings: FeedbackTraining) -> None:
        self.settings = settings
        final = vocab_size if settings.feedback_source == "logits" else settings.d_model
        self.matrices: dict[str, Tensor] = {}
        for place, width in widths.items():
            if settings.feedback == "random":
                drawn = torch.randn(width, final, generator=stream(settings.seed, "feedback", place))
                self.matrices[place] = (drawn / final**0.5).to(settings.device)
            elif settings.feedback == "fitted":
                self.matrices[place] = torch.eye(width, final, device=settings.device)

    def errors(self, delta: Tensor) -> Callable[[str], Tensor]:
        """From δ [B, T, d_final] to a function that gives each place's error when it is wanted."""
        if self.settings.feedback == "identity":
            return lambda place: delta
        return lambda place: product(delta.flatten(0, 1), self.matrices[place]).unflatten(0, delta.shape[:2])

    def errors_from_logits(
        self, features: Tensor, head: Tensor, targets: Tensor, divisor: float
    ) -> Callable[[str], Tensor]:
        """The same for mean cross-entropy's δ at the logits. A large one is never held whole."""
        scored = (targets != IGNORED).flatten()[:, None]
        wanted, share = (
            targets.flatten().clamp_min(0)[:, None],
            scored.to(head.dtype) / (scored.sum() * divisor),
        )

        def delta(rows: slice) -> Tensor:
            odds = F.linear(features.flatten(0, 1)[rows], head).softmax(-1, dtype=head.dtype)
            return odds.scatter_add_(1, wanted[rows], -torch.ones_like(share[rows])).mul_(share[rows])

        if len(head) <= sum(map(len, self.matrices.values())):
            return self.errors(delta(slice(None)).unflatten(0, targets.shape))
        size = max(64, _CHUNK_BYTES.get(head.device.type, _LARGE_CHUNK_BYTES) // (4 * len(head)))
        errors = {place: head.new_empty(len(wanted), len(matrix)) for place, matrix in self.matrices.items()}
        for start in range(0, len(wanted), size):
            part = delta(rows := slice(start, start + size))
            for place, matrix in self.matrices.items():
                errors[place][rows] = product(part, matrix)
        return lambda place: errors[place].unflatten(0, targets.shape)

    def fit(self, place: str, delta: Tensor, error: Tensor) -> None:
        """Move B to the least-squares map from δ to a place's true error, both [B, T, D]."""
        matrix = self.matrices[place]
        x, y, old = (part.flatten(0, -2).cpu().double() for part in (delta, error, matrix))
        gram = x.T @ x
        ridge = _RIDGE * gram.diagonal().mean()
        if ridge > 0 and ridge.isfinite() and y.isfinite().all():
            step = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), x.T @ (y - x @ old.T))
            matrix.copy_(old + step.T)
