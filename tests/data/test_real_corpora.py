"""Checks on the published files. They run when ARCHLAB_DATA holds them, and never download."""

import os
from pathlib import Path

import pytest

import archlab
from archlab.data.catalogue import CATALOGUE

DATA = Path(os.environ.get("ARCHLAB_DATA", "data")).absolute()


@pytest.mark.parametrize(
    ("name", "tokenizer", "expected"),
    [
        ("wikitext-2", "word", (2_088_628, 217_646, 245_569, 33_278)),
        ("tinyshakespeare", "char", (1_003_854, 55_770, 55_770, 65)),
    ],
)
def test_published_counts(monkeypatch, name, tokenizer, expected):
    if not all((DATA / name / file.name).exists() for file in CATALOGUE[name]):
        pytest.skip(f"{name} is not in ARCHLAB_DATA")
    monkeypatch.setenv("ARCHLAB_DATA", str(DATA))
    monkeypatch.setattr("archlab.data.catalogue.CATALOGUE", CATALOGUE)
    corpus = archlab.load_corpus(name, tokenizer)
    assert (len(corpus.train), len(corpus.valid), len(corpus.test), corpus.vocab_size) == expected
