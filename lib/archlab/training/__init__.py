"""One training loop, and the store that keeps its runs."""
