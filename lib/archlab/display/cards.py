"""How a study, a run, an audit and a corpus show themselves in a notebook."""

from collections.abc import Iterable
from contextlib import suppress
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from archlab.data.corpus import Corpus, read_by
from archlab.data.sources import SPLITS
from archlab.diagnostics.audit import Report
from archlab.display import anatomy, plots, report, study_plots, tables
from archlab.display.export import for_print
from archlab.display.theme import captioned
from archlab.errors import ArchlabError
from archlab.files import visible
from archlab.runs.curve import ESTIMATE
from archlab.runs.run import Run
from archlab.studies import wording
from archlab.studies.ablation import Ablation
from archlab.studies.ladder import Ladder
from archlab.studies.study import Study
from archlab.studies.tried import Tried
from archlab.variant.settings import describe

_SAMPLE = 60  # tokens of a corpus that are shown


def box(*parts: str) -> str:
    style = "border-left: 3px solid #0072B2; padding: 0.1em 1em; max-width: 62em; line-height: 1.5"
    return f'<div class="archlab-card tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def _lead(sentences: Iterable[str]) -> str:
    return "".join(f"<p><b>{tables.as_html(sentence)}</b></p>" for sentence in sentences)


def _notes(*sentences: str) -> str:
    return "".join(map(report.paragraph, filter(None, sentences)))


def _small(*sentences: str) -> str:
    text = tables.as_html(" ".join(filter(None, sentences)))
    return f'<p style="opacity: 0.75; font-size: 0.9em">{text}</p>'


def _picture(name: str, figure: Figure) -> str:
    return report.picture(name, figure, dpi=100)


def study(found: Study) -> str:
    toy = wording.too_small(found)
    return box(
        _lead(found.verdicts),
        _picture(
            "Each difference in loss, with its interval",
            plots.verdicts(found.table, found.margin, found.level),
        ),
        _notes(toy, found.way_on, *found.caveats),
        _small(
            found.standing.removesuffix(toy).strip(),
            found.record,
            f"Saved as study {found.id}." * bool(found.id),
        ),
        report.folded("The table", for_print(found.timed_table, found.level)),
    )


def _several(found: Ladder | Ablation, figure: Figure) -> str:
    text = escape(visible(repr(found), keep="\n"))
    return box(
        _picture("Each difference in loss", figure), f'<pre style="white-space: pre-wrap">{text}</pre>'
    )


def ladder(found: Ladder) -> str:
    return _several(found, plots.ladder(found.table, found.first.margin, found.first.level))


def ablation(found: Ablation) -> str:
    figure = study_plots.ablation(found.table, found.study.margin, found.study.level)
    return _several(found, captioned(figure, found.study.standing))


def tried(found: Tried) -> str:
    return box(_lead([found.summary]), tables.html(found.table))


def run(found: Run) -> str:
    outcome = {
        "finished": f"reached a validation loss of {found.val_loss:.3f} nats per token",
        "unfinished": f"was stopped at step {found.step:,}, and the same call goes on from there",
    }.get(found.status, str(found.problem))
    parts = [_lead([f"{found.variant} on {found.corpus} {outcome}."])]
    with suppress(ArchlabError):  # a damaged history is reported when it is asked for
        if len(history := found.history):
            estimates = {"val_loss": history[ESTIMATE]} if ESTIMATE in history else {}
            parts.append(
                _picture("Loss by step", plots.curves(history.assign(variant=found.variant, **estimates)))
            )
    cost = f"{found.parameters:,} parameters, {found.step:,} steps, {found.train_seconds:.1f} s."
    changes = describe(found.variant, found.settings)
    return box(
        *parts,
        _small(cost, f"Settings: {changes}." * bool(changes), f"Run {found.id}. One run is no verdict."),
    )


def audit(found: Report) -> str:
    problems = [f"{row.check} ({row.status}): {row.detail}." for row in found.findings.itertuples()]
    passed = "The audit passed: no prediction depends on later tokens, or on other rows of the batch."
    parts = [
        _lead([passed if found else "The audit failed, so this model's loss would mean nothing."]),
        _notes(*problems),
    ]
    if found.leak is not None:
        moves = anatomy.grids({"": found.leak.pivot(index="position", columns="changed", values="change")})
        picture = anatomy.heatmaps(moves, "token changed", "prediction at", "largest change in a logit")
        parts += [
            _picture("The leak", picture),
            _small("Colour above the diagonal is a prediction that saw a later token."),
        ]
    return box(*parts, report.folded("Every check", found.checks.drop(columns="value")))


def corpus(found: Corpus) -> str:
    by = f", read by {name}," if (name := read_by(found.name, found.config.tokenizer)) else ""
    size = f"{found.counts('train')['tokens']:,} training tokens of {found.vocab_size:,} kinds"
    counts = pd.DataFrame(
        {"split": split} | {k: f"{x:,}" for k, x in found.counts(split).items()} for split in SPLITS
    )
    sample = f'<pre style="white-space: pre-wrap">{escape(found.decode(found.train[:_SAMPLE]))}</pre>'
    lead = f"{found.name}{by} has {size}. {found.caveat}".strip()
    return box(_lead([lead]), tables.html(counts), _small("It begins:"), sample)
