"""Dependency parsing: treebanks, the parser, and its task."""
