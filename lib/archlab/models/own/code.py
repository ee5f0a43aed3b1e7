"""Users' classes by fingerprint, each with a copy that later edits cannot reach."""

import io
import pickle
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cloudpickle

from archlab.errors import ArchlabError
from archlab.models.own.fingerprint import Fingerprint, is_cached_function


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_cached_function(value):  # pickle would look for it by name
            return _cached, (value.__wrapped__,)
        recipe = super().reducer_override(value)
        if isinstance(value, type) and isinstance(recipe, tuple):
            # With its tracking id, loading a class would overwrite the live one and freeze its globals.
            given = (None if isinstance(x, str) and re.fullmatch("[0-9a-f]{32}", x) else x for x in recipe[1])
            return recipe[0], tuple(given), *recipe[2:]
        return recipe


def _cached(function: Any) -> Any:
    return lru_cache(function)


def _pickled(kind: type, modules: set[str]) -> bytes:
    buffer = io.BytesIO()
    with ExitStack() as by_value:  # a worker may lack the user's modules, or hold older ones
        for name in (modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(buffer).dump(kind)
    return buffer.getvalue()


@dataclass(frozen=True)
class Code:
    """A class as it was when a run was asked for. Only `copy` travels to workers, and it is never stored."""

    fingerprint: str
    copy: bytes | None
    fault: str  # why there is no copy
    live: type | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.fingerprint, self.copy, self.fault, None)

    def load(self) -> type:
        """The user's own class while it is unchanged, and otherwise the copy."""
        if self.live is not None and Fingerprint(self.live).digest == self.fingerprint:
            return self.live
        if self.copy is None:
            raise ArchlabError(
                f"{self.fault}; it can train only with workers=1, while nothing that it refers to changes"
            )
        kind: type = pickle.loads(self.copy)
        return kind


KNOWN: dict[str, Code] = {}


def capture(kind: type) -> Code:
    """Note a class, and all that it refers to, as they are now."""
    found, copy, fault = Fingerprint(kind), None, ""
    known = KNOWN.get(found.digest)
    if known is None or known.live is not kind:
        try:
            copy = _pickled(kind, found.modules)
        except Exception as error:
            fault = f"{kind.__name__} refers to something that cannot be copied ({error})"
        KNOWN[found.digest] = Code(found.digest, copy, fault, kind)
    return KNOWN[found.digest]
