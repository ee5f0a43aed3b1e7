"""Folders as people lay them out: each gives the splits that were meant, or is refused."""

import json
import shutil

import numpy as np
import pytest

import archlab
from archlab.cli import main
from helpers import TINY, flags, prose, runs_dir

SPLITS = ("train", "valid", "test")

pytestmark = pytest.mark.filterwarnings("ignore:the tokenizer of")


def folder_of(tmp_path, names):
    """The folder, and what each file holds. No two hold the same."""
    held = {}
    for seed, name in enumerate(names.split()):
        (path := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".bin", ".dat"):
            held[name] = np.random.default_rng(seed).integers(0, 900, 600).tolist()
            np.array(held[name], "<u2").tofile(path)
        else:
            held[name] = prose(30, seed)
            path.write_text(json.dumps({"text": held[name]}) if "json" in name else held[name], "utf-8")
    return tmp_path / "corpus", held


def texts(corpus):
    return [corpus.decode(corpus.ids(split)) for split in SPLITS]


@pytest.mark.parametrize(
    "names",
    [
        "train/shard0.txt eval/shard0.txt",
        "training.txt evaluation.txt",
        "TrainSet.txt DevSet.txt",
        "trainset/a.jsonl held-out/b.jsonl",
        "c4-train.0.json c4-validation.0.json README.md dataset_info.json",
        "train/model.py valid/test_model.py",
        "wikitrain.txt wikivalid.txt",
        "trainwiki/a.txt evalwiki/a.txt",
        "train/a.txt evals/a.txt",
    ],
)
def test_a_held_out_name_is_never_trained_on(tmp_path, names):
    folder, held = folder_of(tmp_path, names)
    train, valid, test = texts(archlab.load_corpus(folder))
    assert [train, valid + test] == list(held.values())[:2]


@pytest.mark.parametrize(
    "names",
    [
        "stories.txt test.txt",
        "books/a.txt eval/a.txt",
        "train/a.txt unseen/a.txt",
        "shakespeare_train.txt marlowe_test.txt",
        "wiki_train.txt wiki_unseen.txt",
        "texts/a.txt texts/b.txt evals/c.txt",
        "texts/a.txt texts/b.txt tests/c.txt",
        "wiki.txt wikitest.txt",
        "wikitrain.txt booktest.txt",
        "stories.txt the-driving-test.txt",
        "a.txt b.txt marlowe_test.txt",
        "a.txt b.txt the_pile_val.txt",
        "the_pile_0.txt the_pile_1.txt the_pile_test.txt",
        "train_text.txt train_labels.txt valid.txt test.txt",
        "src/a.py src/b.py eval/c.py",
        "data/train/a.py data/test/b.py prepare.py",
        "train/a.py train/val/b.py",
        "a.py b.py c.py corpus.txt test.txt",
        "train.txt test.txt " + " ".join(f"src/{i}.py" for i in range(30)),
        "train.txt valid.txt eval.txt",
        "train.txt train_labels.txt valid.txt",
        "train.txt valid.txt more.txt",
        "train/a.txt train/val.txt",
        "train.txt valid.xz",
        "notes.txt rows.jsonl",
        "README.md corpus.7z",
        "README.md download.py",
        "about.md wiki_00 wiki_01",
        "web_train_0.bin web_val_0.bin web_val_bytes_0.bin",
        "train.bin train_mask.bin val.bin val_mask.bin",
        "train/ids.bin train/mask.bin val/ids.bin",
        "ids/train.bin lengths/train.bin",
        "ids.bin lengths.bin",
        "train/a.py valid/a.py setup.py",
    ],
)
def test_an_unclear_layout_is_refused_with_the_argument_that_settles_it(tmp_path, names):
    with pytest.raises(archlab.ArchlabError, match="say which files to read with train_files"):
        archlab.load_corpus(folder_of(tmp_path, names)[0])


SCRIPTS = "main.py model.py train.py eval.py tests/test_a.py requirements-dev.txt docs/testing.md"


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(
    ("train", "valid", "test", "beside"),
    [
        ("data/train.txt", "data/valid.txt", "data/test.txt", SCRIPTS),
        ("docs/train.txt", "docs/valid.txt", "docs/test.txt", SCRIPTS),
        ("train.jsonl", "dev.jsonl", "test.jsonl", SCRIPTS),
        ("data/train/a.txt", "data/val/a.txt", "data/test/a.txt", SCRIPTS),
        ("data/train/a.py data/train/tests/b.py", "data/valid/c.py", "data/test/d.py", ""),
        ("java/train/a.java python/train/b.py", "java/valid/c.java", "python/test/d.py", ""),
        ("wikitrain.txt", "wikivalid.txt", "wikitest.txt", ""),
        ("wsj.trn.txt", "wsj.vld.txt", "wsj.tst.txt", ""),
        ("train_books.txt train_wiki.txt", "valid.txt", "test.txt", ""),
        ("books.train.txt wiki.train.txt", "books.dev.txt wiki.dev.txt", "wiki.test.txt", ""),
    ],
)
def test_each_split_is_its_own_files(tmp_path, train, valid, test, beside):
    folder, held = folder_of(tmp_path, f"{train} {valid} {test} {beside}")
    expected = ["".join(held[name] for name in names.split()) for names in (train, valid, test)]
    assert texts(archlab.load_corpus(folder)) == expected


@pytest.mark.parametrize("ending", ["txt", "jsonl"])
def test_a_tiny_file_about_a_split_is_left_out(tmp_path, ending):
    folder, held = folder_of(tmp_path, " ".join(f"{split}.{ending}" for split in SPLITS))
    (folder / "train_stats.json").write_text('{"n": 1}')
    with pytest.warns(archlab.ArchlabWarning, match=r"left out .*train_stats\.json"):
        assert texts(archlab.load_corpus(folder)) == [*held.values()]


@pytest.mark.parametrize(
    "names",
    [
        "night-train.txt other-story.txt",
        "emma.txt persuasion.txt the-great-train-robbery.txt",
        "emma.txt new-testament.txt the-acid-test.txt",
        "emma.txt night-train.txt persuasion.txt the-acid-test.txt",
        "constrain.txt contest.txt latest.txt medieval.txt tester.txt trainer.txt",
        "TESTING.md a.py b.py c.py d.py docs/evaluation.md docs/training.md requirements-dev.txt train.py",
        "a.py pkg/training/a.py tests/data/test.txt tests/data/train.txt tests/eval/test_a.py",
        "src/a.c src/b.c test/a.c test/input.txt testdata/a.txt",
    ],
)
def test_names_that_hold_nothing_out_are_read_whole(tmp_path, names):
    folder, held = folder_of(tmp_path, names)
    corpus = archlab.load_corpus(folder)
    assert "".join(texts(corpus)) == "".join(held.values())
    assert len(corpus.train) == len("".join(held.values())) * 9 // 10


def test_a_readme_is_never_the_corpus(tmp_path):
    folder, _ = folder_of(tmp_path, "README.md more/README_fr.txt LICENSE.txt")
    with pytest.raises(archlab.ArchlabError, match="has no text files"):
        archlab.load_corpus(folder)
    _, held = folder_of(tmp_path, "a.txt licence-to-kill.txt")
    assert "".join(texts(archlab.load_corpus(folder))) == "".join(held.values())


def test_a_source_tree_is_read_whole_whatever_its_files_are_called(tmp_path):
    folder, held = folder_of(tmp_path, "docs/a.md eval.py src/a.c tests/test_a.py train.py")
    folder_of(tmp_path, "README.md .git/a.py __pycache__/a.pyc node_modules/a.js package.json logo.png")
    assert "".join(texts(archlab.load_corpus(folder))) == "".join(held.values())


def test_patterns_choose_each_splits_files(tmp_path):
    folder, held = folder_of(tmp_path, "a/1.txt a/2.jsonl b/README.md b/night-train.txt c.xyz skipped.txt")
    corpus = archlab.load_corpus(folder, train_files=["**/?.txt", "a/*"], valid_files="b", test_files="c.*")
    assert texts(corpus) == [held["a/1.txt"] + held["a/2.jsonl"], held["b/night-train.txt"], held["c.xyz"]]
    for patterns, cause in [
        ({"train_files": "a,gone*"}, r"train_files='gone\*' matches no file"),
        ({"train_files": "**/*.txt", "test_files": "b"}, "train_files and test_files both match night-train"),
        ({"valid_files": "b"}, "need train_files too"),
    ]:
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_corpus(folder, **patterns)


def test_a_run_from_the_shell_and_a_study_find_their_chosen_files_again(tmp_path):
    folder, held = folder_of(tmp_path, "a.dat a_mask.dat b.dat c.dat")
    chosen = {"train_files": "a.*", "valid_files": "b*", "test_files": "c*", "dtype": "uint16"}
    main(["train", "baseline", f"--corpus={folder}", *flags(chosen | TINY)])
    run = archlab.load_run(archlab.list_runs().id[0])
    study = archlab.compare(
        ["baseline", "classic"], folder, 2, tune=False, audit=False, workers=1, **chosen, **TINY
    )
    shutil.rmtree(runs_dir() / ".tokens")
    assert [run.data().ids(split)[:].tolist() for split in SPLITS] == [held[f"{x}.dat"] for x in "abc"]
    assert run.evaluate("test")["tokens"] == 599
    assert archlab.load_study(study.id).confirm(workers=1).split == "test"
