"""Nothing of the user's is lost when archlab writes into their folder."""

import pytest

import archlab
from archlab.display.outputs import write_export, write_files


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_stale_and_edited_files_move_aside_with_their_export_and_others_stay(tmp_path):
    write_export(tmp_path, {"a": b"1", "steps=2/b": b"1"})
    (tmp_path / "notes").write_bytes(b"notes")
    for edit in (b"mine", b"again"):
        (tmp_path / "a").write_bytes(edit)
        with pytest.warns(archlab.ArchlabWarning, match="now in earlier-"):
            write_export(tmp_path, {"a": b"1"})
    kept = {"earlier-1/a": b"mine", "earlier-1/steps=2/b": b"1", "earlier-2/a": b"again"}
    assert contents(tmp_path) == kept | {"a": b"1", "notes": b"notes"}
    assert not (tmp_path / "steps=2").exists()


def test_a_list_without_checksums_vouches_for_nothing_and_reaches_nowhere_else(tmp_path):
    (folder := tmp_path / "paper").mkdir()
    (folder / ".exported").write_text("a\nstale\ngone\n../outside\n")
    for name in ("a", "stale", "../outside"):
        (folder / name).write_bytes(b"mine")
    with pytest.warns(archlab.ArchlabWarning, match="now in earlier-1"):
        write_export(folder, {"a": b"1"})
    kept = dict.fromkeys(["outside", "paper/earlier-1/a", "paper/earlier-1/stale"], b"mine")
    assert contents(tmp_path) == kept | {"paper/a": b"1"}


def test_an_export_is_refused_by_a_file_that_no_export_wrote(tmp_path):
    write_export(tmp_path, {"a": b"1"})
    (tmp_path / "b").write_bytes(b"mine")
    with pytest.raises(archlab.ArchlabError, match="b is not from an export"):
        write_export(tmp_path, {"a": b"2", "b": b"2"})
    assert contents(tmp_path) == {"a": b"1", "b": b"mine"}


def test_single_files_replace_archlabs_own_and_keep_every_other_version(tmp_path):
    for content in (b"from before there was a list", b"edited"):
        (tmp_path / "a").write_bytes(content)
        with pytest.warns(archlab.ArchlabWarning, match="may hold edits"):
            write_files(tmp_path, {"a": b"1"})
    write_files(tmp_path, {"a": b"2"})
    kept = {"earlier-1/a": b"from before there was a list", "earlier-2/a": b"edited"}
    assert contents(tmp_path) == kept | {"a": b"2"}
