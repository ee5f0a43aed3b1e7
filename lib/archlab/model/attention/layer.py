from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from archlab.model.attention.masks import Mask
from archlab.model.attention.softmax import SoftmaxKernel
from archlab.model.base_config import BaseConfig
from archlab.model.cache import Cache, TokenSubset, unwrap
from archlab.model.norms import EPS
from archlab.model.parts.adapters import InLayer, UserKernel, fill, user_positions
from archlab.model.positions import Rotary


def make_kernel(config: BaseConfig) -> Any:
    return fill("kernel", config, UserKernel, lambda _: SoftmaxKernel(config.attention_dropout))


def bounded(x: Tensor, limit: float) -> Tensor:
    """Short rows stay as they are, and no row's RMS reaches `limit`."""
    return x * (1 + x.square().mean(-1, keepdim=True) / limit**2).rsqrt()


class Attention(nn.Module):
    """Project to heads, normalise, bound and rotate q and k if asked, mix with the kernel, project back."""

    def __init__(self, config: BaseConfig, common: nn.Module | None = None) -> None:
        super().__init__()
        self.n_heads, self.qk_bound = config.n_heads, config.qk_bound
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=config.bias and config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        rotary = config.positions == "rotary" and not config.own("positions")
        self.rotary = Rotary(config.head_dim, config.max_seq_len, config.rotary_base) if rotary else None
        self.positions = user_positions(config, "rotate", "bias")
        self.kernel = make_kernel(config)
        self.routing = fill("heads", config, InLayer, common=common)  # stored weights have this name
        self.out = nn.Linear(config.d_model, config.d_model, bias=config.bias and config.attention_bias)
        if self.positions and self.positions.has("bias") and not getattr(self.kernel, "takes_bias", False):
            raise self.positions.fault(
                "has a bias that this kernel would ignore (yours can ask for `bias`)", "bias"
            )

    def _project(self, x: Tensor, subset: TokenSubset | None = None) -> tuple[Tensor, ...]:
        projected = subset.spread(self.qkv(x)) if subset else self.qkv(x)
        return projected.unflatten(-1, (3, self.n_heads, -1)).unbind(2)

    def heads(
        self, x: Tensor, context: Tensor | None = None, start: int = 0, subset: TokenSubset | None = None
    ) -> tuple[Tensor, ...]:
        """x [B, T, D] -> q, k, v as the kernel gets them, each [B, H, T or S, Dh]."""
        q, k, v = self._project(x, subset)
        if context is not None:
            _, k, v = self._project(context)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = (norm(part.to(norm.weight.dtype)) for norm, part in ((self.q_norm, q), (self.k_norm, k)))
        if self.qk_bound:
            q, k = bounded(q, self.qk_bound), bounded(k, self.qk_bound)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        # Two different sequences share no axis along which to measure an offset.
        if self.rotary is not None and context is None:
            q, k = self.rotary(q, start), self.rotary(k, start)
        if self.positions is not None and context is None:
            q, k = self.positions.rotate(q, k)
        return q.to(v.dtype), k.to(v.dtype), v

    def _biased(self, mask: Mask, q: Tensor) -> Mask:
        bias = None if self.positions is None else self.positions.bias(q.shape[-2])
        return mask if bias is None else replace(mask, bias=bias)

    def _merged(self, mixed: Tensor, x: Tensor, subset: TokenSubset | None = None) -> Tensor:
        """The heads' outputs [B, H, T, Dh] -> [B, T, D]."""
        mixed = subset.gather(mixed.transpose(1, 2)) if subset else mixed.transpose(1, 2)
        return (self.routing(mixed, x) if self.routing else mixed).flatten(2)

    def forward(
        self,
        x: Tensor,
        mask: Mask,
        cache: Cache | TokenSubset | None = None,
        *,
        context: Tensor | None = None,
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]. With `context` [B, S, D], keys and values come from it instead of x."""
        subset, cache = unwrap(cache)
        if cache is None or context is not None:
            q, k, v = self.heads(x, context, subset=subset)
            mixed = self.kernel(q, k, v, self._biased(mask, q) if context is None else mask)
        else:
            q, k, v = self.heads(x, start=cache.length, subset=subset)
            mixed = self.kernel.step(q, k, v, self._biased(mask, q), cache.slot())
        return self.out(self._merged(mixed, x, subset))
