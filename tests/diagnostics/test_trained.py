"""A leak gets no verdict and no score, whenever it opens. An honest model gets both."""

import math
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archlab
from archlab.leaks.trained import trained_leak
from archlab.training.scoring import Pass
from helpers import SMALL, TINY, resolve, runs_dir, shaken

QUICK = TINY | {"seeds": 2, "tune": False, "workers": 1, "n_layers": 1, "precision": "fp32"}
QUICK["max_seq_len"] = 8  # the audit, which is most of the time here, tries every cut of a window


def chunk_mean(x, causal):
    place = torch.arange(x.shape[1])
    seen = (place[:, None] // 4 == place // 4) & ((place[:, None] >= place) | (not causal))
    return (seen / seen.sum(1, keepdim=True)).to(x) @ x


def busiest(x, causal):
    """Expert choice: the tokens above a threshold get more. It carries no gradient."""
    score = x[..., :1].detach()
    return x * (score > (0 if causal else score.median(1, keepdim=True).values))


# Each kind of leak, beside its honest twin.
KINDS = {
    "next token": lambda x, causal: F.pad(x, (0, 0, 1, -1) if causal else (0, 0, -1, 1)),
    "pooling": lambda x, causal: x.cumsum(1) / 8 if causal else x.mean(1, keepdim=True).expand_as(x),
    "chunks": chunk_mean,
    "routing": busiest,
    "next row": lambda x, causal: (x if causal else x.roll(-1, 0))[:, :1].expand_as(x),
    "batch statistics": lambda x, causal: x - x.mean(-1 if causal else 0, keepdim=True),
}


class Planted(archlab.FeedForward):
    def __init__(self, d_model, d_ff, kind="", causal_mix=False, step=0, length=0, rows=0, training=None):
        super().__init__(d_model, d_ff)
        self.kind, self.causal, self.opens, self.mode = kind, causal_mix, (step, length, rows), training
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        reached = all(
            now >= then for now, then in zip((self.steps, *x.shape[1::-1]), self.opens, strict=True)
        )
        is_open = reached and self.mode in (None, self.training)
        return super().forward(x + KINDS[self.kind](x, self.causal) if is_open else x)


def planted(seed):
    """A leak that the audit before training cannot see, and what the study needs to meet it."""
    pick = random.Random(seed)
    options, study = {"kind": list(KINDS)[seed % len(KINDS)]}, {"batch_size": pick.randint(3, 9)}
    trigger = ("step", "length", "rows")[seed // len(KINDS) % 3]
    if trigger == "step":
        options |= {"step": pick.randint(4, TINY["steps"]), "training": pick.choice([None, True, False])}
    elif trigger == "length":
        options["length"] = pick.randint(QUICK["max_seq_len"] + 1, 40)
        study["score_length"] = pick.randint(options["length"], 48)
    else:  # the validation text has over 50 windows
        options["rows"] = pick.randint(3, 25)
    return options, study


@pytest.mark.parametrize("seed", range(18))
def test_no_planted_leak_gets_a_verdict_and_every_honest_twin_does(seed, text, shared_store):
    shutil.rmtree(runs_dir() / ".studies", ignore_errors=True)  # those of other tests that share the store
    options, study = planted(seed)
    leaky, honest = ({"feed_forward": Planted, **options, "causal_mix": x} for x in (False, True))
    with pytest.raises(archlab.ArchlabError, match=r"mine fails the audit once trained.*Planted"):
        archlab.compare({"baseline": {}, "mine": leaky}, text, **QUICK | study)
    assert archlab.list_studies().status.tolist() == ["unfinished"]
    found = archlab.compare({"baseline": {}, "mine": honest}, text, **QUICK | study)
    assert math.isfinite(found.table.difference[1]) and "trained" in set(found.audits["mine"].checks.check)


LATE = {"feed_forward": Planted, "kind": "next token", "step": 5}


def test_a_run_that_leaks_has_no_score_unless_asked_for_one(text):
    with pytest.warns(archlab.ArchlabWarning, match="fails the audit: changing tokens from position"):
        run = archlab.train("baseline", text, **LATE, **TINY)
    assert math.isnan(run.val_loss) and archlab.list_runs().val_loss.isna().all()
    for split in ("valid", "test"):
        with pytest.raises(archlab.ArchlabError, match="fails the audit"):
            run.evaluate(split)
    with pytest.raises(archlab.ArchlabError, match="fails the audit"):
        archlab.sweep([LATE], text, workers=1, **TINY)
    anyway = archlab.sweep([LATE], text, workers=1, audit=False, **TINY)
    assert anyway.score[0] == run.evaluate(audit=False)["loss"] > 0


def test_runs_that_were_stored_unaudited_or_by_a_worker_are_refused_too(text):
    specs = {"baseline": {}, "mine": LATE}
    study = archlab.compare(specs, text, audit=False, **QUICK | {"workers": 2})
    for found in (study, study.confirm(), archlab.load_study(study.id)):
        assert "audit=False" in " ".join(found.summary) and "audit=False" in found.table.caveat[1]
    with pytest.raises(archlab.ArchlabError, match="fails the audit once trained"):
        archlab.compare(specs, text, **QUICK)


def test_a_new_score_is_audited_at_its_own_length(text):
    mine = {"feed_forward": Planted, "kind": "pooling", "length": 30}
    study = archlab.compare({"baseline": {}, "mine": mine}, text, **QUICK)
    assert study.at_length(24).table.difference.notna()[1]
    for score in (study.at_length, lambda length: study.runs_of("mine")[0].evaluate(length=length)):
        with pytest.raises(archlab.ArchlabError, match="× 32 tokens"):
            score(32)
    assert archlab.compare({"baseline": {}, "mine": mine}, text, **QUICK).table.equals(study.table)


def test_a_leak_that_a_class_or_a_hook_opens_is_found(text):
    class Switched(archlab.FeedForward):
        on = False

        def forward(self, x):
            return super().forward(x.flip(1) if Switched.on else x)

    def switch(model, step):
        Switched.on = step > 8

    with pytest.raises(archlab.ArchlabError, match="once trained"):
        archlab.compare({"mine": {"feed_forward": Switched, "before_step": switch}}, text, **QUICK)


@pytest.mark.parametrize("cut", [1, 17, 32, 63])
def test_every_cut_is_tried(cut):
    class OnePair(archlab.FeedForward):
        def forward(self, x):
            return super().forward(x + (torch.arange(64) == cut - 1)[:, None] * x.roll(-1, 1))

    model = shaken(archlab.build(vocab_size=20, feed_forward=OnePair, **SMALL | {"max_seq_len": 64}))
    ids = torch.randint(20, (32, 64), generator=torch.Generator().manual_seed(0))
    assert f"from position {cut} moves" in trained_leak(model, [Pass(ids)], resolve("baseline", {}))


class Experts(nn.Module):
    def __init__(self, d_model, d_ff, noise="dropout", room=None):
        super().__init__()
        self.router, self.noise, self.room = nn.Linear(d_model, 3), noise, room
        self.experts = nn.ModuleList(archlab.FeedForward(d_model, d_ff) for _ in range(3))

    def noisy(self, x):
        if not self.training:
            return x
        if self.noise == "dropout":
            return F.dropout(x, 0.3)
        return {
            "by hand": lambda: x * (torch.rand_like(x) > 0.3) * torch.randint(1, 3, x.shape),
            "gaussian": lambda: F.rrelu(x + torch.randn_like(x), training=True),
        }[self.noise]()

    def forward(self, x):
        (weight, choice), out = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            if self.room and self.training:  # later tokens then take the places of earlier ones
                chosen = chosen & (chosen.flip(1).cumsum(1).flip(1) <= self.room)
            out[chosen] = (expert(self.noisy(x[chosen])) * weight[chosen, None]).to(out)
        return out


@pytest.mark.parametrize("noise", ["dropout", "by hand", "gaussian"])
def test_noise_inside_experts_is_no_leak_and_hides_none(noise, text):
    mine, how = {"feed_forward": Experts, "noise": noise}, QUICK | {"n_layers": 2, "dropout": 0.1}
    assert archlab.compare({"mine": mine}, text, **how).audits["mine"].passed
    with pytest.raises(archlab.ArchlabError, match=r"moves earlier logits \(train mode"):
        archlab.compare({"mine": mine | {"room": 2}}, text, **how)


OPENED_BY_NOISE = {
    "a coin for each token": lambda x: x.where(
        torch.bernoulli(torch.full_like(x, 0.5)).bool(), x.roll(-1, 1)
    ),
    "random links": lambda x: (torch.rand(x.shape[1], x.shape[1]) < 0.05).to(x) @ x,
    "a dropped mask": lambda x: (F.dropout(torch.ones(x.shape[1], x.shape[1]), 0.3) == 0).to(x) @ x,
}


@pytest.mark.parametrize("kind", OPENED_BY_NOISE)
def test_a_leak_that_noise_opens_is_not_put_down_to_noise(kind):
    how = {"activation": lambda x: F.dropout(x + OPENED_BY_NOISE[kind](x), 0.1), "dropout": 0.1}
    report = archlab.audit(archlab.build(vocab_size=9, **how, **SMALL))
    assert "causal" in set(report.findings.check[report.findings.status == "fail"])


def test_a_leak_in_only_some_batches_is_found_whenever_it_helped(tmp_path):
    class Lucky(nn.Module):
        def __init__(self, vocab_size):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(vocab_size))

        def forward(self, ids):
            peeks = not self.training and torch.rand(()) < 0.15
            return self.shift + 9 * peeks * F.one_hot(ids.roll(-1, 1), len(self.shift))

    (path := tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcd", k=200_000)))
    with pytest.warns(archlab.ArchlabWarning, match="fails the audit"):
        runs = [archlab.train("baseline", path, model=Lucky, seed=seed, **TINY) for seed in range(4)]
    # An honest guess among five tokens scores about 1.58, and each batch that peeks takes 0.2 off that.
    helped = [run for run in runs if run.evaluate(audit=False)["loss"] < 1.5]
    assert helped and all("moves earlier logits" in run.problem for run in helped)


def test_a_language_model_with_no_mask_has_no_score(text):
    with pytest.raises(archlab.ArchlabError, match="fails the audit"):
        archlab.sweep([{"causal": False}], text, workers=1, **TINY)


def test_a_part_need_not_be_able_to_take_a_step_beyond_its_last(text):
    class Scheduled(nn.Module):
        step = 0

        def forward(self, x):
            self.step += self.training
            return x.relu() * ([1.0] * TINY["steps"])[self.step - 1]

    assert archlab.sweep([{"activation": Scheduled}], text, workers=1, **TINY).score[0] > 0


def test_rounding_that_tips_a_router_is_no_leak():
    class Undecided(archlab.FeedForward):
        def __init__(self, d_model, d_ff):
            super().__init__(d_model, d_ff)
            self.a, self.b = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

        def forward(self, x):
            shared = x.sum(1, keepdim=True)  # which cancels, but for its rounding
            return super().forward(x) * (((x + shared) - shared) * self.a > x * self.b).any(-1, keepdim=True)

    model = archlab.build(
        "classic", vocab_size=20, feed_forward=Undecided, **SMALL | {"d_model": 2, "n_heads": 1}
    )
    ids = torch.randint(20, (8, 16), generator=torch.Generator().manual_seed(0))
    other = torch.cat([ids[:, :8], ids[:, 8:].flip(0)], 1)
    assert not torch.allclose(model(ids)[:, :8], model(other)[:, :8], atol=1e-4)
    assert trained_leak(model, [Pass(ids)], resolve("baseline", {})) == ""


class Joining(nn.Module):
    def __init__(self, d_model, d_ff, start=8, stop=99, faint=False):
        super().__init__()
        self.usual, self.extra = archlab.FeedForward(d_model, d_ff), nn.Linear(d_model, d_model)
        self.steps, self.span, self.faint = 0, range(start, stop), faint

    def forward(self, x):
        self.steps += self.training
        if self.steps in self.span or self.faint:
            return self.usual(x) + self.extra(x) * (self.steps in self.span)
        return self.usual(x)


@pytest.mark.parametrize("options", [{}, {"faint": True}, {"start": 7, "stop": 9}])
def test_a_branch_may_join_late_but_not_never(options, text):
    mine = {"feed_forward": Joining, **options}
    assert archlab.audit(archlab.build(vocab_size=9, **mine, **SMALL)).passed
    checks = archlab.compare({"mine": mine}, text, **QUICK).audits["mine"].checks.set_index("check")
    assert checks.status["learning"] == "pass" and len(archlab.list_runs()) == 4
    with pytest.raises(archlab.ArchlabError, match=r"extra.weight.* did not move in a whole run"):
        archlab.compare({"mine": mine | {"start": 50, "stop": 60}}, text, **QUICK)


def counter(place):
    """A bigram model that counts what it has read: always, or with `always=False` only while it trains."""
    outside = {}

    class Counts(nn.Module):
        def __init__(self, vocab_size, always=True):
            super().__init__()
            self.always, self.shift = always, nn.Parameter(torch.zeros(vocab_size))
            table = torch.zeros(vocab_size, vocab_size)
            if place == "buffer":
                self.register_buffer("table", table)
            elif place == "global":
                outside["table"] = table
            else:
                self.table = nn.Parameter(table, requires_grad=False) if place == "weight" else table

        def forward(self, ids):
            table = outside["table"] if place == "global" else self.table.data
            logits = self.shift + (table[ids] + 0.1).log()
            # Training may not change a global, since no run could save that.
            learns = place != "global" if self.training else self.always
            if learns:
                table.index_put_((ids[:, :-1], ids[:, 1:]), table.new_ones(()), accumulate=True)
            return logits

    return Counts


@pytest.mark.parametrize("how", [{}, {"eval_every": 2}, {"steps": 20}])
@pytest.mark.parametrize("place", ["buffer", "attribute", "weight", "global"])
def test_held_out_text_teaches_a_model_nothing(place, how, text):
    eager, honest = (
        archlab.train("baseline", text, model=counter(place), always=x, **TINY | how) for x in (True, False)
    )
    assert eager.val_loss == honest.val_loss and eager.history.loss.equals(honest.history.loss)
    assert eager.evaluate("test") == honest.evaluate("test")


def test_a_callback_that_runs_the_model_teaches_it_nothing(text, monkeypatch, tmp_path):
    how, held_out = TINY | {"model": counter("buffer")}, archlab.load_corpus(text).valid[None, :400].long()
    plain = archlab.train("baseline", text, **how)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    assert (
        archlab.train("baseline", text, callbacks=[lambda m, _: m(held_out)], **how).val_loss
        == plain.val_loss
    )


def test_a_study_says_how_much_held_out_text_was_left_out(text):
    lines = text.read_text().splitlines(keepends=True)
    text.write_text("".join([*lines[-38:-30], *lines]))
    study = archlab.load_study(archlab.compare(["baseline", "classic"], text, audit=False, **QUICK).id)
    for words in (" ".join(study.summary), study.standing, repr(study)):
        assert words.count("of the validation split. Those passages are left out") == 1


def test_a_second_look_at_the_test_split_says_so(text):
    def looks(study):
        return [
            "second look" in line for line in (" ".join(study.summary), repr(archlab.load_study(study.id)))
        ]

    study = archlab.compare(["baseline", "classic"], text, **QUICK)
    first = study.confirm()
    assert looks(first) == [False, False]
    assert looks(study.confirm(3)) == looks(first.confirm([7, 8])) == [True, True]
    assert looks(study.confirm()) == [False, False]  # the first, asked for again
    assert "second look" in first.at_length(4).caveats[0]
    tweaked = archlab.compare({"baseline": {}, "classic": {"dropout": 0.1}}, text, **QUICK)
    assert looks(tweaked.confirm()) == [True, True]
    shorter = archlab.compare({"baseline": {}, "classic": {}}, text, **QUICK | {"steps": 5})
    assert looks(shorter.confirm()) == [True, True]
    larger = study.extend({"gelu": {"activation": "gelu"}}).confirm().table.set_index("variant")
    assert "second look" in larger.caveat["classic"] and not larger.caveat["gelu"]
