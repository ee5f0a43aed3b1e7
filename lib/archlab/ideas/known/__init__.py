"""Changes whose effect was published at 100M parameters or more. The protocols are checked against them."""

from archlab.plugins import Idea

IDEA = Idea(
    family="known results",
    gallery={
        "known-swiglu": {"feed_forward": "parts:SwiGLU"},
        "known-gelu": {"activation": "gelu"},
        "known-elu": {"activation": "parts:elu"},
        "known-layer-norm": {"norm": "layer"},
        "known-learned-positions": {"positions": "learned"},
        "known-no-positions": {"positions": "none"},
        "known-alibi": {"positions": "parts:ALiBi"},
        "known-value-residual": {"kernel": "parts:ValueResidual"},
        "known-linear-attention": {"kernel": "parts:LinearAttention"},
        "known-output-gate": {"heads": "parts:OutputGate"},
        "known-multi-query": {"mixer": "parts:MultiQuery"},
        "known-adamw": {"optimizer": "adamw"},
        "known-signum": {"optimizer": "parts:Signum"},
        # SGD adds decay to the gradient, where at its high rates the baseline's would swamp it.
        "known-sgd": {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.0, "lr": 1.024},
    },
    plots="analysis.plots",
    benchmarks={"verdict": "analysis.bench:verdict"},
)
