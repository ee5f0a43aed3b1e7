"""The orthogonality penalty, and the diagnostics that a run logs."""

import pytest
import torch

import archlab
from archlab.diagnostics.history import logged
from archlab.ideas.favor.analysis.similarity import by_head
from archlab.ideas.feedback.analysis.gradients import gradients
from archlab.ideas.orthogonality.penalty import ortho_weight, penalty
from archlab.runs.job import Job
from helpers import SMALL, TINY, resolve, same_weights, shaken


@pytest.mark.parametrize("values", [False, True])
def test_the_penalty_is_its_formula_head_by_head(values):
    model, total = shaken(archlab.build("favor", vocab_size=9, **SMALL)), 0
    for block in model.stack.blocks:
        for w in block.attention.qkv.weight.T.split(8, dim=1)[: 6 if values else 4]:
            total += torch.linalg.matrix_norm(w.T @ w - torch.eye(8)) ** 2
    settings = resolve("favor-ortho", {"ortho_lambda": 0.5, "ortho_values": values, "steps": 100})
    assert [ortho_weight(step, settings) for step in (0, 4, 9, 50)] == pytest.approx([0.05, 0.25, 0.5, 0.5])
    assert penalty(model, 4, settings).item() == pytest.approx(0.25 * total.item())


def test_the_penalty_makes_heads_orthogonal(text):
    free, bound = (
        archlab.train("favor", text, ortho_lambda=x, **TINY | {"steps": 60, "lr": 0.02}) for x in (0, 1)
    )
    ended = [
        logged(run.history, "ortho_violation").query("step == 60").ortho_violation for run in (free, bound)
    ]
    assert len(ended[1]) == 4 and ended[1].max() < 0.1 < ended[0].min()


@pytest.mark.parametrize("variant", ["okadfa", "dfa-fitted", "geometric", "poh-full"])
def test_measuring_does_not_change_training(text, variant):
    quiet, watched = (
        archlab.train(variant, text, dropout=0.1, diagnostics_every=n, **TINY) for n in (None, 2)
    )
    assert same_weights(quiet.model, watched.model) and len(watched.history.columns) > 12


def test_logged_values_are_those_of_the_stored_model(text):
    settings = TINY | {"diagnostics_every": 5, "precision": "fp32"}
    run, job = archlab.train("okadfa-hybrid", text, **settings), Job.read("okadfa-hybrid", text, settings)
    table = logged(run.history, "grad_error", "grad_cosine", "attn_sim")
    assert list(table.step.unique()) == [1, 5, 10, 12]
    ids, targets = job.settled([run.hardware]).trainer().task.batch(12)
    ours, true = (
        torch.cat(
            [
                g.flatten()
                for name, g in gradients(run.model, ids, targets, **rule)[0].items()
                if ".1." in name
            ]
        )
        for rule in ({"learning_rule": "hybrid", "feedback_source": "logits"}, {})
    )
    last = table.iloc[-1]
    assert last.grad_error == pytest.approx(float((ours - true).norm() / true.norm()), rel=1e-3)
    assert last.grad_cosine == pytest.approx(float(torch.cosine_similarity(ours, true, 0)), abs=1e-3)
    assert last.attn_sim == pytest.approx(
        by_head(run.model, ids).query("layer == 1").attn_sim.mean(), abs=1e-5
    )
    with pytest.raises(archlab.ArchlabError, match="did not log curvature; it has attn_sim"):
        logged(run.history, "curvature")
