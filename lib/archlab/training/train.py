"""From a variant's name and settings to a model, or to a stored run."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from archlab import __version__
from archlab.data.corpus import Corpus
from archlab.data.treebank import Treebank, TreebankLike
from archlab.errors import ArchlabError, warn
from archlab.files import json_hash, runs_dir
from archlab.models.cost import count_parameters, flops_per_token
from archlab.models.language_model import LanguageModel
from archlab.models.own.code import KNOWN, Code
from archlab.progress import progress_bar
from archlab.seeding import seeded
from archlab.training import hardware, store
from archlab.training.loop import Callback, Trainer
from archlab.training.numerics import numerics
from archlab.training.runs import Run
from archlab.training.settings import READ_AHEAD, Settings, resolve
from archlab.training.tasks import Data, load_data, make_model, make_task

CHECKPOINT_SECONDS = 30.0

CorpusLike = TreebankLike | Corpus | Treebank


@dataclass(frozen=True)
class Job:
    """One run, asked for. Its id means something once device and precision are settled."""

    variant: str
    settings: Settings
    corpus: Data
    code: Code | None = None  # of a user's layer, for workers

    @classmethod
    def read(cls, variant: str, corpus: CorpusLike, overrides: Mapping[str, Any]) -> "Job":
        own = corpus.config.model_dump() if isinstance(corpus, Corpus) else {}
        settings = resolve(variant, {**own, **overrides})
        if clash := [name for name in own if getattr(settings, name) != own[name]]:
            raise ArchlabError(
                f"this corpus was loaded with {clash[0]}={own[clash[0]]!r}; to change it, pass a name"
            )
        if settings.task != "language" and (own or settings.tokenizer != "char"):
            raise ArchlabError(
                f"task={settings.task!r} makes its own tokens, so it takes no tokenizer or text"
            )
        if settings.task in ("recall", "sort") and corpus != "embedded":
            raise ArchlabError(f"task={settings.task!r} generates its own tokens, so it takes no corpus")
        if isinstance(corpus, Treebank) and corpus.tokenizer.tags and not settings.tags:
            raise ArchlabError("this treebank was loaded with its tags; to drop them, pass its name or path")
        kind = Treebank if settings.task == "parse" else Corpus
        data: Any = corpus if isinstance(corpus, kind) else load_data(corpus, settings)
        make_task(data, settings)  # refuses a corpus that is too small, before anything is stored
        return cls(variant, settings, data, KNOWN.get(settings.layer.code) if settings.layer else None)

    def settled(self, machines: Sequence[dict[str, Any]]) -> "Job":
        return replace(self, settings=hardware.settle(self.settings, machines))

    def but(self, **changes: Any) -> "Job":
        return replace(self, settings=Settings.read(self.settings.model_dump() | changes))

    @property
    def memory_needed(self) -> int:
        tokens = self.settings.batch_size * self.settings.max_seq_len
        return hardware.memory_needed(self.settings, self.corpus.vocab_size, tokens)

    @property
    def id(self) -> str:
        return json_hash([self.settings.identity(), self.corpus.hash, numerics()])[:16]

    def trainer(self) -> Trainer:
        """At step 0."""
        model = make_model(self.corpus, self.settings)
        return Trainer(model, make_task(self.corpus, self.settings), self.settings)

    def try_scoring(self, length: int | None = None) -> None:
        """Have a user's layer meet the lengths of scoring before it is trained, not after."""
        if self.settings.layer is None or self.settings.task in READ_AHEAD:
            return
        lengths = {window := length or self.settings.max_seq_len}
        if isinstance(self.corpus, Corpus):  # a split's last window is shorter
            lengths |= {(self.corpus.counts(split)["tokens"] - 1) % window for split in ("valid", "test")}
        model = make_model(self.corpus, self.settings).to(
            device := hardware.pick_device(self.settings.device)
        )
        for count in sorted(lengths - {0}):
            try:
                with torch.no_grad(), seeded("trial", device=device):
                    model.eval()(torch.zeros(1, count, dtype=torch.long, device=device))
            except ArchlabError as error:
                raise ArchlabError(f"scoring needs a window of {count} tokens, on which {error}") from error

    def stored(self, root: Path) -> Run | None:
        """This job's run, if it has ended and is sound."""
        try:
            record = store.RunFolder(root / self.id).complete()
        except store.DamagedError:
            return None
        return Run(root / self.id, record) if record else None


def build(variant: str = "baseline", *, vocab_size: int, **settings: Any) -> LanguageModel:
    """An untrained [B, T] -> [B, T, V] module, as `train` starts it. On the CPU unless given a `device`."""
    if isinstance(vocab_size, bool) or not hasattr(vocab_size, "__index__") or vocab_size < 1:
        raise ArchlabError(f"vocab_size={vocab_size!r}: should be a positive whole number")
    read = resolve(variant, settings)
    with hardware.within_memory(hardware.memory_needed(read, vocab_size), torch.device("cpu")):
        model = LanguageModel(read.model, int(vocab_size), read.seed)
        return model.to(hardware.pick_device(settings.get("device", "cpu")))


def train(
    variant: str = "baseline",
    corpus: CorpusLike = "embedded",
    *,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a variant, or resume or return the stored run with the same settings and data.

    Each callback gets (model, row) after every step that is really trained, and may return numbers
    to add to that row of the history. It may not change the weights. One that raises stops training,
    and the run resumes from there.
    """
    job = Job.read(variant, corpus, settings)
    run = execute(job.settled([hardware.survey(job.settings.device)]), runs_dir(), progress, callbacks)
    if run.problem:
        warn(f"run {run.id} {run.problem}")
    return run


def execute(job: Job, root: Path, progress: bool = False, callbacks: Sequence[Callback] = ()) -> Run:
    """Bring a settled job to its end in the store at `root`."""
    if run := job.stored(root):
        return run
    settings, folder = job.settings, store.RunFolder(root / job.id)
    with hardware.within_memory(job.memory_needed, hardware.pick_device(settings.device)), folder.lock():
        try:
            if ended := folder.complete():  # by another process, while this one waited
                return Run(folder.path, ended)
        except store.DamagedError as damage:
            folder.set_aside(damage, "the run is trained again")
        job.try_scoring()
        trainer = job.trainer()
        record = _new_record(job, trainer.model)
        if checkpoint := folder.load_checkpoint(mend=True):
            trainer.restore(*checkpoint)
            # Sums are split by thread, so an exact resume needs the count the run began with.
            before = folder.record() or record
            record["hardware"]["threads"], record["created"] = (
                before["hardware"]["threads"],
                before["created"],
            )
        _note_progress(record, trainer)
        folder.write_record(record, {store.TOKENIZER: job.corpus.tokenizer.to_json()})
        with hardware.threads(record["hardware"]["threads"]):
            _fit(trainer, folder, record, progress, callbacks)
    return Run(folder.path, record)


def _new_record(job: Job, model: torch.nn.Module) -> dict[str, Any]:
    corpus, machine = job.corpus, hardware.survey(job.settings.device)
    return {
        "format": store.FORMAT,
        "id": job.id,
        "variant": job.variant,
        "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "status": "unfinished",
        "settings": job.settings.model_dump(),
        "corpus": {"name": corpus.name, "origin": corpus.origin, "hash": corpus.hash}
        | {"vocab_size": corpus.vocab_size},
        "versions": {"archlab": __version__, **numerics()},
        "hardware": machine if job.settings.fast else machine | {"fp32_matmul": "default"},
        "parameters": count_parameters(model),
        "flops_per_token": flops_per_token(model, job.settings.max_seq_len),
        "scores": {},
        "sha256": {},
    }


def _note_progress(record: dict[str, Any], trainer: Trainer) -> None:
    record["step"] = len(trainer.history)
    record["train_seconds"] = trainer.history[-1]["seconds"] if trainer.history else 0.0


def _fit(
    trainer: Trainer,
    folder: store.RunFolder,
    record: dict[str, Any],
    progress: bool,
    callbacks: Sequence[Callback],
) -> None:
    def checkpoint() -> float:
        folder.save_checkpoint(trainer.state(), trainer.history)
        _note_progress(record, trainer)
        folder.write_record(record)
        return time.monotonic()

    saved = time.monotonic()
    try:
        with progress_bar(trainer.settings.steps, record["variant"], "step", progress, record["step"]) as bar:
            while not trainer.over():
                row = trainer.step(callbacks)
                bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
                bar.update()
                if time.monotonic() - saved > CHECKPOINT_SECONDS:
                    saved = checkpoint()
        fault = trainer.divergence()
        if not fault:
            scores = trainer.final_score()
            fault = None if math.isfinite(scores["loss"]) else "the validation loss is not finite"
    except BaseException:
        if trainer.history and trainer.between_steps:
            checkpoint()
        raise
    _note_progress(record, trainer)
    if fault:
        problem = f"diverged at step {record['step']}: {fault}; try an lr below {trainer.settings.lr:g}"
        record |= {"status": "diverged", "problem": problem}
    else:
        record |= {"status": "finished", "scores": {"valid": scores}}
    folder.save_weights(trainer.model, trainer.rule.matrices, record)
    folder.write_record(record, {store.HISTORY: store.history_bytes(trainer.history)})
    folder.drop_checkpoints()
