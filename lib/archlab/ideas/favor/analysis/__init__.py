"""Measurements, pictures and benchmarks. Training uses nothing here, so an edit retrains nothing."""
