"""Slots, and the parts that users write for them: how each is identified, built, started and called."""
