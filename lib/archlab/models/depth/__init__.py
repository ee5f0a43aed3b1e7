"""Depth schemes: how blocks are composed into a [B, T, D] -> [B, T, D] map (one file each)."""
