"""The named variants. Their settings are part of the release: a better recipe gets a new name."""

from typing import Any

_BASELINE: dict[str, Any] = {
    "positions": "rotary",
    "rotary_base": 100.0,
    "qk_norm": True,
    "activation": "relu",
    "zero_init": True,
    "optimizer": "muon",
    "lr": 8e-3,
    "muon_lr_scale": 2.5,
    "embedding_lr_scale": 3.0,
    "vector_lr_scale": 1.5,
    "beta1": 0.8,
    "momentum": 0.8,
    "weight_decay": 0.05,
    "grad_clip": 0.25,
    "schedule": "linear",
    "warmup": 0.02,
    "hold": 0.2,
    "final_lr_scale": 0.0,
}
# Normalised q and k would start FAVOR+ where it is poorest and undo the penalty, and Muon would hide
# feedback's errors of scale. Random feedback also needs a head that learns much faster than the blocks:
# otherwise they all drift along the mean of δ, and the model gets no further than letter frequencies.
_TWIN = _BASELINE | {"qk_norm": False, "optimizer": "adamw", "lr": 2e-3, "embedding_lr_scale": 30.0}
_TWIN |= {"diagnostics_every": 100}
_FAVOR, _ORTHO = _TWIN | {"attention": "favor"}, {"ortho_lambda": 1e-4}
_PURE = {"learning_rule": "pure", "feedback_source": "logits", "lr": 1e-3}

_OKADFA: dict[str, dict[str, Any]] = {
    "favor": _FAVOR,
    "favor-ortho": _FAVOR | _ORTHO,
    "favor-dfa": _FAVOR | _PURE,
    "okadfa": _FAVOR | _PURE | _ORTHO,
    "okadfa-values": _FAVOR | _PURE | _ORTHO | {"ortho_values": True},
    "okadfa-hybrid": _FAVOR | _PURE | _ORTHO | {"learning_rule": "hybrid"},
    "favor-local": _FAVOR | {"local_window": 16, "qk_bound": 1.25, "feature_kind": "antithetic"},
    "dfa-fitted": _TWIN | {"learning_rule": "hybrid", "feedback": "fitted"},
}

_GEOMETRIC_TWIN = _BASELINE | {"qk_norm": False}
_CURVED = _GEOMETRIC_TWIN | {"attention": "geometric", "diagnostics_every": 100}
_GEOMETRIC: dict[str, dict[str, Any]] = {
    "geometric": _CURVED,
    "geometric-frozen": _CURVED | {"learn_curvature": False},
    "geometric-flat": _CURVED | {"learn_curvature": False, "curvature_start": "zero"},
    **{
        f"geometric-{start}": _CURVED | {"curvature_start": start}
        for start in ("zero", "positive", "negative")
    },
}
# With zero-initialised projections as well as ReZero, each would keep the other's gradient at 0.
_POH_TWIN = _BASELINE | {"zero_init": False}
# At the full rate a router soon gives each token a single head, and the loss is worse than with no router.
_SOFT, _TOP_K = ({"routing": mode, "router_lr_scale": 0.1} for mode in ("soft", "topk"))
_REFINE = {"inner_iters": 3, "outer_residual": True, "rezero": True}
_POH: dict[str, dict[str, Any]] = {
    "poh": _POH_TWIN | _SOFT,
    "poh-refine": _POH_TWIN | _REFINE | _SOFT,
    "poh-topk": _POH_TWIN | _TOP_K,
    "poh-full": _POH_TWIN | _REFINE | _TOP_K | {"halting": True},
    "poh-uniform": _POH_TWIN | {"routing": "uniform"},
    "poh-unrouted": _POH_TWIN | _REFINE,
}
# Half-open gates, or Euler's short steps, shrink a matrix's updates, so Muon's rate is doubled.
_TIME_INDEXED = _BASELINE | {"depth": "gated", "muon_lr_scale": 5.0, "generator_lr_scale": 2.0}
_TIMED: dict[str, dict[str, Any]] = {
    "tied": _BASELINE | {"depth": "tied"},
    "time-constant": _TIME_INDEXED | {"time_constant": True},
    "time-indexed": _TIME_INDEXED,
    "time-indexed-ssm": _TIME_INDEXED | {"feed_forward": "ssm"},
    "neural-ode": _BASELINE | {"depth": "ode", "muon_lr_scale": 5.0, "generator_lr_scale": 0.25},
}

VARIANTS: dict[str, dict[str, Any]] = {"classic": {}, "baseline": _BASELINE, "favor-twin": _TWIN, **_OKADFA}
VARIANTS |= {"geometric-twin": _GEOMETRIC_TWIN, **_GEOMETRIC, "poh-twin": _POH_TWIN, **_POH, **_TIMED}
# A mixer brings its own projections, so rotation, q and k's norm and a zeroed output cannot be applied to it.
FOR_MIXERS = {"positions": "learned", "qk_norm": False, "zero_init": False}
VARIANTS["mixer-twin"] = _BASELINE | FOR_MIXERS
# The plain model that differs from a variant only by its idea. `compare` adds it.
TWINS = dict.fromkeys(_OKADFA, "favor-twin") | dict.fromkeys(_GEOMETRIC, "geometric-twin")
TWINS |= dict.fromkeys(_POH, "poh-twin") | dict.fromkeys(_TIMED, "baseline")

FAMILIES = dict.fromkeys(VARIANTS, "softmax controls") | dict.fromkeys(_OKADFA, "FAVOR+ and feedback")
FAMILIES |= dict.fromkeys(_GEOMETRIC, "curvature") | dict.fromkeys(_POH, "routing and refinement")
FAMILIES |= dict.fromkeys(_TIMED, "depth as time")

# The published sizes of the curvature study, which `size=` gives to any variant.
SIZES = {
    "tiny": {"d_model": 128, "n_layers": 1, "n_heads": 2},
    "small": {"d_model": 256, "n_layers": 2, "n_heads": 4},
    "base": {"d_model": 768, "n_layers": 6, "n_heads": 12},
    "large": {"d_model": 1024, "n_layers": 6, "n_heads": 16},
}

# The three parsers: one recipe, and encoders of one size.
_PARSER = {
    "variant": "baseline",
    "task": "parse",
    "d_model": 128,
    "n_layers": 3,
    "dropout": 0.2,
    "batch_size": 16,
}
PARSERS: dict[str, dict[str, Any]] = {
    "bilstm": _PARSER | {"encoder": "bilstm"},
    "transformer": _PARSER,
    "poh": _PARSER | _SOFT | {"inner_iters": 2, "outer_residual": True},
}
