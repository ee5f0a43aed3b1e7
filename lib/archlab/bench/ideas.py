"""What each built-in idea costs beside its control."""

from typing import Any

import pandas as pd

from archlab.bench.scale import Scale
from archlab.diagnostics.resources import attention_cost, training_memory
from archlab.studies.budgets import step_seconds
from archlab.training.train import Job


def _steps(scale: Scale, entrants: dict[str, dict[str, Any]], **size: Any) -> pd.DataFrame:
    """Each entrant's step, and its ratio to the first's. A label is the variant unless one is given."""
    specs = {label: {"variant": label} | size | changes for label, changes in entrants.items()}
    jobs = {label: Job.read(spec.pop("variant"), scale.characters, spec) for label, spec in specs.items()}
    ms = 1000 * pd.Series(step_seconds(jobs, scale.steps(30)))
    return pd.DataFrame({"entrant": ms.index, "step_ms": ms.array, "time_ratio": (ms / ms.iloc[0]).array})


def attention(scale: Scale) -> pd.DataFrame:
    """FAVOR+ beside torch's fused causal attention, forward and backward: H=4, head width 32, M=128."""
    table = attention_cost([2048, 4096, 8192], repeats=scale.steps(9))
    fused = table[table.kernel == "fused softmax"].set_index("length").ms
    return table.assign(
        speedup=table.length.map(fused) / table.ms, kib_per_token=1024 * table.mib / table.length
    )


def feedback(scale: Scale) -> pd.DataFrame:
    """Time and peak memory of each learning rule, at 6 layers and at 2."""
    entrants: dict[str, dict[str, Any]] = {"favor-ortho": {}}
    entrants["favor-ortho, checkpointed"] = {"variant": "favor-ortho", "learning_rule": "checkpointed"}
    entrants |= {name: {} for name in ("okadfa-hybrid", "okadfa", "favor-twin", "dfa-fitted", "favor-local")}
    tables = []
    for depth in (6, 2):
        table = _steps(scale, entrants, n_layers=depth)
        mib = pd.Series(
            training_memory(
                **{"variant": label} | changes,
                corpus=scale.characters,
                n_layers=depth,
            )
            for label, changes in entrants.items()
        )
        tables.append(table.assign(n_layers=depth, mib=mib, memory_ratio=mib / mib[0]))
    return pd.concat(tables, ignore_index=True)


def curvature(scale: Scale) -> pd.DataFrame:
    """A step of curved attention beside baseline's, at d=128, L=6, H=8, T=128."""
    names = ("baseline", "geometric-twin", "geometric", "geometric-flat", "geometric-zero")
    return _steps(scale, {name: {} for name in names}, n_layers=6, n_heads=8, max_seq_len=128)


def routing(scale: Scale) -> pd.DataFrame:
    """A step of Pointer-over-Heads beside its twin's, at the default size."""
    return _steps(scale, {name: {} for name in ("poh-twin", "poh", "poh-topk", "poh-refine", "poh-full")})


def depth(scale: Scale) -> pd.DataFrame:
    """A step of each depth scheme beside baseline's, at d=128, L=6."""
    names = ("baseline", "tied", "time-indexed", "time-indexed-ssm", "neural-ode")
    return _steps(scale, {name: {} for name in names}, n_layers=6)
