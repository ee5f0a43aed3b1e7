"""Depth as time: one block, run with the weights that belong to each t = (i + 1) / L.

Norms, gates and generated matrices all fold into an ordinary block's weights, so a token costs the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from archlab.ideas.depth_as_time.generators import Gates, GivenNorm, Offsets, time_embedding
from archlab.ideas.depth_as_time.state_space import StateSpace

Weights = dict[str, Tensor]
_NORMS = ("attention_norm", "feed_forward_norm")
_LINEAR = ("attention.qkv", "attention.out", "feed_forward.up", "feed_forward.out")
_ADDED = ("attention.out.", "feed_forward.out.", "feed_forward.skip")  # scaling these scales a branch
# Each gate, and the parameters that it folds into. It scales a matrix's inputs, except at attention's output.
_GATED = {
    "QKV input": ["attention.qkv.weight"],
    "attention output": ["attention.out.weight", "attention.out.bias"],
    "FFN input": ["feed_forward.up.weight", "feed_forward.skip"],
    "FFN hidden": ["feed_forward.out.weight"],
}


class _Timed(nn.Module, ABC):
    def __init__(self, time_scale: float, time_constant: bool) -> None:
        super().__init__()
        self.time_scale, self.time_constant = time_scale, time_constant
        self._held: list[Weights] | None = None

    def embedded(self, times: Tensor) -> Tensor:
        times = torch.ones_like(times) if self.time_constant else times
        return time_embedding(times, self.time_scale).to(next(self.parameters()))

    @abstractmethod
    def _generate(self) -> list[Weights]: ...

    def schedule(self) -> list[Weights]:
        """The weights of each step."""
        if self._held is not None and not torch.is_grad_enabled():
            return self._held
        with torch.autocast(next(self.parameters()).device.type, enabled=False):
            return self._generate()

    @contextmanager
    def while_evaluating(self) -> Iterator[None]:
        """Generate once for all the calls inside, during which the parameters must not change."""
        before = self._held
        with torch.no_grad():
            self._held = self.schedule()
        try:
            yield
        finally:
            self._held = before


class FinalNorm(_Timed):
    """The temporal norm before the head, at t = 1."""

    def __init__(self, d_model: int, *, norm: str, time_scale: float, time_constant: bool) -> None:
        super().__init__(time_scale, time_constant)
        self.norm = GivenNorm(d_model, norm)
        self.offsets = Offsets(dict.fromkeys(("gain", "shift"), (d_model,)))

    def _generate(self) -> list[Weights]:
        offsets = self.offsets(self.embedded(torch.ones(1)))
        return [{"gain": 1 + offsets["gain"][0], "shift": offsets["shift"][0]}]

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = functional_call(self.norm, self.schedule()[0], (x,), tie_weights=False)
        return normed


class Shared(_Timed):
    """`tied` runs the block as it is, `gated` adds temporal norms and gates, `ode` generates its matrices.

    `n_steps` may be changed after training: the branches are then scaled to cover the same span of time.
    """

    raw_inputs = True  # it mixes no tokens itself, so halted ones need not pass through it

    def __init__(
        self,
        make_block: Callable[[], Any],
        n_layers: int,
        *,
        d_model: int,
        depth: str,
        gates: str,
        norm: str,
        time_scale: float,
        time_constant: bool,
    ) -> None:
        super().__init__(time_scale, time_constant)
        self.depth, self.n_layers, self.n_steps = depth, n_layers, n_layers
        self.block = make_block()
        self.block.parallel = depth == "ode"
        has_states = any(isinstance(layer, StateSpace) for layer in self.block.modules())
        self._feed_forward = "feed_forward.own." if has_states else "feed_forward."  # where its weights are
        varying = [*_NORMS] if depth != "tied" else []
        for name in varying:
            setattr(self.block, name, GivenNorm(d_model, norm))
        if depth == "ode":
            varying += _LINEAR[:2] if has_states else _LINEAR
        if varying and has_states:
            varying.append("feed_forward")
        shapes = {name: tuple(value.shape) for name, value in self._usual().items()}
        self.offsets = nn.ModuleList(
            Offsets({name: shape for name, shape in shapes.items() if name.startswith(f"{part}.")})
            for part in varying
        )
        self.gates = None
        if depth == "gated" and gates != "none":
            widths = {gate: shapes[names[0]][-1] for gate, names in _GATED.items()}
            self.gates = Gates(widths, gates == "mlp")

    def _usual(self) -> Weights:
        """The block's own weights. A state space's are named as a feed-forward's are."""
        named = (*self.block.named_parameters(), *self.block.named_buffers())
        return {
            name.replace(self._feed_forward, "feed_forward."): value
            for name, value in named
            if name.startswith((*_NORMS, *_LINEAR, "feed_forward."))
        }

    def weights_at(self, times: Tensor) -> Weights:
        """[N] -> each of the block's weights that depends on t, as [N, ...]."""
        e, usual = self.embedded(times), self._usual()
        weights = {name: usual[name] + part for offsets in self.offsets for name, part in offsets(e).items()}
        for gate, values in (self.gates(e) if self.gates else {}).items():
            for name in (name for name in _GATED[gate] if name in usual):
                across = values[:, :, None] if gate == "attention output" else values[:, None, :]
                weights[name] = weights.get(name, usual[name]) * (across if usual[name].ndim == 2 else values)
        return weights

    def _generate(self) -> list[Weights]:
        weights = self.weights_at(torch.arange(1, self.n_steps + 1, dtype=torch.float64) / self.n_steps)
        dt = (1 if self.depth == "ode" else self.n_layers) / self.n_steps
        for name, usual in self._usual().items():
            if dt != 1 and name.startswith(_ADDED):
                weights[name] = dt * weights.get(name, usual.expand(self.n_steps, *usual.shape))
        steps = {name: values.unbind() for name, values in weights.items()}
        return [{name: values[i] for name, values in steps.items()} for i in range(self.n_steps)]

    def step(self, weights: Weights, x: Tensor) -> Tensor:
        """[B, T, D] -> [B, T, D], by the block with these weights."""
        weights = {name.replace("feed_forward.", self._feed_forward): w for name, w in weights.items()}
        return functional_call(self.block, weights, (x,), tie_weights=False)

    def forward(self, x: Tensor) -> Tensor:
        for weights in self.schedule():
            x = self.step(weights, x)
        return x
