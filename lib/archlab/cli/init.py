"""`archlab init`: the workbook, written out from an installed package."""

from pathlib import Path

import click

from archlab.display.outputs import note_written
from archlab.errors import ArchlabError
from archlab.files import packaged_workbook, user_path, write_atomically

# setup.py puts these in a wheel.
_PARTS = ("notebooks/*.ipynb", "docs/*.md", "figures/reference/*/[!.]*.*")
_IGNORED = b".ipynb_checkpoints/\n.exported\n/data/\n/figures/*\n!/figures/reference/\n"


def workbook_files() -> dict[Path, bytes]:
    root = packaged_workbook()
    files = {path.relative_to(root): path.read_bytes() for part in _PARTS for path in sorted(root.glob(part))}
    if not any(path.suffix == ".ipynb" for path in files):
        raise ArchlabError("this copy of archlab has no notebooks; install it again with pip")
    return files


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write the notebooks, their docs and the reference figures into FOLDER. Nothing there is replaced."""
    folder, files = user_path(folder), workbook_files()
    for name, content in files.items():
        if (folder / name).exists() and not (
            (folder / name).is_file() and (folder / name).read_bytes() == content
        ):
            raise ArchlabError(f"{folder / name} is there already and differs; choose a new folder")
    for name, content in (files | {Path(".gitignore"): _IGNORED}).items():
        if not (folder / name).exists():
            write_atomically(folder / name, content)
        if name.match("figures/reference/*/*") or name.match("docs/findings.md"):
            # So that `archlab figures` can tell whether they were edited.
            note_written(folder / name.parent, {name.name: content})
    count = sum(name.suffix == ".ipynb" for name in files)
    click.echo(
        f"Wrote {count} notebooks to {folder}. In that folder, run `archlab lab` or `archlab figures`."
    )
