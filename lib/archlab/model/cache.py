from typing import Any

from torch import Tensor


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


class TokenSubset:
    """The tokens that take part in a pass through the stack. Blocks get only those, as [1, N, D].

    A token that has dropped out is still attended to, through the keys and values of its last pass.
    """

    def __init__(self, batch: int, length: int, cache: Cache | None) -> None:
        self.shape, self.cache = (batch, length), cache
        self.rows: Tensor | None = None  # among the B·T tokens; None on the first pass, when all take part
        self._held = Cache()

    def next_pass(self, rows: Tensor) -> None:
        self.rows = rows
        self._held.advance(0)

    def spread(self, fresh: Tensor) -> Tensor:
        """[1, N, F] -> [B, T, F], with what this layer gave before for the tokens that have dropped out."""
        slot = self._held.slot()
        slot["all"] = fresh[0] if self.rows is None else slot["all"].index_copy(0, self.rows, fresh[0])
        return slot["all"].unflatten(0, self.shape)

    def gather(self, whole: Tensor) -> Tensor:
        """[B, T, ...] -> [1, N, ...]."""
        flat = whole.flatten(0, 1)
        return (flat if self.rows is None else flat.index_select(0, self.rows))[None]


def unwrap(cache: Cache | TokenSubset | None) -> tuple[TokenSubset | None, Cache | None]:
    """A layer's `cache` argument may also say which tokens take part."""
    return (cache, cache.cache) if isinstance(cache, TokenSubset) else (None, cache)
