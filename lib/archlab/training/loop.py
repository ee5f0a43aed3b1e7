"""The one training loop. A task supplies batches, a loss and a score."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.models.modes import evaluating
from archlab.seeding import seeded
from archlab.training import monitor
from archlab.training.hardware import keep_freed_memory
from archlab.training.optimizers import Optimizers, lr_at
from archlab.training.penalties import penalty
from archlab.training.rules import Batch, make_rule
from archlab.training.settings import Settings

Row = dict[str, float]
Callback = Callable[[nn.Module, Row], Mapping[str, float] | None]

# A run has diverged when its loss is over this many times its first, plus 1, at the end or for this
# many steps in a row.
_BLOW_UP, _BLOW_UP_STEPS = 2.0, 20


class Task(Protocol):
    def batch(self, index: int) -> tuple[Tensor, ...]: ...
    def loss(self, model: Any, batch: tuple[Tensor, ...]) -> Tensor: ...
    def score(self, model: Any, split: str, limit: int | None = None) -> dict[str, float]: ...


class Trainer:
    """A step depends only on the weights, the optimizer's state and its own number.

    Batches and dropout come from streams named by step, so `state()` and `history` are all it
    takes to resume exactly.
    """

    def __init__(self, model: Any, task: Task, settings: Settings) -> None:
        if settings.fast:
            keep_freed_memory()
        self.device = torch.device(settings.device)
        self.model, self.task, self.settings = model.to(self.device).train(), task, settings
        self.optimizers = Optimizers(self.model, settings)
        self.rule = make_rule(self.model, task.loss, settings)
        self.history: list[Row] = []
        self.between_steps = True  # whether state() and history agree, and so may be saved
        self._best: dict[str, Tensor] = {}

    def step(self, callbacks: Sequence[Callback] = ()) -> Row:
        with _interrupt_deferred():
            self.between_steps = False
            row = self._learn()
            self._estimate(row)
            self._diagnose(row)
            self.history.append(row)
            self.between_steps = True
            for callback in callbacks:
                self._call(callback, row)
        return row

    def _learn(self) -> Row:
        began, settings, index = time.perf_counter(), self.settings, len(self.history)
        self.model.zero_grad()
        if settings.attention == "favor" and settings.redraw_every and index % settings.redraw_every == 0:
            self.model.redraw(settings.seed, index)
        with seeded(settings.seed, "dropout", index, device=self.device):
            parts = range(index * settings.grad_accum, (index + 1) * settings.grad_accum)
            loss = sum(
                self.rule.backward(self.model, self._batch(i), len(parts), index).item() for i in parts
            )
        extra = {}
        if settings.ortho_lambda:
            (cost := penalty(self.model, index, settings)).backward()
            extra["penalty"] = cost.item()
        parameters = list(self.model.parameters())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        row = {
            "step": index + 1,
            "loss": loss,
            "lr": lr_at(index, settings),
            "grad_norm": float(norm),
        } | extra
        if math.isfinite(loss + row["grad_norm"]):  # otherwise the weights are left as they were
            if 0 < settings.grad_clip < row["grad_norm"]:
                nn.utils.clip_grads_with_norm_(parameters, settings.grad_clip, norm)
            self.optimizers.step(row["lr"])
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        row["seconds"] = time.perf_counter() - began + (self.history[-1]["seconds"] if index else 0.0)
        return row

    def _batch(self, index: int) -> Batch:
        return tuple(part.to(self.device) for part in self.task.batch(index))

    def _diagnose(self, row: Row) -> None:
        """Of the weights after this step, on the next batch, so on text that they were not just fitted to."""
        settings, step = self.settings, int(row["step"])
        if not settings.diagnostics_every or settings.encoder == "bilstm":
            return
        if settings.depth != "ode" and not settings.has_mixer:
            row |= monitor.ortho_violation(self.model)
        if step % settings.diagnostics_every and step not in (1, settings.steps):
            return
        batch = self._batch(step * settings.grad_accum)
        if settings.attention != "softmax":
            with evaluating(self.model):
                row |= monitor.kernels(self.model, batch[0])
        if settings.refines and settings.task != "parse" and not settings.layer:
            with evaluating(self.model):
                row |= monitor.inner_loop(self.model, batch)
        if settings.uses_feedback:
            row |= monitor.gradient_quality(self.model, self.rule, batch)

    def _estimate(self, row: Row) -> None:
        every, step = self.settings.eval_every, row["step"]
        if every and (step % every == 0 or step == self.settings.steps):
            row["val_loss"] = self.task.score(self.model, "valid", self.settings.eval_tokens)["loss"]
            if self.settings.patience and row["val_loss"] < min(self._estimates(), default=math.inf):
                self._best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def _call(self, callback: Callback, row: Row) -> None:
        with seeded(self.settings.seed, "diagnostics", row["step"], device=self.device):
            edits = [weight._version for weight in self.model.parameters()]
            try:
                measured = callback(self.model, dict(row))
            finally:
                self.between_steps = edits == [weight._version for weight in self.model.parameters()]
        if not self.between_steps:  # the result would be stored, and reused, as the unaltered variant's
            raise ArchlabError("a callback changed the model's weights; callbacks may only measure")
        if isinstance(measured, Mapping):
            row |= {name: float(value) for name, value in measured.items() if name not in row}
        if not self.model.training:
            self.model.train()

    def _estimates(self) -> list[float]:
        return [row["val_loss"] for row in self.history if "val_loss" in row]

    def divergence(self) -> str | None:
        """Why training cannot go on, if it cannot."""
        if self.history and not math.isfinite(self.history[-1]["loss"] + self.history[-1]["grad_norm"]):
            return "the loss or its gradient is not finite"
        recent = self.history[-1 if len(self.history) == self.settings.steps else -_BLOW_UP_STEPS :]
        if recent and all(row["loss"] > _BLOW_UP * self.history[0]["loss"] + 1 for row in recent):
            return f"the loss rose from {self.history[0]['loss']:.3g} to {recent[-1]['loss']:.3g}"
        return None

    def over(self) -> bool:
        if len(self.history) >= self.settings.steps or self.divergence():
            return True
        if self.settings.patience and self.history and "val_loss" in self.history[-1]:
            estimates = self._estimates()
            return len(estimates) - 1 - estimates.index(min(estimates)) >= self.settings.patience
        return False

    def final_score(self) -> dict[str, float]:
        """On the whole validation split, with the best weights if early stopping kept any."""
        if self._best:
            self.model.load_state_dict(self._best)
        return self.task.score(self.model, "valid")

    def state(self) -> dict[str, dict[str, Tensor]]:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizers.state(), "best": self._best}
        return state | {"feedback": self.rule.matrices}

    def restore(self, state: dict[str, dict[str, Tensor]], history: list[Row]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizers.restore(state.get("optimizer", {}))
        for place, matrix in state.get("feedback", {}).items():
            self.rule.matrices[place].copy_(matrix)
        self._best, self.history = state.get("best", {}), history


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Let a step end before Ctrl-C takes effect, so that it can be saved. A second Ctrl-C does not wait."""
    usual, pressed = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def hold(*press: Any) -> None:
        pressed.append(press)
        if len(pressed) > 1:
            usual(*press)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        usual(*pressed[0])
