"""Each parameter's role, which decides its optimizer, its learning rate and its weight decay."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from archlab.errors import ArchlabError, unknown
from archlab.model.parts import PartModule, all_parts
from archlab.model.start import matrices
from archlab.model.transformer import Block
from archlab.training.config import TrainingConfig

# Muon trains the first two. `other` is any further tensor of two or more dimensions, such as an untied head.
ROLES = ("matrix", "stack", "embedding", "router", "vector", "other")
FOR_MUON = ("matrix", "stack")
_DIMENSIONS = {"matrix": 2, "stack": 3}
_OPTIMIZERS = {"muon": "matrix", "adamw": "other"}  # what a class's `optimizers` may say
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # whose gains may have several dimensions


def _plain_role(weight: Tensor) -> str:
    """A gain is often shaped to broadcast, as [1, 1, D] is."""
    return "other" if sum(size > 1 for size in weight.shape) > 1 else "vector"


def _named(module: nn.Module, roles: Mapping[str, str], source: str) -> Iterator[tuple[Tensor, str]]:
    """`roles` is by the name of a parameter or a submodule, with "" for all. A later entry wins."""
    named = dict(module.named_parameters())
    for part, role in roles.items():
        weights = [x for name, x in named.items() if not part or f"{name}.".startswith(f"{part}.")]
        if not weights:
            raise unknown(f"parameter in {type(module).__name__}.{source}:", part, named)
        fitting = [x for x in weights if x.ndim == _DIMENSIONS.get(role, x.ndim)]
        if not fitting:
            raise ArchlabError(
                f"Muon trains matrices, and {type(module).__name__}.{part} has none with the "
                f"{_DIMENSIONS[role]} dimensions of a {role}"
            )
        yield from ((x, _plain_role(x) if role == "other" else role) for x in fitting)


def _declared(module: nn.Module, by_user: bool) -> Iterator[tuple[Tensor, str]]:
    """What a module's `parameter_roles` says, if a user wrote that, or else if archlab did."""
    roles: Any = getattr(module, "parameter_roles", {})
    writers = (kind for kind in type(module).__mro__ if vars(kind).get("parameter_roles") is roles)
    if roles and by_user != any(kind.__module__.startswith("archlab.") for kind in writers):
        if by_user and (stray := [role for role in dict(roles).values() if role not in ROLES]):
            raise unknown(f"role in {type(module).__name__}.parameter_roles:", stray[0], ROLES)
        yield from _named(module, roles, "parameter_roles")


def _hidden(part: PartModule) -> Iterator[Tensor]:
    """The matrices of a part's linear layers, but for any that give logits."""
    for name, weight in matrices(part.theirs()).items():
        guesses = part.part.slot == "loss" and len(weight) == part.vocab_size
        if not guesses and name not in getattr(part, "heads", ()):
            yield weight


def _chosen(part: PartModule) -> Iterator[tuple[Tensor, str]]:
    chosen = dict(getattr(part.own, "optimizers", {}))
    if stray := [name for name in chosen.values() if name not in _OPTIMIZERS]:
        raise unknown("optimizer", stray[0], _OPTIMIZERS)
    if chosen:
        yield from _named(part.own, {key: _OPTIMIZERS[name] for key, name in chosen.items()}, "optimizers")
    for _, module in part.theirs():
        yield from _declared(module, by_user=True)


def by_role(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The parameters that learn. Each rule below overrides those before it."""
    parts, modules = all_parts(model), list(model.modules())
    inside = (layer for block in modules if isinstance(block, Block) for layer in block.modules())
    role: dict[Any, str] = {layer.weight: "matrix" for layer in inside if isinstance(layer, nn.Linear)}
    role |= {weight: "matrix" for part in parts for weight in _hidden(part)}
    role |= {weight: its for module in modules for weight, its in _declared(module, by_user=False)}
    role |= {layer.weight: "embedding" for layer in modules if isinstance(layer, nn.Embedding)}
    role |= {x: "vector" for norm in modules if isinstance(norm, _NORMS) for x in norm.parameters()}
    role |= {weight: its for part in parts for weight, its in _chosen(part)}
    found = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            found[role.get(weight, _plain_role(weight))].append(weight)
    return found


def lr_scale(role: str, settings: TrainingConfig) -> float:
    """A role's learning rate over `lr`."""
    if role in FOR_MUON:
        return settings.muon_lr_scale if settings.optimizer == "muon" else 1.0
    return getattr(settings, f"{role}_lr_scale", 1.0)


def _listed(module: nn.Module, method: str) -> list[str]:
    names: Any = getattr(module, method, ())
    names = names() if callable(names) else names
    return [names] if isinstance(names, str) else [*(names or ())]


def _undecayed(model: nn.Module) -> Iterator[Tensor]:
    """The parameters that are marked as free of weight decay, in the ways that Mamba, S4 and timm use."""
    for weight in model.parameters():
        if (
            getattr(weight, "_no_weight_decay", False)
            or getattr(weight, "_optim", {}).get("weight_decay") == 0
        ):
            yield weight
    for module in model.modules():
        patterns = ["*"] if getattr(module, "_no_weight_decay", False) else []
        patterns += [f"{name}{rest}" for name in _listed(module, "no_weight_decay") for rest in ("", ".*")]
        patterns += [f"*{word}*" for word in _listed(module, "no_weight_decay_keywords")]
        for name, weight in module.named_parameters(remove_duplicate=False) if patterns else ():
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                yield weight


def fused_qkv(model: nn.Module) -> dict[Tensor, list[int]]:
    """Each matrix that holds q, k and v together, and how many of its rows each of them has."""
    found: dict[Tensor, list[int]] = {}
    hidden = set(by_role(model)["matrix"])
    for holder in model.modules():
        own = matrices([("", holder), *holder.named_children()])
        for name, weight in own.items():
            rows, width = weight.shape[0], weight.shape[-1]
            back = {other.shape[-1] for other in own.values() if other is not weight and len(other) == width}
            # q is as wide as the input of the layer that leads back. A feed-forward's takes all the rows.
            sizes = [q for q in back if rows == 3 * q and rows not in back]
            if "qkv" in name.lower():  # then k and v may have fewer heads
                sizes += sorted(q for q in back if q < rows <= 3 * q and (rows - q) % 2 == 0)
            if sizes and weight in hidden:
                found[weight] = [sizes[0], *[(rows - sizes[0]) // 2] * 2]
    return found


def parameter_groups(
    model: nn.Module, settings: TrainingConfig, pieces: Mapping[Tensor, Sequence[nn.Parameter]] = {}
) -> list[dict[str, Any]]:
    """The groups that every optimizer is given: one for each role, and another for its undecayed weights.

    A weight that has `pieces` is replaced by them.
    """
    undecayed, groups = set(_undecayed(model)), defaultdict[tuple[str, bool], list[nn.Parameter]](list)
    for role, weights in by_role(model).items():
        for weight in weights:
            groups[role, role != "vector" and weight not in undecayed] += pieces.get(weight, [weight])
    return [
        {"params": weights, "role": role, "lr": settings.lr * lr_scale(role, settings)}
        | {"decays": decays, "weight_decay": settings.weight_decay if decays else 0.0}
        for (role, decays), weights in groups.items()
    ]
