"""Corpora: finding, reading, tokenizing and caching text."""
