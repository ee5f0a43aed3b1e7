"""Writing figures, tables and exports into a user's folders, without losing anything of theirs.

A folder's `.exported` lists what archlab wrote there, a line each: a name, a tab and a checksum. Whatever
else is in the way moves to `earlier-N/` in that folder.
"""

import hashlib
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from archlab.errors import ArchlabError, warn
from archlab.files import file_hash, write_atomically, writing_to

Files = Mapping[str, bytes]
_LIST = ".exported"


def _listed(folder: Path) -> set[tuple[str, str]]:
    lines = (folder / _LIST).read_text("utf-8", "replace").splitlines() if (folder / _LIST).is_file() else []
    return {line.partition("\t")[::2] for line in lines}


def written(folder: Path) -> set[str]:
    """The names of the files that archlab wrote here, edited since or not."""
    names = (name for name, _ in _listed(folder) if os.path.isfile(folder / name))
    return {name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())}


def _holds(path: Path, content: bytes | None) -> bool:
    return path.is_file() and path.read_bytes() == content


def _set_aside(folder: Path, names: Collection[str]) -> str:
    """Returns the name of the folder that they are in now."""
    places = (folder / f"earlier-{n}" for n in itertools.count(1))
    aside = next(x for x in places if not any(os.path.lexists(x / name) for name in (*names, _LIST)))
    with writing_to(aside):
        for name in names:
            os.renames(folder / name, aside / name)
    return aside.name


def keep_edits(folder: Path, names: Collection[str]) -> None:
    """Move aside each of these that is not as archlab wrote it."""
    listed = _listed(folder)
    for name, path in ((name, folder / name) for name in names):
        if os.path.lexists(path) and not (path.is_file() and (name, file_hash(path)) in listed):
            aside = _set_aside(folder, [name])
            warn(f"{name} in {folder.name} may hold edits of yours, so it is kept in {aside} there")


def note_written(folder: Path, files: Files) -> None:
    """The list is only added to, so several processes can share a folder."""
    new = {(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()} - _listed(folder)
    with writing_to(folder), (folder / _LIST).open("ab") as listing:
        listing.write("".join(f"{name}\t{checksum}\n" for name, checksum in sorted(new)).encode())


def write_files(folder: Path, files: Files) -> None:
    changed = {name: content for name, content in files.items() if not _holds(folder / name, content)}
    keep_edits(folder, changed)
    note_written(folder, files)  # first, so that an interruption leaves no file that is not listed
    for name, content in changed.items():
        write_atomically(folder / name, content)


def write_export(folder: Path, files: Files) -> None:
    """These files belong together. If an export is there that differs in any way, it moves aside whole."""
    earlier = written(folder)
    if clash := [name for name in files.keys() - earlier if os.path.lexists(folder / name)]:
        raise ArchlabError(f"{folder / min(clash)} is not from an export; choose another folder")
    if differing := sorted(name for name in earlier if not _holds(folder / name, files.get(name))):
        aside = _set_aside(folder, [*earlier, _LIST])
        where = differing[0] if len(differing) == 1 else f"{len(differing)} files"
        warn(f"the export in {folder.name} differed from this one in {where}, and is now in {aside} there")
    write_files(folder, files)
