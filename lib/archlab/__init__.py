"""archlab: does this transformer idea really work? The names below are the public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from archlab.errors import ArchlabError, ArchlabWarning

if TYPE_CHECKING:
    from archlab.data.corpus import load_corpus
    from archlab.diagnostics.audit import audit
    from archlab.diagnostics.inner_log import InnerLoopLogger, InnerStepRow, grad_global_norm
    from archlab.models.attention.favor import favor_attention
    from archlab.models.attention.geodesic import geodesic_distance
    from archlab.models.attention.routing import HeadRouter
    from archlab.models.poh import IterRefiner, PoHBlock, PoHConfig, PoHStack
    from archlab.studies.compare import compare
    from archlab.studies.statistics import judge
    from archlab.studies.sweeps import sweep
    from archlab.training.parsers import annotate, score_parser, train_parser
    from archlab.training.pretrained import load_pretrained
    from archlab.training.register import register
    from archlab.training.runs import list_runs, load_run
    from archlab.training.settings import variants
    from archlab.training.train import build, train

__version__ = "0.1.0"
__all__ = [
    "ArchlabError",
    "ArchlabWarning",
    "HeadRouter",
    "InnerLoopLogger",
    "InnerStepRow",
    "IterRefiner",
    "PoHBlock",
    "PoHConfig",
    "PoHStack",
    "annotate",
    "audit",
    "build",
    "compare",
    "favor_attention",
    "geodesic_distance",
    "grad_global_norm",
    "judge",
    "list_runs",
    "load_corpus",
    "load_pretrained",
    "load_run",
    "register",
    "score_parser",
    "sweep",
    "train",
    "train_parser",
    "variants",
]

# Imported on first use, so that `archlab --help` and `judge` do not wait for torch.
_HOMES = {
    "HeadRouter": "models.attention.routing",
    "InnerLoopLogger": "diagnostics.inner_log",
    "InnerStepRow": "diagnostics.inner_log",
    "IterRefiner": "models.poh",
    "PoHBlock": "models.poh",
    "PoHConfig": "models.poh",
    "PoHStack": "models.poh",
    "annotate": "training.parsers",
    "audit": "diagnostics.audit",
    "build": "training.train",
    "compare": "studies.compare",
    "favor_attention": "models.attention.favor",
    "geodesic_distance": "models.attention.geodesic",
    "grad_global_norm": "diagnostics.inner_log",
    "judge": "studies.statistics",
    "list_runs": "training.runs",
    "load_corpus": "data.corpus",
    "load_pretrained": "training.pretrained",
    "load_run": "training.runs",
    "register": "training.register",
    "score_parser": "training.parsers",
    "sweep": "studies.sweeps",
    "train": "training.train",
    "train_parser": "training.parsers",
    "variants": "training.settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'archlab' has no attribute {name!r}")
    return getattr(import_module(f"archlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
