"""`archlab parse`."""

import warnings
from typing import Any

import click

import archlab
from archlab.cli.flags import WithSettings, given, json_flag, run_fields, show
from archlab.errors import ArchlabError, ArchlabWarning

_NOT_FOR_PARSERS = ("task", "encoder", "tokenizer", "vocab_size", "causal", "recall_pairs", "sort_items")
_encoding = click.option("--encoding", help="Of the file; detected if unset.")
_punctuation = click.option("--punctuation/--no-punctuation", default=True, help="Score punctuation too.")


@click.group()
def parse() -> None:
    """Dependency parsing of CoNLL-U files: train, score, annotate."""


@parse.command(cls=WithSettings, fields=lambda: run_fields(*_NOT_FOR_PARSERS))
@click.argument("treebank")
@click.option("--dev", help="A validation file, if TREEBANK is the training file.")
@click.option("--test", help="A test file, likewise.")
@click.option("--encoder", help="bilstm (if unset), transformer, or an idea's.")
@click.option("--epochs", type=float, help="10 if unset, and at least 100 steps; --steps replaces it.")
@_punctuation
@json_flag
def train(
    treebank: str, dev: str | None, test: str | None, punctuation: bool, as_json: bool, **settings: Any
) -> None:
    """Train on TREEBANK and score it: ud-english-ewt, ud-french-sequoia, generated, a file or a folder."""
    from archlab.runs.parsers import in_words

    warnings.filterwarnings("ignore", r"run \w+ diverged", ArchlabWarning)  # the error below says it
    source = {"train": treebank, "dev": dev, "test": test} if dev or test else treebank
    run = archlab.train_parser(source, **given(settings))
    if run.problem:
        raise ArchlabError(f"run {run.id} {run.problem}")
    scores = {split: run.evaluate(split) for split in ("valid", "test") if run.has_score(split)}
    lines = [f"run {run.id} on {run.corpus}: {run.parameters:,} parameters, {run.step} steps"]
    lines += [f"{split}: {in_words(found, punctuation)}" for split, found in scores.items()]
    show(as_json, run.summary() | {"settings": run.settings, "scores": scores}, "\n".join(lines))


@parse.command()
@click.argument("run_id", metavar="RUN")
@click.argument("file")
@_encoding
@_punctuation
@json_flag
def score(run_id: str, file: str, encoding: str | None, punctuation: bool, as_json: bool) -> None:
    """Score a stored parser against the trees in FILE."""
    from archlab.runs.parsers import in_words

    scores = archlab.score_parser(run_id, file, encoding)
    show(as_json, scores, in_words(scores, punctuation))


@parse.command()
@click.argument("run_id", metavar="RUN")
@click.argument("file")
@click.option("-o", "--out", help="Write here instead of to standard output.")
@_encoding
def annotate(run_id: str, file: str, out: str | None, encoding: str | None) -> None:
    """Fill in HEAD and DEPREL of FILE, and keep its other columns and its comments."""
    text = archlab.annotate(run_id, file, out, encoding)
    if out is None:
        click.echo(text.encode(), nl=False)  # bytes, since CoNLL-U is UTF-8 whatever the terminal is
