"""A study, written out as a paper needs it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from archlab.display import plots, report, tables
from archlab.display.theme import captioned, rendered
from archlab.errors import ArchlabError
from archlab.files import write_atomically
from archlab.studies.ladder import Ladder
from archlab.studies.study import Study
from archlab.training.runs import load_run


def _number(value: Any, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form).replace("-", "−")


def _difference(row: Mapping[str, Any], name: str = "difference", prefix: str = "") -> str:
    mean, low, high = (_number(row[prefix + part], "+.3f") for part in (name, "ci_low", "ci_high"))
    return f"{mean} ({low}, {high})" if low else mean


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else _number(value)


def for_print(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """A study's or a ladder's table, rounded and headed for a reader."""
    rows = []
    for row in table.to_dict("records"):
        cells = {name: row[name] for name in ("rung", "variant", "options") if name in row}
        cells["loss"] = _number(row["mean"]) + f" ± {_number(row['sd'])}" * bool(_number(row["sd"]))
        cells |= {"accuracy": _number(row["accuracy"])} if "accuracy" in row else {}
        cells |= {f"difference ({level * 100:g}% CI)": _difference(row), "p": _p(row["p_holm"])}
        cells["verdict"] = row["verdict"] + f", {row['diverged']} diverged" * bool(row["diverged"])
        if "twin" in row:
            against = f"{row['twin_verdict']}, {_difference(row, prefix='twin_')}"
            cells["against its twin"] = "" if pd.isna(row["twin"]) else against
        cells |= {"params": f"{row['parameters']:,}", "FLOPs": f"{row['flops_per_token']:,}"}
        rows.append(cells | {"time (s)": _number(row["train_seconds"], ".1f")})
    return pd.DataFrame(rows)


def _caption(study: Study) -> str:
    return (
        f"Loss in nats per token (mean ± standard deviation) on {study.scope}. Differences are from "
        f"{study.baseline}, paired by seed; p is Holm-corrected, and the margin of equivalence is "
        f"{study.margin:g}. FLOPs are a forward pass's for one token, and time is a run's training."
    )


def _figures(study: Study) -> dict[str, Figure]:
    runs = study.runs.merge(study.table[["variant", "mean", "mean_low", "mean_high"]])
    first = runs[runs.seed == study.seeds[0]]
    history = pd.concat(
        load_run(run.run_id).history.assign(variant=run.variant) for run in first.itertuples()
    )
    figures = {"verdicts": study.plot(), "seeds": captioned(plots.seed_scores(runs), study.scope)}
    figures["curves"] = captioned(plots.curves(history), f"{study.corpus}, seed {study.seeds[0]}")
    if len(study.tuning):
        figures["tuning"] = captioned(plots.tuning(study.tuning), f"{study.corpus}, a seed of its own")
    return figures


def _write(
    folder: Any, figures: Mapping[str, Figure], found: Study | Ladder, study: Study, page: str
) -> Path:
    folder, shown = Path(folder).expanduser(), for_print(found.table, study.level)
    for name, figure in figures.items():
        for kind in ("png", "pdf", "svg"):
            write_atomically(folder / f"{name}.{kind}", rendered(figure, kind, dpi=200))
    for name in ("table", "runs", "tuning"):
        tables.write_table(getattr(found, name), folder / f"{name}.csv")
    write_atomically(folder / "table.md", tables.markdown(shown).encode())
    write_atomically(folder / "table.tex", tables.latex(shown, _caption(study)).encode())
    write_atomically(folder / "report.html", page.encode())
    return folder / "report.html"


def check_folder(folder: Any) -> None:
    """An export replaces an earlier export, and nothing else."""
    if not isinstance(folder, str | os.PathLike) or not str(folder):
        raise ArchlabError(f"export takes a folder's path, not {folder!r}")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise ArchlabError(f"export writes a folder, and {folder} is a file")
    ours = r"(verdicts|seeds|curves|tuning|ladder|trend|table|runs|report)\.(png|pdf|svg|csv|md|tex|html)"
    clash = sorted(file.name for file in path.glob("*") if re.fullmatch(ours, file.name))
    if clash and not (
        (path / "report.html").is_file() and report.MARK in (path / "report.html").read_bytes()
    ):
        raise ArchlabError(
            f"{path / clash[0]} is not from an export, and would be replaced; choose another folder"
        )


def export_study(study: Study, folder: str | os.PathLike[str]) -> Path:
    check_folder(folder)
    figures = _figures(study)
    parts = [report.paragraph(_caption(study)), tables.html(for_print(study.table, study.level))]
    parts += [*map(report.picture, figures, figures.values()), report.methods(study)]
    return _write(folder, figures, study, study, report.page(list(study.table.variant), parts))


def export_ladder(ladder: Ladder, folder: str | os.PathLike[str]) -> Path:
    check_folder(folder)
    study, figures = ladder.first, {"ladder": ladder.plot()}
    trend = pd.DataFrame(
        {"variant": row["variant"], "change in its difference": _difference(row, "change")}
        | {"p": _p(row["p_holm"]), "gain": row["gain"]}
        for row in ladder.trend.to_dict("records")
    )
    parts = [report.paragraph(_caption(study)), tables.html(for_print(ladder.table, study.level))]
    parts += [
        report.picture("ladder", figures["ladder"]),
        report.heading("From the smallest rung to the largest"),
    ]
    parts.append(tables.html(trend))
    for rung, its in ladder.studies.items():
        parts += [report.heading(rung, 1), report.methods(its)]
        export_study(its, Path(folder, rung.replace(", ", "_")))
    written = _write(folder, figures, ladder, study, report.page(list(study.table.variant), parts))
    tables.write_table(ladder.trend, written.with_name("trend.csv"))
    return written
