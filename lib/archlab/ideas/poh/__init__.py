"""Pointer-over-Heads: each token weighs the attention heads, and the stack may run several times."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from archlab.model.base_config import BaseConfig
from archlab.plugins import Fill, Idea
from archlab.variant.baselines import BASELINE, PARSER


class RoutingConfig(BaseConfig):
    routing: Literal["none", "soft", "topk", "uniform"] = Field(
        "none", description="How each token weighs the heads; uniform is the control, with no router."
    )
    route_topk: int = Field(2, ge=1, description="Heads that a token keeps under topk routing.")
    route_temp: float = Field(1.0, gt=0, description="Divides the router's scores.")
    share_router: bool = Field(True, description="One router serves every block.")
    inner_iters: int = Field(1, ge=1, le=1024, description="Passes through the stack; the most, if halting.")
    outer_residual: bool = Field(False, description="Each pass moves h a learned share α of the way.")
    rezero: bool = Field(False, description="Start that α at 0, not 1.")
    halting: bool = Field(False, description="Each token learns when to stop its passes.")
    halt_threshold: float = Field(0.99, gt=0, le=1, description="A token stops once its odds sum to this.")
    ponder_penalty: float = Field(0.01, ge=0, description="What a pass costs in the loss, under halting.")

    @property
    def refines(self) -> bool:
        return self.inner_iters > 1 or self.outer_residual

    @model_validator(mode="after")
    def _passes_make_sense(self) -> Self:
        if self.routing == "topk" and self.route_topk > self.n_heads:
            raise ValueError(f"route_topk={self.route_topk} is more than n_heads={self.n_heads}")
        if self.routing in ("soft", "topk") and self.n_heads == 1:
            raise ValueError("a router has nothing to choose between with n_heads=1")
        if self.halting and self.inner_iters == 1:
            raise ValueError("halting chooses among passes, so it needs inner_iters of 2 or more")
        if self.rezero and not self.outer_residual:
            raise ValueError("rezero is where the outer residual's α starts, so it needs outer_residual")
        if self.rezero and self.zero_init:
            raise ValueError("with both rezero and zero_init, each keeps the other's gradient at 0; drop one")
        return self


def _traced(settings: Any) -> bool:
    """The trace reads each kernel's weights, and the language model's head."""
    own = settings.user_parts("kernel", "mixer", "block")
    return bool(settings.refines and settings.diagnostics_every and settings.task != "parse" and not own)


# With zero-initialised projections as well as ReZero, each would keep the other's gradient at 0.
_TWIN = BASELINE | {"zero_init": False}
# At the full rate a router soon gives each token a single head, and the loss is worse than with no router.
_SOFT, _TOP_K = ({"routing": mode, "router_lr_scale": 0.1} for mode in ("soft", "topk"))
_REFINE = {"inner_iters": 3, "outer_residual": True, "rezero": True}
_NO_HEADS = (
    "head routing would act on attention's projections and heads, which the {own} {name} replaces; "
    "write a kernel instead"
)

IDEA = Idea(
    family="routing and refinement",
    fills={
        "heads": Fill("routing:make_routing", lambda x: x.routing != "none", _NO_HEADS),
        "common": Fill("routing:make_router", lambda x: x.routing in ("soft", "topk") and x.share_router),
        "passes": Fill("refinement:make_refinement", lambda x: x.refines),
        "monitor": Fill("trace:inner_loop", _traced),
    },
    network=RoutingConfig,
    only_with={
        "route_topk": ("routing", ["topk"]),
        **dict.fromkeys(("route_temp", "share_router", "router_lr_scale"), ("routing", ["soft", "topk"])),
        **dict.fromkeys(("halt_threshold", "ponder_penalty"), ("halting", None)),
    },
    variants={
        "poh": _TWIN | _SOFT,
        "poh-refine": _TWIN | _REFINE | _SOFT,
        "poh-topk": _TWIN | _TOP_K,
        "poh-full": _TWIN | _REFINE | _TOP_K | {"halting": True},
        "poh-uniform": _TWIN | {"routing": "uniform"},
        "poh-unrouted": _TWIN | _REFINE,
    },
    twin=("poh-twin", _TWIN),
    parsers={"poh": PARSER | _SOFT | {"inner_iters": 2, "outer_residual": True}},
    labels={
        "inner_loss": "loss after the pass (nats per token)",
        "inner_step": "pass",
        "attn_entropy_mean": "attention entropy (nats)",
        "route_entropy_mean": "routing entropy (nats)",
        "ms_forward": "time of the pass (ms)",
        "passes": "mean passes a token",
        "time_ratio": "time over never halting",
    },
    benchmarks={"routing": "analysis.bench:routing"},
)
