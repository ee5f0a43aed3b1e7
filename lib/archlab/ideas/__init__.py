"""The built-in ideas, a folder each. Deleting a folder and its line here leaves the rest working."""

# Beside each is the digest of its released source. While a folder differs from that, its runs get other ids.
IDEAS = {
    "favor": "b7ca10c88e4690fa",
    "feedback": "8f81991e770bcb1a",
    "orthogonality": "5c9adda50579140a",
    "curvature": "65c180cffc4d87a3",
    "poh": "f2d223014c0b8a2e",
    "depth_as_time": "b92f580957f8feb6",
}
