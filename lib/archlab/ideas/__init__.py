"""The built-in ideas, a folder each. Deleting a folder and its line here leaves the rest working."""

# Beside each is the digest of its released source. While a folder differs from that, its runs get other ids.
IDEAS = {
    "favor": "691eeab4c5fb436d",
    "linear_attention": "868b066d29fb6a79",
    "feedback": "50bcb3ee8e5fcdd7",
    "orthogonality": "5c9adda50579140a",
    "curvature": "47aac34730eb8d20",
    "poh": "084779e3fce93909",
    "depth_as_time": "9250941a978e07a3",
    "known": "2ac45f724e0bb60b",
}
