"""Measurements of a model: a module in, a tidy DataFrame out."""
