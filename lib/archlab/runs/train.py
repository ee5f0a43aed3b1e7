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
from archlab.errors import ArchlabError, warn
from archlab.files import json_hash, runs_dir
from archlab.models.cost import count_parameters, flops_per_token
from archlab.models.language_model import make_language_model
from archlab.models.parts.code import Code, code_of
from archlab.models.parts.survey import throwaway
from archlab.progress import progress_bar
from archlab.runs import store
from archlab.runs.numerics import numerics
from archlab.runs.protocols import PROTOCOLS
from archlab.runs.rehearsal import Rehearsal, keeps_state, rehearse
from archlab.runs.run import Run
from archlab.runs.settings import Settings, resolve
from archlab.tasks.parsing.treebank import Treebank, TreebankLike
from archlab.tasks.selection import Data, load_data, make_model, make_task
from archlab.training import hardware
from archlab.training.loop import Callback, Trainer

CHECKPOINT_SECONDS = 30.0
_ONE_READING = 1.1  # passes over the text, up to which none of it counts as repeated

CorpusLike = TreebankLike | Corpus | Treebank


@dataclass(frozen=True)
class Job:
    """One run, asked for. Its id means something once device and precision are settled."""

    variant: str
    settings: Settings
    corpus: Data
    code: Code | None = None  # of a user's parts, for workers
    stateful: bool = False  # as `keeps_state` finds

    @classmethod
    def read(cls, variant: str, corpus: CorpusLike | None, overrides: Mapping[str, Any]) -> "Job":
        own = corpus.config.model_dump() if isinstance(corpus, Corpus) else {}
        settings = resolve(variant, {**own, **overrides})
        protocol = PROTOCOLS.get(str(overrides.get("protocol"))) if settings.task == "language" else None
        if corpus is None:
            corpus = protocol.corpus if protocol else "embedded"
        if clash := [name for name in own if getattr(settings, name) != own[name]]:
            raise ArchlabError(
                f"this corpus was loaded with {clash[0]}={own[clash[0]]!r}; to change it, pass a name"
            )
        if settings.task != "language" and (own or settings.tokenizer != "char"):
            raise ArchlabError(
                f"task={settings.task!r} makes its own tokens, so it takes no tokenizer or text"
            )
        if settings.task in ("recall", "copy", "sort", "own") and corpus != "embedded":
            raise ArchlabError(f"task={settings.task!r} generates its own tokens, so it takes no corpus")
        if isinstance(corpus, Treebank) and corpus.tokenizer.tags and not settings.tags:
            raise ArchlabError("this treebank was loaded with its tags; to drop them, pass its name or path")
        kind = Treebank if settings.task == "parse" else Corpus
        data: Any = corpus if isinstance(corpus, kind) else load_data(corpus, settings)
        with throwaway():
            make_task(data, settings)  # refuses a corpus that is too small, before anything is stored
        with hardware.within_memory(
            hardware.memory_needed(settings, 0) * bool(settings.layer), torch.device("cpu")
        ):
            return cls(variant, settings, data, code_of(settings.user_parts()), keeps_state(settings))

    @property
    def tokens(self) -> int:
        """How many it trains on."""
        settings = self.settings
        return settings.steps * settings.grad_accum * settings.batch_size * settings.max_seq_len

    @property
    def repeated_text(self) -> str:
        """Why the corpus is too small for a protocol's run, if it is."""
        held = self.corpus.counts("train")["tokens"] if isinstance(self.corpus, Corpus) else math.inf
        if self.tokens <= _ONE_READING * held:
            return ""
        return (
            f"{self.corpus.name} is too small for this protocol: a run reads its {held:,} training tokens "
            f"{self.tokens / held:.1f} times, which favours whatever resists memorising"
        )

    def settled(self, machines: Sequence[dict[str, Any]]) -> "Job":
        return replace(self, settings=hardware.settle(self.settings, machines))

    def but(self, **changes: Any) -> "Job":
        return replace(self, settings=Settings.read(self.settings.model_dump() | changes))

    @property
    def memory_needed(self) -> int:
        tokens = self.settings.batch_size * self.settings.max_seq_len
        return hardware.memory_needed(self.settings, self.corpus.vocab_size, tokens)

    @property
    def versions(self) -> dict[str, Any]:
        return numerics(self.settings) | ({"stateful": True} if self.stateful else {})

    @property
    def id(self) -> str:
        return json_hash([self.settings.identity(), self.corpus.hash, self.versions])[:16]

    def trainer(self) -> Trainer:
        """At step 0."""
        model = make_model(self.corpus, self.settings)
        return Trainer(model, make_task(self.corpus, self.settings), self.settings)

    def stored(self, root: Path) -> Run | None:
        """This job's run, if it has ended and is sound."""
        try:
            record = store.RunFolder(root / self.id).complete()
        except store.DamagedError:
            return None
        return Run(root / self.id, record) if record else None


def build(variant: str = "baseline", *, vocab_size: int, **settings: Any) -> Any:
    """An untrained [B, T] -> [B, T, V] module, as `train` starts it. On the CPU unless given a `device`."""
    if isinstance(vocab_size, bool) or not hasattr(vocab_size, "__index__") or vocab_size < 1:
        raise ArchlabError(f"vocab_size={vocab_size!r}: should be a positive whole number")
    read = resolve(variant, settings)
    with hardware.within_memory(hardware.memory_needed(read, vocab_size), torch.device("cpu")):
        model = make_language_model(read.model, int(vocab_size), read.seed)
        return model.to(hardware.pick_device(settings.get("device", "cpu")))


def train(
    variant: str = "baseline",
    corpus: CorpusLike | None = None,
    *,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a variant, or resume or return the stored run with the same settings and data.

    `protocol="standard"` gives the settings of that protocol, and its corpus if you name none.
    With neither, the corpus is the embedded one.
    Each callback gets (model, row) after every step that is really trained, and may return numbers
    to add to that row of the history. It may not change the weights. One that raises stops training,
    and the run resumes from there.
    """
    job = Job.read(variant, corpus, settings)
    if settings.get("protocol") and job.repeated_text:
        warn(job.repeated_text)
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
        tried = rehearse(job, root) if job.code else None
        for message in tried.warnings if tried else ():
            warn(message)
        trainer = job.trainer()
        record = _new_record(job, trainer.model, tried)
        checkpoint = folder.load_checkpoint(mend=True)
        if checkpoint and not ((tried is None or tried.resumable) and trainer.restore(*checkpoint)):
            warn(
                f"run {job.id} starts again, since a part of {job.variant} keeps state that cannot be saved, "
                "such as a global, an iterator or a new object; keep numbers and tensors on `self`"
            )
            trainer = job.trainer() if trainer.history else trainer
        elif checkpoint:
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


def _new_record(job: Job, model: torch.nn.Module, tried: Rehearsal | None) -> dict[str, Any]:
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
        "versions": {"archlab": __version__, **job.versions},
        "hardware": machine if job.settings.fast else machine | {"fp32_matmul": "default"},
        "parameters": count_parameters(model),
        "flops_per_token": tried.flops_per_token
        if tried
        else flops_per_token(model, job.settings.max_seq_len),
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
