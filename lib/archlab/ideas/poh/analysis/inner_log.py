"""A CSV log of refinement's passes, for training loops of your own."""

import csv
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import IO, Any, Self

from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.files import as_text, user_path, writing_to


@dataclass
class InnerStepRow:
    """One pass of one step. `IterRefiner`'s statistics fill `inner_step` and the last four."""

    run_id: str
    epoch: int
    global_step: int
    inner_step: int
    loss: float
    grad_norm: float | None = None
    attn_entropy_mean: float | None = None
    route_entropy_mean: float | None = None
    halted_frac: float | None = None
    ms_forward: float | None = None


class InnerLoopLogger:
    """A context manager that writes each row at once. An existing log is added to, never replaced."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self._file: IO[str] | None = None

    def __enter__(self) -> Self:
        header = ",".join(field.name for field in fields(InnerStepRow))
        with writing_to(self.path.parent):
            before = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
            if before and before.partition("\n")[0] != header:
                raise ArchlabError(f"{self.path} exists and is not an inner-loop log; choose another path")
            self._file = self.path.open("a", buffering=1, encoding="utf-8", newline="")
            self._file.write("" if before.endswith("\n") else "\n" if before else f"{header}\n")
        return self

    def log(self, row: InnerStepRow) -> None:
        if self._file is None:
            raise ArchlabError("the log is not open; use `with InnerLoopLogger(path) as logger:`")
        if not isinstance(row, InnerStepRow):
            raise ArchlabError(f"log takes an InnerStepRow, not a {type(row).__name__}")
        values = (getattr(row, field.name) for field in fields(InnerStepRow))
        cells = [value.item() if isinstance(value, Tensor) else as_text(value) for value in values]
        csv.writer(self._file, lineterminator="\n").writerow(cells)

    def __exit__(self, *_: Any) -> None:
        if self._file:
            self._file.close()
        self._file = None


def grad_global_norm(model: nn.Module | Iterable[Tensor]) -> float:
    """The L2 norm of all the gradients of a model, or of some parameters; 0 if there are none."""
    parameters = model.parameters() if isinstance(model, nn.Module) else model
    return float(nn.utils.get_total_norm([p.grad.to_dense() for p in parameters if p.grad is not None]))
