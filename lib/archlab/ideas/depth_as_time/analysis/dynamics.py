"""A model with one block, read as a system that evolves in time (after Tong et al., arXiv:2503.01329)."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError
from archlab.ideas.depth_as_time.shared import Shared
from archlab.model.copying import private_copy
from archlab.model.transformer import LanguageModel
from archlab.runs.run import Run
from archlab.tasks.language import LanguageTask
from archlab.training import hardware
from archlab.training.loop import Trainer
from archlab.variant.settings import Settings


def shared_stack(model: LanguageModel) -> Shared:
    """The module that holds the one block, and makes its weights for each time."""
    if not isinstance(stack := getattr(model.stack, "own", None), Shared):
        raise ArchlabError("this model has a block for each layer, so its depth is not a time")
    return stack


@torch.no_grad()
def gates_at(model: LanguageModel, times: Iterable[float]) -> pd.DataFrame:
    """DataFrame[gate, t, channel, value]."""
    stack, at = shared_stack(model), torch.tensor(list(times), dtype=torch.float64)
    if stack.gates is None:
        raise ArchlabError("this model has no gates")
    rows = [
        (gate, t, channel, value)
        for gate, values in stack.gates(stack.embedded(at)).items()
        for t, row in zip(at.tolist(), values.tolist(), strict=True)
        for channel, value in enumerate(row)
    ]
    return pd.DataFrame(rows, columns=["gate", "t", "channel", "value"])


@torch.no_grad()
def circuit_spectra(model: LanguageModel, times: Iterable[float]) -> pd.DataFrame:
    """DataFrame[circuit, t, head, real, imaginary]: each head's Dh non-zero eigenvalues of QK and OV."""
    stack, at, rows = shared_stack(model), torch.tensor(list(times), dtype=torch.float64), []
    weights, n_heads = stack.weights_at(at), model.config.n_heads
    qkv, out = (
        weights.get(name, stack.block.get_parameter(name)[None].expand(len(at), -1, -1)).cpu().double()
        for name in ("attention.qkv.weight", "attention.out.weight")
    )
    q, k, v = qkv.unflatten(1, (3, n_heads, -1)).unbind(1)  # [N, H, Dh, D]
    for circuit, small in {"QK": k @ q.mT, "OV": v @ out.unflatten(2, (n_heads, -1)).transpose(1, 2)}.items():
        for t, heads in zip(at.tolist(), torch.linalg.eigvals(small).tolist(), strict=True):
            rows += [(circuit, t, head, z.real, z.imag) for head, values in enumerate(heads) for z in values]
    return pd.DataFrame(rows, columns=["circuit", "t", "head", "real", "imaginary"])


def lyapunov_exponents(jacobians: Tensor, dt: float) -> Tensor:
    """J [steps, ..., D, D] of dx/dt -> rates [..., D] at which Euler steps stretch space, largest first."""
    identity = torch.eye(jacobians.shape[-1], dtype=torch.float64)
    moves, whole = identity + dt * jacobians.cpu().double(), identity
    for move in moves:
        whole = move @ whole
        whole = whole / torch.linalg.matrix_norm(whole, keepdim=True)
    # A few steps are too few for a frame to find the directions that stretch most, so it starts on them.
    frame, growth = torch.linalg.svd(whole).Vh.mT, 0 * identity[0]
    for move in moves:
        frame, stretch = torch.linalg.qr(move @ frame)
        growth = growth + stretch.diagonal(dim1=-2, dim2=-1).abs().log()
    return (growth / (dt * len(jacobians))).sort(descending=True).values


def token_jacobians(model: LanguageModel, ids: Tensor) -> Tensor:
    """ids [T] -> [steps, T, D, D]: how the last token's dx/dt depends on each token, along its path."""
    if model.config.refines:
        raise ArchlabError("a model that refines has several passes through time; use inner_iters=1")
    model = private_copy(model).cpu().eval().requires_grad_(False)
    stack, x, jacobians = shared_stack(model), model.embed(ids[None].long().cpu()), []
    for weights in stack.schedule():
        with torch.enable_grad():
            copies = x.repeat(
                x.shape[-1], 1, 1
            ).requires_grad_()  # a row for each output, so one pass gives all
            moved = stack.step(weights, copies)
            (found,) = torch.autograd.grad((moved - copies)[:, -1].diagonal().sum() * stack.n_steps, copies)
        jacobians.append(found.transpose(0, 1))
        x = moved[:1].detach()
    return torch.stack(jacobians)


def token_sensitivity(model: LanguageModel, ids: Tensor) -> Tensor:
    """ids [T] -> [T]: each token's largest Lyapunov exponent on the last token's state."""
    jacobians = token_jacobians(model, ids)
    return lyapunov_exponents(jacobians, 1 / len(jacobians))[:, 0]


def with_steps(model: LanguageModel, n_steps: int) -> LanguageModel:
    """A copy that crosses the same span of time in another number of steps."""
    if not hasattr(n_steps, "__index__") or n_steps < 1:
        raise ArchlabError(f"n_steps={n_steps!r}: should be a positive whole number")
    other: Any = private_copy(model)
    shared_stack(other).n_steps = int(n_steps)
    return other


def loss_by_steps(
    run: Run, corpus: Corpus, counts: Iterable[int], tuning_steps: int, tokens: int = 16384
) -> pd.DataFrame:
    """DataFrame[n_steps, stage, loss] on validation text: as trained, and fine-tuned at a tenth of lr."""
    changes = {"steps": tuning_steps, "lr": run.settings["lr"] / 10, "seed": run.settings["seed"] + 1}
    changes |= {"diagnostics_every": None, "eval_every": None, "patience": None, "precision": "auto"}
    machine = hardware.describe_machine("cpu" if run.settings["device"] == "cpu" else "auto")
    settings = hardware.settle(Settings.read(run.read_settings().model_dump() | changes), [machine])
    task, rows = LanguageTask(corpus, settings), []
    for count in counts:
        trainer = Trainer(with_steps(run.model, count), task, settings)
        rows.append((count, "as trained", task.score(trainer.model, "valid", tokens)["loss"]))
        while not trainer.over():
            trainer.step()
        rows.append((count, "fine-tuned", task.score(trainer.model, "valid", tokens)["loss"]))
    return pd.DataFrame(rows, columns=["n_steps", "stage", "loss"])
