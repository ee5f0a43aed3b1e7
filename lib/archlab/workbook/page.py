"""A notebook's link to its profile and its folder of figures."""

from collections.abc import Callable, Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, display
from matplotlib.figure import Figure

from archlab.display.tables import html, write_table
from archlab.errors import ArchlabError, unknown
from archlab.files import packaged_workbook, workbook_root, written_figures
from archlab.workbook import saved_figures
from archlab.workbook.findings import readable

PROFILES = ("quick", "reference", "large")
FROM_REFERENCE = "From the committed reference run, not from this one"


def labelled(label: str, content: str, folded: bool = False) -> str:
    """The label is framed with what it is about, and so cannot be read as the next output's."""
    frame = "border: 1px solid #ccc; border-radius: 4px; padding: 0.3em 0.8em; overflow-x: auto"
    title = f'<summary style="cursor: pointer"><b>{escape(label)}</b></summary>'
    return (
        f'<details class="mathjax_ignore" style="{frame}"{" open" * (not folded)}>{title}{content}</details>'
    )


class Page:
    """Saves each figure of a notebook as figures/PROFILE/NOTEBOOK/NAME.png, beside its table."""

    def __init__(self, notebook: str, profile: str = "quick") -> None:
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        self.notebook, self.profile = notebook, profile
        workbook = workbook_root()
        root = workbook or Path.cwd()
        # A notebook that was opened on its own, as in Colab, has the committed results of the package.
        alone = not (workbook or (root / "figures" / "reference").exists())
        self._figures = (packaged_workbook() if alone else root) / "figures"
        self.folder = written_figures(root) / profile / notebook
        self.export_folder = root / "figures" / "exports" / profile / notebook

    def plan(self, plans: dict[str, dict[str, Any]], **given: Any) -> dict[str, Any]:
        """This profile's plan under the notebook's parameters that are not None. `corpus` becomes a list."""
        plan = plans[self.profile] | {name: value for name, value in given.items() if value is not None}
        corpora = plan["corpus"] if isinstance(plan["corpus"], list | tuple) else [plan["corpus"]]
        return plan | {"corpus": list(dict.fromkeys(map(str, corpora)))}

    def one_corpus(self, plan: Mapping[str, Any]) -> str:
        """For a notebook that studies a single corpus."""
        if len(plan["corpus"]) > 1:
            raise ArchlabError(f"{self.notebook} studies one corpus, and was given {len(plan['corpus'])}")
        return str(plan["corpus"][0])

    def save(
        self, name: str, plot: Callable[..., Figure], table: pd.DataFrame, of: str, **options: Any
    ) -> Path:
        """Draw `plot(table, **options)` and save both. `of`, the caption, names the corpus and the seeds."""
        saved_figures.save(self.folder, name, plot, table, f"{of}; {self.profile} profile", options)
        return self.folder / f"{name}.png"

    def figure(self, name: str, *what: Any, **options: Any) -> None:
        """`save`, and show the picture."""
        picture = self.save(name, *what, **options).read_bytes()
        display({"image/png": picture, "text/plain": f"<figure {name}>"}, raw=True)

    def table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        write_table(table, self.folder / f"{name}.csv")
        return table

    def claims(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Save and show `Claim.assess`'s rows. Only `reference` and `large` settle anything."""
        table = self.table("claims", pd.DataFrame(list(rows)))
        if (path := self.committed("claims.csv")) and self.profile != "reference":
            display(HTML(labelled(FROM_REFERENCE, html(readable(pd.read_csv(path))))))
        caveat = ", which is too small to settle anything" * (self.profile == "quick")
        own = f"From this run, under the {self.profile} profile{caveat}"
        display(HTML(labelled(own, html(readable(table)), folded=bool(caveat and path))))

    def committed(self, file: str) -> Path | None:
        """This notebook's file of that name from the `reference` profile, if there is one."""
        path = self._figures / "reference" / self.notebook / file
        return path if path.exists() else None

    def reference(self, name: str, otherwise: pd.DataFrame) -> pd.DataFrame:
        """The committed `reference` table of this name in place of a `quick` one, and a line to say so."""
        if self.profile != "quick" or not (path := self.committed(f"{name}.csv")):
            return otherwise
        display(HTML(labelled(FROM_REFERENCE, "")))
        return pd.read_csv(path)

    def show_reference(self, name: str, columns: list[str] | None = None) -> None:
        """Show the committed `reference` table of this name beside a run under another profile."""
        if self.profile != "reference" and (path := self.committed(f"{name}.csv")):
            display(HTML(labelled(FROM_REFERENCE, html(pd.read_csv(path)[columns or slice(None)]))))
