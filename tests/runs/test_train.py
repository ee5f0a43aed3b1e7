import math

import pytest
import torch
import torch.nn.functional as F

import archlab
from archlab.bench.measuring import NANOGPT
from archlab.bench.plain import PlainGPT, PlainTrainer
from archlab.tasks.language import LanguageTask
from archlab.training import hardware
from archlab.training.optimizers import lr_at
from archlab.variant.settings import Settings
from helpers import TINY, on_threads, resolve, same_weights, threads_of_a_step


def test_our_loop_follows_an_independent_model_and_loop(text):
    given = NANOGPT | TINY | {"steps": 25, "lr": 0.01, "precision": "fp32", "grad_clip": 0.5}
    run, corpus, settings = (
        archlab.train("classic", text, **given),
        archlab.load_corpus(text),
        resolve("classic", given),
    )
    net, start = (
        PlainGPT(settings, corpus.vocab_size),
        archlab.build("classic", vocab_size=corpus.vocab_size, **given),
    )
    net.load_state_dict(dict(zip(net.state_dict(), start.parameters(), strict=True)))
    plain = PlainTrainer(net, LanguageTask(corpus, settings), settings)
    for _ in range(25):
        plain.step()
    assert list(run.history.loss) == pytest.approx([row["loss"] for row in plain.history], abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*never occur in training")
@pytest.mark.parametrize("tokenizer", ["char", "byte", "word", "bpe"])
def test_scores_cover_the_whole_split(text, tokenizer):
    run, corpus = (
        archlab.train(corpus=text, tokenizer=tokenizer, **TINY),
        archlab.load_corpus(text, tokenizer),
    )
    for split in ("valid", "test"):
        ids, nats = corpus.ids(split).long(), 0.0
        for start in range(0, len(ids) - 1, 16):
            window = ids[start : start + 17]
            nats += F.cross_entropy(run.model(window[None, :-1])[0], window[1:], reduction="sum").item()
        loss, scores = nats / (len(ids) - 1), run.evaluate(split)
        expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(ids) - 1, "left_out": 0}
        scores.pop("bits_per_byte", None)
        assert scores == pytest.approx(expected, rel=1e-5)
    assert run.val_loss == run.evaluate("valid")["loss"]


def test_schedules():
    nano = resolve("classic", NANOGPT)
    assert [lr_at(step, nano) for step in (0, 99, 100, 1050)] == pytest.approx([1e-5, 1e-3, 1e-3, 5.5e-4])
    assert lr_at(1999, nano) == pytest.approx(1e-4, rel=1e-3)
    linear = Settings(lr=1, steps=10, schedule="linear", warmup=0.2, hold=0.6, final_lr_scale=0)
    assert [lr_at(step, linear) for step in range(10)] == pytest.approx(
        [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    )
    assert {lr_at(step, Settings(lr=1, schedule="constant", warmup=0)) for step in range(300)} == {1}


def test_batches_depend_on_the_seed_alone_and_an_epoch_repeats_nothing(text):
    corpus = archlab.load_corpus(text)
    one, other, reseeded = (
        LanguageTask(corpus, resolve(variant, TINY | {"seed": seed}))
        for variant, seed in (("classic", 0), ("baseline", 0), ("classic", 1))
    )
    inputs, targets = one.batch(500)
    assert torch.equal(inputs, other.batch(500)[0]) and not torch.equal(inputs, reseeded.batch(500)[0])
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    starts = sorted(one._start(i) for i in range(len(corpus.train) // 16 - 1))
    assert set(torch.tensor(starts).diff().tolist()) == {16}


def test_accumulation_equals_a_larger_batch(text):
    whole, parts = (
        archlab.train(
            "classic", text, precision="fp32", **TINY | {"batch_size": size, "grad_accum": 8 // size}
        )
        for size in (8, 2)
    )
    assert list(parts.history.loss) == pytest.approx(list(whole.history.loss), abs=1e-5)


@pytest.mark.parametrize(("optimizer", "lr"), [("adamw", 0.01), ("adam", 0.01), ("sgd", 0.2), ("muon", 0.02)])
def test_every_optimizer_learns(text, optimizer, lr):
    run = archlab.train("classic", text, optimizer=optimizer, lr=lr, weight_decay=0, **TINY | {"steps": 60})
    assert run.val_loss < run.history.loss[0] - 0.7


def test_measuring_does_not_change_training(text, tmp_path, monkeypatch):
    def meddle(model, row):
        model.eval()
        return {"noise": torch.rand(()) + row["step"]}

    state = torch.get_rng_state()
    quiet = archlab.train(corpus=text, dropout=0.2, **TINY)
    assert torch.equal(state, torch.get_rng_state())
    watched = archlab.train(
        corpus=text, dropout=0.2, eval_every=5, eval_tokens=32, callbacks=[meddle], **TINY
    )
    assert same_weights(quiet.model, watched.model)
    assert list(watched.history.noise // 1) == list(range(1, 13))
    assert list(watched.history.dropna().step) == [5, 10, 12]


def test_early_stopping_keeps_the_best_weights(tmp_path):
    for split, content in (("train", "abcd" * 99), ("valid", "abcddcba" * 9), ("test", "abcd")):
        (tmp_path / f"{split}.txt").write_text(content)
    run = archlab.train("classic", tmp_path, eval_every=2, patience=3, lr=0.01, **TINY | {"steps": 200})
    estimates = run.history.dropna().set_index("step").val_loss
    assert run.step == estimates.idxmin() + 6 < 200
    assert run.val_loss == pytest.approx(estimates.min()) and estimates.min() < estimates.iloc[-1]


@pytest.mark.parametrize("settings", [{"lr": 1e12, "optimizer": "sgd", "grad_clip": 0}, {"lr": 30}])
def test_a_diverging_run_is_reported_and_kept(text, settings):
    with pytest.warns(archlab.ArchlabWarning, match="diverged at step .*try an lr below"):
        run = archlab.train("classic", text, **TINY | {"steps": 100}, **settings)
    stored = archlab.load_run(run.id)
    assert stored.status == "diverged" and math.isnan(stored.val_loss)
    assert 1 < len(stored.history) == stored.step < 100
    assert all(weight.isfinite().all() for weight in stored.model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_seq_len": 10**5}, "too small.*lower max_seq_len"),
        ({"batch_size": 10**10}, "needs at least .* GiB"),
        ({"d_model": 2**19}, "needs at least .* GiB"),
        ({"stpes": 3}, "did you mean 'steps'"),
        ({"patience": 2}, "needs eval_every"),
        ({"device": "gpu"}, "should be auto, cpu"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_requests_store_nothing(text, settings, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.train(corpus=text, **TINY | settings)
    assert archlab.list_runs().empty


def test_running_out_of_memory_midway_is_explained_and_the_run_resumes(text):
    def hog(model, row):
        if row["step"] == 5:
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(archlab.ArchlabError, match="ran out of memory"):
        archlab.train(corpus=text, callbacks=[hog], **TINY)
    assert list(archlab.list_runs().step) == [5]
    assert archlab.train(corpus=text, **TINY).status == "finished"


def test_precision_is_bf16_only_where_every_machine_has_it(text, monkeypatch):
    native, emulated = ({"device": "cpu", "native_bf16": flag} for flag in (True, False))
    assert hardware.settle(Settings(), [native, native]).precision == "bf16"
    assert hardware.settle(Settings(), [native, emulated]).precision == "fp32"
    assert hardware.settle(Settings(precision="bf16"), [emulated]).precision == "bf16"
    with pytest.raises(archlab.ArchlabError, match="mix cpu and cuda"):
        hardware.settle(Settings(), [native, native | {"device": "cuda"}])
    monkeypatch.setattr(hardware, "cpu_facts", lambda: {"avx2": True})
    assert archlab.train(corpus=text, **TINY).settings["precision"] == "fp32"


@pytest.mark.parametrize(("batch_size", "threads"), [(4, 1), (5, 2)])
def test_a_small_run_trains_on_one_thread(text, batch_size, threads):
    with on_threads(2):
        assert threads_of_a_step(text, batch_size=batch_size, device="cpu") == threads
        assert torch.get_num_threads() == 2
    run = archlab.load_run(archlab.list_runs().id.item())
    flops = 3 * run.flops_per_token * batch_size * run.settings["max_seq_len"]
    assert (flops < 1.5e9) == (threads == 1) and run.hardware["threads"] == threads


def test_a_callback_that_edits_the_weights_stores_nothing_of_it(text):
    def prune(model, row):
        with torch.no_grad():
            model.head.weight.zero_()

    with pytest.raises(archlab.ArchlabError, match="may only measure"):
        archlab.train(corpus=text, callbacks=[prune], **TINY)
    assert list(archlab.list_runs().step) == [0]


def test_a_setting_that_does_nothing_is_refused():
    with pytest.raises(
        archlab.ArchlabError, match="momentum has no effect on classic with optimizer='adamw'"
    ):
        resolve("classic", {"momentum": 0.5})


def test_a_run_that_would_never_end_is_refused_and_a_long_one_is_announced(text):
    for endless in ({"steps": 10**12}, {"steps": 10**5, "grad_accum": 10**5}):
        with pytest.raises(archlab.ArchlabError, match="would never end"):
            archlab.train(corpus=text, **TINY | endless)
    with (
        pytest.warns(archlab.ArchlabWarning, match="will take about .* days"),
        pytest.raises(ZeroDivisionError),
    ):
        archlab.train(
            corpus=text, callbacks=[lambda _, row: 1 / (row["step"] - 21)], **TINY | {"steps": 10**9}
        )
