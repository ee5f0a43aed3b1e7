"""Operations whose gradients are written out for speed, and which give way to a plain twin for all else."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_ordinary(*given: Any) -> bool:
    """Whether these are dense tensors in eager code: not compiled, traced, transformed or given tangents."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for x in given:
        if type(x) is Tensor or type(x) is nn.Parameter:
            # `is_grads_batched` makes the last kind.
            if x.is_nested or x.layout != torch.strided or torch._C._functorch.is_legacy_batchedtensor(x):
                return False
            if x._is_zerotensor() or x.is_neg():  # whose values are not the ones in their memory
                return False
        elif hasattr(x, "__torch_function__"):
            return False
    return True


def learn_alike(x: Tensor, weight: Tensor) -> bool:
    """If just one learns, torch does not keep both as a `Shortcut` does, so one may yet be edited."""
    return x.requires_grad == weight.requires_grad or not torch.is_grad_enabled()


class Shortcut(torch.autograd.Function):
    """A subclass writes one operation twice, and `of` calls it. Neither form sees autocast.

    `value` and `gradients` serve one ordinary pass each way, and may work in place. Higher derivatives,
    forward mode, `torch.func`, compiling and exporting all get `plain`.
    """

    @staticmethod
    def plain(*given: Any, **named: Any) -> Tensor:
        """The result, by stock operations."""
        raise NotImplementedError

    @staticmethod
    def value(*given: Any, **named: Any) -> tuple[Tensor, ...]:
        """The result, and then any tensors to keep for `gradients`."""
        raise NotImplementedError

    @staticmethod
    def gradients(*grad_given_and_kept: Any, **named: Any) -> tuple[Tensor | None, ...]:
        """One for each argument, up to the last that can have one."""
        raise NotImplementedError

    @classmethod
    def of(cls, *given: Any) -> Tensor:
        return cls.apply(*given) if is_ordinary(*given) else cls.plain(*given)

    @classmethod
    def forward(cls, ctx: Any, *given: Any) -> Tensor:
        with torch._C._DisableAutocast():
            result, *kept = cls.value(*given)
        ctx.others = {index: x for index, x in enumerate(given) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in given), *kept)
        return result

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = [ctx.others.get(index, x) for index, x in enumerate(ctx.saved_tensors)]
        needed, again = ctx.needs_input_grad, torch.is_grad_enabled()
        with torch._C._DisableAutocast():
            if not again and is_ordinary(grad):
                found = cls.gradients(grad, *saved)
                return (*found, *[None] * (len(needed) - len(found)))
            with torch.enable_grad():
                # Views, so that the derivatives are partial even if one argument was made from another.
                given = [x.view_as(x) if need else x for x, need in zip(saved, needed, strict=False)]
                result = cls.plain(*given)
            learning = [x for x, need in zip(given, needed, strict=True) if need]
            grads = iter(torch.autograd.grad(result, learning, grad, create_graph=again, allow_unused=True))
        return tuple(next(grads) if need else None for need in needed)
