from typing import Any

from torch import Tensor, nn

from archlab.models.attention.favor import FavorKernel
from archlab.models.attention.geometric import GeometricKernel, starting_rho
from archlab.models.attention.masks import Mask
from archlab.models.attention.routing import HeadRouter, Routing
from archlab.models.attention.softmax import SoftmaxKernel
from archlab.models.cache import Awake, Cache, unwrap
from archlab.models.config import ModelConfig
from archlab.models.norms import EPS
from archlab.models.own.layers import OwnKernel
from archlab.models.positions import Rotary


def make_kernel(config: ModelConfig) -> SoftmaxKernel | FavorKernel:
    if config.attention == "favor":
        return FavorKernel(config.head_dim, config.feature_count, config.feature_kind, config.local_window)
    if config.attention == "geometric":
        length = config.init_std * (config.d_model * config.head_dim) ** 0.5  # of q and k, as they start
        return GeometricKernel(
            starting_rho(config.curvature_start, config.n_heads),
            config.learn_curvature,
            config.distance_temperature,
            config.point_scale / length,
            config.attention_dropout,
        )
    return SoftmaxKernel(config.attention_dropout)


def make_router(config: ModelConfig) -> HeadRouter | None:
    if config.routing == "none" or config.routing == "uniform":
        return None
    return HeadRouter(config.d_model, config.n_heads, config.routing, config.route_topk, config.route_temp)


def bounded(x: Tensor, limit: float) -> Tensor:
    """Short rows stay as they are, and no row's RMS reaches `limit`."""
    return x * (1 + x.square().mean(-1, keepdim=True) / limit**2).rsqrt()


class Attention(nn.Module):
    """Project to heads, normalise, bound and rotate q and k if asked, mix with the kernel, project back."""

    def __init__(self, config: ModelConfig, router: HeadRouter | None = None) -> None:
        super().__init__()
        self.n_heads, self.qk_bound = config.n_heads, config.qk_bound
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=config.bias and config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        rotary = config.positions == "rotary"
        self.rotary = Rotary(config.head_dim, config.max_seq_len, config.rotary_base) if rotary else None
        self.kernel: Any = OwnKernel(config) if config.layer else make_kernel(config)
        routed = config.routing != "none"
        self.routing = Routing(config.n_heads, router or make_router(config)) if routed else None
        self.out = nn.Linear(config.d_model, config.d_model, bias=config.bias and config.attention_bias)

    def _project(self, x: Tensor, awake: Awake | None = None) -> tuple[Tensor, ...]:
        projected = awake.spread(self.qkv(x)) if awake else self.qkv(x)
        return projected.unflatten(-1, (3, self.n_heads, -1)).unbind(2)

    def heads(
        self, x: Tensor, context: Tensor | None = None, start: int = 0, awake: Awake | None = None
    ) -> tuple[Tensor, ...]:
        """x [B, T, D] -> q, k, v as the kernel gets them, each [B, H, T or S, Dh]."""
        q, k, v = self._project(x, awake)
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
        return q.to(v.dtype), k.to(v.dtype), v

    def forward(
        self, x: Tensor, mask: Mask, cache: Cache | Awake | None = None, *, context: Tensor | None = None
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]. With `context` [B, S, D], keys and values come from it instead of x."""
        awake, cache = unwrap(cache)
        if cache is None or context is not None:
            mixed = self.kernel(*self.heads(x, context, awake=awake), mask)
        else:
            q, k, v = self.heads(x, start=cache.length, awake=awake)
            mixed = self.kernel.step(q, k, v, mask, cache.slot())
        mixed = awake.gather(mixed.transpose(1, 2)) if awake else mixed.transpose(1, 2)
        return self.out((self.routing(mixed, x) if self.routing else mixed).flatten(2))
