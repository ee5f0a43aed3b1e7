"""Attention: a layer that owns the projections, and kernels that mix values (one file each)."""
