"""Tables as pandas, Excel and others save them, against the same text as a clean file."""

import gzip
import json
import unicodedata

import pandas as pd
import pyarrow as pa
import pytest

import archlab
from archlab.data import sources, tables
from helpers import prose

ROWS = ['She said, "no"; twice.', "", "NA", "1984", "=1+1", " a\tb ", "two\nlines", *prose(60).splitlines()]
SCRIPTS = ["Привет, мир", "你好，世界", "مرحبا بالعالم", "नमस्ते 🙂", "a\u2028b\x0cc"]


def frame(rows=ROWS, name="text"):
    return pd.DataFrame({"id": range(len(rows)), name: rows})


def json_lines(path, rows, **options):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), **options)


SAVERS = {
    "pandas.csv": lambda path, rows: frame(rows).to_csv(path),
    "alone.csv": lambda path, rows: frame(rows)[["text"]].to_csv(path, index=False),
    "excel.CSV": lambda path, rows: frame(rows, "Text ").to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "hint.csv": lambda path, rows: path.write_text("sep=|\n" + frame(rows).to_csv(sep="|") + "\n\n", "utf-8"),
    "unicode text.tsv": lambda path, rows: frame(rows).to_csv(path, sep="\t", encoding="utf-16"),
    "zipped.csv.gz": lambda path, rows: frame(rows).to_csv(path),
    "pandas.jsonl": lambda path, rows: frame(rows, "body")[["body"]].to_json(
        path, orient="records", lines=True
    ),
    "array.jsonl": lambda path, rows: frame(rows).to_json(path, orient="records", indent=1),
    "records.json": lambda path, rows: frame(rows).to_json(path, orient="records"),
    "packed.jsonl.zst": lambda path, rows: path.write_bytes(
        pa.compress(frame(rows).to_json(orient="records", lines=True).encode(), "zstd", asbytes=True)
    ),
    "windows é.ndjson": lambda path, rows: json_lines(
        path,
        [{"text": row.replace("\n", "\r\n"), "by": "x"} for row in rows],
        encoding="utf-8-sig",
        newline="\r\n",
    ),
    "bare.jsonl": lambda path, rows: json_lines(
        path, [unicodedata.normalize("NFD", r) for r in rows], encoding="utf-8"
    ),
    "pandas.parquet": lambda path, rows: frame([row or None for row in rows]).to_parquet(
        path, row_group_size=7
    ),
    "ended.parquet": lambda path, rows: frame([row and row + "\n" for row in rows], "line")[
        ["line"]
    ].to_parquet(path),
}


def clean(tmp_path, rows):
    (tmp_path / "clean.txt").write_text("\n".join(rows) + "\n", "utf-8", newline="\n")
    return archlab.load_corpus(tmp_path / "clean.txt")


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_gives_the_tokens_of_the_clean_file(tmp_path, name):
    SAVERS[name](tmp_path / name, SCRIPTS + ROWS)
    assert archlab.load_corpus(tmp_path / name).hash == clean(tmp_path, SCRIPTS + ROWS).hash


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.tsv",
            'text\tlabel\n"It begins\t1\n \nand ends"\t0\n"So" he said\t1\n',
            '"It begins\nand ends"\n"So" he said\n',
        ),
        ("a.txt", 'label\ttext\n1\t"a ""b"""\n', 'a "b"\n'),
        ("a.csv", "Stories, 2024,\n,,\nBy us\n\nid,text\n1,a\n", "a\n"),
        ("a.tsv", "text\nimages, text, and film\nb\n", "images, text, and film\nb\n"),
        ("a.csv", "Survey\nid, text\n1, a\n", "a\n"),
        ("a.csv", "Text\nExported,2024-01-01\nid,text\n1,a\n", "a\n"),
        ("a.tsv", "My stories\ntext\na\ntext\n", "a\ntext\n"),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"c\td"\t\n', "a\nb\nc\td\n"),
        (
            "a.tsv",
            'id\ttext\n1\t"Go on, she said\n2\tmiddle\n3\tand stop."\n' + "4\tx\n" * 199 + "5\ty\t\n",
            '"Go on, she said\nmiddle\nand stop."\n' + "x\n" * 199 + "y\n",
        ),
        ("a.csv", 'id, text\n1, "a, b"\n', "a, b\n"),
        ("a.csv", "id,text\n1,a\n,\n \n2,\n3,007\n", "a\n\n007\n"),
        (
            "a.jsonl",
            '{"id": 123456789012345678901234567890, "text": "a"}\n{"id": "b", "text": "b"}',
            "a\nb\n",
        ),
    ],
)
def test_looser_dialects(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name, "text") == expected


def read(path, column=None):
    return "".join(tables.TableFile(path, None, column))


def test_every_record_has_a_say_in_the_column(tmp_path):
    json_lines(tmp_path / "a.jsonl", [{"title": "T"}, {"title": "U", "text": "a"}, {"text": "b"}])
    assert read(tmp_path / "a.jsonl") == "\na\nb\n"
    json_lines(tmp_path / "a.jsonl", [{"title": "T"}] * 2000 + [{"title": "U", "text": "a"}])
    with pytest.raises(archlab.ArchlabError, match=r"line 2001 has other columns.*'text'"):
        read(tmp_path / "a.jsonl")
    json_lines(tmp_path / "a.jsonl", [{"title": "T"}, {"title": "U", "body": "a"}])
    with pytest.raises(archlab.ArchlabError, match="one of 'title', 'body'"):
        read(tmp_path / "a.jsonl")


def test_conversations_are_written_out_turn_by_turn(tmp_path):
    pieces = [{"type": "image"}, {"type": "text", "text": "Hi"}]
    chats = {
        "a.jsonl": {"messages": [{"role": "user", "content": pieces}, {"role": "bot", "content": "Yes?"}]},
        "d.jsonl": {
            "messages": [{"role": "user", "text": "Hi"}, {"role": "bot", "parts": [{"text": "Yes?"}]}]
        },
        "b.jsonl": {"conversations": [{"from": "user", "value": "Hi"}, {"from": "bot", "value": "Yes?"}]},
    }
    for name, chat in chats.items():
        json_lines(tmp_path / name, [{"id": 1, **chat}] * 2)
    pd.DataFrame([chats["b.jsonl"]] * 2).assign(id=1).to_parquet(tmp_path / "c.parquet")
    assert {read(tmp_path / name) for name in (*chats, "c.parquet")} == {"user: Hi\nbot: Yes?\n" * 2}


def test_a_western_csv_with_its_column_named(tmp_path):
    frame(name="résumé").assign(text="other").to_csv(tmp_path / "a.csv", encoding="cp1252")
    with pytest.warns(archlab.ArchlabWarning, match="Windows-1252"):
        run = archlab.train(
            corpus=tmp_path / "a.csv", text_column="résumé", steps=1, d_model=8, max_seq_len=4
        )
    assert run.corpus_hash == clean(tmp_path, ROWS).hash and run.evaluate("test")["tokens"]


def test_a_folder_of_split_tables_beside_a_readme(tmp_path):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    (folder.parent / "README.md").write_text("about")
    parts = {name: prose(30, seed) for seed, name in enumerate(("train", "validation", "test"))}
    for name, part in parts.items():
        frame(part.splitlines()).to_parquet(folder / f"{name}-00000-of-00001.parquet")
    corpus = archlab.load_corpus(folder.parent)
    assert [corpus.decode(corpus.ids(split)) for split in sources.SPLITS] == list(parts.values())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,kind\n1,text\n2,image\n", "one of 'id', 'kind', or start the table with its header"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"\n3\tc\td\n', r"row 2: 3 cell\(s\) under a header of 2"),
        ("a.csv", b"title,body\na,b\n", "no column named 'text'; set text_column to one of 'title', 'body'"),
        ("a.csv", b"text,text\na,b\n", "more than one column named 'text'"),
        ("a.csv", b"id,text\n1,a\n2,b, and c\n", r"row 2: 3 cell\(s\) under a header of 2"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "by line 3: unexpected end of data"),
        ("a.csv", b'id,text\n1,"So" he said\n', "by line 2: ',' expected"),
        ("a.csv", b"id,text,label\n1,a\n", r"row 1: 2 cell\(s\) under a header of 3"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', "line 3 has no 'text'"),
        ("a.jsonl", b'{"q": "a", "a": "b"}\n', "set text_column to one of 'q', 'a'"),
        ("a.jsonl", b'{"id": "a1", "messages": ["b"]}\n', "line 1: the text column holds list values"),
        ("a.jsonl", b'[{"text": "a"}]\n[]\n', "line 2 is not JSON .Extra data"),
        ("a.jsonl", b'"a"\n3\n', "line 2 is not an object"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "a", "said": "b"}]}\n',
            "a turn has no `content`, only role, said",
        ),
        ("a.jsonl", b'{"text": ["a"]}\n', "line 1: the text column holds list values"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "line 1: U.D83D is not a character"),
        ("a.jsonl", b"x" * 2000, "a row of over 1,000 characters"),
        ("a.parquet", b"PAR1\x15 cut short", "not a whole Parquet file"),
        ("a.txt.gz", gzip.compress(b"ab\n" * 2000), "unpacks to more than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "LONGEST_ROW", 1000)
    monkeypatch.setattr(sources, "MAX_BYTES", 5000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(archlab.ArchlabError, match=message):
        archlab.load_corpus(tmp_path / name)
