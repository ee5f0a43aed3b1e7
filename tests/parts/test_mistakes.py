"""A wrong part is refused before any training, with its slot, its name and the user's own line."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from helpers import TINY
from null_ideas import NULL, FeedForward, Model
from own_layers import Plain


class Narrow(FeedForward):
    def forward(self, x):
        return self.net(x)[..., 1:]


class Needy(nn.Module):
    def __init__(self, d_model, width):
        super().__init__()

    def forward(self, x):
        return x


class Greedy(FeedForward):
    def forward(self, x, context):
        return x


class Late(nn.Module):
    def forward(self, x):
        self.gain = getattr(self, "gain", None) if hasattr(self, "gain") else nn.Parameter(torch.ones(1))
        return x * self.gain


class OneOfTwo(nn.Module):
    def rotate(self, q, k):
        return q


class Biased(NULL["positions"]):
    def bias(self, length):
        return torch.zeros(length, length)


class Transposed(Model):
    def forward(self, ids):
        return super().forward(ids).mT


class Crashing(torch.optim.SGD):
    def step(self):
        return self.state["missing"]["key"]


def some_only(groups, lr):
    return torch.optim.SGD(groups[:1], lr)


def by_token(logits, targets):
    return F.cross_entropy(logits.mT, targets, reduction="none")


def detached(logits, targets):
    return F.cross_entropy(logits.detach().mT, targets)


def squashed(x):
    return x.view(7, -1)


class Centred(nn.Module):
    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        return x - mean


class Summarising(Plain):
    def forward(self, q, k, v, mask, shared):
        earlier = shared.get("summary", 0)
        shared["summary"] = v.amax(-2, keepdim=True)
        return super().forward(q, k, v + earlier, mask)


class Unmasked(Plain):
    def forward(self, q, k, v, mask):
        scores = q @ k.mT
        weights = scores.softmax(-1)
        return weights.masked_fill(mask, 0) @ v


class ExpertsChoose(FeedForward):
    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen = tokens[:, 0].topk(len(tokens) // 3).indices
        out = torch.zeros_like(tokens).index_add(0, chosen, self.net(tokens[chosen]).float())
        return out.view_as(x)


class OverRows(FeedForward):
    def forward(self, x):
        share = x.softmax(0)
        return self.net(x * share)


@pytest.mark.parametrize(
    ("slot", "part", "what", "line"),
    [
        (
            "feed_forward",
            Narrow,
            r"should return a tensor \[\d+, 16, 16\], not",
            "return self.net(x)[..., 1:]",
        ),
        ("norm", Needy, "needs its option width", "def __init__(self, d_model, width):"),
        ("feed_forward", Greedy, "has another forward", "def forward(self, x, context):"),
        ("norm", Late, "makes its parameter gain too late", "def forward(self, x):"),
        ("positions", OneOfTwo, "should return the pair", "return q"),
        ("model", Transposed, "should return a tensor", "return super().forward(ids).mT"),
        ("optimizer", Crashing, "fails.*KeyError", 'return self.state["missing"]["key"]'),
        ("optimizer", some_only, "should take every parameter", "return torch.optim.SGD(groups[:1], lr)"),
        ("loss", by_token, r"should return a tensor \[\]", "return F.cross_entropy(logits.mT, targets, red"),
        ("loss", detached, "returns a loss with no gradient", "return F.cross_entropy(logits.detach()"),
        ("activation", squashed, "fails.*RuntimeError", "return x.view(7, -1)"),
        ("norm", Centred, "leaks", "mean = x.mean(1, keepdim=True)"),
        ("kernel", Summarising, "leaks", 'shared["summary"] = v.amax(-2, keepdim=True)'),
        ("kernel", Unmasked, "leaks", "weights = scores.softmax(-1)"),
        ("feed_forward", ExpertsChoose, "leaks", "chosen = tokens[:, 0].topk("),
        ("feed_forward", OverRows, "leaks", "share = x.softmax(0)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_refused_with_its_slot_its_name_and_its_line(slot, part, what, line, text):
    message = rf"{part.__name__} {what}.*\(in the {slot} slot; test_mistakes.py: `{re.escape(line)}"
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.compare({"baseline": {}, "mine": {slot: part}}, text, workers=1, **TINY)
    assert archlab.list_runs().empty


def rows(batch_size, seq_len):
    return torch.ones(batch_size, seq_len, dtype=torch.long)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda b, t, g: (rows(b, t), rows(b, t)), "a task states its vocabulary"),
        (lambda b, t, g, vocab_size=4: rows(b, t), r"should return \(ids, targets\)"),
        (lambda b, t, g, vocab_size=4: (rows(b, t), rows(b, t - 1)), "of one shape"),
        (lambda b, t, g, vocab_size=4: (rows(b, t), 4 * rows(b, t)), "token 4, outside its vocab_size=4"),
        (lambda b, t, g, vocab_size=4: (rows(b, t), -100 * rows(b, t)), "every target is -100"),
        (lambda b, t: None, r"should take \(batch_size, seq_len, generator\)"),
    ],
)
def test_a_wrong_task_names_its_cause(task, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.train("baseline", task=task, **TINY)
    assert archlab.list_runs().empty


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"feedforward": FeedForward}, "did you mean 'feed_forward'"),
        ({"block": FeedForward(2, 2)}, "the class, not called"),
        ({"block": 3}, "takes a class or a function"),
        ({"layers": {"mixer": NULL["mixer"]}}, "should be a list of dicts"),
        ({"layers": [{"loss": NULL["loss"]}]}, "unknown slot in layers"),
        ({"layers": [{"attention": "favour"}]}, "should be 'softmax'"),
        ({"block": NULL["block"], "feed_forward": FeedForward}, "give one of them, not both"),
        ({"model": Model, "norm": NULL["norm"]}, "has a place for the norm Norm"),
        ({"mixer": NULL["mixer"], "positions": Biased}, "should ask for `bias` too"),
        ({"model": Model, "inner_iters": 2}, "which the model Model replaces"),
        ({"kernel": Summarising, "learning_rule": "hybrid"}, "cannot carry between blocks"),
        ({"norm": NULL["norm"], "depth": "gated"}, "which the norm Norm replaces"),
    ],
)
def test_a_part_that_would_be_ignored_or_misread_is_refused(how, message, text):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.train("baseline", text, **TINY | how)
