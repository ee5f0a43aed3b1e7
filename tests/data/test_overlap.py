"""Held-out passages that training has too, against a plain search and a loss worked out by hand."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.data import overlap, token_files
from archlab.data.tokenizers import ByteTokenizer
from archlab.files import json_hash
from archlab.tasks.selection import make_task
from helpers import TINY, prose, runs_dir

pytestmark = pytest.mark.filterwarnings("ignore:the tokenizer of")
TRAIN, COPIED = prose(), prose()[1000:1400]
PARTS = {"train": TRAIN, "valid": f"{prose(9, 1)}é{COPIED}é{prose(9, 2)}", "test": prose(20, 3)}
START = PARTS["valid"].index(COPIED)


def saved(tmp_path, parts=PARTS):
    (folder := tmp_path / "tales").mkdir(exist_ok=True)
    for split, part in parts.items():
        (folder / f"{split}.txt").write_text(part, "utf-8", newline="\n")
    return folder


def repeated_places(folder, **splits):
    """Of the validation split. Each split is kept in two pieces."""
    tokens = {}
    for split, ids in splits.items():
        (path := folder / split).write_bytes(ids)
        half = len(ids) // 2
        tokens[split] = token_files.Tokens([(path, 0, half, 1), (path, half, len(ids) - half, 1)])
    spans = overlap.find_repeats(tokens, ByteTokenizer(None))["valid"]
    return {place for start, stop in spans for place in range(start, stop)}


@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 300)), max_size=4), st.integers(7, 300))
def test_repeats_are_those_of_a_plain_search(tmp_path_factory, copies, chunk):
    rng = np.random.default_rng(0)
    train = rng.bytes(1000)
    valid = b"ab" + b"".join(train[start : start + n] + rng.bytes(n % 3) for start, n in copies)
    found = (start for start in range(len(valid) - 99) if valid[start : start + 100] in train)
    expected = {start + offset for start in found for offset in range(100)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_CHUNK", chunk)
        assert (
            repeated_places(tmp_path_factory.mktemp("ids"), train=train, valid=valid, test=b"ab") == expected
        )


def test_a_huge_split_is_searched_at_intervals_and_its_repeats_are_still_covered(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_MOST", 100)
    rng = np.random.default_rng(0)
    train = rng.bytes(1000)
    valid = rng.bytes(403) + train[50:250] + rng.bytes(397)
    found = repeated_places(tmp_path, train=train, valid=valid, test=b"ab")
    assert set(range(403, 603)) <= found <= set(range(394, 612))


def loss_by_hand(model, ids, skipped, length=16):
    with torch.no_grad():
        rows = [ids[start : start + length + 1].long() for start in range(0, len(ids) - 1, length)]
        each = torch.cat([F.cross_entropy(model(x[None, :-1])[0], x[1:], reduction="none") for x in rows])
    return float(each[[place not in skipped for place in range(1, len(ids))]].mean())


def test_a_repeat_is_left_out_of_the_score_and_everything_says_so(tmp_path):
    corpus = archlab.load_corpus(saved(tmp_path))
    run = archlab.train(corpus=corpus, **TINY)
    scores, kept = run.evaluate("valid"), PARTS["valid"].replace(COPIED, "")[1:]
    assert scores["loss"] == pytest.approx(loss_by_hand(run.model, corpus.valid, range(START, START + 400)))
    assert (scores["left_out"], scores["tokens"], run.evaluate("test")["left_out"]) == (400, len(kept), 0)
    assert scores["bits_per_byte"] == pytest.approx(
        scores["loss"] / np.log(2) * len(kept) / len(kept.encode())
    )
    assert f"holds {400 / len(PARTS['valid']):.2%} of the validation split. Those" in corpus.caveat
    assert corpus.caveat in corpus._repr_html_() and "400 / 0 held-out" in repr(corpus)
    assert make_task(corpus, run.read_settings()).score(run.model, "valid", 48)["tokens"] in range(33, 49)


@pytest.mark.parametrize("tokenizer", ["byte", "word", "bpe"])
def test_every_tokenizer_leaves_out_the_passage_and_no_short_phrase(tmp_path, tokenizer):
    corpus = archlab.load_corpus(saved(tmp_path), tokenizer)
    [(start, stop)] = corpus.repeats("valid")
    assert COPIED[10:-10] in (left_out := corpus.decode(corpus.valid[start:stop])) and len(left_out) < 410
    assert not corpus.repeats("test")


def test_unknown_words_are_no_repeats(tmp_path):
    parts = {split: " ".join(f"{split}{i}" for i in range(900)) for split in PARTS}
    assert archlab.load_corpus(saved(tmp_path, parts), "word", vocab_size=3).caveat == ""


def test_token_files_are_searched_too(tmp_path):
    rng = np.random.default_rng(0)
    train, (valid, test) = rng.integers(0, 5000, 9000), rng.integers(0, 5000, (2, 500))
    valid[:10], test[100:160] = train[:10], train[4000:4060]
    for name, ids in {"train": train, "val": valid, "test": test}.items():
        ids.astype("<u2").tofile(tmp_path / f"{name}.bin")
    corpus = archlab.load_corpus(tmp_path)
    assert (corpus.repeats("valid"), corpus.repeats("test")) == ([], [[100, 160]])
    run = archlab.train(corpus=corpus, **TINY)
    assert run.evaluate("test")["loss"] == pytest.approx(
        loss_by_hand(run.model, corpus.test[:], range(100, 160))
    )


def rows(count, words, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(f"w{x}" for x in rng.integers(100, 400, words)) + "\n" for _ in range(count)]


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
@pytest.mark.parametrize(("words", "copied"), [(9, 10), (3, 70)])
def test_many_copied_rows_are_left_out(tmp_path, monkeypatch, tokenizer, words, copied):
    monkeypatch.setattr(overlap, "_CHUNK", 37)
    train, new = rows(900, words, 0), rows(70, words, 1)
    copies = train[::-7][:copied]
    valid = [a + b for a, b in zip(new, copies + [""] * (70 - copied), strict=True)]
    parts = {"train": "".join(train), "valid": "".join(valid), "test": "".join(new + train[:1])}
    corpus = archlab.load_corpus(saved(tmp_path, parts), tokenizer)
    assert [corpus.decode(corpus.valid[a:b]) for a, b in corpus.repeats("valid")] == copies
    assert not corpus.repeats("test")  # one such row may be a stock phrase


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_split_of_copied_rows_is_refused(gap):
    train = [row + gap for row in rows(300, 8, 0)]
    with pytest.raises(archlab.ArchlabError, match="nothing is left to score"):
        archlab.train(corpus={"train": train, "valid": train[::-9], "test": rows(9, 8, 1)}, **TINY)


def test_stock_sentences_are_scored(text):
    assert archlab.load_corpus(text).caveat == ""


def test_a_split_with_nothing_new_is_refused():
    with pytest.raises(archlab.ArchlabError, match=r"all of the valid split .* nothing is left to score"):
        archlab.train(corpus=[TRAIN] * 3, **TINY)


@pytest.mark.parametrize("cached", [True, False])
def test_a_run_that_scored_its_repeats_keeps_that_measure_and_another_hash(tmp_path, cached):
    corpus = archlab.load_corpus(saved(tmp_path))
    run = archlab.train(corpus=corpus, **TINY)
    record = json.loads((run.path / "run.json").read_bytes())
    record["corpus"]["hash"] = earlier_hash = json_hash(corpus.index["sha256"])
    (run.path / "run.json").write_text(json.dumps(record))
    if cached:
        earlier = {name: corpus.index[name] for name in ("vocab_size", "splits", "sha256")}
        (corpus.folder / "index.json").write_text(json.dumps(earlier))
    shutil.rmtree(corpus.origin if cached else runs_dir() / ".tokens")
    with pytest.warns(archlab.ArchlabWarning, match="stored with such passages scored"):
        found = (reopened := archlab.load_run(run.id)).data()
        scores = reopened.evaluate("valid", length=16)
    assert found.hash == earlier_hash != corpus.hash
    assert scores["loss"] == pytest.approx(loss_by_hand(run.model, found.valid, ()))
    assert scores["left_out"] == 0 and scores["bits_per_byte"] > 0
