"""Running someone's model repeatably, and measuring how far its logits move."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archlab.errors import ArchlabError
from archlab.leaks.noise import FrozenNoise
from archlab.model.blame import PartError
from archlab.model.copying import private_copy, uncompiled
from archlab.model.parts import logits_in
from archlab.model.state import Snapshots, same
from archlab.seeding import stream
from archlab.training.fast import computing
from archlab.training.hardware import is_out_of_memory
from archlab.training.scoring import drawing

# Changes are relative to the spread of the logits. Rounding stays under these in each type.
ROUNDING = {"fp64": 1e-9, "fp32": 1e-4, "bf16": 0.25}


@dataclass(frozen=True)
class Path:
    """One way through a model's code."""

    training: bool = False
    gradients: bool = False
    precision: str = "fp32"
    fast: bool = False

    def __str__(self) -> str:
        words = ["train mode" if self.training else "eval mode", self.precision]
        if self.fast:
            words.append("fast path")
        if self.gradients:
            words.append("gradients on")
        return ", ".join(words)


class _Float64Watch(TorchFunctionMode):
    """Notes whether a model that was converted to float64 still computes anything in less."""

    narrowed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        wide_input = any(isinstance(arg, Tensor) and arg.dtype == torch.float64 for arg in args)
        if wide_input and isinstance(result, Tensor) and result.is_floating_point():
            self.narrowed |= result.dtype != torch.float64
        return result


class Probe:
    """A private copy of a model whose every call starts from the same state, random state included."""

    def __init__(self, model: nn.Module, vocab_size: int, seed: int) -> None:
        self.model, self.vocab_size, self.seed = private_copy(model), vocab_size, seed
        self.device = next((t.device for t in (*model.parameters(), *model.buffers())), torch.device("cpu"))
        if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self.model.parameters()):
            self.model.float()  # rounding would pass for a leak, and swallow a small learning step
        self._turns: dict[Path, Iterator[list[Any]]] = {}
        self._note_state()

    def _note_state(self) -> None:
        self._state = Snapshots().of_modules(self.model.named_modules(), buffers=True)

    def _restore_state(self) -> None:
        Snapshots().into_modules(self._state, self.model.named_modules())

    def has_counted(self) -> bool:
        """Whether its last call changed a single number that the model keeps, as a count of steps is."""

        def single(x: Any) -> bool:
            return type(x) in (int, float) or (isinstance(x, list) and x[0] == "tensor" and x[1].numel() == 1)

        now = Snapshots().of_modules(self.model.named_modules(), buffers=True)
        return any(single(x) and not same(x, now.get(name)) for name, x in self._state.items())

    def _forward(self, ids: Tensor) -> Any:
        return self.model(ids)

    def warmed(self, ids: Tensor) -> "Probe":
        """After one batch, from which a lazy layer takes its size, and some layers their starting weights."""
        self.logits(ids, Path(training=True, gradients=True))
        self._note_state()
        return self

    def perturb(self, direction: int) -> "Probe":
        """Shake what can learn, so that no zero-initialised layer or closed gate hides what is behind it."""
        generator = stream(self.seed, "perturbation")
        with torch.no_grad():
            for weight in (weight for weight in self.model.parameters() if weight.requires_grad):
                spread = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.25
                noise = direction * spread * torch.randn(weight.shape, generator=generator).to(weight)
                # A temperature or a variance may have to keep its sign.
                weight.copy_(torch.where(weight == 0, noise, (weight + noise).abs() * weight.sgn()))
        return self

    def logits(self, ids: Tensor, path: Path) -> Tensor:
        """[B, T] -> [B, T, V], with its graph if the path has gradients."""
        self._restore_state()
        self.model.train(path.training)
        with (
            drawing(self.seed, self.device),
            torch.set_grad_enabled(path.gradients),
            computing(self.device, path.precision, path.fast),
            uncompiled(),
        ):
            try:
                output = self._forward(ids.to(self.device, copy=True))
            except PartError:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise MemoryError from error
                raise ArchlabError(
                    f"the model fails on token ids of shape {list(ids.shape)} below {self.vocab_size} "
                    f"({path}): {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                ) from error
        output = logits_in(output)
        shape = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        # A head may be padded beyond the vocabulary.
        if len(shape) != 3 or shape[:2] != list(ids.shape) or output.shape[2] < self.vocab_size:
            raise ArchlabError(
                f"the model should map ids {list(ids.shape)} to logits {[*ids.shape, self.vocab_size]}, "
                f"but gave {shape}"
            )
        logits: Tensor = output
        return logits

    def runs(self, ids: Tensor, path: Path) -> bool:
        try:
            self.logits(ids, path)
        except (ArchlabError, MemoryError):
            return False
        return True

    def dependence(
        self, ids: Tensor, other: Tensor, kept: Any, path: Path, before: Tensor, floor: float = 0.0
    ) -> float:
        """How far `before[kept]` moves when `ids` become `other`; 0 if only rounding or noise does that."""
        moved = change(before[kept], self.logits(other, path)[kept])
        if moved <= (ROUNDING["bf16"] if path.precision == "bf16" else floor):
            return 0.0
        pair = ids, other, kept
        leaks = self._remains(moved, pair, path, nullcontext()) and any(
            self._remains(self._moved(pair, path, noise), pair, path, noise)
            for noise in self._freezings(path)
        )
        return moved if leaks else 0.0

    def _freezings(self, path: Path) -> Iterator[FrozenNoise]:
        """All draws high, each line's alone low, and all low. Once all were in vain, they take turns."""
        if path in self._turns:
            yield FrozenNoise(next(self._turns[path]))
            return
        yield (high := FrozenNoise())
        lows = [[line] for line in high.lines]
        if len(lows) > 1:
            lows.append([*high.lines])
        yield from map(FrozenNoise, lows)
        self._turns[path] = cycle([[], *lows])

    def _remains(self, moved: float, pair: Any, path: Path, noise: AbstractContextManager[Any]) -> bool:
        """Whether a change is more than rounding, from values that cancel as in an FFT or a shared maximum.

        That shrinks in float64 and a leak does not, however faint. Rounding can also tip a router that is
        all but undecided, which it no longer does once the weights are nudged.
        """
        large = ROUNDING["bf16"] if path.precision == "bf16" else 100 * ROUNDING["fp32"]
        if moved > large:  # it may be on a path that float64 does not take
            self._nudged.seed = self.seed
            return self._nudged._moved(pair, path, noise) > (
                large if path.precision == "bf16" else large / 10
            )
        if moved == 0 or path.precision == "bf16":
            return False
        try:
            wide = self._wide
            wide.seed = self.seed
            with _Float64Watch() as watch:
                moved = wide._moved(pair, Path(path.training, path.gradients), noise)
        except (ArchlabError, MemoryError):  # it does not run in float64
            return moved > ROUNDING["fp32"]
        return moved > ROUNDING["fp32" if watch.narrowed else "fp64"]

    def _moved(
        self, pair: tuple[Tensor, Tensor, Any], path: Path, noise: AbstractContextManager[Any]
    ) -> float:
        with noise:  # under which a row may have nothing left to attend to
            return change(*(self.logits(ids, path)[pair[2]].nan_to_num(0, 0, 0) for ids in pair[:2]))

    @cached_property
    def _wide(self) -> "Probe":
        self._restore_state()
        return type(self)(private_copy(self.model).cpu().double(), self.vocab_size, self.seed)

    @cached_property
    def _nudged(self) -> "Probe":
        self._restore_state()
        model, generator = private_copy(self.model), stream(self.seed, "nudge")
        for weight in (x.detach() for x in model.parameters() if x.is_floating_point()):
            weight *= 1 + 1e-3 * torch.randn(weight.shape, generator=generator).to(weight)
        return type(self)(model, self.vocab_size, self.seed)


def altered(
    ids: Tensor, where: object, vocab_size: int, generator: torch.Generator, flat: bool = False
) -> Tensor:
    """`ids` with each token at `where` made another. `flat` repeats one token, which moves a maximum."""
    other = (ids + torch.randint(1, vocab_size, ids.shape, generator=generator)) % vocab_size
    if flat:
        token = int(other[0, -1])
        other = torch.where(ids == token, other, token)
    result = ids.clone()
    result[where] = other[where]  # type: ignore[index]
    return result


def change(before: Tensor, after: Tensor) -> float:
    """The largest difference, in units of the logits' own spread."""
    if torch.equal(before, after):
        return 0.0
    before, after = before.detach().cpu().double(), after.detach().cpu().double()
    spread = before.std(correction=0).clamp_min(1e-30)
    return float(((before - after).abs().max() / spread).nan_to_num(torch.inf, torch.inf))
