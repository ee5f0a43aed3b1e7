import pytest
import torch
import torch.nn.functional as F

import archlab
from archlab.ideas.feedback import matrices as feedback
from archlab.ideas.feedback.analysis.gradients import gradients
from archlab.model.forward_pass import Mask
from archlab.training.loop import make_rule
from helpers import SMALL, TINY, resolve, rng, same_weights, shaken

SHAPE = SMALL | {"n_layers": 3, "tie_embeddings": False}
SOURCES = [("features", 20), ("logits", 20), ("logits", 700)]  # the last is projected in chunks


def setup(variant="favor", vocab_size=20, **settings):
    model = shaken(archlab.build(variant, vocab_size=vocab_size, **SHAPE | settings))
    return model, *torch.randint(vocab_size, (2, 7, 13), generator=rng(0))


def forward(model, ids, targets, source):
    """Each block's input, and δ from its closed form or from autograd."""
    inputs = [model.embed(ids).detach()]
    for block in model.stack.blocks:
        inputs.append(block(inputs[-1], Mask(True)).detach())
    logits = model.head(model.norm(inputs[-1].requires_grad_()))
    if source == "logits":
        return inputs, (logits.softmax(-1) - F.one_hot(targets, logits.shape[-1])).detach() / targets.numel()
    return inputs, torch.autograd.grad(F.cross_entropy(logits.mT, targets), inputs[-1])[0]


def under(found, prefix):
    return {name.removeprefix(prefix): value for name, value in found.items() if name.startswith(prefix)}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(feedback._CHUNK_BYTES, "cpu", 1)


@pytest.mark.parametrize(("source", "vocab_size"), SOURCES)
def test_pure_feedback_has_its_closed_form(source, vocab_size):
    model, ids, targets = setup(vocab_size=vocab_size, activation="gelu")
    found, matrices = gradients(model, ids, targets, learning_rule="pure", feedback_source=source)
    seen = {}
    for name, layer in model.named_modules():
        layer.register_forward_hook(lambda _, given, out, name=name: seen.update({name: (given[0], out)}))
    _, delta = forward(model, ids, targets, source)
    assert len(matrices) == 1 + 3 * 4
    for place, matrix in list(matrices.items())[1:]:
        (h, z), error, ours = seen[f"stack.{place}"], delta @ matrix.T, under(found, f"stack.{place}.")
        if place.endswith("up"):  # GELU's slope
            error = error * (torch.special.ndtr(z) + z * (-z * z / 2).exp() / (2 * torch.pi) ** 0.5)
        torch.testing.assert_close(ours["weight"], torch.einsum("bto,bti->oi", error, h))
        torch.testing.assert_close(ours["bias"], error.sum((0, 1)))
        if place.endswith(("qkv", "up")):  # the norm that feeds this layer
            norm = f"stack.{place.rpartition('.')[0]}_norm"
            unit = F.rms_norm(seen[norm][0], (16,), eps=1e-5)
            through = error @ model.get_submodule(f"stack.{place}").weight
            torch.testing.assert_close(found[f"{norm}.weight"], (through * unit).sum((0, 1)))
    rows = torch.zeros(vocab_size, 16).index_add(
        0, ids.flatten(), (delta @ matrices["embedding"].T).flatten(0, 1)
    )
    torch.testing.assert_close(found["embedding.weight"], rows)


@pytest.mark.parametrize(
    ("source", "vocab_size", "kind"), [*((*s, "random") for s in SOURCES), ("features", 20, "identity")]
)
def test_hybrid_feedback_is_backprop_inside_each_block(source, vocab_size, kind):
    model, ids, targets = setup(vocab_size=vocab_size)
    found, matrices = gradients(
        model, ids, targets, learning_rule="hybrid", feedback_source=source, feedback=kind
    )
    inputs, delta = forward(model, ids, targets, source)
    for index, block in enumerate(model.stack.blocks):
        error = delta if kind == "identity" else delta @ matrices[f"blocks.{index}"].T
        wanted = torch.autograd.grad(block(inputs[index], Mask(True)), block.parameters(), error)
        torch.testing.assert_close(tuple(under(found, f"stack.blocks.{index}.").values()), wanted)


@pytest.mark.parametrize("rule", ["pure", "hybrid", "checkpointed"])
def test_given_delta_only_backprop_depends_on_the_weights_above(rule):
    def lowest(shake):
        model, ids, targets = setup()
        top = model.stack.blocks[-1]
        output = forward(model, ids, targets, "logits")[0][-1].detach()
        if shake:
            shaken(model.stack.blocks[1:], seed=1)
        # The top's value, and so δ, is pinned, while its derivative stays its own.
        top.register_forward_hook(lambda _, given, out: output + (out - out.detach()))
        return under(gradients(model, ids, targets, learning_rule=rule)[0], "stack.blocks.0.")

    one, other = lowest(False), lowest(True)
    assert all(value.any() for value in one.values())
    assert all(torch.equal(one[name], other[name]) for name in one) == (rule != "checkpointed")


@pytest.mark.parametrize("rule", ["pure", "hybrid"])
@pytest.mark.parametrize("top", [0, 1, 3])
def test_the_head_and_the_top_blocks_learn_exactly(rule, top):
    model, ids, targets = setup("baseline")
    true, _ = gradients(model, ids, targets)
    found, _ = gradients(model, ids, targets, learning_rule=rule, backprop_blocks=top)
    exact = ("head", "norm", *(f"stack.blocks.{2 - i}" for i in range(top)))
    assert found.keys() == true.keys()
    for name in true:
        assert torch.allclose(found[name], true[name], atol=1e-6) == name.startswith(exact), name


@pytest.mark.parametrize("kind", ["random", "identity", "fitted"])
def test_a_joined_embedding_learns_through_the_first_block_and_no_block_changes(kind):
    model, ids, targets = setup()
    how = {"learning_rule": "hybrid", "feedback": kind}
    apart, _ = gradients(model, ids, targets, **how)
    found, matrices = gradients(model, ids, targets, join_embedding=True, **how)
    _, delta = forward(model, ids, targets, "features")
    error = delta if kind == "identity" else delta @ matrices["blocks.0"].T
    output = model.stack.blocks[0](model.embed(ids), Mask(True))
    (wanted,) = torch.autograd.grad(output, model.embedding.weight, error)
    torch.testing.assert_close(found.pop("embedding.weight"), wanted)
    assert not torch.allclose(apart.pop("embedding.weight"), wanted) and "embedding" not in matrices
    torch.testing.assert_close(found, apart)


def test_shallow_teaches_only_the_top_block_and_head():
    model, ids, targets = setup()
    found, matrices = gradients(
        model, ids, targets, learning_rule="hybrid", feedback="none", backprop_blocks=1
    )
    true, _ = gradients(model, ids, targets)
    torch.testing.assert_close(
        found, {n: g for n, g in true.items() if n.startswith(("head", "norm", "stack.blocks.2"))}
    )
    assert not matrices


def test_unscored_positions_send_no_feedback():
    model, ids, targets = setup()
    how = {"learning_rule": "hybrid", "feedback_source": "logits"}
    short = gradients(model, ids[:, :6], targets[:, :6], **how)[0]
    torch.testing.assert_close(
        gradients(model, ids, targets.index_fill(1, torch.arange(6, 13), -100), **how)[0], short
    )


def test_random_matrices_have_the_published_spread():
    model, ids, targets = setup(vocab_size=700)
    matrices = gradients(model, ids, targets, learning_rule="hybrid", feedback_source="logits")[1]
    assert all(
        m.shape == (16, 700) and m.std() == pytest.approx(700**-0.5, rel=0.03) for m in matrices.values()
    )
    assert not torch.equal(matrices["blocks.0"], matrices["blocks.1"])


@pytest.mark.parametrize("joined", [False, True])
def test_a_refit_is_a_backprop_step_that_finds_the_least_squares_map(monkeypatch, joined):
    monkeypatch.setattr(feedback, "_RIDGE", 1e-12)
    model, ids, targets = setup("dfa-fitted")
    true, _ = gradients(model, ids, targets)
    rule = make_rule(model, None, resolve("dfa-fitted", SHAPE | {"device": "cpu", "join_embedding": joined}))
    rule.backward(model, (ids, targets), step=20)
    torch.testing.assert_close({name: weight.grad for name, weight in model.named_parameters()}, true)
    outputs = []
    for block in model.stack.blocks:
        block.register_forward_hook(lambda _, given, out: outputs.append(out))
    lowest, _, delta = (g.flatten(0, 1) for g in torch.autograd.grad(model.loss(ids, targets), outputs))
    wanted = torch.linalg.lstsq(delta.double(), lowest.double()).solution.T.float()
    for step in (21, None):  # neither refits
        rule.backward(model, (ids.flip(1), targets), step=step)
    torch.testing.assert_close(rule.matrices["blocks.0"], wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_checkpointing_trains_to_backprops_weights_under_dropout(text, precision):
    settings = TINY | {"dropout": 0.2, "attention_dropout": 0.2, "grad_accum": 2, "precision": precision}
    plain, again = (
        archlab.train("classic", text, learning_rule=r, **settings) for r in ("backprop", "checkpointed")
    )
    slack = 1 if precision == "fp32" else 20  # sums come in another order, and bf16 magnifies that
    assert list(again.history.loss) == pytest.approx(list(plain.history.loss), abs=slack * 1e-5)
    assert list(again.history.grad_norm) == pytest.approx(list(plain.history.grad_norm), rel=slack * 1e-4)


@pytest.mark.parametrize("variant", ["okadfa", "dfa-fitted"])
def test_accumulation_equals_a_larger_batch(text, variant):
    settings = TINY | {"precision": "fp32", "steps": 1}
    whole = archlab.train(variant, text, **settings)
    halves = archlab.train(variant, text, **settings | {"batch_size": 2, "grad_accum": 2})
    assert halves.history.grad_norm[0] == pytest.approx(whole.history.grad_norm[0], rel=1e-4)


@pytest.mark.parametrize("variant", ["okadfa-values", "okadfa-hybrid", "dfa-fitted"])
def test_resuming_restores_features_and_matrices(text, variant, monkeypatch, tmp_path):
    settings = TINY | {"dropout": 0.1, "diagnostics_every": 5}
    settings |= {"refit_every": 5} if variant == "dfa-fitted" else {"redraw_every": 5}
    whole = archlab.train(variant, text, **settings)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    with pytest.raises(ZeroDivisionError):
        archlab.train(variant, text, callbacks=[lambda _, row: 1 / (row["step"] - 7)], **settings)
    assert archlab.load_run(whole.id).feedback.keys() == whole.feedback.keys()
    torch.manual_seed(99)  # the caller's own state
    resumed = archlab.train(variant, text, **settings)
    assert same_weights(resumed.model, whole.model) and whole.feedback
    torch.testing.assert_close(resumed.feedback, whole.feedback, atol=0, rtol=0)
    assert resumed.history.drop(columns="seconds").equals(whole.history.drop(columns="seconds"))


def test_damaged_matrices_are_named_and_rebuilt(text):
    run = archlab.train("okadfa", text, **TINY)
    before = {place: matrix.clone() for place, matrix in run.feedback.items()}
    (run.path / "feedback.safetensors").write_bytes(b"torn")
    with pytest.raises(archlab.ArchlabError, match=r"feedback\.safetensors is damaged"):
        _ = archlab.load_run(run.id).feedback
    with pytest.warns(archlab.ArchlabWarning, match="was kept"):
        torch.testing.assert_close(archlab.train("okadfa", text, **TINY).feedback, before)


def test_features_are_redrawn_by_step_saved_and_left_alone_in_eval(text):
    seen = []

    def note(model, _):
        seen.append(model.stack.blocks[0].attention.kernel.own.directions.clone())

    run = archlab.train("favor", text, redraw_every=5, eval_every=2, callbacks=[note], **TINY)
    assert [step for step in range(1, 12) if not torch.equal(seen[step], seen[step - 1])] == [5, 10]
    stored = archlab.load_run(run.id)
    assert torch.equal(stored.model.stack.blocks[0].attention.kernel.own.directions, seen[-1])
    assert stored.generate("the", 30) == run.generate("the", 30, cache=False)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("okadfa", {"feedback": "identity"}, "residual path"),
        ("okadfa-hybrid", {"feedback": "fitted"}, "as wide as the model"),
        ("okadfa", {"join_embedding": True}, "needs learning_rule='hybrid'"),
        ("dfa-fitted", {"join_embedding": True, "feedback": "none"}, "other than 'none'"),
        ("okadfa", {"norm_position": "post"}, "post-norm"),
        ("okadfa", {"backprop_blocks": 5}, "more than n_layers"),
        ("favor", {"attention_dropout": 0.1}, "never forms"),
        ("favor", {"n_features": 0}, "local_window"),
    ],
)
def test_combinations_that_make_no_sense_are_refused_with_the_reason(variant, settings, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.build(variant, vocab_size=5, **settings)


@pytest.mark.parametrize("settings", [{"n_features": 8}, {"feedback": "identity"}, {"ortho_values": True}])
def test_a_setting_of_an_idea_that_is_off_is_refused(settings):
    with pytest.raises(archlab.ArchlabError, match="no effect"):
        archlab.build("baseline", vocab_size=5, **settings)
