"""Controls for looking inside a trained model."""

from collections.abc import Callable
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from archlab.diagnostics.inside import Inside
from archlab.display import anatomy, charts
from archlab.workbook.widgets import Explorer

_MOST_CHANNELS = 256


def _attention(layer: pd.DataFrame, tokens: list[str]) -> Figure:
    heads = {}
    for head, rows in layer.groupby("head"):
        title = f"head {head}" if head >= 0 else "the whole layer"
        heads[title] = rows.pivot(index="query", columns="key", values="weight")
    return anatomy.heatmaps(anatomy.grids(heads), "key", "query", "weight", ticks=tokens)


def _activation(name: str, x: Tensor, tokens: list[str]) -> Figure:
    """`x` is [1, T, D]."""
    cells = anatomy.grids({name: x[0].T[:_MOST_CHANNELS]})
    return anatomy.heatmaps(cells, "token", "channel", "value", columns=tokens)


def look_inside(inside: Inside) -> Explorer:
    """A menu of the attention maps of each layer, the sizes by layer, and every activation that is [T, D]."""
    views: dict[str, Callable[[], Figure]] = {}
    # A user's model may have no attention, or no layers, and still has activations.
    try:
        for layer, rows in inside.attention().groupby("layer"):
            views[f"attention in layer {layer}"] = partial(_attention, rows, inside.tokens)
    except Exception as error:
        print(f"No attention: {error}")
    name = "size of activations and gradients"
    try:
        sizes = inside.sizes().assign(variant=inside.run.variant)
        views[name] = partial(charts.lines, sizes, "layer", ["activation_rms", "gradient_rms"], "variant")
    except Exception as error:
        print(f"No {name}: {error}")
    for name, x in inside.activations.items():
        if x.ndim == 3 and x.shape[1] == len(inside.tokens):
            views[name] = partial(_activation, name, x, inside.tokens)
    return Explorer(lambda view: views[view](), view=list(views))
