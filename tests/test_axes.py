"""Every pair of axes takes a step or is refused with the reason. Every choice passes the audit and learns."""

import itertools
import math

import pytest

import archlab
from archlab.runs.job import Job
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


# Between them, these have every choice.
COVERING = [
    ("favor", "hybrid"),
    ("favor", "pure"),
    ("geometric", "soft"),
    ("geometric", "ode"),
    ("own kernel", "halting"),
    ("own mixer", "tied"),
    ("topk", "refined"),
    ("ssm", "gated"),
    ("checkpointed", "ortho"),
]


def register(pair):
    archlab.register("both", **RECIPE | SIZE | CHOICES[pair[0]] | CHOICES[pair[1]])


@pytest.mark.parametrize("pair", REASONS, ids=" + ".join)
def test_a_pair_that_cannot_work_is_refused(pair):
    with pytest.raises(archlab.ArchlabError, match=REASONS[pair]):
        register(pair)


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair not in REASONS], ids=" + ".join)
def test_any_other_pair_takes_a_step(pair, text):
    register(pair)
    row = Job.read("both", text, {"batch_size": 2}).trainer().step()
    assert math.isfinite(row["loss"]) and 0 < row["grad_norm"] < math.inf


def test_the_pairs_that_are_trained_cover_every_choice():
    assert set(itertools.chain(*COVERING)) == CHOICES.keys()


@pytest.mark.parametrize("pair", COVERING, ids=" + ".join)
def test_a_pair_passes_the_audit_and_learns(pair, text):
    register(pair)
    corpus = archlab.load_corpus(text)
    report = archlab.audit(archlab.build("both", vocab_size=corpus.vocab_size))
    assert report.passed, report
    # Letter frequencies alone cannot get below their own entropy.
    shares = corpus.valid.bincount() / len(corpus.valid)
    entropy = -float(shares.xlogy(shares).sum())
    assert archlab.train("both", corpus).val_loss < entropy - 0.3
