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


class Awake:
    """The tokens that have not halted. Blocks get only those, as [1, N, D].

    A halted token is still attended to, through the keys and values of its last pass.
    """

    def __init__(self, batch: int, length: int, cache: Cache | None) -> None:
        self.shape, self.cache = (batch, length), cache
        self.rows: Tensor | None = None  # among the B·T tokens; None on the first pass, when all are awake
        self._held = Cache()

    def next_pass(self, rows: Tensor) -> None:
        self.rows = rows
        self._held.advance(0)

    def spread(self, fresh: Tensor) -> Tensor:
        """[1, N, F] -> [B, T, F], with what this layer gave before for the tokens that have halted."""
        slot = self._held.slot()
        slot["all"] = fresh[0] if self.rows is None else slot["all"].index_copy(0, self.rows, fresh[0])
        return slot["all"].unflatten(0, self.shape)

    def gather(self, whole: Tensor) -> Tensor:
        """[B, T, ...] -> [1, N, ...]."""
        flat = whole.flatten(0, 1)
        return (flat if self.rows is None else flat.index_select(0, self.rows))[None]


def unwrap(cache: Cache | Awake | None) -> tuple[Awake | None, Cache | None]:
    """Under halting, a layer's `cache` argument also says which tokens are awake."""
    return (cache, cache.cache) if isinstance(cache, Awake) else (None, cache)
