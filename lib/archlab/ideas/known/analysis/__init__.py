"""Measuring the protocols against the known results."""
