"""Every pair of axes builds, passes the audit and learns, or is refused with the reason."""

import itertools
from contextlib import nullcontext

import pytest

import archlab
from archlab.runs.train import Job
from own_layers import Mixer, Tempered

# Random feedback learns slowly, and hardly at all in a narrower model.
PATIENT = {"steps": 60, "d_model": 32}
AXES = {
    "kernel": {
        "favor": {"attention": "favor"},
        "geometric": {"attention": "geometric"},
        "own kernel": {"kernel": Tempered},
        "own mixer": {"mixer": Mixer},
    },
    "routing": {"soft": {"routing": "soft"}, "topk": {"routing": "topk", "route_topk": 1}},
    "passes": {
        "refined": {"inner_iters": 2, "outer_residual": True, "rezero": True},
        "halting": {"inner_iters": 2, "halting": True},
    },
    "feed-forward": {"ssm": {"feed_forward": "ssm", "ssm_states": 4}},
    "depth": {depth: {"depth": depth} for depth in ("tied", "gated", "ode")},
    "rule": {"checkpointed": {"learning_rule": "checkpointed"}}
    | {rule: {"learning_rule": rule, **PATIENT} for rule in ("hybrid", "pure")},
    "penalty": {"ortho": {"ortho_lambda": 1e-4}},
}
CHOICES = {name: settings for axis in AXES.values() for name, settings in axis.items()}
PAIRS = [
    pair for one, other in itertools.combinations(AXES.values(), 2) for pair in itertools.product(one, other)
]
REFUSED = {
    "one at a time, once each": itertools.product(["refined", "halting", *AXES["depth"]], AXES["rule"]),
    "which the mixer Mixer replaces": itertools.product(["own mixer"], ["soft", "topk", "gated", "ode"]),
    "which a mixer replaces": [("own mixer", "pure"), ("own mixer", "ortho")],
    "no error for a router": [("soft", "pure"), ("topk", "pure")],
    "not a state space's rates": [("ssm", "pure")],
    "generates them from t": [("ode", "ortho")],
}
REASONS = {pair: reason for reason, pairs in REFUSED.items() for pair in pairs}
SIZE = {"d_model": 16, "n_heads": 2, "n_layers": 2, "max_seq_len": 4, "batch_size": 32, "steps": 25}
# A recipe with none of the parts that defeat some method.
RECIPE = {
    "base": "favor-twin",
    "zero_init": False,
    "diagnostics_every": 1000,
    "device": "cpu",
    "precision": "fp32",
}


@pytest.mark.parametrize("pair", PAIRS, ids=" + ".join)
def test_pair(pair, text):
    with pytest.raises(archlab.ArchlabError, match=REASONS[pair]) if pair in REASONS else nullcontext():
        archlab.register("both", **RECIPE | SIZE | CHOICES[pair[0]] | CHOICES[pair[1]])
    if pair in REASONS:
        return
    job = Job.read("both", text, {})
    trainer = job.trainer()
    report = archlab.audit(trainer.model)
    assert report.passed, report
    while not trainer.over():
        trainer.step()
    # Letter frequencies alone cannot get below their own entropy.
    shares = job.corpus.valid.bincount() / len(job.corpus.valid)
    entropy = -float(shares.xlogy(shares).sum())
    assert trainer.finish().scores["loss"] < entropy - 0.3
