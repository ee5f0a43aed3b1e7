"""Pointer-over-Heads as modules for other people's models, built on the one block."""

from typing import Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, ValidationError, model_validator
from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.ideas.poh.refinement import Refinement
from archlab.ideas.poh.routing import HeadRouter, Routing
from archlab.ideas.poh.trace import traced
from archlab.model.config import ModelConfig
from archlab.model.forward_pass import Mask
from archlab.model.transformer import Block
from archlab.options import Options, explained

_HIDING = -1e4  # an additive mask at or under this hides a key


class PoHConfig(Options):
    """Defaults are the published ones. `d_ff` is 4 * d_model unless given."""

    model_config = ConfigDict(frozen=False)

    d_model: int = Field(512, ge=1)
    n_heads: int = Field(8, ge=1)
    d_ff: int = Field(default_factory=lambda given: 4 * given.get("d_model", 1), ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)
    route_mode: Literal["soft", "topk"] = "soft"
    route_topk: int = Field(2, ge=1)
    route_temp: float = Field(1.0, gt=0)
    share_router: bool = True
    pos_encoding: Literal["none", "absolute", "rotary"] = "absolute"
    max_seq_len: int = Field(512, ge=1)
    act_halting: bool = False
    act_threshold: float = Field(0.99, gt=0, le=1)
    act_penalty: float = Field(0.01, ge=0)
    norm_type: Literal["pre", "post"] = "pre"
    param_match_baseline: bool = True

    def __init__(self, **settings: Any) -> None:
        self.check_names(settings)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explained(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, getattr(PoHConfig(**self.model_dump() | {name: value}), name))

    @model_validator(mode="after")
    def _builds(self) -> Self:
        self.block_settings()
        return self

    def block_settings(self) -> Any:
        same = self.model_dump(include={"d_model", "n_heads", "d_ff", "dropout", "max_seq_len"})
        same |= self.model_dump(include={"route_topk", "route_temp"})
        renamed: dict[str, str] = {"routing": self.route_mode, "norm_position": self.norm_type}
        renamed |= {"positions": "rotary" if self.pos_encoding == "rotary" else "none"}
        others = {"attention_dropout": self.dropout, "ff_bias": not self.param_match_baseline}
        return ModelConfig.read(same | renamed | others | {"norm": "layer", "activation": "relu"})


def _own_copy(cfg: PoHConfig) -> PoHConfig:
    if not isinstance(cfg, PoHConfig):
        raise ArchlabError(f"cfg should be a PoHConfig, not a {type(cfg).__name__}")
    return cfg.model_copy()


def _router(cfg: PoHConfig) -> HeadRouter:
    return HeadRouter(cfg.d_model, cfg.n_heads, cfg.route_mode, cfg.route_topk, cfg.route_temp)


def _read_masks(x: Tensor, cfg: PoHConfig, mask: Tensor | None, padding: Tensor | None, causal: Any) -> Mask:
    """torch's masks, boolean (True = hidden) or added to the scores: [T, T] or [B·H, T, T], and [B, T]."""
    if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[2] != cfg.d_model:
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ArchlabError(f"the input should be [batch, length, {cfg.d_model}], not {found}")
    (rows, length, _), bias = x.shape, None
    square = (length, length)
    if mask is not None and mask.shape not in (square, (rows * cfg.n_heads, *square)):
        raise ArchlabError(
            f"mask should be {[*square]} or {[rows * cfg.n_heads, *square]}, not {[*mask.shape]}"
        )
    if padding is not None and padding.shape != (rows, length):
        raise ArchlabError(f"src_key_padding_mask should be {[rows, length]}, not {[*padding.shape]}")
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (rows, -1))
    if mask is not None and mask.is_floating_point():
        bias, mask = mask.clamp_min(_HIDING), mask <= _HIDING
    if padding is not None and padding.is_floating_point():
        bias = padding.clamp_min(_HIDING)[:, None, None, :] + (0 if bias is None else bias)
        padding = padding <= _HIDING
    return Mask(bool(causal), padding, mask, bias)


class PoHBlock(nn.Module):
    """One routed block, called like a batch-first `nn.TransformerEncoderLayer`."""

    def __init__(self, cfg: PoHConfig, router: HeadRouter | None = None) -> None:
        super().__init__()
        self.cfg = _own_copy(cfg)
        if router and (router.hidden.in_features, router.score.out_features) != (cfg.d_model, cfg.n_heads):
            raise ArchlabError(f"the router should be for d_model={cfg.d_model} and n_heads={cfg.n_heads}")
        self.block = Block(cfg.block_settings().model_copy(update={"routing": "none"}))
        self.block.attention.routing = Routing(cfg.n_heads, router or _router(cfg))

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | Mask | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        if not isinstance(src_mask, Mask):  # a stack has read its masks already
            src_mask = _read_masks(src, self.cfg, src_mask, src_key_padding_mask, is_causal)
        return self.block(src, src_mask)


class _Depth(Options):
    depth: int = Field(ge=1, le=1024)


class PoHStack(nn.Module):
    """`depth` routed blocks and their positions, called like a batch-first `nn.TransformerEncoder`."""

    def __init__(self, cfg: PoHConfig, depth: int) -> None:
        super().__init__()
        depth = _Depth.read({"depth": depth}).depth
        self.cfg = _own_copy(cfg)
        router = _router(cfg) if cfg.share_router else None
        self.blocks = nn.ModuleList(PoHBlock(cfg, router) for _ in range(depth))
        self.positions = None
        if cfg.pos_encoding == "absolute":
            self.positions = nn.Parameter(0.02 * torch.randn(cfg.max_seq_len, cfg.d_model))

    def placed(self, x: Tensor) -> Tensor:
        if self.positions is None:
            return x
        if x.shape[1] > len(self.positions):
            raise ArchlabError(f"{x.shape[1]} tokens do not fit max_seq_len={len(self.positions)} positions")
        return x + self.positions[: x.shape[1]]

    def once(self, x: Tensor, mask: Mask) -> Tensor:
        for layer in self.blocks:
            x = layer(x, mask)
        return x

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        hidden = _read_masks(src, self.cfg, mask, src_key_padding_mask, is_causal)
        return self.once(self.placed(src), hidden)


class _Loop(Options):
    max_inner_iters: int = Field(ge=1, le=1024)
    threshold: float = Field(gt=0, le=1)
    penalty: float = Field(ge=0)


class IterRefiner(nn.Module):
    """Runs a `PoHStack` several times, and is called like it. `rezero_init` implies the outer residual.

    `act`, `threshold` and `penalty` default to the stack's config. With `act`, add `ponder_cost` to the loss.
    """

    def __init__(
        self,
        stack: PoHStack,
        max_inner_iters: int = 1,
        outer_residual: bool = False,
        rezero_init: bool = False,
        act: bool | None = None,
        threshold: float | None = None,
        penalty: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(stack, PoHStack):
            raise ArchlabError(f"IterRefiner wraps a PoHStack, not a {type(stack).__name__}")
        cfg, alpha = stack.cfg, 0.0 if rezero_init else 1.0 if outer_residual else None
        asked = _Loop.read(
            {
                "max_inner_iters": max_inner_iters,
                "threshold": cfg.act_threshold if threshold is None else threshold,
                "penalty": cfg.act_penalty if penalty is None else penalty,
            }
        )
        halting = cfg.act_halting if act is None else bool(act)
        if halting and asked.max_inner_iters == 1:
            raise ArchlabError("halting chooses among passes, so it needs max_inner_iters of 2 or more")
        self.stack = stack
        self.loop = Refinement(
            cfg.d_model, asked.max_inner_iters, alpha, halting, asked.threshold, asked.penalty
        )
        self.loop.to(next(stack.parameters()))

    @property
    def alpha(self) -> Tensor | None:
        return self.loop.alpha

    @property
    def ponder_cost(self) -> Tensor:
        """Of the last call, with its graph: `penalty` × mean(passes + remainder). 0 without halting."""
        cost = self.loop.auxiliary_loss
        return next(self.parameters()).new_zeros(()) if cost is None else cost

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        return_inner_stats: bool = False,
    ) -> Any:
        """[B, T, D] -> the same, or that and a dict of statistics for each pass."""
        hidden = _read_masks(src, self.stack.cfg, mask, src_key_padding_mask, is_causal)
        if not return_inner_stats:
            return self.loop(self.stack.once, self.stack.placed(src), hidden)
        with traced(self) as passes:
            output = self.loop(self.stack.once, self.stack.placed(src), hidden)
        return output, [{name: value for name, value in one.items() if name != "output"} for one in passes]
