from typing import Any


class Cache:
    """What a model remembers between calls while generating.

    Slots go out in the order that layers ask, not by module, so a block that runs at several
    depths gets a slot for each.
    """

    def __init__(self) -> None:
        self.length = 0
        self._slots: list[dict[str, Any]] = []
        self._taken = 0

    def slot(self) -> dict[str, Any]:
        if self._taken == len(self._slots):
            self._slots.append({})
        self._taken += 1
        return self._slots[self._taken - 1]

    def advance(self, n_tokens: int) -> None:
        """End one pass through the model."""
        self.length += n_tokens
        self._taken = 0
