"""The table of moved names. An import path that was released keeps working through it.

`runs/migrate.py` also reads it backwards, since a stored fingerprint may name a class by its first path.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Each old module, and where it is now.
MODULES = {
    "bench.ideas": "bench.steps",
    "data.conllu": "tasks.parsing.conllu",
    "data.generated": "tasks.symbols",
    "data.grammar": "tasks.parsing.grammar",
    "data.lexicon": "tasks.parsing.lexicon",
    "data.treebank": "tasks.parsing.treebank",
    "diagnostics.dynamics": "ideas.depth_as_time.analysis.dynamics",
    "diagnostics.geometry": "ideas.curvature.analysis.geometry",
    "diagnostics.gradients": "ideas.feedback.analysis.gradients",
    "diagnostics.graphs": "ideas.curvature.analysis.graphs",
    "diagnostics.inner_log": "ideas.poh.analysis.inner_log",
    "diagnostics.refinement": "ideas.poh.analysis.passes",
    "diagnostics.similarity": "ideas.favor.analysis.similarity",
    "display.curvature": "ideas.curvature.analysis.plots",
    "models.attention.favor": "ideas.favor.kernel",
    "models.attention.features": "ideas.favor.features",
    "models.attention.geodesic": "ideas.curvature.geodesic",
    "models.attention.geometric": "ideas.curvature.kernel",
    "models.attention.routing": "ideas.poh.routing",
    "models.attention.similarity": "models.attention.watch",
    "models.depth": "ideas.depth_as_time",
    "models.depth.generators": "ideas.depth_as_time.generators",
    "models.depth.recurrent": "tasks.parsing.recurrent",
    "models.depth.refinement": "ideas.poh.refinement",
    "models.depth.shared": "ideas.depth_as_time.shared",
    "models.depth.stacked": "models.stack",
    "models.depth.trace": "ideas.poh.trace",
    "models.own": "models.parts",
    "models.own.code": "models.parts.code",
    "models.own.fingerprint": "models.parts.fingerprint",
    "models.parser": "tasks.parsing.network",
    "models.poh": "ideas.poh.modules",
    "models.state_space": "ideas.depth_as_time.state_space",
    "models.trees": "tasks.parsing.trees",
    "studies.entrants": "studies.lineup",
    "studies.gate": "studies.audits",
    "training.feedback": "ideas.feedback.matrices",
    "training.generated": "tasks.generated",
    "training.language": "tasks.language",
    "training.layer_files": "runs.part_files",
    "training.numerics": "runs.numerics",
    "training.parsers": "runs.parsers",
    "training.parsing": "tasks.parsing.task",
    "training.penalties": "ideas.orthogonality.penalty",
    "training.pretrained": "runs.pretrained",
    "training.register": "runs.register",
    "training.registry": "runs.registry",
    "training.runs": "runs.run",
    "training.settings": "runs.settings",
    "training.store": "runs.store",
    "training.tasks": "tasks.selection",
    "training.train": "runs.train",
    "training.variants": "runs.variants",
}
# Names that did not go with their module, as `old module:name`.
NAMES = {
    "diagnostics.resources:attention_cost": "ideas.favor.analysis.bench:attention_cost",
    "models.attention.similarity:fidelity": "ideas.favor.monitor:fidelity",
    "diagnostics.similarity:with_kernel": "diagnostics.kernels:with_kernel",
    "models.config:Layer": "models.base_config:Part",
    "models.cache:Awake": "models.cache:TokenSubset",
    "training.layer_files:class_in_file": "runs.part_files:part_in_file",
    "training.rules:Blockwise": "ideas.feedback.rule:Blockwise",
}
# What the ideas released as `archlab.NAME`.
TOP_LEVEL = {
    "favor_attention": "ideas.favor.kernel",
    "geodesic_distance": "ideas.curvature.geodesic",
    "HeadRouter": "ideas.poh.routing",
    **dict.fromkeys(("IterRefiner", "PoHBlock", "PoHConfig", "PoHStack"), "ideas.poh.modules"),
    **dict.fromkeys(("InnerLoopLogger", "InnerStepRow", "grad_global_norm"), "ideas.poh.analysis.inner_log"),
}
# What a learning rule's tensors are called in a run's folder, and on a `Run`.
RULE_STATE = "feedback"

_OLD_MODULES = {f"archlab.{new}": f"archlab.{old}" for old, new in MODULES.items()}
_OLD_NAMES = {f"archlab.{new}": f"archlab.{old}" for old, new in NAMES.items()}


def first_module(module: str) -> str:
    return _OLD_MODULES.get(module, module)


def first_name(module: str, name: str) -> tuple[str, str]:
    """The module and the qualified name under which a class or function was first released."""
    top, dot, rest = name.partition(".")
    home, _, top = _OLD_NAMES.get(f"{module}:{top}", f"{first_module(module)}:{top}").partition(":")
    return home, top + dot + rest


def departed(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module that some of its names have left."""

    def find(name: str) -> Any:
        if new := NAMES.get(f"{first_module(module).removeprefix('archlab.')}:{name}"):
            return resolve_name(f"archlab.{new}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class OldPaths:
    """An import hook that answers an old module's name with the new module itself."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        known = name.startswith("archlab.") and name.removeprefix("archlab.") in MODULES
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("archlab.")
        # An old package stays an empty one, since its modules went separate ways.
        if not any(other.startswith(f"{old}.") for other in MODULES):
            sys.modules[module.__name__] = import_module(f"archlab.{MODULES[old]}")
