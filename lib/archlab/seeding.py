"""Named random streams. Each is a pure function of its names, so none needs saving to resume."""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch

# torch's default generators belong to the process, so threads must take turns with them.
_TURN = threading.RLock()


def stream_seed(*names: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, names)).encode()).digest()[:7])


def stream(*names: object) -> torch.Generator:
    return torch.Generator().manual_seed(stream_seed(*names))


@contextmanager
def seeded(*names: object, device: torch.device | None = None, libraries: bool = False) -> Iterator[None]:
    """Point torch's default generators at a stream, and put the caller's state back afterwards.

    `libraries` does the same for Python's and NumPy's, which a user's code may draw from.
    """
    seed = stream_seed(*names)
    kind = device.type if device else "cpu"
    with (
        _TURN,
        torch.random.fork_rng([] if kind == "cpu" else [device], device_type=kind),
        ExitStack() as back,
    ):
        if libraries:
            back.callback(random.setstate, random.getstate())
            back.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if kind == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif kind == "mps":
            torch.mps.manual_seed(seed)
        yield


def replay_point(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Note the default generator of `device`. Inside the context returned, it repeats its draws from here."""
    owner, where = (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))
    noted = owner.get_rng_state(*where)

    @contextmanager
    def replay() -> Iterator[None]:
        latest = owner.get_rng_state(*where)
        owner.set_rng_state(noted, *where)
        try:
            yield
        finally:
            owner.set_rng_state(latest, *where)

    return replay
