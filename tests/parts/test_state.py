"""A user's part trains in archlab exactly as it would alone, wherever it keeps its state."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import archlab
from archlab.diagnostics.measures import breakdown
from archlab.runs.job import Job
from helpers import SMALL, TINY, same_weights
from null_ideas import NULL, FeedForward, MuonAndAdamW
from own_layers import Plain, Tempered

EXACT = TINY | {"precision": "fp32"}


class StopError(Exception):
    pass


def stop_at_5(model, row):
    if row["step"] == 5:
        raise StopError


def straight_and_resumed(text, monkeypatch, tmp_path, **how):
    straight = archlab.train("baseline", text, **EXACT, **how)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    with pytest.raises(StopError):
        archlab.train("baseline", text, callbacks=[stop_at_5], **EXACT, **how)
    steps = []
    resumed = archlab.train(
        "baseline", text, callbacks=[lambda _, row: steps.append(row["step"])], **EXACT, **how
    )
    assert resumed.id == straight.id and resumed.val_loss == straight.val_loss
    assert same_weights(resumed.model, straight.model)
    return resumed, steps[0]


class Counting(Plain):
    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.t, self.recent = 0, {"sizes": []}

    def forward(self, q, k, v, mask):
        if self.training:
            self.t += 1
            self.recent["sizes"].append(v.detach().std())
        noise = random.random() + np.random.rand() if self.training else 1
        return super().forward(q, k, v, mask) * (1 + self.t / 4 + noise + len(self.recent["sizes"]))


class Slowing(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "fade": 1.0})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["fade"] *= 0.9
            for weight in group["params"]:
                self.state[weight]["count"] = count = self.state[weight].get("count", 0) + 1
                weight -= group["lr"] * group["fade"] * weight.grad.sign() * (1 / count + 1 / self.steps)


class Late(Plain):
    """Changes only after the first few steps, and in torch's own layers too."""

    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.t, self.drop, self.gain = 0, nn.Dropout(0.0), nn.Parameter(torch.ones(1))
        self.dice = random.Random(0), np.random.RandomState(0)

    def change(self):
        self.drop.p, self.recent = 0.5, deque(maxlen=2)
        self.gain.requires_grad_(False)

    def forward(self, q, k, v, mask):
        self.t += self.training
        if self.training and self.t == 5:
            self.change()
        if self.training and self.t >= 5:
            self.recent.append(self.dice[0].random() + self.dice[1].rand())
        return self.drop(super().forward(q, k, v, mask)) * self.gain * (1 + sum(getattr(self, "recent", ())))


class Switching(Late):
    squash = None

    def change(self):
        super().change()
        self.squash = torch.tanh

    def forward(self, *given):
        return (self.squash or torch.clone)(super().forward(*given))


class Growing:
    def __init__(self):
        self.weight = 0.0

    def __call__(self, model):
        self.weight += 0.01
        return self.weight * model.embedding.weight.square().sum()


class Annealed:
    t = 0

    def __call__(self, logits, targets):
        self.t += 1
        return NULL["loss"](logits / (1 + 1 / self.t), targets)


@pytest.mark.parametrize(
    "how",
    [
        {"kernel": Counting},
        {"kernel": Late},
        {"optimizer": Slowing},
        {"optimizer": MuonAndAdamW},
        {"penalty": Growing},
        {"penalty": Growing(), "loss": Annealed()},
        {slot: NULL[slot] for slot in ("block", "loss", "positions")},
        {"model": NULL["model"]},
    ],
    ids=lambda how: "+".join(how),
)
def test_a_resumed_run_is_the_straight_one(how, text, monkeypatch, tmp_path):
    assert straight_and_resumed(text, monkeypatch, tmp_path, **how)[1] == 6


def test_a_plain_attribute_counts_training_alone_and_is_no_leak(text):
    class Always(Plain):
        t = 0

        def forward(self, q, k, v, mask):
            self.t += 1
            return super().forward(q, k, v, mask) * (1 + self.t / 4)

    archlab.register("always", kernel=Always)
    assert archlab.audit(archlab.build("always", vocab_size=9, **SMALL)).passed
    plain, watched = (archlab.train("always", text, **EXACT, **x) for x in ({}, {"eval_every": 3}))
    assert plain.history.loss.tolist() == watched.history.loss.tolist()
    assert plain.model.stack.blocks[0].attention.kernel.own.t == EXACT["steps"]


def test_measuring_leaves_a_view_of_a_weight_in_place(text):
    class Viewing(Tempered):
        def forward(self, q, k, v, mask):
            self.seen = getattr(self, "seen", self.heat.detach())
            return super().forward(q, k, v * self.seen, mask)

    plain, watched = (
        archlab.train("baseline", text, kernel=Viewing, **EXACT, **x) for x in ({}, {"eval_every": 3})
    )
    assert plain.history.loss.tolist() == watched.history.loss.tolist()


class Ticking(Plain):
    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.clock = itertools.count()

    def forward(self, q, k, v, mask):
        return super().forward(q, k, v, mask) * (1 + next(self.clock) / 4)


class CountsInItsClass(Plain):
    """The count has no effect until long after any trial."""

    t = 0

    def forward(self, q, k, v, mask):
        type(self).t += 1
        return super().forward(q, k, v, mask) * (1 + (self.t > 1000))


class MakesAHelper(torch.optim.SGD):
    def step(self):
        self.helper = getattr(self, "helper", None) or SimpleNamespace(t=0)
        super().step()


@pytest.mark.parametrize(
    ("how", "where"),
    [
        ({"kernel": Ticking}, "Ticking keeps state in `self.clock`"),
        ({"kernel": CountsInItsClass}, "CountsInItsClass keeps state in a global, a closure or a class"),
        ({"optimizer": MakesAHelper}, "MakesAHelper keeps state in `self.helper`"),
    ],
    ids=["iterator", "class attribute", "new object"],
)
def test_state_that_cannot_be_saved_is_refused_before_training(how, where, text):
    steps = []
    with pytest.raises(archlab.ArchlabError, match=f"{where}.*cannot be saved; keep numbers"):
        archlab.train("baseline", text, callbacks=[lambda _, row: steps.append(row)], **EXACT, **how)
    assert not steps


def test_the_audit_names_an_iterator_as_the_reason_that_a_model_does_not_repeat():
    report = archlab.audit(archlab.build("baseline", vocab_size=9, kernel=Ticking, **SMALL))
    assert report.findings.check.tolist() == ["repeatable"] and "an iterator" in repr(report)


def test_something_made_late_in_training_that_cannot_be_saved_gets_no_score(text):
    with pytest.raises(archlab.ArchlabError, match=r"Switching keeps state in `self\.squash`"):
        archlab.train("baseline", text, kernel=Switching, **EXACT)


def test_a_cache_in_a_global_is_no_state(text):
    scales = {}

    def scaled(x):
        return x * scales.setdefault(x.shape[-1], x.shape[-1] ** -0.5)

    assert archlab.train("baseline", text, activation=scaled, **EXACT).val_loss > 0


def test_an_object_of_the_users_is_never_trained_in_place(text):
    net, loss = NULL["model"](22, 16, 2, 1, 8), Annealed()
    before = net.table.weight.clone()
    first, second = (
        archlab.train("baseline", text, model=lambda v: net, loss=loss, **EXACT) for _ in range(2)
    )
    assert first.id == second.id and loss.t == 0 and torch.equal(net.table.weight, before)


def numbered():
    class Numbered(Plain):
        made = 0

        def __init__(self, n_heads, head_dim):
            super().__init__(n_heads, head_dim, sharpness=4.0**Numbered.made)
            Numbered.made += 1

    return Numbered


@pytest.mark.parametrize("workers", [1, 2])
def test_a_class_counter_numbers_the_layers_of_every_model_from_0(text, workers):
    class Indexed(Plain):
        def __init__(self, n_heads, head_dim, layer_index):
            super().__init__(n_heads, head_dim, sharpness=4.0**layer_index)

    specs = {"indexed": {"kernel": Indexed}, "counted": {"kernel": numbered()}}
    study = archlab.compare(
        specs, text, 2, tune=False, audit=False, workers=workers, **EXACT | {"n_layers": 3}
    )
    scores = study.runs.groupby("variant").score.apply(list)
    assert scores["counted"] == scores["indexed"] != scores["baseline"]


def test_parts_in_different_slots_share_their_globals_on_a_worker(text):
    class Board:
        width = None

    class Writing(FeedForward):
        def __init__(self, width, hidden):
            super().__init__(width, hidden)
            Board.width = width

    def reading(model):
        return {"width": Board.width}

    table = archlab.sweep([{"feed_forward": Writing, "monitor": reading}], text, workers=2, **EXACT)
    assert table.feed_forward[0] == "Writing" and set(archlab.load_run(table.run_id[0]).history.width) == {16}


class FromFirstBatch(Plain):
    def __init__(self, n_heads, head_dim):
        super().__init__(n_heads, head_dim)
        self.register_buffer("first", torch.zeros(2))

    def forward(self, q, k, v, mask):
        if not self.first.any():
            self.first.copy_(torch.stack([torch.tensor(len(v)), v.detach().std()]))
        return super().forward(q, k, v / float(self.first[1]), mask)


def test_a_layer_that_starts_from_its_first_batch_gets_the_first_training_batch(text):
    archlab.register("first", kernel=FromFirstBatch)
    job = Job.read("first", text, EXACT)
    alone = job.trainer()
    breakdown(alone.model)
    assert archlab.audit(alone.model).passed
    alone.model(alone.task.batch(0)[0])
    firsts = [
        x.stack.blocks[0].attention.kernel.own.first
        for x in (archlab.train("first", text, **EXACT).model, alone.model)
    ]
    assert firsts[0][0] == EXACT["batch_size"] and torch.allclose(*firsts)


@pytest.mark.parametrize("slot", ["norm", "loss", "optimizer"])
def test_an_edit_in_any_slot_makes_a_new_run(slot, text):
    def written(number):
        class Norm(nn.Module):
            def forward(self, x):
                return x * number

        parts = {"norm": Norm, "loss": lambda logits, targets: logits.mean() * number}
        return parts.get(slot, lambda groups, lr: torch.optim.SGD(groups, lr, momentum=number))

    ids = [Job.read("baseline", text, EXACT | {slot: written(number)}).id for number in (0.5, 0.5, 0.6)]
    assert ids[0] == ids[1] != ids[2]
