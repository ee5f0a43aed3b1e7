"""What a user's parts reach only by running: files, environment variables, and modules found by name.

A fingerprint follows what the code refers to. The rest is found by watching the parts at work.
"""

import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from archlab.errors import ArchlabError
from archlab.files import json_hash
from archlab.model.code import Code
from archlab.model.copying import pickled
from archlab.model.fingerprint import Fingerprint, is_installed
from archlab.variant.watching import Watch, content_hash


class UnforeseenError(ArchlabError):
    """A run used something that its id does not cover, so nothing of it may be kept from then on."""


def _digest(kind: str, name: str) -> str | None:
    """As it is now. None if it is not here."""
    if kind == "variable":
        return json_hash(os.environ.get(name))
    if kind == "file":
        return content_hash(name)
    with suppress(ImportError):
        return Fingerprint(importlib.import_module(name)).digest
    return None


@dataclass(frozen=True)
class Dependencies:
    """`digests` is stored with a run, under keys such as `file PATH`. The rest travels only to workers."""

    digests: Mapping[str, str] = field(default_factory=dict)
    modules: bytes | None = None
    variables: Mapping[str, str | None] = field(default_factory=dict)
    known: frozenset[tuple[str, str]] = frozenset()  # the functions that the fingerprints cover

    @classmethod
    def of(cls, code: Code, work: Callable[[], None]) -> "Dependencies":
        """What this code uses during the `work`."""
        fingerprints = [*map(Fingerprint, code.load().values())]
        if not any(one.definitions for one in fingerprints):  # all of it is installed
            return cls()
        for _ in range(2):  # again if it wrote a file, which from now on it may read instead
            # `rehearse` reports a fault, where the run is trained. The run itself is watched too.
            with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
                (watch := Watch()).run(work, closely=True)
            if None not in watch.files.values():
                break
        return cls._found(watch, fingerprints)

    @classmethod
    def _found(cls, watch: Watch, fingerprints: list[Fingerprint]) -> "Dependencies":
        known = frozenset(name for one in fingerprints for name in one.functions)
        names = _unforeseen_modules(watch, known).union(*(one.imported for one in fingerprints))
        # An import goes through the packages above a module.
        names |= {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}
        modules = {name: sys.modules[name] for name in sorted(names) if name in sys.modules}
        whole = [*map(Fingerprint, modules.values())]
        variables = sorted(watch.variables)
        digests = {f"file {path}": x for path, x in watch.files.items() if x and x == content_hash(path)}
        digests |= {f"module {name}": one.digest for name, one in zip(modules, whole, strict=True)}
        digests |= {f"variable {name}": json_hash(os.environ.get(name)) for name in variables}
        try:
            copy = pickled(modules) if modules else None
        except Exception as error:
            raise ArchlabError(
                f"your part imports {min(modules)} as it runs, and that cannot be copied ({error}); "
                "import just what it needs, at the top of the file or cell"
            ) from error
        known = known.union(*(one.functions for one in whole))
        return cls(digests, copy, {name: os.environ.get(name) for name in variables}, known)

    @property
    def identity(self) -> list[str]:
        """Without the paths, so that a file may move."""
        return [*self.digests.values()]

    def changed(self, kind: str = "") -> str | None:
        """The first that is here and is not what it was."""
        keys = (key for key in self.digests if key.startswith(kind))
        return next((x for x in keys if _digest(*x.split(" ", 1)) not in (None, self.digests[x])), None)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the modules and variables are as they were, whatever this process holds."""
        self._refuse_edits()
        with ExitStack() as stack:
            for place, values in (
                (sys.modules, pickle.loads(self.modules) if self.modules else {}),
                (os.environ, self.variables),
            ):
                for name, value in values.items():
                    stack.callback(_put, place, name, place.get(name))
                    _put(place, name, value)
            yield

    def _refuse_edits(self) -> None:
        if edited := self.changed("file "):
            raise UnforeseenError(f"the {edited}, which your part reads, has changed meanwhile; call again")

    def check(self, watch: Watch) -> None:
        """Refuse a run that has used something which its id does not cover."""
        files = (path for path, found in watch.files.items() if found and found not in self.identity)
        modules = (x for x in _unforeseen_modules(watch, self.known) if f"module {x}" not in self.digests)
        variables = (f"the variable {x}" for x in watch.variables - self.variables.keys())
        if late := next(chain(files, modules, variables), None):
            self._refuse_edits()
            raise UnforeseenError(
                f"your part first uses {late} partway through training, where an edit to it would go unseen; "
                "read or import it in __init__"
            )


def _put(place: Any, name: str, value: Any) -> None:
    if value is None:
        place.pop(name, None)
    else:
        place[name] = value


def _unforeseen_modules(watch: Watch, known: frozenset[tuple[str, str]]) -> set[str]:
    """Those files of the user's that were imported by name, or in which some other function ran."""
    names = watch.imported | {module for module, _ in watch.ran - known}
    files = (name for name in names - {"__main__"} if getattr(sys.modules.get(name), "__file__", None))
    return {name for name in files if not is_installed(name)}
