"""A folder of figures, each a PNG and its CSV. `figures.json` says how one becomes the other."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from archlab.display import anatomy, charts, plots, text_plots
from archlab.display.outputs import write_files
from archlab.display.tables import write_table
from archlab.display.theme import captioned, png
from archlab.errors import ArchlabError, unknown
from archlab.files import read_json
from archlab.plugins import find, ideas

INDEX = "figures.json"
# Only these can be named in an index, so redrawing a folder runs no code of its choosing.
_MODULES = {"anatomy": anatomy, "charts": charts, "plots": plots, "text_plots": text_plots}
_MODULES |= {folder: find(folder, idea.plots) for folder, idea in ideas().items() if idea.plots}
_PLOTS: dict[str, Callable[..., Figure]] = {
    f"{family}.{name}": plot
    for family, module in _MODULES.items()
    for name, plot in vars(module).items()
    if hasattr(plot, "__wrapped__")  # by `themed`
}


def _index(folder: Path) -> dict[str, Any]:
    try:
        return dict(read_json((folder / INDEX).read_text("utf-8-sig")))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ArchlabError(f"{folder / INDEX} is damaged; delete it and run its notebook again") from None


def _entry(
    plot: Callable[..., Figure], table: pd.DataFrame, caption: str, options: dict[str, Any]
) -> dict[str, Any] | None:
    """How to draw it again, or None if the plot is a user's own or JSON cannot hold its options."""
    names = [name for name, known in _PLOTS.items() if known is plot]
    if not names:
        return None
    try:
        options = json.loads(json.dumps(options, default=lambda value: value.tolist()))
    except (TypeError, AttributeError):
        return None
    types = table.infer_objects().dtypes  # which a CSV forgets
    return {
        "plot": names[0],
        "options": options,
        "caption": caption,
        "text": [column for column, kind in types.items() if kind.kind not in "biuf"],
        "real": [column for column, kind in types.items() if kind.kind == "f"],
    }


def save(
    folder: Path,
    name: str,
    plot: Callable[..., Figure],
    table: pd.DataFrame,
    caption: str,
    options: dict[str, Any],
) -> None:
    write_table(table, folder / f"{name}.csv")
    entry = _entry(plot, table, caption, options)
    # From the file, so that the picture is the one that a redraw gives. A user's own plot is drawn only now.
    figure = _drawn(folder, name, entry) if entry else captioned(plot(table, **options), caption)
    entries = sorted((_index(folder) | {name: entry}).items())
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(x, ensure_ascii=False)}" for key, x in entries if x)
    write_files(folder, {f"{name}.png": png(figure), INDEX: f"{{\n{lines}\n}}\n".encode()})


def _drawn(folder: Path, name: str, entry: dict[str, Any]) -> Figure:
    if entry["plot"] not in _PLOTS:
        raise unknown("plot", entry["plot"], _PLOTS)
    path, text = folder / f"{name}.csv", entry["text"]
    table = pd.read_csv(path, dtype=dict.fromkeys(entry["real"], float) | dict.fromkeys(text, str))
    if text:  # as written, even where that is "NA" or nothing
        written = pd.read_csv(path, usecols=text, dtype=str, na_filter=False)
        table[text] = written[text].replace("^'(?='*[-=+@\t\r])", "", regex=True)
    return captioned(_PLOTS[entry["plot"]](table, **entry["options"]), entry["caption"])


def figures_of(folder: Path) -> Iterator[tuple[Path, Figure]]:
    """Each figure of a folder, drawn from its CSV, with the path of its PNG."""
    for name, entry in _index(folder).items():
        try:
            yield folder / f"{Path(name).name}.png", _drawn(folder, Path(name).name, entry)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ArchlabError(
                f"cannot draw {name} from {folder / name}.csv ({type(error).__name__}: {error}); "
                "restore that file or run its notebook again"
            ) from None


def redraw(folder: Path) -> None:
    for path, figure in figures_of(folder):
        write_files(folder, {path.name: png(figure)})
