import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import archlab
from archlab.variant import registry

ROOT = Path(__file__).parents[1]
SMALL = {"d_model": 16, "n_heads": 2, "n_layers": 2, "max_seq_len": 16}
TINY = SMALL | {"batch_size": 4, "steps": 12, "device": "cpu", "protocol": None}
FAMILIES = ["classic", "baseline", "favor-local", "geometric", "poh-refine", "time-indexed-ssm", "neural-ode"]


def resolve(name, keywords):
    return registry.resolve(name, keywords).settings


# Variants that differ only in how they are trained are one network.
DISTINCT_NETWORKS = list({resolve(name, {}).model: name for name in archlab.variants()[::-1]}.values())


def flags(settings):
    """The settings as a shell gives them."""
    return [f"--{name.replace('_', '-')}={'none' if x is None else x}" for name, x in settings.items()]


def prose(lines=400, seed=0):
    """Text with something to learn: short sentences from a small grammar."""
    pick = random.Random(seed).choice
    who, does = ["the cat", "a dog", "my café", "Zoë"], ["sees", "likes", "follows"]
    return "".join(f"{pick(who)} {pick(does)} {pick(who)}.\n" for _ in range(lines))


def runs_dir():
    return Path(os.environ["ARCHLAB_RUNS"])


def rng(seed):
    return torch.Generator().manual_seed(seed)


def count_parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def same_weights(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def shaken(model, seed=0):
    """The model with no weight left at a special value such as 0 or 1."""
    generator = rng(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


@contextmanager
def on_threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def threads_of_a_step(corpus, **settings):
    """Takes a run one step further, and stops it there."""

    def stop(model, row):
        raise KeyboardInterrupt(torch.get_num_threads())

    with pytest.raises(KeyboardInterrupt) as stopped:
        archlab.train(corpus=corpus, callbacks=[stop], **settings)
    return stopped.value.args[0]


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ.copy(), **options)


def wait_until(condition, seconds=120):
    """The limit only stops a hung test; it is not a claim about speed."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found
