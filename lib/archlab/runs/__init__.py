"""Runs: what a variant's name stands for, its settings, what identifies a result, and the store."""
