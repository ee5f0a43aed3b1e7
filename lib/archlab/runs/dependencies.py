"""What a user's parts reach only by running: files, environment variables, and modules found by name.

A fingerprint follows what the code refers to. The rest is found by watching the parts at work.
"""

import importlib
import inspect
import os
import pickle
import site
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch

from archlab.errors import ArchlabError
from archlab.files import file_hash, json_hash
from archlab.models.parts.blame import is_users
from archlab.models.parts.copying import pickled
from archlab.models.parts.fingerprint import Fingerprint, is_installed

T = TypeVar("T")
# What these read is code or a cache, and no input: imports, the lines of a warning, compiled kernels, fonts.
_PLUMBING = ("importlib", "linecache", "torch._dynamo", "torch._inductor", "triton", "matplotlib")
_SYSTEM = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
_SYSTEM += ("/proc", "/sys", "/etc", "/usr/share")
_READS_A_VARIABLE, _OF_ENVIRON = type(os.environ).__getitem__.__code__, ("os", "collections.abc")
_OF_TORCHRUN = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"}  # variables that differ within one run
_LARGE = 1 << 24  # bytes, from which a file is hashed once for each time that it is written


class UnforeseenError(ArchlabError):
    """A run used something that its id does not cover, so nothing of it may be kept from then on."""


class Watch:
    """What the user's code used, in the calls that were made through `run`."""

    def __init__(self) -> None:
        self.files: dict[str, str | None] = {}  # the hash of each, or None once the code has written it
        self.ran: set[tuple[str, str]] = set()  # the module and the name of each function
        self.imported: set[str] = set()
        self.variables: set[str] = set()
        self._handed: dict[str, int] = {}  # files, with when each was last changed
        self._theirs: dict[int, bool] = {}

    def run(self, work: Callable[[], T], closely: bool = False) -> T:
        """Files are always seen. `closely` also sees every call, which slows Python down."""
        _listen()
        with watching(self), ExitStack() as stack:
            if closely and inspect.isroutine(sys.getprofile() or print):  # a profiler cannot be put back
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.callback(self._note_handed)
                stack.callback(_closely.pop, self)
                _closely[self] = {*threading.enumerate()}
                stack.callback(sys.setprofile, sys.getprofile())
                sys.setprofile(self._called)
            return work()

    def note(self, name: Any, written: bool) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if self.files.get(path, True) and not any(map(Path(path).is_relative_to, _SYSTEM)):
            with watching(None):
                if written or (found := _hash(path)):
                    self.files[path] = None if written else found

    def _is_theirs(self, frame: FrameType | None) -> bool:
        if frame and id(frame.f_globals) not in self._theirs:
            self._theirs[id(frame.f_globals)] = is_users(frame)
        return frame is not None and self._theirs[id(frame.f_globals)]

    def _called(self, frame: FrameType, event: str, callee: Any) -> None:
        """A compiled library opens its files unseen, so any path that the user's code hands over counts."""
        handed: Iterable[Any] = ()
        if _watch.get() is not self:  # in a callback
            return
        if event == "call" and self._is_theirs(frame):
            self.ran.add((module := frame.f_globals.get("__name__", ""), frame.f_code.co_qualname))
            if frame.f_code.co_name == "<module>" and module not in sys.modules:  # loaded by its path
                handed = [frame.f_code.co_filename]
        elif event == "call" and frame.f_code is _READS_A_VARIABLE:
            callers = (
                x for x, _ in traceback.walk_stack(frame) if x.f_globals.get("__name__") not in _OF_ENVIRON
            )
            if self._is_theirs(next(callers)):
                self.variables |= {frame.f_locals["key"]} - _OF_TORCHRUN
        elif event == "call" and self._is_theirs(frame.f_back):
            handed = frame.f_locals.values() if _is_library(frame.f_globals.get("__name__")) else ()
        elif event == "return" and inspect.ismodule(callee) and self._is_theirs(frame.f_back):
            self.imported.add(callee.__name__)
        elif event == "c_call" and self._is_theirs(frame) and _is_foreign(callee):
            named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            held = getattr(frame.f_locals.get("self"), "__dict__", {}).values()
            handed = *frame.f_locals.values(), *frame.f_code.co_consts, *named, *held
        for path in (x for x in handed if isinstance(x, str | Path) and os.path.isfile(x)):
            self._handed.setdefault(os.path.abspath(path), os.stat(path).st_mtime_ns)

    def _note_handed(self) -> None:
        for path, changed in self._handed.items():
            self.note(path, written=not os.path.isfile(path) or os.stat(path).st_mtime_ns != changed)


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
_closely: dict[Watch, set[threading.Thread]] = {}  # each with the threads that were there before it


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


@cache
def _listen() -> None:
    sys.addaudithook(_opened)  # which Python has no way to take off again


def _opened(event: str, given: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or isinstance(given[0], int):
        return
    started = (watch for watch, before in [*_closely.items()] if threading.current_thread() not in before)
    if (watch := _watch.get(next(started, None))) is None:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame):
            break
        if frame.f_code is Watch.run.__code__ or frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            return
    watch.note(given[0], written=event == "open" and bool(given[2] & (os.O_WRONLY | os.O_TRUNC)))


def _is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] not in sys.stdlib_module_names


def _is_foreign(callee: Any) -> bool:
    """Whether it is a method of an object such as safetensors' `safe_open`, which may stand for a file."""
    kind = type(getattr(callee, "__self__", None))
    if callee.__name__ == "from_file":
        return True
    if kind.__module__ == "builtins":  # where an extension's class is, unless it says otherwise
        return bool(kind.__flags__ & 1 << 9)  # made as its library loaded, unlike Python's own
    return _is_library(kind.__module__) and not kind.__module__.startswith(("torch", "numpy"))


def _hash(path: str) -> str | None:
    """None for what is not a file that can be read."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            about = os.stat(path)
            large = about.st_size > _LARGE
            return _hash_once(path, about.st_size, about.st_ctime_ns) if large else file_hash(Path(path))
    return None


@lru_cache
def _hash_once(path: str, *version: int) -> str:
    return file_hash(Path(path))


def _digest(kind: str, name: str) -> str | None:
    """As it is now. None if it is not here."""
    if kind == "variable":
        return json_hash(os.environ.get(name))
    if kind == "file":
        return _hash(name)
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
    def found(cls, watch: Watch, fingerprints: list[Fingerprint]) -> "Dependencies":
        known = frozenset(name for one in fingerprints for name in one.functions)
        names = _unforeseen_modules(watch, known).union(*(one.imported for one in fingerprints))
        # An import goes through the packages above a module.
        names |= {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}
        modules = {name: sys.modules[name] for name in sorted(names) if name in sys.modules}
        whole = [*map(Fingerprint, modules.values())]
        variables = sorted(watch.variables)
        digests = {f"file {path}": x for path, x in watch.files.items() if x and x == _hash(path)}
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

    def changed(self, kinds: str | tuple[str, ...] = "") -> str | None:
        """The first that is here and is not what it was."""
        keys = (key for key in self.digests if key.startswith(kinds))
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
