"""A study, written out as a paper needs it."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from archlab.display import outputs, plots, report, tables
from archlab.display.theme import captioned, rendered
from archlab.errors import ArchlabError, brief, warn
from archlab.files import user_path
from archlab.runs.curve import ESTIMATE
from archlab.runs.run import load_run
from archlab.studies.request import CONFIRMING_SEEDS
from archlab.training.ranks import joined
from archlab.variant.settings import Settings

Files = dict[str, bytes]
_KINDS = ("png", "pdf", "svg")
_OURS = re.compile(
    r"(\w+=[\w=.]+/)?((verdicts|seeds|curves|tuning|ladder|trend|ablation|table|runs|report)"
    r"\.(png|pdf|svg|csv|md|tex|html)|repeat\.py|source/\w+\.py)"
)


def _caption(study: Any, caveats: list[str]) -> str:
    return (
        f"Loss in nats per token (mean ± standard deviation) on {study.standing} Differences are from "
        f"{study.baseline}, {study.method}, and the margin of equivalence is "
        f"{study.margin:g}. FLOPs are a forward pass's for one token, and time is a run's steps "
        "at the pace of one timing of all the variants side by side."
    ) + "".join(f" {sentence}" for sentence in (*caveats, study.record) if sentence)


def _validation(runs: pd.DataFrame) -> pd.DataFrame:
    """[variant, seed, step, loss]. A run that made no estimates on its way has only its final score."""
    rows: list[tuple[Any, ...]] = []
    for row in runs.itertuples():
        run = load_run(row.run_id)
        history = run.history.set_index("step")
        losses = history.get(ESTIMATE, history.get("val_loss", pd.Series({run.step: run.val_loss})))
        found = losses.dropna().items() if run.status == "finished" else [(run.step, math.nan)]
        rows += [(row.variant, row.seed, *point) for point in found]
    return pd.DataFrame(rows, columns=["variant", "seed", "step", "loss"])


def _figures(study: Any) -> dict[str, Figure]:
    runs = study.at_best_rates().merge(study.table[["variant", "mean", "mean_low", "mean_high"]])
    standing = " ".join([study.standing, *study.caveats])
    figures = {"verdicts": study.plot(), "seeds": captioned(plots.seed_scores(runs), standing)}
    curves = f"Means over seeds, with their range, on a sample of the validation data. {standing}"
    figures["curves"] = captioned(plots.validation_curves(_validation(runs)), curves)
    if len(study.tuning):
        figures["tuning"] = captioned(plots.tuning(study.tuning), f"Tuning on validation data. {standing}")
    return figures


def _scripts(study: Any, caveats: list[str]) -> dict[str, str]:
    script, then = study.request.script, ""
    if script.missing:
        warn(f"the source of {' and '.join(script.missing)} was not found, so repeat.py needs you to add it")
    then += f".against({study.baseline!r})" * (study.baseline != study.request.baseline)
    then += f".at_length({study.score_length})" * (study.score_length != study.request.score_length)
    then += f".confirm({[seed % CONFIRMING_SEEDS for seed in study.seeds]})" * (study.split == "test")
    return {"repeat.py": script.text(then, caveats)} | {
        f"source/{Path(name).name}": text for name, text in script.modules.items()
    }


def _files(figures: Mapping[str, Figure], found: Any, study: Any, parts: list[str]) -> Files:
    shown = tables.for_print(found.timed_table, study.level)
    names = [name for name in ("rung", "variant") if name in shown]
    further = "options", "bits per byte", "against its twin", "step time", "params", "FLOPs", "time (s)"
    rest = [name for name in further if name in shown]
    caption = _caption(study, found.caveats)
    opening = [
        *map(report.paragraph, [*(study.verdicts if found is study else ()), *found.caveats]),
        report.paragraph(_caption(study, [])),
        tables.html(shown),
        *map(report.picture, figures, figures.values()),
    ]
    frames = {"table": found.timed_table, "runs": found.runs, "tuning": found.tuning}
    texts = {f"{name}.csv": tables.csv_text(frame) for name, frame in frames.items()}
    texts |= _scripts(study, found.caveats)
    texts["table.md"] = tables.markdown(shown, [caption])
    texts["table.tex"] = tables.latex([shown.drop(columns=rest), shown[names + rest]], caption)
    texts["report.html"] = report.page(list(study.table.variant), opening + parts)
    pictures = {f"{name}.{kind}": rendered(x, kind, 200) for name, x in figures.items() for kind in _KINDS}
    return pictures | {name: text.encode() for name, text in texts.items()}


def _methods(study: Any) -> str:
    in_use = {}
    for label, settings in study.settings.items():
        in_use[label] = settings | dict.fromkeys(Settings.read(settings).idle())
    return report.methods(study, [load_run(run_id) for run_id in study.runs.run_id], in_use)


def _study_files(study: Any) -> Files:
    if study.factors is None:
        return _files(_figures(study), study, study, [_methods(study)])
    figures = {"ablation": study.plot()} | _figures(study.study)
    return _files(figures, study, study, [_methods(study)]) | {
        "ablation.csv": tables.csv_text(study.table).encode()
    }


def check_folder(folder: Any) -> Path:
    """An export takes the place of an earlier export, and of nothing else."""
    if not isinstance(folder, str | os.PathLike) or not str(folder):
        raise ArchlabError(f"export takes a folder's path, not {brief(folder)}")
    path = user_path(folder)
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ArchlabError(
            f"export writes a folder, and {nearest} is {'read-only' if nearest.is_dir() else 'a file'}"
        )
    if nearest == path:
        there = (file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*=*/*")))
        if clash := set(filter(_OURS.fullmatch, there)) - outputs.written(path):
            raise ArchlabError(
                f"{path / min(clash)} is not from an export, and may be replaced; choose another folder"
            )
    return path


def _checked(folder: Any, *studies: Any) -> Path:
    """The folder, once it and the runs that the curves are drawn from are known to be sound."""
    path = check_folder(folder)
    for study in studies:
        if lost := study.lost_runs():
            raise ArchlabError(
                f"run {lost[0]} of this study is missing or damaged; "
                f"load_study({study.id or 'ID'!r}, resume=True) (--resume) trains it again"
            )
    return path


def _write(folder: Path, files: Files) -> Path:
    joined().from_first(lambda: outputs.write_export(folder, files))
    return folder / "report.html"


def export_study(study: Any, folder: str | os.PathLike[str]) -> Path:
    return _write(_checked(folder, study), _study_files(study))


def export_ladder(ladder: Any, folder: str | os.PathLike[str]) -> Path:
    path = _checked(folder, *ladder.studies.values())
    files = {"trend.csv": tables.csv_text(ladder.trend).encode()}
    parts = [
        report.heading("From the smallest rung to the largest"),
        tables.html(tables.trend_for_print(ladder.trend)),
    ]
    for rung, study in ladder.studies.items():
        parts += [report.heading(rung, 1), _methods(study)]
        files |= {
            f"{rung.replace(', ', '_')}/{name}": content for name, content in _study_files(study).items()
        }
    return _write(path, files | _files({"ladder": ladder.plot()}, ladder, ladder.first, parts))
