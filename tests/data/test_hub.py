"""Pretrained tokenizers, against transformers."""

import math

import huggingface_hub
import pytest
import tokenizers
from transformers import GPT2Tokenizer

import archlab
from archlab.data.hub import find_file
from helpers import TINY, prose

SAMPLE = prose(20, 1) + "<|endoftext|>It's  1984 ∑"


@pytest.fixture
def folder(tmp_path):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator([prose()], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    made.enable_truncation(16)
    made.enable_padding(length=500)
    (folder := tmp_path / "mon modèle").mkdir()
    made.save_model(str(folder))
    made.save(str(tmp_path / "tokenizer.json"))
    return folder


def test_each_layout_gives_the_ids_of_transformers_and_loses_nothing(folder, tmp_path, text):
    expected = GPT2Tokenizer.from_pretrained(folder)(SAMPLE).input_ids
    merges = folder / "merges.txt"
    merges.write_bytes(merges.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    for place in (folder, folder / "vocab.json", tmp_path, tmp_path / "tokenizer.json"):
        ours = archlab.load_corpus(text, place).tokenizer
        assert ours.encode(SAMPLE).tolist() == expected and ours.decode(expected) == SAMPLE


def test_a_run_keeps_its_tokenizer_and_reports_bits_per_byte(folder, text):
    run = archlab.train(corpus=text, tokenizer=folder, **TINY | {"protocol": "screen"})
    corpus = archlab.load_corpus(text, folder)
    per_byte = (len(corpus.valid) - 1) / len(corpus.decode(corpus.valid[1:]).encode())
    assert run.bits_per_byte == pytest.approx(run.val_loss / math.log(2) * per_byte)
    folder.rename(folder.with_name("gone"))
    reopened = archlab.load_run(run.id)
    assert reopened.generate("Zoë", 3).startswith("Zoë") and reopened.evaluate("test")["loss"] > 0


def test_offline_any_cached_choice_will_do(text, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--us--old", "0" * 40
    for name, content in {"refs/main": commit, f"snapshots/{commit}/pytorch_model.bin": ""}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    assert find_file("us/old", "model.safetensors", "pytorch_model.bin").name == "pytorch_model.bin"
    with pytest.raises(archlab.ArchlabError, match=r"fetching its tokenizer.json from Hugging Face failed"):
        archlab.load_corpus(text, "us/old")


def test_mistakes_are_named(text, tmp_path):
    (tmp_path / "a.json").write_text("{}")
    for name, cause in [
        (tmp_path / "a.json", "not a tokenizer"),
        ("b.json", "no folder or file"),
        ("BPE", "'bpe'"),
    ]:
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_corpus(text, name)
