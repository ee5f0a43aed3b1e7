"""The size of the store, and what cleaning it must leave."""

import json
import os
import shutil

import pytest
from filelock import FileLock

import archlab
from archlab.cli import main
from helpers import ROOT, TINY, prose, runs_dir

SHORT = TINY | {"steps": 2}
FIXED = SHORT | {"tune": False, "audit": False, "workers": 1}


def files():
    paths = (path for path in runs_dir().rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def freed(**options):
    table = archlab.clean_store(delete=True, **options)
    return [*table.id[table.kind == "run"]], (table.kind == "tokens").sum()


def test_only_what_no_study_needs_is_listed_and_it_is_deleted_only_when_asked(text, capsys):
    study = archlab.compare(["baseline", "classic"], text, 2, **FIXED)
    alone = archlab.train(corpus=[prose(seed=1)], **SHORT)
    wider = archlab.train(corpus=text, **SHORT | {"d_model": 32})
    (runs_dir() / "notes.txt").write_text("mine")
    before, size = files(), archlab.store_size().set_index("kind")
    assert list(size["count"][["runs", "tokens", "texts", "studies"]]) == [6, 2, 1, 1]
    assert size.mib.sum() * 2**20 == pytest.approx(sum(map(len, before.values())), abs=1000)

    listed = archlab.clean_store()
    assert files() == before and "belong to no study" in capsys.readouterr().err
    assert list(listed.kind) == ["run", "run", "tokens"] and set(listed.id[:2]) == {alone.id, wider.id}

    assert archlab.clean_store(delete=True).equals(listed)
    assert files() == {path: x for path, x in before.items() if path.parent.name not in set(listed.id)}
    assert set(archlab.list_runs().id) == set(study.runs.run_id) and not alone.path.exists()
    assert archlab.clean_store().empty


def test_a_study_keeps_the_runs_that_tuned_and_scouted_it(text):
    variants = {"baseline": {}, "sgd": {"optimizer": "sgd"}}
    options = SHORT | {"protocol": "screen", "tokenizer": "char", "audit": False, "workers": 1}
    study = archlab.compare(variants, text, 4, **options)
    assert len(archlab.list_runs()) > len(study.runs)
    assert freed() == ([], 0)


def test_an_unfinished_study_keeps_every_run_on_its_corpus(text, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    archlab.train(corpus=text, **SHORT | {"d_model": 32})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("archlab.studies.executors.complete", interrupt)
        archlab.compare(["baseline", "classic"], text, 2, **FIXED)
    assert list(archlab.list_studies().status) == ["unfinished"] and freed() == ([], 0)


def test_a_study_in_format_1_keeps_its_runs():
    shutil.copytree(ROOT / "tests/studies/format_1/own-store", runs_dir())
    assert freed() == ([], 0)
    shutil.rmtree(runs_dir() / ".studies")
    assert len(freed()[0]) == 4


@pytest.mark.parametrize("fault", [{"format": 99}, {"plan": {}}, None])
def test_nothing_is_freed_beside_a_study_that_cannot_be_read(fault):
    shutil.copytree(ROOT / "tests/studies/format_1/own-store", runs_dir())
    [path] = runs_dir().glob(".studies/*.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fault) if fault else "{")
    before = files()
    with pytest.warns(archlab.ArchlabWarning), pytest.raises(archlab.ArchlabError, match="nothing is freed"):
        archlab.clean_store(delete=True)
    assert files() == before and archlab.store_size()["count"][0] == 4


def test_a_kept_run_keeps_the_tokens_that_are_all_that_is_left_of_its_corpus(text):
    kept, other = (archlab.train(corpus=text, seed=seed, **SHORT) for seed in (0, 1))
    text.unlink()
    for slip in ("0123456789abcdef", "*", [None], archlab.list_runs().variant):
        with pytest.raises(archlab.ArchlabError, match="which is no run"):
            archlab.clean_store(delete=True, keep=slip)
    with pytest.raises(archlab.ArchlabError, match="True or False"):
        archlab.clean_store(delete="no")
    assert freed(keep=[kept, other.id[:8]]) == ([], 0) and freed(keep=kept.id) == ([other.id], 0)
    assert archlab.load_run(kept.id).evaluate("test")["loss"] > 0


def test_a_run_that_is_in_use_or_in_doubt_stays_with_its_tokens(text):
    run = archlab.train(corpus=text, **SHORT)
    record = run.path / "run.json"
    sound = json.loads(record.read_bytes())
    with FileLock(run.path / ".lock"):
        assert freed() == ([], 0)
    (notes := run.path / "notes.txt").write_text("mine")
    assert freed() == ([], 0)
    notes.unlink()
    for change in ({"format": 99}, {"corpus": None}, {"status": "unfinished"}):
        record.write_text(json.dumps(sound | change))
        assert freed() == ([], 0)
    os.utime(record, (0, 0))  # so it was given up long ago
    assert freed() == ([run.id], 1)


def test_the_shell_deletes_only_when_told_to(text, capsys):
    kept, other = (archlab.train(corpus=text, seed=seed, **SHORT) for seed in (0, 1))
    main(["store", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["count"] == 2
    main(["store", "--clean"])
    assert other.id in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["store", "--delete"])
    assert other.path.exists()
    main(["store", "--clean", "--delete", "--keep", kept.id[:8]])
    assert list(archlab.list_runs().id) == [kept.id]


def test_opening_a_run_or_a_study_looks_into_no_other(monkeypatch):
    root, listed = shutil.copytree(ROOT / "tests/studies/format_1/own-store", runs_dir()), []
    run, study = root / archlab.list_runs().id[0], next(root.glob(".studies/*.json"))

    def noting(usual):
        return lambda path=".": listed.append(os.fspath(path)) or usual(path)

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, noting(getattr(os, name)))
    for load, path in ((archlab.load_run, run), (archlab.load_study, study)):
        for name, allowed in ((path.stem, []), (path, []), (str(path), []), (path.stem[:8], [path.parent])):
            listed.clear()
            assert load(name).id == path.stem
            in_store = {folder for folder in listed if folder.startswith(str(root))}
            assert in_store - {str(run)} == set(map(str, allowed))
