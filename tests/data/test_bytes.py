"""Bits per byte is the bits of the scored tokens over the bytes of their text, or is not given."""

import math

import numpy as np
import pytest
import tokenizers as tk

import archlab
from helpers import TINY, prose

PARTS = {"train": prose(), "valid": "the cat\n" + prose(30, 1), "test": prose(30, 2)}
ENDED = {
    split: "".join(f"{line} {split} {i} 猫<|endoftext|>" for i, line in enumerate(part.splitlines()))
    for split, part in PARTS.items()
}


def fitted(kind):
    """One that loses no text, unless its kind says how."""
    made = tk.Tokenizer(tk.models.BPE(byte_fallback=kind == "pieces"))
    options = {"special_tokens": ["<|endoftext|>"], "vocab_size": 320, "show_progress": False}
    if kind == "pieces":  # as Llama's
        made.pre_tokenizer = tk.pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [tk.decoders.Replace("▁", " "), tk.decoders.ByteFallback(), tk.decoders.Fuse()]
        made.decoder = tk.decoders.Sequence(steps)
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        made.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = None if kind == "no decoder" else tk.decoders.ByteLevel()
        options["initial_alphabet"] = [] if kind == "drops letters" else made.pre_tokenizer.alphabet()
    made.normalizer = tk.normalizers.Lowercase() if kind == "lower case" else None
    made.train_from_iterator([prose()], tk.trainers.BpeTrainer(**options))
    return made


def saved(folder, parts):
    folder.mkdir()
    for split, part in parts.items():
        (folder / f"{split}.txt").write_text(part, "utf-8", newline="\n")
    return folder


def as_text_and_as_tokens(tmp_path, made):
    (tokens := tmp_path / "tokens").mkdir()
    made.save(str(tokens / "tokenizer.json"))
    for split, part in ENDED.items():
        np.array(made.encode(part).ids, "<u2").tofile(tokens / f"{split}.bin")
    return archlab.load_corpus(saved(tmp_path / "text", ENDED), tokens), archlab.load_corpus(tokens)


def bytes_scored(corpus, **settings):
    scores = archlab.train(corpus=corpus, **TINY, **settings).evaluate("valid")
    return scores["loss"] * scores["tokens"] / math.log(2) / scores.get("bits_per_byte", math.nan)


@pytest.mark.parametrize("tokenizer", ["char", "byte", "word", "bpe"])
def test_it_counts_the_bytes_of_every_token_but_the_first(tmp_path, tokenizer):
    corpus = archlab.load_corpus(saved(tmp_path / "text", PARTS), tokenizer)
    assert bytes_scored(corpus) == pytest.approx(
        len(PARTS["valid"].encode()) - len(corpus.decode(corpus.valid[:1]))
    )


def test_a_sample_of_windows_counts_its_own_bytes(tmp_path):
    parts = PARTS | {"valid": "a" * 17 + "é" * 90}
    assert bytes_scored(saved(tmp_path / "text", parts), score_tokens=16) == pytest.approx(16)


@pytest.mark.parametrize("kind", ["bytes", "no decoder", "pieces"])
def test_token_files_have_the_bytes_of_their_text(tmp_path, kind):
    size = len(ENDED["valid"].encode())
    for corpus in as_text_and_as_tokens(tmp_path, fitted(kind)):
        assert corpus.counts("valid")["bytes"] == size and corpus.decode(corpus.valid[:]) == ENDED["valid"]
        first = len(corpus.decode(corpus.valid[:1]))
        assert bytes_scored(corpus) == pytest.approx(size - first)


@pytest.mark.parametrize("kind", ["drops letters", "lower case"])
def test_a_tokenizer_that_loses_text_gives_none(tmp_path, kind):
    assert all(math.isnan(bytes_scored(corpus)) for corpus in as_text_and_as_tokens(tmp_path, fitted(kind)))


@pytest.mark.parametrize(
    ("tokenizer", "end"), [("char", "Ω\n"), ("word", "the owl\n"), ("word", "the  cat\n")]
)
@pytest.mark.filterwarnings("ignore:.*never occur in training")
def test_unknown_tokens_and_lost_spaces_give_none(tmp_path, tokenizer, end):
    folder = saved(tmp_path / "text", PARTS | {"valid": PARTS["valid"] + end})
    run = archlab.train(corpus=folder, tokenizer=tokenizer, **TINY)
    assert math.isnan(run.bits_per_byte) and run.evaluate("test")["bits_per_byte"] > 0


def test_the_same_tokens_of_a_longer_text_do_not_share_a_stored_score(tmp_path):
    spaced = PARTS | {"valid": PARTS["valid"].replace(" ", "   ")}
    one, other = (
        archlab.load_corpus(saved(tmp_path / x, y), "word") for x, y in (("a", PARTS), ("b", spaced))
    )
    assert one.valid.tolist() == other.valid.tolist()
    assert bytes_scored(one) > 0 and math.isnan(bytes_scored(other))


def test_a_tokenizer_that_did_not_make_the_ids_gives_none(tmp_path):
    fitted("bytes").save(str(tmp_path / "named.json"))
    np.random.default_rng(0).integers(0, 280, 4000).astype("<u2").tofile(tmp_path / "a.bin")
    with pytest.warns(archlab.ArchlabWarning, match="into other tokens"):
        assert math.isnan(bytes_scored(archlab.load_corpus(tmp_path / "a.bin", tmp_path / "named.json")))
