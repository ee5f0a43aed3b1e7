"""A notebook's page: it saves each result, and shows it beside the committed one."""

from collections.abc import Callable, Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, display
from matplotlib.figure import Figure

from archlab.display import plots
from archlab.display.tables import html, write_table
from archlab.errors import ArchlabError, unknown
from archlab.files import packaged_workbook, read_json, workbook_root, written_figures
from archlab.runs.run import Run, load_run
from archlab.studies.study import Study
from archlab.workbook import findings, saved_figures

PROFILES = ("quick", "reference", "large")
FROM_REFERENCE = "From the committed reference run, not from this one"
SHAPE = (
    "{corpus} by {tokenizer}, d={d_model}, L={n_layers}, H={n_heads}, T={max_seq_len}, "
    "batch {batch_size}, {steps} steps"
)


def scale(trained: Study | Run | pd.DataFrame, shape: str = SHAPE) -> str:
    """`shape`, filled in from the settings of a run, of a study's control, or of a sweep's first run."""
    if isinstance(trained, Study):
        return shape.format_map({**trained.settings[trained.baseline], "corpus": trained.corpus})
    run = load_run(trained.run_id.iloc[0]) if isinstance(trained, pd.DataFrame) else trained
    return shape.format_map({**run.settings, "corpus": run.corpus})


def caption(trained: Study | pd.DataFrame, shape: str = SHAPE, split: str = "valid") -> str:
    """The scale, the seeds and the split that was scored. A study knows its own split."""
    if isinstance(trained, Study):
        split = trained.split
        sample = f"{len(trained.seeds)} fresh seeds" if split == "test" else trained.sample
        if trained.protocol:
            sample += f", {trained.protocol} protocol"
    else:
        count = trained.seed.nunique()
        sample = "1 seed" if count == 1 else f"{count} seeds"
    return f"{scale(trained, shape)}, {sample}, {'test' if split == 'test' else 'validation'}"


def listed(corpus: Any) -> list[str]:
    """The `corpus` parameter of a notebook that takes several, as a list without repeats. None gives []."""
    if corpus is None:
        return []
    names = corpus if isinstance(corpus, list | tuple) else [corpus]
    return list(dict.fromkeys(map(str, names)))  # `-p corpus 2024` arrives as a number


def labelled(label: str, content: str) -> str:
    """The label is framed with what it is about, and so cannot be read as the next output's."""
    frame = "border: 1px solid #ccc; border-radius: 4px; padding: 0.3em 0.8em; overflow-x: auto"
    return f'<div class="mathjax_ignore" style="{frame}"><b>{escape(label)}</b>{content}</div>'


def _show_picture(path: Path, title: str = "", scale: str = "") -> None:
    if title:
        display(HTML(f'<div class="mathjax_ignore"><b>{escape(title)}:</b> {escape(scale)}</div>'))
    display({"image/png": path.read_bytes(), "text/plain": f"<figure {path.stem}>"}, raw=True)


class Page:
    """Saves each figure of a notebook as figures/PROFILE/NOTEBOOK/NAME.png, beside its table.

    Set `shows_reference` to False where the committed results are about something else than the reader's.
    """

    def __init__(self, notebook: str, profile: str = "quick") -> None:
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        self.notebook, self.profile = notebook, profile
        self.shows_reference = profile != "reference"
        workbook = workbook_root()
        root = workbook or Path.cwd()
        # A notebook that was opened on its own, as in Colab, has the committed results of the package.
        alone = not (workbook or (root / "figures" / "reference").exists())
        self._reference = (packaged_workbook() if alone else root) / "figures" / "reference" / notebook
        self.folder = written_figures(root) / profile / notebook
        self.export_folder = root / "figures" / "exports" / profile / notebook
        self._from_this_run = f"From this run, under the {profile} profile"

    def overrides(self, **parameters: Any) -> dict[str, Any]:
        """Those of the notebook's parameters that the reader has set, to lay over a profile's settings."""
        chosen = {name: value for name, value in parameters.items() if value is not None}
        if "corpus" in chosen:
            corpora = listed(chosen["corpus"])
            if len(corpora) != 1:
                raise ArchlabError(f"{self.notebook} studies one corpus, and was given {len(corpora)}")
            chosen["corpus"] = corpora[0]
        if chosen.get("tokenizer", "bpe") != "bpe":
            chosen["vocab_size"] = None  # a profile's is for bpe
        return chosen

    def committed(self, file: str) -> Path | None:
        """This notebook's file of that name from the `reference` profile, if there is one."""
        path = self._reference / file
        return path if path.exists() else None

    def _to_compare(self, file: str) -> Path | None:
        return self.committed(file) if self.shows_reference else None

    def save(
        self, name: str, plot: Callable[..., Figure], table: pd.DataFrame, scale: str, /, **options: Any
    ) -> Path:
        """Draw `plot(table, **options)` with `scale` as its caption, and save both. Nothing is shown."""
        saved_figures.save(self.folder, name, plot, table, f"{scale}; {self.profile} profile", options)
        return self.folder / f"{name}.png"

    def figure(
        self, name: str, plot: Callable[..., Figure], table: pd.DataFrame, scale: str, /, **options: Any
    ) -> None:
        """Save and show a picture that is much the same under every profile."""
        _show_picture(self.save(name, plot, table, scale, **options))

    def result(
        self, name: str, plot: Callable[..., Figure], table: pd.DataFrame, scale: str, /, **options: Any
    ) -> None:
        """Save and show a picture that depends on the profile, and then show the committed one."""
        _show_picture(self.save(name, plot, table, scale, **options), self._from_this_run, scale)
        if picture := self._to_compare(f"{name}.png"):
            index = self.committed(saved_figures.INDEX)
            entry = read_json(index.read_text("utf-8-sig")).get(name, {}) if index else {}
            _show_picture(
                picture, FROM_REFERENCE, entry.get("caption", "").removesuffix("; reference profile")
            )

    def verdicts(self, name: str, study: Study, note: str = "") -> None:
        """The `result` of a study. `note` ends its caption."""
        described = f"{caption(study)}; {note}" if note else caption(study)
        self.result(name, plots.verdicts, study.table, described)

    def table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Save a table, and return it."""
        write_table(table, self.folder / f"{name}.csv")
        return table

    def numbers(self, name: str, table: pd.DataFrame, columns: list[str] | None = None) -> None:
        """Save a table, and show these columns of it and of the committed one."""
        shown = columns or slice(None)
        display(HTML(labelled(self._from_this_run, html(self.table(name, table)[shown]))))
        self.show_reference(name, columns)

    def show_reference(self, name: str, columns: list[str] | None = None) -> None:
        """Show the committed table of this name alone."""
        if path := self._to_compare(f"{name}.csv"):
            display(HTML(labelled(FROM_REFERENCE, html(pd.read_csv(path)[columns or slice(None)]))))

    def both(self, name: str, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """This run's table and the committed one of that name, for the menu of an explorer."""
        tables = {"this run": table}
        if path := self._to_compare(f"{name}.csv"):
            tables["the reference run"] = pd.read_csv(path)
        return tables

    def claims(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Save and show `Claim.assess`'s rows, and then the committed ones."""
        table = self.table("claims", pd.DataFrame(list(rows)))
        title = self._from_this_run
        if self.profile == "quick":
            title += ", which is too small to settle anything"
        display(HTML(labelled(title, html(findings.readable(table)))))
        if path := self._to_compare("claims.csv"):
            display(HTML(labelled(FROM_REFERENCE, html(findings.readable(pd.read_csv(path))))))

    def findings(self) -> None:
        """Show the outcomes of the committed claims, in a sentence each."""
        if path := self.committed("claims.csv"):
            items = "".join(f"<li>{escape(line)}</li>" for line in findings.in_words(pd.read_csv(path)))
            display(HTML(labelled("What the committed reference run found", f"<ul>{items}</ul>")))
