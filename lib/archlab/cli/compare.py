"""`archlab compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import archlab
from archlab.cli.flags import (
    WithSettings,
    corpus_flag,
    given,
    json_flag,
    option_flag,
    pairs,
    run_fields,
    show,
    size_flag,
)


@click.command(cls=WithSettings, fields=lambda: run_fields("seed"))
@click.argument("variants", nargs=-1, required=True)
@corpus_flag
@size_flag
@option_flag
@click.option("--seeds", default=5, help="Paired seeds for each variant.")
@click.option("--baseline", help="The control; `baseline` if listed, otherwise the first or its twin.")
@click.option("--margin", default=0.02, help="Differences inside this, in nats, do not matter.")
@click.option("--level", default=0.95, help="Confidence level.")
@click.option(
    "--equal", type=click.Choice(["steps", "time", "parameters"]), help="What each variant gets the same of."
)
@click.option(
    "--grid", multiple=True, metavar="NAME=A,B", callback=pairs, help="Tune an option or a setting too."
)
@click.option(
    "--ladder",
    multiple=True,
    metavar="NAME=A,B",
    callback=pairs,
    help="Compare at each of these sizes or steps.",
)
@click.option(
    "--score-length", type=int, help="Judge in windows of this many tokens, such as more than trained on."
)
@click.option("--tune/--no-tune", default=True, help="Tune each variant's learning rate.")
@click.option("--audit/--no-audit", default=True, help="Refuse a variant that fails the audit.")
@click.option("--confirm", is_flag=True, help="Then repeat on test data with fresh seeds.")
@click.option(
    "--export", type=click.Path(path_type=Path), help="Write figures, tables and a report to this folder."
)
@click.option("--workers", type=int, help="Processes on this machine; one for each core or GPU if unset.")
@click.option("--cluster", help="A Dask scheduler's address or scheduler file.")
@json_flag
def compare(
    variants: Sequence[str], confirm: bool, export: Path | None, as_json: bool, **options: Any
) -> None:
    """Audit, tune, train paired seeds, and judge VARIANTS against a baseline.

    Yours is SLOT=FILE.py:Name, such as feed_forward=mine.py:SwiGLU, or a name that FILE.py registers.
    """
    if export:
        from archlab.display.export import check_folder

        check_folder(export)
    found = archlab.compare(variants, **given(options))
    found = found.confirm() if confirm else found
    data = {
        name: getattr(found, name)
        for name in ("split", "table", "runs", "tuning", "trend")
        if hasattr(found, name)
    }
    show(as_json, data, repr(found))
    if export:
        click.echo(f"wrote {found.export(export)}", err=as_json)
