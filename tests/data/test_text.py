"""A file gives the text that was saved in it, or is refused."""

import gzip
import random

import pyarrow as pa
import pytest

import archlab
from archlab.data import text as text_module
from archlab.data.text import BLOCK, TextFile
from helpers import prose

WORDS = ["the", "café", "Zoë", "it’s", "£5", "“so”", "Größe", "\n", "мир", "日本語", "😀", "Ã©"]


def read(tmp_path, content, encoding=None):
    (path := tmp_path / "a.txt").write_bytes(content)
    return "".join(TextFile(path, encoding))


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_saved_text_is_read_back_wherever_blocks_end(tmp_path, monkeypatch, encoding):
    rng = random.Random(0)
    marks = ["", "\ufeff"] if encoding == "utf-8" else ["\ufeff"]
    for _ in range(100):
        monkeypatch.setattr(text_module, "BLOCK", rng.choice([7, 16, BLOCK]))
        text = " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 100])))
        content = (rng.choice(marks) + text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))).encode(encoding)
        assert read(tmp_path, rng.choice([bytes, gzip.compress, zstd])(content)) == text


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
def test_archives_that_were_joined_are_read_whole_and_a_cut_one_is_refused(tmp_path, pack):
    assert read(tmp_path, pack(b"one\n") + pack(b"two\n")) == "one\ntwo\n"
    with pytest.raises(archlab.ArchlabError, match="cannot read"):
        read(tmp_path, pack(prose().encode())[:-20])


@pytest.mark.parametrize("lines", [0, 50_000])
def test_western_text_is_windows_1252_wherever_its_accents_begin(tmp_path, lines):
    text = "It was a fine day.\n" * lines + "“We’ll meet at the café,” she said.\n"
    with pytest.warns(archlab.ArchlabWarning, match="Windows-1252"):
        assert read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("吾輩は猫である。\n", "iso2022_jp"), ("안녕하세요\n", "iso2022_kr")]
)
@pytest.mark.parametrize("lines", [0, 50_000])
def test_iso_2022_is_not_taken_for_ascii(tmp_path, text, encoding, lines):
    text = "ab\n" * lines + text * 30
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "+/v8/src/api.cc\n",
        "MZ\n",
        '<meta charset="latin-1">é',
        "¤" * 99,
        "\x1b[31mrosé\x1b(B\x1b[m",
        "~{<:Ky~}",
    ],
)
def test_utf8_that_resembles_something_else_is_utf8(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("これは日本語の文章です。\n", "shift_jis"),
        ("привет, большой мир\n", "cp1251"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy\n", "cp1250"),
        ("Türkçe öğreniyorum, çok güzel bir gün ışık\n", "cp1254"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, text, encoding):
    text = "one\n" + text * 9
    with pytest.raises(archlab.ArchlabError, match=r"not valid UTF-8 at line 2;.*`encoding` \(it may be"):
        read(tmp_path, text.encode(encoding))
    assert read(tmp_path, text.encode(encoding), encoding) == text


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    "content",
    [
        "café\ncafé".encode()[:-1],
        prose().encode() + b"\xff\n",
        prose().encode("cp1252") + b"ab\n" * BLOCK + "café\n".encode(),
        "café\n".encode() + b"ab\n" * BLOCK + b"caf\xe9\n",
    ],
    ids=["cut-accent", "stray-byte", "western-first", "western-last"],
)
def test_damaged_utf8_is_refused_with_its_line(tmp_path, content):
    with pytest.raises(archlab.ArchlabError, match=r"UTF-8.* line \d+"):
        read(tmp_path, content)
