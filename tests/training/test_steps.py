"""A training step gives what a plain loop in torch gives, whatever the optimizer, the task or the loss."""

import gc

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import archlab
from archlab.runs.job import Job
from helpers import FAMILIES, TINY, same_weights

PLAIN = TINY | {"precision": "fp32", "schedule": "constant", "warmup": 0.0, "grad_clip": 0.0, "lr": 0.01}


def by_hand(text, make, **how):
    """The weights after a loop that is written as the optimizer's authors would write it."""
    trainer = Job.read("classic", text, PLAIN | how).trainer()
    model, optimizer = trainer.model, make(trainer.model.parameters())
    getattr(optimizer, "train", print)()
    for step in range(trainer.settings.steps):

        def closure(step=step):
            model.zero_grad()
            (loss := model.loss(*trainer.task.batch(step))).backward()
            return loss

        closure()
        optimizer.step(closure)
    getattr(optimizer, "eval", print)()
    return model


def flat(groups):
    return [weight for group in groups for weight in group["params"]]


def assert_alike(ours, theirs, atol=2e-4):
    ids = torch.arange(16)[None]
    torch.testing.assert_close(ours(ids), theirs(ids), atol=atol, rtol=0)


def free(groups, lr):
    return schedulefree.AdamWScheduleFree(flat(groups), lr)


def test_a_schedule_free_optimizer_is_scored_at_its_averaged_weights(text):
    run = archlab.train("classic", text, optimizer=free, **PLAIN)
    assert_alike(run.model, by_hand(text, lambda weights: schedulefree.AdamWScheduleFree(weights, 0.01)))
    watched = archlab.train("classic", text, optimizer=free, eval_every=2, **PLAIN)
    assert same_weights(watched.model, run.model)
    assert watched.history.val_loss.iloc[-1] == pytest.approx(run.val_loss, abs=1e-6)
    stopped = archlab.train("classic", text, optimizer=free, eval_every=2, patience=9, **PLAIN)
    assert stopped.val_loss == pytest.approx(stopped.history.val_loss.min(), abs=1e-6)


def test_a_schedule_free_run_resumes_exactly(text, monkeypatch, tmp_path):
    def stop(model, row):
        raise KeyboardInterrupt

    straight = archlab.train("classic", text, optimizer=free, **PLAIN | {"steps": 20})
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    for _ in range(20):
        with pytest.raises(KeyboardInterrupt):
            archlab.train("classic", text, optimizer=free, callbacks=[stop], **PLAIN | {"steps": 20})
    assert same_weights(
        archlab.train("classic", text, optimizer=free, **PLAIN | {"steps": 20}).model, straight.model
    )


class SharpnessAware(torch.optim.SGD):
    def step(self, closure=None):
        weights = flat(self.param_groups)
        pushes = [0.5 * weight.grad for weight in weights]
        for weight, push in zip(weights, pushes, strict=True):
            weight.data += push
        closure()
        for weight, push in zip(weights, pushes, strict=True):
            weight.data -= push
        super().step()


@pytest.mark.parametrize(
    "make",
    [lambda x: SharpnessAware(x, 0.01), lambda x: torch.optim.LBFGS(x, 0.01, max_iter=3)],
    ids=["sharpness-aware", "L-BFGS"],
)
def test_an_optimizer_gets_a_closure(make, text):
    run = archlab.train(
        "classic", text, optimizer=lambda groups, lr: make(flat(groups)), **PLAIN | {"steps": 4}
    )
    assert_alike(run.model, by_hand(text, make, steps=4))


@pytest.mark.parametrize("refuses", [False, True])
def test_an_optimizer_that_has_no_use_for_a_closure_trains_as_without_one(refuses, text):
    class Signed(torch.optim.SGD):
        def step(self, closure=None):
            assert closure is None or not refuses
            for weight in flat(self.param_groups):
                weight.grad.sign_()
            super().step(closure)

    class Plain(Signed):
        def step(self):
            super().step()

    assert same_weights(
        *(archlab.train("classic", text, optimizer=x, **PLAIN).model for x in (Signed, Plain))
    )


def test_a_part_may_take_a_gradient_in_its_forward(text):
    class Slope(nn.Module):
        def forward(self, x):
            with torch.enable_grad():
                x = x if x.requires_grad else x.detach().requires_grad_()
                return torch.autograd.grad(F.softplus(self.same(x)).sum(), x, create_graph=self.training)[0]

        def __init__(self):
            super().__init__()
            self.same = nn.Identity()

    ours, plain = (
        archlab.train("classic", text, activation=x, **PLAIN) for x in (Slope, lambda x: x.sigmoid())
    )
    assert ours.val_loss == pytest.approx(plain.val_loss, abs=1e-4)


def test_a_closure_that_is_called_first_costs_no_second_pass(text):
    class Counting(nn.ReLU):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return x.relu()

    run = archlab.train("classic", text, activation=Counting, optimizer=torch.optim.SGD, **PLAIN)
    assert run.model.stack.blocks[0].feed_forward.activation.own.calls == PLAIN["steps"]


def uneven(batch_size, seq_len, generator, vocab_size=5):
    ids = torch.randint(vocab_size, (batch_size, seq_len), generator=generator)
    scored = torch.randint(1, seq_len, (batch_size, 1), generator=generator)
    return ids, ids.masked_fill(torch.arange(seq_len) >= scored, -100)


def assigning(model, loss):
    for weight, gradient in zip(
        model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True
    ):
        weight.grad = gradient


@pytest.mark.parametrize("rule", [{}, {"learning_rule": assigning}, {"learning_rule": "checkpointed"}])
def test_accumulating_gives_the_gradient_of_one_large_batch(rule):
    job = Job.read("classic", None, PLAIN | {"task": uneven, "batch_size": 1, "grad_accum": 6} | rule)
    trainer, model = job.trainer(), job.trainer().model
    ids, targets = map(torch.cat, zip(*map(trainer.task.batch, range(6)), strict=True))
    (loss := F.cross_entropy(model(ids).mT, targets)).backward()
    assert trainer.step()["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-4)


class Quiet(nn.Module):
    def __init__(self, d_model, d_ff, how="plain", start=0):
        super().__init__()
        self.layer, self.how, self.wait = nn.Linear(d_model, d_model), how, start

    def inner(self, x):
        loss = (y := self.layer(x)).square().mean() + 3
        lost = {"detached": loss.detach(), "number": loss.item()}
        self.auxiliary_loss = lost.get(self.how, loss) if self.wait < 0 else loss
        return y

    def forward(self, x):
        self.wait -= self.training
        if "entrant" in self.how:
            return checkpoint(self.inner, x, use_reentrant=self.how == "reentrant")
        return self.inner(x)


def test_an_auxiliary_loss_is_in_the_history_and_survives_checkpointing(text):
    plain, recomputed = (
        archlab.train("classic", text, feed_forward=Quiet, how=x, grad_accum=2, **PLAIN)
        for x in ("plain", "not reentrant")
    )
    assert plain.history.auxiliary_loss[0] == pytest.approx(3 * PLAIN["n_layers"], abs=0.05)
    assert recomputed.history.auxiliary_loss.tolist() == pytest.approx(plain.history.auxiliary_loss.tolist())
    assert "auxiliary_loss" not in archlab.train("classic", text, **PLAIN).history


@pytest.mark.parametrize(
    "how", [{"how": "detached"}, {"how": "number"}, {"how": "reentrant"}, {"how": "detached", "start": 9}]
)
def test_an_auxiliary_loss_with_no_gradient_is_refused(how, text):
    with pytest.raises(archlab.ArchlabError, match="Quiet leaves an auxiliary_loss with no gradient"):
        archlab.train("classic", text, feed_forward=Quiet, **how, **PLAIN)


def test_a_part_starts_alike_inside_either_kind_of_checkpoint(text):
    class Recomputed(archlab.FeedForward):
        def __init__(self, d_model, d_ff, reentrant=False):
            super().__init__(d_model, d_ff)
            self.last, self.reentrant = nn.Linear(d_model, d_model), reentrant

        def forward(self, x):
            return checkpoint(
                lambda x: self.last(self.up(x)[..., : x.shape[-1]]), x, use_reentrant=self.reentrant
            )

    for reentrant in (False, True):
        model = archlab.build(vocab_size=5, feed_forward=Recomputed, reentrant=reentrant)
        assert not model.stack.blocks[0].feed_forward.own.last.weight.any()


def test_a_layer_that_a_call_passes_by_adds_no_loss(text):
    class Alternating(nn.Module):
        def __init__(self, d_model, d_ff):
            super().__init__()
            self.pair, self.turn = nn.ModuleList(Quiet(d_model, d_ff) for _ in range(2)), 0

        def forward(self, x):
            self.turn += self.training
            return self.pair[self.turn % 2](x)

    history = archlab.train("classic", text, feed_forward=Alternating, **PLAIN | {"n_layers": 1}).history
    assert history.auxiliary_loss.between(3, 3.5).all()


def test_a_penalty_with_no_gradient_is_refused(text):
    with pytest.raises(archlab.ArchlabError, match="penalty with no gradient"):
        archlab.train("classic", text, penalty=lambda model: model.embedding.weight.detach().norm(), **PLAIN)


@pytest.mark.parametrize("variant", [*FAMILIES, "poh-full", "okadfa", "gated-delta", "known-alibi"])
def test_a_step_keeps_nothing_of_the_steps_before(variant):
    trainer, alive = Job.read(variant, None, TINY | {"task": "copy", "precision": "fp32"}).trainer(), []
    for _ in range(3):
        trainer.step()
        gc.collect()
        alive.append(sum(type(x) is torch.Tensor and x.grad_fn is not None for x in gc.get_objects()))
    assert alive[2] <= alive[1]
