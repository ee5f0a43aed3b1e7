"""Users' classes and functions by fingerprint, with a copy that later edits cannot reach."""

import inspect
import pickle
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from archlab.errors import ArchlabError
from archlab.model.base_config import Part
from archlab.model.copying import pickled
from archlab.model.fingerprint import Fingerprint
from archlab.model.slots import name_of, underlying


def changed(code: dict[str, Any]) -> bool:
    """Whether anything here is no longer what its fingerprint stands for."""
    return any(Fingerprint(part).digest != digest for digest, part in code.items())


@dataclass(frozen=True)
class Code:
    """A variant's parts as they were when a run was asked for, by fingerprint.

    They are copied together, so that they still share their classes and globals. Only `copy` travels to
    workers, and it is never stored.
    """

    fingerprints: frozenset[str]
    copy: bytes | None
    fault: str  # why there is no copy
    live: dict[str, Any] | None
    used_up: bool = False  # training would change the user's own objects, so it always gets a copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.fingerprints, self.copy, self.fault, None)

    def load(self, fresh: bool = False) -> dict[str, Any]:
        """The user's own objects while they are unchanged, and otherwise, or if `fresh`, a new copy."""
        if self.live is not None and not ((fresh or self.used_up) and self.copy) and not changed(self.live):
            return self.live
        if self.copy is None:
            raise ArchlabError(
                f"{self.fault}; it can train only with workers=1, while nothing that it refers to changes"
            )
        return dict(pickle.loads(self.copy))


KNOWN: dict[frozenset[str], Code] = {}


def capture(*parts: Any) -> list[str]:
    """Note these parts, and all that they refer to, as they are now. Returns their fingerprints."""
    found = [Fingerprint(part) for part in parts]
    live = {one.digest: part for one, part in zip(found, parts, strict=True)}
    known, copy, fault = KNOWN.get(frozenset(live)), None, ""
    if live and (known is None or known.live != live):
        try:
            copy = pickled(live)
        except Exception as error:
            fault = f"{' or '.join(map(name_of, parts))} refers to something that cannot be copied ({error})"
        objects = any(not inspect.isroutine(x) and not inspect.isclass(x) for x in map(underlying, parts))
        used_up = objects or any(one.wears for one in found)
        KNOWN[frozenset(live)] = Code(frozenset(live), copy, fault, live, used_up)
    return [one.digest for one in found]


def code_of(parts: Collection[Part]) -> Code | None:
    """The smallest captured set that holds all these parts."""
    wanted = {part.code for part in parts}
    return min((x for x in KNOWN.values() if wanted and wanted <= x.fingerprints), key=_size, default=None)


def _size(code: Code) -> int:
    return len(code.fingerprints)


def load(needed: Collection[Part], others: Collection[Part] = (), fresh: bool = False) -> dict[str, Any]:
    """The code of the `needed` parts, in one piece with that of the `others` if that is known too."""
    if code := code_of([*needed, *others]) or code_of(needed):
        return code.load(fresh)
    loaded: dict[str, Any] = {}
    for part in needed:  # these were never captured together
        if not (code := code_of([part])):
            raise ArchlabError(
                f"this model needs the {part.slot} {part.name} as it was written then, and a run stores no "
                "code; register that version, or pass layer= to load_run (--layer FILE.py:NAME)"
            )
        loaded = code.load(fresh) | loaded
    return loaded
