"""A user's kernel or mixer, fitted into a block."""

import copy
import inspect
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archlab.errors import ArchlabError, unknown
from archlab.models.attention.masks import Mask
from archlab.models.cache import Awake, Cache, unwrap
from archlab.models.config import ModelConfig
from archlab.models.own.code import KNOWN

_OPTIMIZERS = ("muon", "adamw")
_STOCK = {nn.Linear.reset_parameters.__code__, nn.MultiheadAttention._reset_parameters.__code__}


def named_arguments(kind: type) -> dict[str, inspect.Parameter]:
    """Those of the constructor, after the two sizes."""
    arguments = list(inspect.signature(kind).parameters.values())
    sizes = [one for one in arguments[:2] if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return {one.name: one for one in arguments if one not in sizes and one.kind != one.VAR_POSITIONAL}


def unset_arguments(kind: type, options: Collection[str]) -> list[str]:
    """Those with no default and no option. Each takes the network's setting of that name."""
    needed = (one for one in named_arguments(kind).values() if one.kind != one.VAR_KEYWORD)
    return [one.name for one in needed if one.default is one.empty and one.name not in options]


class _UsualStart(TorchFunctionMode):
    """Notes the values that torch's own layers give their parameters, to tell them from a user's."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, nn.Parameter) and not nn.parameter.is_lazy(result):
            callers = {frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())}
            self.values |= {result: result.detach().clone()} if callers & _STOCK else {}
        return result

    def untouched(self, weight: Tensor) -> bool:
        learns = weight in self.values and weight.requires_grad and not weight.is_meta
        return learns and torch.equal(weight, self.values[weight])


def _matrices(own: nn.Module) -> list[nn.Parameter]:
    layers = (layer for layer in own.modules() if isinstance(layer, nn.Linear | nn.MultiheadAttention))
    found = (layer.weight if isinstance(layer, nn.Linear) else layer.in_proj_weight for layer in layers)
    return [weight for weight in found if isinstance(weight, nn.Parameter)]


class Own(nn.Module):
    """Builds the user's layer as `own`, checks what it returns, and passes on its auxiliary loss."""

    def __init__(self, config: ModelConfig, *sizes: int) -> None:
        super().__init__()
        assert config.layer is not None
        self.layer = config.layer
        self.auxiliary_loss: Tensor | None = None
        if self.layer.code not in KNOWN:
            raise ArchlabError(
                f"this model needs the {self.layer.kind} {self.layer.name} as it was written then, and a run "
                "stores no code; register that version, or pass layer= to load_run (--layer FILE.py:CLASS)"
            )
        kind = KNOWN[self.layer.code].load()
        known = config.model_dump() | {"d_ff": config.ff_width, "head_dim": config.head_dim}
        options = {
            name: known[name] for name in unset_arguments(kind, self.layer.options)
        } | self.layer.options
        # Its draws leave the rest of the model as its twin's starts.
        with torch.random.fork_rng([]):
            with self._blamed("cannot be built"), _UsualStart() as start:
                self.own: nn.Module = kind(*sizes, **copy.deepcopy(options))
            if any(map(nn.parameter.is_lazy, self.own.parameters())):
                raise ArchlabError(f"{self.layer.name} has a lazy layer; give that its sizes")
            self._ours = list(filter(start.untouched, _matrices(self.own)))
            for weight in self._ours:
                nn.init.normal_(weight, std=config.init_std)
        for layer in self.own.modules():
            if isinstance(layer, nn.Linear) and start.untouched(layer.bias):
                nn.init.zeros_(layer.bias)
        self.for_muon()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"auxiliary_loss": None}  # a tensor in a graph cannot be copied

    def for_muon(self) -> list[nn.Parameter]:
        """The matrices of linear layers, unless the layer's `optimizers` says otherwise."""
        chosen, named = dict.fromkeys(_matrices(self.own)), dict(self.own.named_parameters())
        for part, optimizer in dict(getattr(self.own, "optimizers", {})).items():
            weights = [weight for name, weight in named.items() if f"{name}.".startswith(f"{part}.")]
            if not weights:
                raise unknown(f"parameter in {self.layer.name}.optimizers:", part, named)
            if optimizer not in _OPTIMIZERS:
                raise unknown("optimizer", optimizer, _OPTIMIZERS)
            if optimizer == "adamw":
                chosen = {weight: None for weight in chosen if weight not in set(weights)}
            elif matrices := [weight for weight in weights if weight.ndim == 2]:
                chosen |= dict.fromkeys(matrices)
            else:
                raise ArchlabError(f"Muon trains matrices, and {self.layer.name}.{part} has none")
        return list(chosen)

    @contextmanager
    def _blamed(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            theirs = traceback.extract_tb(error.__traceback__)[2:]  # after this frame and its caller's
            mine = [frame for frame in theirs if "site-packages" not in frame.filename]
            mine = [frame for frame in mine if frame.name != "__torch_function__"]
            where = f" at line {mine[-1].lineno}, in {mine[-1].name}" if mine else ""
            reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            raise ArchlabError(f"{self.layer.name} {doing}{where}: {reason}") from error

    def _call(self, like: Tensor, *given: Tensor, **named: Tensor) -> Tensor:
        with self._blamed("fails"):
            output = self.own(*given, **named)
        if not isinstance(output, Tensor) or output.shape != like.shape:
            shape = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ArchlabError(f"{self.layer.name} should return a tensor {list(like.shape)}, not {shape}")
        losses = []
        for part in self.own.modules():
            if (loss := vars(part).get("auxiliary_loss")) is not None:
                if not isinstance(loss, Tensor | int | float) or torch.as_tensor(loss).numel() != 1:
                    raise ArchlabError(f"the auxiliary_loss of {self.layer.name} should be one number")
                losses.append(torch.as_tensor(loss, device=like.device).reshape(()))
                vars(part)["auxiliary_loss"] = losses[-1].detach()  # so that it is counted once
        self.auxiliary_loss = torch.stack(losses).sum() if losses else None
        return output


class OwnKernel(Own):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.n_heads, config.head_dim)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]."""
        # Copies where needed, so that `.view` works on them.
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return self._call(q, q, k, v, mask.dense(q.shape[-2], k.shape[-2], q.device))


class OwnAttention(Own):
    """A mixer, in place of the whole attention layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.d_model, config.n_heads)

    @torch.no_grad()
    def start_from(self, rows: Tensor) -> None:
        """Deal the twin's W_Q, W_K, W_V and W_O [4D, D] out to the matrices that fit, so that seeds pair."""
        for weight in self._ours:
            if (
                weight.shape[1] == rows.shape[1]
                and len(weight) <= len(rows)
                and len(weight) % rows.shape[1] == 0
            ):
                weight.copy_(rows[: len(weight)])
                rows = rows[len(weight) :]

    def forward(self, x: Tensor, mask: Mask, cache: Cache | Awake | None = None) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        awake, _ = unwrap(cache)
        x = awake.spread(x) if awake else x
        named = {"mask": mask.dense(x.shape[1], x.shape[1], x.device)} if self.layer.masked else {}
        if not named and (mask.padding is not None or mask.custom is not None):
            raise ArchlabError(f"{self.layer.name} cannot hide tokens; give its forward a `mask` argument")
        mixed = self._call(x, x, **named)
        return awake.gather(mixed) if awake else mixed
