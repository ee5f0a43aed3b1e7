"""The parts of a study's HTML report, which needs no other file and no network."""

import base64
import json
import platform
from collections.abc import Sequence
from importlib.metadata import version

import pandas as pd
from matplotlib.figure import Figure

from archlab import __version__
from archlab.display import tables
from archlab.display.tables import as_html
from archlab.display.theme import rendered
from archlab.runs.run import load_run
from archlab.studies.study import Study
from archlab.variant.settings import Settings

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
img { display: block; max-width: 100%; margin: 1.5rem 0 }
summary { cursor: pointer; margin: .5rem 0 }
"""


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{as_html(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{as_html(text)}</p>"


def picture(name: str, figure: Figure, dpi: int = 150) -> str:
    data = base64.b64encode(rendered(figure, "png", dpi)).decode()
    width = round(100 * figure.get_figwidth())
    return f'<img alt="{as_html(name)}" width="{width}" src="data:image/png;base64,{data}">'


def folded(title: str, table: pd.DataFrame) -> str:
    return f"<details><summary>{as_html(title)}</summary>{tables.html(table)}</details>"


def _settings(study: Study) -> str:
    def words(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    columns = {}
    for label, settings in study.settings.items():
        idle = Settings.read(settings).idle()
        columns[label] = {name: "" if name in idle or x is None else words(x) for name, x in settings.items()}
    table = pd.DataFrame(columns)
    differ = table.nunique(axis=1) > 1
    shared = table[~differ].iloc[:, 0]
    differing = table[differ].reset_index(names="", allow_duplicates=True)
    listed = ", ".join(f"{name}={value}" for name, value in shared.items() if value)
    return tables.html(differing) * bool(differ.any()) + paragraph(f"The same for all: {listed}.")


def methods(study: Study) -> str:
    """Settings, seeds, audits and versions: what it takes to check the study, or to repeat it."""
    runs = [load_run(run_id) for run_id in study.runs.run_id]
    stage = (
        "Confirmed on test data"
        if study.split == "test"
        else "Explored on validation data, and not confirmed"
    )
    tuned = "Each learning rate was tuned on validation data" if len(study.tuning) else ""
    parts = [heading("Seeds"), paragraph(f"{stage}, with seeds {', '.join(map(str, study.seeds))}.")]
    parts.append(paragraph(f"{tuned or 'Learning rates were not tuned in this study'}."))
    parts.append(folded("Every run", study.runs.assign(score=study.runs.score.map("{:.5f}".format))))
    parts += [folded("Every tuning trial", study.tuning)] if tuned else []
    parts += [heading("Settings"), _settings(study), heading("Audits")]
    for label in study.settings:
        if label not in study.audits:
            parts.append(paragraph(f"{label}: not audited"))
            continue
        audit = study.audits[label]
        outcome = "passed" + f", with {len(audit.findings)} warning(s)" * bool(len(audit.findings))
        parts.append(folded(f"{label}: {outcome if audit else 'failed'}", audit.checks.drop(columns="value")))
    facts = [
        run.versions | {"processor": run.hardware["processor"], "corpus hash": run.corpus_hash}
        for run in runs
    ]
    trained = {
        name: ", ".join(values.dropna().astype(str).unique()) for name, values in pd.DataFrame(facts).items()
    }
    judged = {"Python": platform.python_version()} | {
        name: version(name) for name in ("numpy", "scipy", "pandas")
    }
    parts += [
        heading("Versions"),
        tables.html(pd.DataFrame((trained | judged).items(), columns=["", "version"])),
    ]
    return "\n".join(parts)


def page(variants: Sequence[str], parts: Sequence[str]) -> str:
    title = f"A comparison of {', '.join(variants)}"
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{as_html(title)}</title><style>{_STYLE}</style>"
    body = "\n".join([heading(title, 1), *parts, paragraph(f"Written by archlab {__version__}.")])
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n<body>\n{body}\n</body></html>\n'
