"""A look inside a trained model, whoever wrote its parts. Everything is measured on a copy."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError, brief, unknown
from archlab.model.copying import private_copy
from archlab.model.parts import PartModule
from archlab.model.transformer import Attention, Block
from archlab.runs.run import Run
from archlab.seeding import seeded
from archlab.tasks.selection import make_task
from archlab.training.scoring import Unchanged, score

_SCORED, _SHOWN, _CONTEXT = 8192, 32, 8  # tokens: behind a loss, in a picture, and quoted before another


class Call(NamedTuple):
    name: str
    module: nn.Module
    inputs: tuple[Any, ...]
    output: Tensor


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


class Inside:
    """`text` is what the model reads; by default, the start of its validation data."""

    def __init__(self, run: Run, text: str | None = None) -> None:
        if run.settings.get("task") == "parse":
            raise ArchlabError(f"run {run.id} is a parser; hook the modules of its `model` yourself")
        self.run, self.text, self.model = run, text, private_copy(run.model).eval()

    @cached_property
    def _task(self) -> Any:
        return make_task(self.run.data(), self.run.read_settings())

    @cached_property
    def _example(self) -> tuple[Tensor, Tensor]:
        """Inputs and targets [1, T]."""
        longest = self.run.settings["max_seq_len"]
        if self.text is not None:
            ids = torch.as_tensor(self.run.tokenizer.encode(self.text)).long()[None]
            if not 2 <= ids.shape[1] <= longest:
                raise ArchlabError(f"the text should have from 2 to {longest} tokens, not {ids.shape[1]}")
            return ids, F.pad(ids[:, 1:], (0, 1), value=-100)
        if isinstance(data := self.run.data(), Corpus):
            ids = data.valid[: min(longest, _SHOWN) + 1].long()[None]
            return ids[:, :-1], ids[:, 1:]
        ids, targets = self._task.batch(0)
        return ids[:1], targets[:1]

    @property
    def tokens(self) -> list[str]:
        return [self.run.tokenizer.decode([i]) for i in self._example[0][0].tolist()]

    def _pass(self) -> tuple[list[Call], Tensor]:
        """Every module's call that gave a tensor, in the order that they ended, and the loss."""
        calls: list[Call] = []

        def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if name and isinstance(_first(output), Tensor):
                calls.append(Call(name, module, inputs, _first(output)))

        ids, targets = self._example
        model = private_copy(self.model).requires_grad_()
        for name, module in model.named_modules():
            module.register_forward_hook(partial(note, name))
        with torch.enable_grad(), seeded("inside", libraries=True):
            return calls, F.cross_entropy(model(ids)[0], targets[0])

    @cached_property
    def activations(self) -> dict[str, Tensor]:
        """Each module's output, by its name. One that runs again is `NAME#2`, and so on."""
        found: dict[str, Tensor] = {}
        for name, _, _, output in self._pass()[0]:
            again = sum(key.partition("#")[0] == name for key in found)
            found[f"{name}#{again + 1}" if again else name] = output.detach()
        return found

    @property
    def names(self) -> list[str]:
        """What can be knocked out: the activations, then the parameters."""
        return [*(name for name in self.activations if "#" not in name), *dict(self.model.named_parameters())]

    @property
    def heads(self) -> list[tuple[str, int]]:
        """The name of each attention kernel, with each of its heads."""
        layers = ((name, x) for name, x in self.model.named_modules() if isinstance(x, Attention))
        return [(f"{name}.kernel", head) for name, layer in layers for head in range(layer.n_heads)]

    def attention(self) -> pd.DataFrame:
        """[layer, head, query, key, weight]: how much of each key's value reaches each query.

        A mixer of your own shows no heads, so its layer has the head -1, and the size of each output's
        gradient at each input, as a share of its row.
        """
        calls = self._pass()[0]
        kernels = [c for c in calls if c.name.endswith(".kernel") and len(c.inputs) == 4]
        mixers, maps = _outermost([*filter(_mixes, calls)]), []
        for call in calls:
            if any(call is kernel for kernel in kernels):
                maps.append(enumerate(_weights(call)))
            elif any(call is x for x in mixers) and not any(_holds(call, x) for x in kernels):
                maps.append(enumerate([_reach(call)], -1))
        if not maps:
            raise ArchlabError("no module of this model has `attention` or `attn` in its name, or is a mixer")
        rows = [
            (layer, head, query, key, weight)
            for layer, heads in enumerate(maps)
            for head, matrix in heads
            for query, row in enumerate(matrix.tolist())
            for key, weight in enumerate(row)
        ]
        return pd.DataFrame(rows, columns=["layer", "head", "query", "key", "weight"])

    def sizes(self) -> pd.DataFrame:
        """[layer, activation_rms, gradient_rms] of each block's output, and of the gradient there."""
        calls, loss = self._pass()
        blocks = [c for c in calls if _is_block(c.module)]
        if not blocks:  # a whole model of the user's: the members of its longest list of modules
            lists = [(len(x), name) for name, x in self.model.named_modules() if _is_list(x)]
            blocks = [c for c in calls if c.name.rpartition(".")[0] == max(lists, default=(0, None))[1]]
        outputs = [call.output for call in _outermost(blocks)]
        if not outputs:
            raise ArchlabError("this model keeps no list of layers; `activations` has each module's output")
        gradients = torch.autograd.grad(loss, outputs, allow_unused=True, materialize_grads=True)
        sizes = [
            [float(x.detach().square().mean().sqrt()) for x in pair]
            for pair in zip(outputs, gradients, strict=True)
        ]
        return (
            pd.DataFrame(sizes, columns=["activation_rms", "gradient_rms"]).rename_axis("layer").reset_index()
        )

    def loss(self, name: str | None = None, head: int | None = None, value: float = 0.0) -> float:
        """On some 8,000 validation tokens, with all that matches `name` set to `value`. `*` is any text."""
        model = private_copy(self.model)
        with self._knocked_out(model, name, head, value):
            return score(self._task, model, "valid", _SCORED).scores["loss"]

    @contextmanager
    def _knocked_out(
        self, model: nn.Module, name: str | None, head: int | None, value: float
    ) -> Iterator[None]:
        def filled(x: Tensor, axis: int) -> Tensor:
            if head is None:
                return torch.full_like(x, value)
            if x.ndim != 4 or not isinstance(head, int) or not 0 <= head < x.shape[axis]:
                raise ArchlabError(f"{name} is {list(x.shape)}, not [B, H, T, Dh] with a head {brief(head)}")
            return x.index_fill(axis, torch.tensor(head), value)

        def replaced(module: nn.Module, inputs: Any, output: Any) -> Any:
            return filled(output, 1) if isinstance(output, Tensor) else (filled(output[0], 1), *output[1:])

        matches = [] if name is None else [x for x in self.names if x == name or fnmatchcase(x, name)]
        if name is not None and not matches:
            raise unknown("activation or parameter", name, self.names)
        weights = dict(model.named_parameters())
        with ExitStack() as hooks, torch.no_grad():
            for match in matches:
                if match in weights:
                    weights[match].copy_(filled(weights[match], 1))
                else:
                    hooks.enter_context(model.get_submodule(match).register_forward_hook(replaced))
            yield


def _holds(outer: Call, inner: Call) -> bool:
    return inner.name.startswith(f"{outer.name}.")


def _outermost(calls: list[Call]) -> list[Call]:
    return [call for call in calls if not any(_holds(other, call) for other in calls)]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_block(module: nn.Module) -> bool:
    return isinstance(module, Block) or (isinstance(module, PartModule) and module.part.slot == "block")


def _mixes(call: Call) -> bool:
    """Whether it may move information between the positions of a [B, T, D]."""
    name, module, inputs, output = call
    ours = isinstance(module, PartModule) and module.part.slot in ("mixer", "block")
    named = re.search("att(entio)?n$", f"{name}\n{type(module).__name__}", re.I | re.M)
    return bool(ours or named) and bool(inputs) and getattr(inputs[0], "shape", None) == output.shape


def _by_query(output: Tensor, source: Tensor, measure: Callable[[Tensor], Tensor], pull: Tensor) -> Tensor:
    """[..., T, S]: for each position of `output`, `measure` of its gradient at each position of `source`."""
    pulled = (output * pull).sum(-1).flatten(0, -2).sum(0)
    rows = (torch.autograd.grad(x, source, retain_graph=True, materialize_grads=True)[0] for x in pulled)
    return torch.stack([measure(row[0]) for row in rows], -2)


def _weights(call: Call) -> Tensor:
    """[H, T, S]. The gradient gives exactly the weights of any kernel whose output is a weighted sum of v."""
    _, kernel, (q, k, v, mask), _ = call
    if isinstance(kernel, PartModule) and kernel.raw_inputs:
        kernel = kernel.own
    if hasattr(type(kernel), "weights"):
        return kernel.weights(q, k, mask)[0].detach()  # type: ignore[operator]
    return _by_query(call.output, v, partial(torch.mean, dim=-1), torch.ones(1))


def _reach(call: Call) -> Tensor:
    _, _, (x, *_), output = call
    sizes = _by_query(output, x, partial(torch.linalg.vector_norm, dim=-1), torch.arange(x.shape[-1]).cos())
    return sizes / sizes.sum(-1, keepdim=True).clamp_min(1e-30)


@torch.no_grad()
def differing_tokens(runs: Sequence[Run], controls: Sequence[Run]) -> pd.DataFrame:
    """[before, token, loss, control_loss, difference] on validation text, each loss a mean over runs."""
    data = runs[0].data()
    if not isinstance(data, Corpus) or any(run.corpus_hash != data.hash for run in (*runs, *controls)):
        raise ArchlabError("tokens are compared between runs on one text, with one tokenizer")
    length = min(len(data.valid) - 1, *(run.settings["max_seq_len"] for run in (*runs, *controls)))
    windows = data.valid[: max(_SCORED, length) + 1].long().unfold(0, length + 1, length)

    def losses(run: Run) -> Tensor:
        model = Unchanged(run.model)
        return torch.cat(
            [F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:], reduction="none") for x in windows.split(8)]
        )

    places = [(row, index) for row in windows.tolist() for index in range(1, length + 1)]
    table = pd.DataFrame(
        {
            "before": [data.decode(row[max(0, index - _CONTEXT) : index]) for row, index in places],
            "token": [data.decode(row[index : index + 1]) for row, index in places],
        }
    )
    for name, its in (("loss", runs), ("control_loss", controls)):
        table[name] = torch.stack([*map(losses, its)]).mean(0).flatten().numpy()
    return table.assign(difference=table.loss - table.control_loss).sort_values(
        "difference", ignore_index=True
    )
