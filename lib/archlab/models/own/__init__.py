"""Layers that users write: what identifies their code, how it reaches workers, and how it sits in a block."""
