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
