"""The built-in ideas, a folder each. Deleting a folder and its line here leaves the rest working."""

IDEAS = [
    "favor",
    "linear_attention",
    "feedback",
    "orthogonality",
    "curvature",
    "poh",
    "depth_as_time",
    "known",
]
# What they offer as `archlab.NAME`, and the module of each.
PUBLIC = {
    "favor_attention": "favor.kernel",
    "geodesic_distance": "curvature.geodesic",
    "HeadRouter": "poh.routing",
    **dict.fromkeys(("IterRefiner", "PoHBlock", "PoHConfig", "PoHStack"), "poh.modules"),
    **dict.fromkeys(("InnerLoopLogger", "InnerStepRow", "grad_global_norm"), "poh.analysis.inner_log"),
}
