"""A study, a ladder or a race, written out as a paper and a colleague need it.

Their modules import this one, so they are typed as Any here.
"""

import copy
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from archlab.display import outputs, plots, report, tables
from archlab.display.theme import rendered
from archlab.errors import ArchlabError, brief, warn
from archlab.files import user_path, visible
from archlab.runs.dependencies import Dependencies
from archlab.runs.run import Run, load_run
from archlab.studies import saved, source_files
from archlab.studies.script import Script
from archlab.studies.settings_table import settings_table
from archlab.training.loop import ESTIMATE
from archlab.training.ranks import joined

Files = dict[str, bytes]
_FORMATS, _DPI = ("png", "pdf", "svg"), 200
# In LaTeX these columns make a second table, since one would be wider than the page.
_SECOND_TABLE = [
    "options",
    "bits per byte",
    "against the best",
    "against its twin",
    "at scale (80%)",
    "step time",
    "params",
    "FLOPs",
    "time (s)",
]
# What an export may write, in its folder or in a rung's.
_OURS = re.compile(
    r"(\w+=[\w=.]+/)?((verdicts|seeds|curves|tuning|ladder|trend|table|runs|report|race)"
    r"\.(png|pdf|svg|csv|md|tex|html)|(repeat|champion|idea_\d+)\.py|study\.json|captions\.txt)"
)
_REPEAT = '''"""Repeat this study: python repeat.py

It trains the runs that are listed below, with the settings in study.json, and searches for no rate. It
refuses any other corpus. It fails if a verdict changes, or if a loss moves by more than another machine
could explain. If the corpus is a file that this machine has elsewhere, put it beside this script. To ask
the question afresh, with the rates tuned again, hand the arguments after __file__ to archlab.compare.
"""'''
_IN_A_RACE = ["kept", "unsettled", "dropped", "invalid"]


class Captioned(NamedTuple):
    figure: Figure
    about: str  # what it shows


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


def export(found: Any, folder: str | os.PathLike[str]) -> Path:
    """Write a study's files. A ladder has the same, and also a folder of them for each rung."""
    path, rungs = check_folder(folder), getattr(found, "studies", None)
    files = _ladder_files(_whole_ladder(found)) if rungs else _study_files(_whole(found))
    joined().from_first(lambda: outputs.write_export(path, files))
    return path / "report.html"


def export_race(race: Any, folder: str | os.PathLike[str], sources: Mapping[str, str]) -> Path:
    """`sources` are the champion's files, by their paths."""
    path = check_folder(folder)
    about = "The champion's validation loss over the race, with each idea as a point."
    pictures, shown = _pictures({"race": Captioned(race.plot(), about)}, " ".join(race.summary))
    table = race.table.drop(columns="key").sort_values("difference", kind="stable")
    table = table.sort_values("status", key=lambda x: x.map(_IN_A_RACE.index), kind="stable")
    body = [*map(report.paragraph, race.summary), *shown, tables.html(table)]
    texts = {"table.csv": tables.csv_text(table), "report.html": report.page(f"The race {race.name}", body)}
    texts |= sources
    outputs.write_export(path, pictures | _encoded(texts))
    return path / "report.html"


def _encoded(texts: Mapping[str, str]) -> Files:
    return {name: text.encode() for name, text in texts.items()}


# What another machine lacks


def _whole(study: Any) -> Any:
    """With all that its files take from the run store and from the user's modules."""
    study.timed_table  # noqa: B018  (which times it, while `measured` is still the study's own)
    measured = dict(study.measured)
    if measured.get("curves", {}).keys() != {*study.runs.run_id}:  # as it does once it has been exported
        study.need_weights(study.runs.run_id)
        runs = [*map(load_run, study.runs.run_id)]
        machines = pd.DataFrame(
            x.versions | {"processor": x.hardware["processor"], "corpus hash": x.corpus_hash} for x in runs
        )
        measured["curves"] = {run.id: _estimates(run) for run in runs}
        measured["trained with"] = {
            k: ", ".join(x.dropna().astype(str).unique()) for k, x in machines.items()
        }
    return replace(study, request=replace(study.request, script=_script(study)), measured=measured)


def _whole_ladder(ladder: Any) -> Any:
    studies = {rung: _whole(study) for rung, study in ladder.studies.items()}
    for number, (rung, study) in enumerate(studies.items()):
        study.measured["rung"] = [number, rung]
    return replace(ladder, studies=studies)


def _estimates(run: Run) -> list[list[float]]:
    """[step, loss] on a sample of the validation data, up to the step whose weights were scored."""
    history = run.history.set_index("step")
    losses = history.get(ESTIMATE, history.get("val_loss", pd.Series())).dropna()
    if run.settings.get("patience") and len(losses):
        losses = losses.loc[: losses.idxmin()]
    return [[step, loss] for step, loss in losses.items()] if run.status == "finished" else []


def _used(study: Any, kind: str) -> dict[str, str]:
    """The digest of each `module` or `file` that its parts were seen to use as they ran, by name."""
    digests = (pair for job in study.result.jobs.values() for pair in job.dependencies.digests.items())
    return {key.partition(" ")[2]: digest for key, digest in digests if key.startswith(f"{kind} ")}


def _script(study: Any) -> Script:
    """Its own, with the modules that its parts import by name, which only running them showed."""
    script: Script = copy.deepcopy(study.request.script)
    for name, digest in _used(study, "module").items():
        path = name.replace(".", "/")
        if script.modules.keys() & {f"{path}.py", f"{path}/__init__.py"}:
            continue
        homes = [] if study.folder else source_files.find(name)
        if not homes or Dependencies({f"module {name}": digest}).changed() or not script.carry(homes):
            script.lacks(name)
    if script.missing:
        warn(f"the source of {' and '.join(script.missing)} was not found, so repeat.py needs you to add it")
    if files := _used(study, "file"):
        warn(f"your parts read {' and '.join(files)}, which repeat.py needs and the export does not hold")
    return script


# Figures


def _curves(study: Any) -> pd.DataFrame:
    """[variant, seed, step, estimate, loss] of a study that is `_whole`. The means end at its table's.

    A run estimates its loss on a small sample, which is easier or harder than the whole split by about the
    same amount at every step. So `loss` is the `estimate`, moved by what it missed by at the end. Windows of
    another length are another task, so there the last point alone is the table's.
    """
    runs, table = study.at_best_rates().dropna(subset="score"), tables.ranked(study.table)
    rows: list[tuple[Any, ...]] = []
    for label, mean, steps in zip(table.variant, table["mean"], table.steps, strict=True):
        its = runs[runs.variant == label].sort_values("seed")
        estimates = [dict(study.measured["curves"][run_id]) for run_id in its.run_id]
        last = max((step for one in estimates for step in one), default=steps)
        every = sorted({last, *(step for one in estimates for step in one)})
        # The table's loss may be fitted over runs at several rates, and so differ from the mean of these.
        for seed, end, one in zip(its.seed, its.score + mean - its.score.mean(), estimates, strict=True):
            stop = max(one, default=last)  # a run that stopped early keeps its loss from then on
            shift = end - one[stop] if one and not study.score_length else 0.0
            for step in every:
                rows.append(
                    (label, seed, int(step), one.get(step), end if step >= stop else one[step] + shift)
                )
        if its.empty:  # it stays in the legend
            rows.append((label, study.seeds[0], steps, None, None))
    found = pd.DataFrame(rows, columns=["variant", "seed", "step", "estimate", "loss"])
    return found.astype({"estimate": float, "loss": float})


def _figures(study: Any, losses: pd.DataFrame) -> dict[str, Captioned]:
    table, percent = tables.ranked(study.table), f"{study.level * 100:g}%"
    how = (
        f"Only the last point, which is the table's, is scored in windows of {study.score_length} tokens."
        if study.score_length
        else "Each was then moved by a constant, so that the mean ends at the loss in the table."
    )
    figures = {
        "verdicts": Captioned(
            plots.verdicts(table, study.margin, study.level),
            f"Each variant's loss minus that of {study.baseline}, with its {percent} interval. A difference "
            f"inside the shaded margin of {study.margin:g} nats does not matter.",
        ),
        "seeds": Captioned(
            plots.seed_scores(table[["variant", "mean", "mean_high"]].merge(study.at_best_rates())),
            "The loss of each run at or near its variant's best rate. Lines join the runs of one seed, and "
            f"diamonds show the table's loss with its {percent} interval.",
        ),
        "curves": Captioned(
            plots.validation_curves(losses),
            "The loss during training, as the mean over runs; any band is their range. Each run's curve was "
            f"measured on a sample of the validation data. {how}",
        ),
    }
    if study.split == "test":
        figures["curves"].figure.axes[0].set_ylabel(f"{plots.LOSS},\nending at the test loss")
    if len(study.tuning):
        figures["tuning"] = Captioned(
            plots.tuning(table[["variant"]].merge(study.tuning)),
            "The validation loss at each learning rate that was tried, with the chosen rate ringed.",
        )
    return figures


def _pictures(figures: Mapping[str, Captioned], standing: str) -> tuple[Files, list[str]]:
    """Their files with `captions.txt`, and their HTML. `standing` is what every caption goes on to say."""
    files = {
        f"{name}.{kind}": rendered(x.figure, kind, _DPI) for name, x in figures.items() for kind in _FORMATS
    }
    captions = (f"{name}\n{visible(x.about)} {visible(standing)}\n" for name, x in figures.items())
    shown = [
        report.picture(name, files[f"{name}.png"], x.figure.get_figwidth()) + report.paragraph(x.about)
        for name, x in figures.items()
    ]
    return files | _encoded({"captions.txt": "\n".join(captions)}), shown


# Folders


def _study_files(study: Any) -> Files:
    losses, measured = _curves(study), dict(study.measured)
    if study.factors is not None:
        measured["factors"] = study.factors.to_dict()
    standing = " ".join(filter(None, [study.standing, study.own_parts, *study.caveats, study.record]))
    pictures = _pictures(_figures(study, losses), f"The study is on {standing}")
    texts = {
        "curves.csv": tables.csv_text(losses),
        saved.EXPORTED: saved.text(study.id, study.request, study.result, study.study.table, measured),
        **_repeat({"": study}, study.caveats),
    }
    return _encoded(texts) | _files(study, study, study.standing, study.verdicts, pictures, [_methods(study)])


def _ladder_files(ladder: Any) -> Files:
    trend, first = ladder.trend.sort_values("change", kind="stable"), ladder.first
    sections = [
        report.heading("From the smallest rung to the largest"),
        tables.html(tables.trend_for_print(trend)),
    ]
    files = _encoded({"trend.csv": tables.csv_text(trend), **_repeat(ladder.studies, ladder.caveats)})
    for rung, study in ladder.studies.items():
        sections += [report.heading(rung, 1), _methods(study)]
        for name, content in _study_files(study).items():
            files[f"{rung.replace(', ', '_')}/{name}"] = content
    figure = Captioned(
        plots.ladder(tables.ranked(ladder.table), first.margin, first.level),
        f"Each variant's loss minus that of the control, {first.baseline}, at each size, with its "
        f"{first.level * 100:g}% interval. A difference inside the shaded margin does not matter.",
    )
    standing = f"{first.scope}." + "".join(
        f" At {rung}: {study.standing.removeprefix(f'{study.scope}; ')}"
        for rung, study in ladder.studies.items()
    )
    whole = " ".join(filter(None, [standing, first.own_parts, *ladder.caveats, first.record]))
    pictures = _pictures({"ladder": figure}, f"The study is on {whole}")
    return files | _files(ladder, first, standing, [], pictures, sections)


def _files(
    found: Any,
    study: Any,
    standing: str,
    verdicts: list[str],
    pictures: tuple[Files, list[str]],
    sections: list[str],
) -> Files:
    """`found` is `study`, or the ladder whose first rung that is. `sections` are the end of the report."""
    table, (images, shown) = tables.ranked(found.timed_table), pictures
    printed = tables.for_print(table, study.level)
    opening = [report.paragraph(x) for x in (*verdicts, *found.caveats, _caption(study, standing, []))]
    caption = _caption(study, standing, found.caveats)
    two_tables = [
        printed.drop(columns=_SECOND_TABLE, errors="ignore"),
        printed.filter(["rung", "variant", *_SECOND_TABLE]),
    ]
    others = [label for label in table.variant.unique() if label != study.baseline]
    title = f"{', '.join(others) if len(others) <= 3 else f'{len(others)} variants'} against {study.baseline}"
    texts = {
        "table.csv": tables.csv_text(table),
        "runs.csv": tables.csv_text(found.runs),
        "tuning.csv": tables.csv_text(found.tuning),
        "table.md": tables.markdown(printed, [caption]),
        "table.tex": tables.latex(two_tables, caption),
        "report.html": report.page(title, [*opening, tables.html(printed), *shown, *sections]),
    }
    return images | _encoded(texts)


def _methods(study: Any) -> str:
    settings = {label: study.result.jobs[label].settings for label in tables.ranked(study.table).variant}
    return report.methods(study, settings_table(settings), study.measured["trained with"])


def _caption(study: Any, standing: str, caveats: list[str]) -> str:
    columns = (
        f"Loss in nats per token (mean ± standard deviation) on {standing} Differences are from "
        f"{study.baseline}, {study.method}, and the margin of equivalence is "
        f"{study.margin:g}. FLOPs are a forward pass's for one token, and time is a run's steps "
        "at the pace of one timing of all the variants side by side."
    )
    return " ".join(filter(None, [columns, study.own_parts, *caveats, study.record]))


def _repeat(studies: Mapping[str, Any], caveats: Sequence[str]) -> dict[str, str]:
    """`repeat.py` for these rungs, and the user's files that it imports."""
    first = next(iter(studies.values()))
    script, notes = first.request.script, [*caveats]
    notes += [f"The parts read {path}, which is not in this folder." for path in _used(first, "file")]
    for rung, study in studies.items():
        notes += [""] * bool(notes) + [f"At {rung}:"] * bool(rung) + [*_pins(study)]
    return {"repeat.py": script.text("archlab.repeat(\n    __file__,", _REPEAT, notes), **script.sources}


def _pins(study: Any) -> Iterator[str]:
    corpus = study.request.control.corpus
    yield f"Scored on the {study.split} split of {corpus.name}, whose hash is {corpus.hash[:12]}."
    for row in tables.ranked(study.table).to_dict("records"):
        yield f"{row['variant']}: {row['steps']} steps, loss {row['mean']:.4f}, {row['verdict']}"
        for lr, seeds in study.runs[study.runs.variant == row["variant"]].groupby("lr").seed:
            listed = f"lr={lr:.6g} with seeds {', '.join(map(str, seeds))}"
            yield from textwrap.wrap(listed, 100, initial_indent="    ", subsequent_indent="        ")
