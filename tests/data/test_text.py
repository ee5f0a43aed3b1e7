"""A file gives the text that was saved in it, or is refused."""

import gzip
import random

import pytest

import archlab
from archlab.data import text as text_module
from archlab.data.text import BLOCK, TextFile

WESTERN = ["the", "cat", "café", "Zoë", "it’s", "£5", "“so”", "Größe", "\n"]
ANY = [*WESTERN, "мир", "日本語", "😀", "Ã©"]


def read(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    return "".join(TextFile(path, tidy_end=False, compose=False))


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_saved_text_is_read_back_wherever_blocks_end(tmp_path, monkeypatch, encoding):
    rng = random.Random(0)
    marks = {"utf-8": ["", "\ufeff"], "cp1252": [""]}.get(encoding, ["\ufeff"])
    for _ in range(100):
        monkeypatch.setattr(text_module, "BLOCK", rng.choice([7, 16, BLOCK]))
        text = " ".join(rng.choices(WESTERN if encoding == "cp1252" else ANY, k=rng.choice([0, 1, 3, 100])))
        content = (rng.choice(marks) + text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))).encode(encoding)
        assert read(tmp_path, rng.choice([bytes, gzip.compress])(content)) == text


@pytest.mark.parametrize("lines", [0, BLOCK])
@pytest.mark.parametrize("end", ["é", "café", "café au lait\n", "€"])
def test_a_single_accent_anywhere_is_windows_1252_with_a_warning(tmp_path, lines, end):
    text = "ab\n" * lines + end
    with pytest.warns(archlab.ArchlabWarning, match="Windows-1252"):
        assert read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize("text", ["+/v8/src/api.cc\n", "MZ\n", '<meta charset="latin-1">é', "¤" * 99])
def test_utf8_that_resembles_something_else_is_utf8(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("one\nこれは日本語の文章です。\n".encode("shift_jis"), 2),
        ("café\ncafé".encode()[:-1], 2),
        ("so 😀".encode()[:-1], 1),
        (b"caf\xe9\n" + b"ab\n" * BLOCK + "café\n".encode(), 1),
        ("café\n".encode() + b"ab\n" * BLOCK + b"caf\xe9\n", BLOCK + 2),
    ],
    ids=["shift-jis", "cut-accent", "cut-emoji", "damaged-early", "damaged-late"],
)
def test_what_is_neither_utf8_nor_western_is_refused_with_its_line(tmp_path, content, line):
    with pytest.raises(archlab.ArchlabError, match=f"not valid UTF-8 at line {line} "):
        read(tmp_path, content)
