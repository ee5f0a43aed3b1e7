"""Controls for looking inside a trained model."""

from matplotlib.figure import Figure

from archlab.diagnostics.inside import Inside
from archlab.display import anatomy, charts
from archlab.workbook.widgets import Explorer

_SIZES = "size of activations and gradients"


def look_inside(inside: Inside) -> Explorer:
    """A menu of the attention maps of each layer, the sizes by layer, and every activation that is [T, D]."""
    tokens, views = inside.tokens, {}
    for view, measure in (("attention", inside.attention), (_SIZES, inside.sizes)):
        try:
            views[view] = measure()
        except Exception as error:  # a model may have no layers or no attention, and still has activations
            print(f"No {view}: {error}")
    layers = views["attention"].groupby("layer") if "attention" in views else ()
    maps = {f"attention in layer {layer}": rows for layer, rows in layers}
    named = {
        name: x[0].T for name, x in inside.activations.items() if x.ndim == 3 and x.shape[1] == len(tokens)
    }

    def draw(view: str) -> Figure:
        if view in maps:
            heads = {
                f"head {head}" if head >= 0 else "the whole layer": rows.pivot(
                    index="query", columns="key", values="weight"
                )
                for head, rows in maps[view].groupby("head")
            }
            return anatomy.heatmaps(anatomy.grids(heads), "key", "query", "weight", ticks=tokens)
        if view == _SIZES:
            sizes = ["activation_rms", "gradient_rms"]
            return charts.lines(views[view].assign(variant=inside.run.variant), "layer", sizes, "variant")
        return anatomy.heatmaps(
            anatomy.grids({view: named[view][:256]}), "token", "channel", "value", columns=tokens
        )

    return Explorer(draw, view=[*maps, *[_SIZES] * (_SIZES in views), *named])
