import codecs
import gzip
import random
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab import files
from archlab.data import cache, sources, tokenizers
from archlab.data import text as text_module
from helpers import prose

TEXT = prose()


def saved(tmp_path, content, name="other.txt"):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_a_text_is_cut_90_5_5_in_order_and_survives(text, tokenizer):
    corpus, n = archlab.load_corpus(text, tokenizer), len(TEXT)
    parts = [corpus.decode(ids) for ids in (corpus.train, corpus.valid, corpus.test)]
    assert parts == [TEXT[: int(n * 0.9)], TEXT[int(n * 0.9) : int(n * 0.95)], TEXT[int(n * 0.95) :]]
    assert corpus.counts("valid")["bytes"] == len(parts[1].encode())
    assert int(corpus.train.max()) < corpus.vocab_size


def test_words_follow_wikitexts_convention_on_official_splits(tmp_path):
    saved(tmp_path, " \n = A = \n \n a b <unk> a \n \n", "wiki/wiki.train.tokens")
    saved(tmp_path, " a c \n", "wiki/wiki.valid.tokens")
    saved(tmp_path, " b \n \n", "wiki/wiki.test.tokens")
    corpus = archlab.load_corpus(tmp_path / "wiki", "word")
    assert (len(corpus.train), len(corpus.valid), len(corpus.test), corpus.vocab_size) == (12, 3, 3, 6)
    assert corpus.decode(corpus.valid) == "a <unk>\n"
    assert corpus.counts("valid")["unknown"] == 1
    limited = archlab.load_corpus(tmp_path / "wiki", "word", vocab_size=4)
    assert limited.decode(limited.train) == "\n= <unk> =\n\na <unk> <unk> a\n\n"


@pytest.mark.filterwarnings("ignore:.*never occur in training")
@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_tokenizers_learn_nothing_from_held_out_text(tmp_path, tokenizer):
    fitted = []
    for name, held_out in (("one", "ξξξ zzz " * 99), ("two", "ЖЖЖ qqq " * 50)):
        for split, content in (("train", TEXT), ("dev", held_out), ("test", held_out)):
            saved(tmp_path, content, f"{name}/{split}.txt")
        fitted.append(archlab.load_corpus(tmp_path / name, tokenizer))
    assert fitted[0].tokenizer.to_json() == fitted[1].tokenizer.to_json()
    assert int(fitted[0].valid.max()) < fitted[0].vocab_size


BPE = tokenizers.BpeTokenizer.fit([TEXT], 300)


@given(st.text())
def test_any_text_survives_the_lossless_tokenizers_and_their_storage(sample):
    for tokenizer in (tokenizers.CharTokenizer.fit([sample], None), tokenizers.ByteTokenizer(None), BPE):
        reopened = tokenizers.Tokenizer.from_json(tokenizer.to_json())
        assert reopened.decode(tokenizer.encode(sample).tolist()) == sample


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_reading_in_small_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(text_module, "BLOCK", 7)
    monkeypatch.setattr(tokenizers, "_PIECE", 23)
    content = TEXT.replace("dog", "dog\n\n\n  ")
    corpus = archlab.load_corpus(saved(tmp_path, content.replace("\n", "\r\n")), tokenizer)
    content = content.rstrip("\n") + "\n"
    assert torch.equal(corpus.train.long(), corpus.encode(content[: len(content) * 9 // 10]))


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT[:-1],
        TEXT + "\n\n",
        gzip.compress(TEXT.encode()),
        unicodedata.normalize("NFD", TEXT),
    ],
    ids=["bom", "utf16", "utf16be", "utf32", "cp1252", "crlf", "cr", "no-end", "blank-end", "gzip", "nfd"],
)
def test_a_file_as_people_save_it_is_the_clean_corpus(tmp_path, text, content):
    assert (
        archlab.load_corpus(saved(tmp_path, content, "mes données/a b.txt")).hash
        == archlab.load_corpus(text).hash
    )


def test_a_folder_is_its_text_files_in_order(tmp_path, text):
    lines = TEXT.splitlines(keepends=True)
    saved(tmp_path, "".join(lines[:100]).rstrip(), "book/a.txt")
    saved(tmp_path, "".join(lines[100:]).encode("utf-16"), "book/b/c.MD")
    saved(tmp_path, b"\0\0", "book/.DS_Store")
    saved(tmp_path, b"\x89PNG\0", "book/cover.png")
    saved(tmp_path, "print(1)", "book/prepare.py")
    saved(tmp_path, "id,year", "book/years.csv")
    with pytest.warns(archlab.ArchlabWarning, match=r"left out 1 small file.*years\.csv"):
        assert archlab.load_corpus(tmp_path / "book").hash == archlab.load_corpus(text).hash


def test_an_ambiguous_encoding_is_refused_until_named(tmp_path):
    russian = "привет, большой мир\n" * 50
    path = saved(tmp_path, russian.encode("cp1251"))
    with pytest.raises(archlab.ArchlabError, match="not valid UTF-8 at line 1;"):
        archlab.load_corpus(path)
    corpus = archlab.load_corpus(path, encoding="cp1251")
    assert russian.startswith(corpus.decode(corpus.train))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\t\n", "is empty"),
        (b"hello", "too small"),
        (random.Random(0).randbytes(5000), "binary file"),
        (b"%PDF-1.7 and so on", "is a PDF"),
        (TEXT.encode("utf-16-le"), "utf-16-le"),
        (gzip.compress(TEXT.encode())[:-20], "cannot read"),
    ],
    ids=["empty", "blank", "tiny", "binary", "pdf", "bare-utf16", "cut-gzip"],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.load_corpus(saved(tmp_path, content))


def test_bad_requests_are_refused_with_the_cause(tmp_path, text, monkeypatch):
    (tmp_path / "nothing").mkdir()
    for arguments, options, message in [
        (["embeded"], {}, "did you mean 'embedded'"),
        ([tmp_path / "gone.txt"], {}, "no text file or folder"),
        ([tmp_path / "nothing"], {}, "has no text files"),
        ([saved(tmp_path, TEXT, "rows.csv")], {}, "no column named 'text'"),
        ([text, "words"], {}, "'word'"),
        ([text], {"vocab_size": 50}, "char sets its own"),
        ([text], {"dtype": "uint16"}, "dtype would do nothing"),
        ([text], {"dtype": torch.bfloat16}, "set by `precision`"),
        ([text], {"train_files": "*.txt"}, "one file, not a folder"),
        (["embedded"], {"train_files": "*.txt"}, "in the catalogue"),
        ([tmp_path / "*.txt"], {}, "the pattern as train_files"),
        ([text], {"encoding": "klingon"}, "unknown text encoding"),
    ]:
        with pytest.raises(archlab.ArchlabError, match=message):
            archlab.load_corpus(*arguments, **options)
    monkeypatch.setattr(sources, "MAX_BYTES", 100)
    with pytest.raises(archlab.ArchlabError, match="the limit is"):
        archlab.load_corpus(text)


def test_the_cache_is_reused_rebuilt_when_damaged_and_never_stale(text, monkeypatch):
    first = archlab.load_corpus(text)
    ids = first.train.clone()
    first.train[0] = 99  # a private mapping: this must not reach the file
    with monkeypatch.context() as patch:
        patch.setattr(cache, "of_text", lambda *_: pytest.fail("prepared again"))
        assert torch.equal(archlab.load_corpus(text).train, ids)
    (first.folder / "train.ids").write_bytes(b"\0" * 4 * len(ids))
    assert torch.equal(archlab.load_corpus(text).train, ids)
    text.write_text(TEXT.replace("cat", "rat"), "utf-8")
    assert archlab.load_corpus(text).hash != first.hash


def test_a_notebook_and_a_shell_resolve_the_same_folders(tmp_path, monkeypatch):
    saved(tmp_path, "{}", "book/notebooks/01_a.ipynb")
    monkeypatch.setenv("ARCHLAB_DATA", "../corpora")
    monkeypatch.delenv("ARCHLAB_RUNS")
    for place in ("book", "book/notebooks"):
        monkeypatch.chdir(tmp_path / place)
        assert (files.data_dir(), files.runs_dir()) == (tmp_path / "corpora", tmp_path / "book/data/runs")


def texts(corpus):
    return [corpus.decode(corpus.ids(split)) for split in sources.SPLITS]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "{}.txt"),
        ("Tales-train.txt", "Tales-{}.txt"),
        ("train/the-driving-test.txt", "{}/night-train.md"),
        ("train-0-2d5a1467fff1081b.txt", "{}-0-869c898b519ad725.txt"),
    ],
)
def test_a_lone_held_out_file_is_never_trained_on_and_test_text_is_never_explored_on(tmp_path, names):
    held, cut = prose(20, 1), len(TEXT) * 95 // 100
    halves = [held[: len(held) // 2], held[len(held) // 2 :]]
    for split, expected in {"val": [TEXT, *halves], "test": [TEXT[:cut], TEXT[cut:], held]}.items():
        saved(tmp_path / f"with {len(split)}", TEXT, names[0])
        saved(tmp_path / f"with {len(split)}", held, names[1].format(split))
        assert texts(archlab.load_corpus(tmp_path / f"with {len(split)}")) == expected


def test_byte_pairs_are_fitted_on_words_of_bounded_length():
    """Which is what keeps the time linear. With no bound, the text would end as a single token."""
    fitted = tokenizers.BpeTokenizer.fit(["a" * 4096] * 2, 300)
    assert (
        len(fitted.encode("a" * 4096)) == 16 and fitted.decode(fitted.encode("a" * 999).tolist()) == "a" * 999
    )


def test_many_unseen_words_are_pointed_out(tmp_path):
    with pytest.warns(archlab.ArchlabWarning, match="of the validation tokens .* never occur in training"):
        archlab.load_corpus(saved(tmp_path, "".join(f"the word{i}\n" for i in range(300))), "word")
