"""Trying a user's parts on throwaway copies of a run, so that a wrong one is refused before any training."""

import copy
import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError
from archlab.files import json_hash, write_atomically
from archlab.models.cost import flops_per_token
from archlab.models.language_model import LanguageModel
from archlab.models.parts.code import changed
from archlab.models.parts.survey import throwaway
from archlab.models.parts.user_part import user_parts
from archlab.runs.settings import Settings
from archlab.seeding import seeded
from archlab.tasks.selection import make_model
from archlab.training.config import READ_AHEAD
from archlab.training.hardware import pick_device
from archlab.training.loop import Trainer

if TYPE_CHECKING:
    from archlab.runs.train import Job

_ROUNDING = {"fp32": 1e-4, "bf16": 1e-2}  # an accelerator's sums differ from one call to the next
_met: dict[str, bool] = {}


class Rehearsal(NamedTuple):
    flops_per_token: int
    resumable: bool  # whether a checkpoint holds all of its state
    warnings: list[str]


def rehearse(job: "Job", root: Path) -> Rehearsal:
    """Of a settled job. The answer is kept, for every seed, rate and length of run."""
    trial = job.but(seed=0, lr=1e-3, steps=4, warmup=0.0, eval_every=None, patience=None)
    path = root / ".audits" / f"{json_hash(['rehearsal', trial.id])[:16]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Rehearsal(**json.loads(path.read_bytes()))
    with throwaway(), torch.inference_mode(False), torch.enable_grad():
        trainer = trial.trainer()
        known = set(trainer.model.parameters())
        for _ in range(2):
            trainer.step()
        _check_parts(trainer.model, known)
        resumable = _resumes(trainer, trial)
        _score_windows(trainer.model, job)
        found = Rehearsal(
            flops_per_token(trainer.model, job.settings.max_seq_len), resumable, [*_warnings(trainer)]
        )
    write_atomically(path, json.dumps(found._asdict()).encode())
    return found


def _check_parts(model: Any, known: set[Tensor]) -> None:
    called = {part.part.code for part in user_parts(model) if part.calls}
    for part in user_parts(model):
        if part.part.code not in called and part.part.kind != "common":
            raise part.fault("is never called, so it cannot change the result,")
        if late := [name for name, weight in part.named_parameters() if weight not in known]:
            name = late[0].removeprefix("own.")
            raise part.fault(f"makes its parameter {name} too late to be trained, not in __init__ but")
    built = {part.part.code for part in user_parts(model)}
    for lost in model.config.user_parts("kernel", "heads", "activation", "norm", "feed_forward", "positions"):
        if lost.code not in built and len(model.config.layers or ()) <= model.config.n_layers:
            raise ArchlabError(f"nothing in this model has a place for the {lost.kind} {lost.name}")


def _warnings(trainer: Trainer) -> Iterator[str]:
    for name in {part.part.name for part in user_parts(trainer.model) if part.inert_loss}:
        yield f"the auxiliary_loss of {name} is a plain number, with no gradient; leave the tensor itself"
    if trainer.optimizers.ignores_rate:
        yield "the rate written into your optimizer has no effect, as each group has its own; pass `lr`"


def _resumes(straight: Trainer, job: "Job") -> bool:
    """Whether one that starts from its state takes the same steps, and no class or global holds any more."""
    resumed = job.trainer()
    whole = resumed.restore(
        copy.deepcopy({k: {n: x.detach() for n, x in its.items()} for k, its in straight.state().items()}),
        [*straight.history],
    )
    ours, theirs = ([trainer.step() for _ in range(2)] for trainer in (straight, resumed))
    allowed = 0 if straight.device.type == "cpu" else _ROUNDING[job.settings.precision]
    gaps = (
        abs(a[x] - b[x]) > allowed * abs(a[x])
        for a, b in zip(ours, theirs, strict=True)
        for x in ("loss", "grad_norm")
    )
    return whole and not any(gaps) and not changed(dict(straight.code))


def try_scoring(job: "Job", length: int) -> None:
    """Have a user's parts meet another length of window before they are trained, not after."""
    if job.code:
        with throwaway():
            model = make_model(job.corpus, job.settings)
        _score_windows(model.to(pick_device(job.settings.device)), job, length)


def _score_windows(model: Any, job: "Job", length: int | None = None) -> None:
    if job.settings.task in READ_AHEAD:
        return
    lengths, device = {window := length or job.settings.max_seq_len}, next(model.parameters()).device
    if job.settings.task == "own":  # which chooses its own length
        lengths = set()
    if isinstance(job.corpus, Corpus):  # a split's last window is shorter
        lengths |= {(job.corpus.counts(split)["tokens"] - 1) % window for split in ("valid", "test")}
    for count in sorted(lengths - {0}):
        try:
            with torch.no_grad(), seeded("trial", device=device, libraries=True):
                model.eval()(torch.zeros(1, count, dtype=torch.long, device=device))
        except ArchlabError as error:
            raise ArchlabError(f"scoring needs a window of {count} tokens, on which {error}") from error


def keeps_state(settings: Settings) -> bool:
    """Whether a kernel or mixer counts its instances, or keeps state that torch does not save.

    The first release stored wrong results for these, so their runs get other ids.
    """
    if settings.layer is None or settings.parts or settings.layers:  # which that release could not run
        return False
    network = settings.model.model_copy(update={"n_layers": min(2, settings.n_layers)})
    if (key := network.model_dump_json()) not in _met:
        _met[key] = False
        with suppress(ArchlabError, RuntimeError), throwaway(), torch.no_grad():  # `rehearse` reports those
            fresh, used = LanguageModel(network, 8), LanguageModel(network, 8)
            _outputs(used.eval())
            before = {name: x.clone() for name, x in (*used.named_parameters(), *used.named_buffers())}
            _outputs(used.train())
            for name, value in (*used.named_parameters(), *used.named_buffers()):
                value.copy_(before.get(name, value))
            pairs = zip(_outputs(fresh.train(), 1), _outputs(used, 1), strict=True)
            _met[key] = fresh.survey.changes_code or not all(
                torch.allclose(*x, equal_nan=True) for x in pairs
            )
    return _met[key]


def _outputs(model: Any, seed: int = 0) -> list[Tensor]:
    found: list[Tensor] = []
    with ExitStack() as hooks, seeded("state", seed, libraries=True):
        for part in user_parts(model):
            hooks.enter_context(part.register_forward_hook(lambda _, __, output: found.append(output)))
        model(torch.randint(8, (2, model.config.max_seq_len)))
    return found
