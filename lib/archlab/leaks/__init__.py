"""Finding out whether a model sees what it must not: later tokens, or other rows of its batch."""
