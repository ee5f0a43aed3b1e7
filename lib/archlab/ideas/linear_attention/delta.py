"""The gated delta rule (Yang et al., arXiv:2412.06464).

A head keeps a matrix S that maps keys to values. At each token it fades S by α, moves what S returns for k
a share β of the way to v, and reads S at q. q, k and v are [B, H, T, Dh], and log α and β are [B, H, T, 1].
"""

import torch
from torch import Tensor

from archlab.ideas.linear_attention.chunks import chunked, joined
from archlab.training.fast.shortcut import Shortcut

_CHUNK = 32
_FADED = -30.0  # a log-weight below this counts as this, since subnormal numbers are very slow on a CPU


def naive_delta(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state [B, H, Dh, Dh], one token at a time."""
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]) if state is None else state
    outputs = []
    for query, key, value, fade, share in zip(
        *(x.split(1, 2) for x in (q, k, v, log_alpha, beta)), strict=True
    ):
        state = fade.exp() * state
        state = state + key.mT @ (share * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 2), state


def chunked_delta(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`naive_delta` by matrix products. A chunk's corrections to S solve one triangular system."""
    given, size = q, min(_CHUNK, q.shape[2])
    q, k, v, log_alpha, beta = (chunked(x, size) for x in (q, k, v, log_alpha, beta))
    level = log_alpha.cumsum(-2)
    between, since_start = _Fading.of(level), level.clamp_min(_FADED).exp()
    writers = k * beta
    solver = _UnitInverse.of((writers @ k.mT) * between)
    # A chunk that starts from the state S writes the corrections `fresh - erased @ S`.
    fresh, erased = solver @ (v * beta), solver @ (writers * since_start)
    at_end = (k * (level[..., -1:, :] - level).clamp_min(_FADED).exp()).mT
    kept = torch.diag_embed(since_start[..., -1, :].expand(-1, -1, k.shape[-1])) - at_end @ erased
    first = q.new_zeros(q.shape[1], k.shape[-1], v.shape[-1]) if state is None else state.flatten(0, 1)
    before, last = _Scan.of(kept, at_end @ fresh, first).split([len(kept), 1])
    outputs = (((q @ k.mT) * between) @ (fresh - erased @ before)).addcmul(q @ before, since_start)
    return joined(outputs, given), last[0].clone().unflatten(0, given.shape[:2])


class _Fading(Shortcut):
    """level [..., C, 1] -> exp(level_i - level_j) for j ≤ i, and 0 above the diagonal."""

    @staticmethod
    def plain(level: Tensor) -> Tensor:
        return (level - level.mT).tril().clamp_min(_FADED).exp().tril()

    @staticmethod
    def value(level: Tensor) -> tuple[Tensor, ...]:
        between = (level - level.mT).clamp_(_FADED, 0).exp_().tril_()
        return between, between

    @staticmethod
    def gradients(grad: Tensor, level: Tensor, between: Tensor) -> tuple[Tensor, ...]:
        weighed = grad * between
        return ((weighed.sum(-1) - weighed.sum(-2))[..., None],)


class _UnitInverse(Shortcut):
    """A -> (I + the part of A below its diagonal)⁻¹. The gradient takes two products and no second solve."""

    @staticmethod
    def plain(a: Tensor) -> Tensor:
        eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
        return torch.linalg.solve_triangular(a, eye, upper=False, unitriangular=True)

    @staticmethod
    def value(a: Tensor) -> tuple[Tensor, ...]:
        inverse = _UnitInverse.plain(a)
        return inverse, inverse

    @staticmethod
    def gradients(grad: Tensor, a: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
        return ((inverse.mT @ grad @ inverse.mT).neg_().tril_(-1),)


class _Scan(Shortcut):
    """S ← kept[n] @ S + added[n]. Gives the state before each chunk, and then the last."""

    @staticmethod
    def plain(kept: Tensor, added: Tensor, first: Tensor) -> Tensor:
        states = [first]
        for its, more in zip(kept.unbind(), added.unbind(), strict=True):
            states.append(its @ states[-1] + more)
        return torch.stack(states)

    @staticmethod
    def value(kept: Tensor, added: Tensor, first: Tensor) -> tuple[Tensor, ...]:
        states = torch.cat([first[None], added])
        each = states.unbind()
        for earlier, later, its in zip(each, each[1:], kept.unbind(), strict=False):
            later.baddbmm_(its, earlier)
        return states, states

    @staticmethod
    def gradients(
        grad: Tensor, kept: Tensor, added: Tensor, first: Tensor, states: Tensor
    ) -> tuple[Tensor, ...]:
        grads = grad.clone()
        each = grads.unbind()[::-1]
        for later, earlier, its in zip(each, each[1:], kept.mT.unbind()[::-1], strict=False):
            earlier.baddbmm_(its, later)
        return grads[1:] @ states[:-1].mT, grads[1:], grads[0]
