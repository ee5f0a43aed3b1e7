"""Text that is handed over as an object, against the same text as a file."""

import shutil

import datasets
import pandas as pd
import pytest

import archlab
from archlab.data import objects
from helpers import TINY, prose, runs_dir

LINES = prose().splitlines()
ROWS = {"id": list(range(len(LINES))), "text": LINES}
KINDS = {
    "list": lambda: LINES,
    "generator": lambda: (line + "\r\n" for line in LINES),
    "series": lambda: pd.Series(LINES),
    "frame": lambda: pd.DataFrame(ROWS),
    "dataset": lambda: datasets.Dataset.from_dict(ROWS),
    "stream": lambda: datasets.Dataset.from_dict(ROWS).to_iterable_dataset(),
    "one split": lambda: datasets.DatasetDict(train=datasets.Dataset.from_dict(ROWS)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_tokens_of_the_file(text, kind):
    assert archlab.load_corpus(KINDS[kind]()).hash == archlab.load_corpus(text).hash


@pytest.mark.parametrize("kind", ["generator", "frame"])
def test_a_study_reads_it_many_times_and_its_runs_find_it_in_a_moved_store(kind, tmp_path, monkeypatch):
    quick = {"tune": False, "audit": False, "workers": 1} | TINY
    del quick["steps"]
    ladder = archlab.compare(["baseline", "classic"], KINDS[kind](), 2, ladder={"steps": [2, 3]}, **quick)
    moved = runs_dir().rename(tmp_path / "moved")
    monkeypatch.setenv("ARCHLAB_RUNS", str(moved))
    shutil.rmtree(moved / ".tokens")
    assert len(ladder.table) == 4 and archlab.load_run(archlab.list_runs().id[0]).evaluate("test")["loss"] > 0


def test_a_dataset_by_name_keeps_its_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    parts = {name: prose(30, seed) for seed, name in enumerate(("train", "validation", "test"))}
    (tmp_path / "tales").mkdir()
    for name, part in parts.items():
        pd.DataFrame({"id": 1, "story": part.splitlines()}).to_parquet(f"tales/{name}.parquet")
    corpus = archlab.load_corpus("hf:tales", text_column="story")
    assert [corpus.decode(x) for x in (corpus.train, corpus.valid, corpus.test)] == list(parts.values())
    assert corpus.name == "tales"
    with pytest.raises(
        archlab.ArchlabError, match="no file or folder nobody/tales, and loading it from Hugging"
    ):
        archlab.load_corpus("nobody/tales")
    with pytest.raises(archlab.ArchlabError, match="no text file or folder"):
        archlab.load_corpus("tales/gone")


def test_names_with_dots_are_datasets_and_those_of_files_are_not():
    for name in (
        "wikimedia/wikipedia:20231101.simple",
        "allenai/c4:en.noblocklist",
        "us/tales.small",
        "hf:a",
    ):
        assert objects.is_dataset_name(name)
    assert not any(map(objects.is_dataset_name, ("gone/a.txt", "gone/a.jsonl.zst", "gone/a/b", "./a")))


@pytest.mark.parametrize("sizes_known", [True, False])
def test_a_dataset_that_states_no_size_is_not_fetched_past_the_limit(tmp_path, monkeypatch, sizes_known):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.DatasetBuilder, "download_and_prepare", lambda _: pytest.fail("fetched"))
    monkeypatch.setattr("archlab.data.sources.MAX_BYTES", 1000)
    if not sizes_known:
        monkeypatch.setattr(objects, "_size_of_files", lambda _: 0)
    (tmp_path / "tales").mkdir()
    pd.DataFrame(ROWS).to_json(tmp_path / "tales/train.jsonl", orient="records", lines=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(archlab.ArchlabError, match=f"{'more' if sizes_known else 'longer'} than the limit"):
        archlab.load_corpus("hf:tales")


def test_a_saved_dataset_is_read_without_its_caches_or_stale_shards(tmp_path, text):
    parts = {name: prose(30, seed) for seed, name in enumerate(("train", "eval", "test"))}
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": part.splitlines()}) for name, part in parts.items()}
    )
    for shards in (3, 2):
        saved.save_to_disk(tmp_path / "saved", num_shards=dict.fromkeys(parts, shards))
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    for corpus in map(archlab.load_corpus, (tmp_path / "saved", saved)):
        assert [corpus.decode(x) for x in (corpus.train, corpus.valid, corpus.test)] == list(parts.values())
    datasets.Dataset.from_dict(ROWS).save_to_disk(tmp_path / "one")
    assert archlab.load_corpus(tmp_path / "one").hash == archlab.load_corpus(text).hash


def test_what_is_not_text_is_refused(text, monkeypatch):
    monkeypatch.setattr("archlab.data.sources.MAX_BYTES", 10_000)
    for corpus, cause in [
        (3, "not a int"),
        ({"a", "b"}, "in order, not a set"),
        (["a", 2], "row 2: the text column holds int"),
        (["a", "\ud83d"], "U.D83D is not a character"),
        ([str(text)], "lists files"),
        ({"a": LINES, "b": LINES}, "no `train` split"),
        ([{"text": "T"}, {"body": "a"}], "row 2 has no 'text'; is its text in 'body'"),
        ({"train": LINES, "test_a": LINES, "test_b": LINES}, "test_a and test_b could each be"),
        ([], "is empty"),
        (spoilt := map(open, ["gone.txt"]), "reading the corpus failed.*gone.txt"),
        (spoilt, "make it again"),
        (iter(lambda: "for ever", None), "longer than the limit"),
    ]:
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_corpus(corpus)
