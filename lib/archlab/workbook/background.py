"""Work that a button starts. It runs in a thread, because a busy kernel would not hear the Stop button."""

import subprocess
import sys
import threading
from collections.abc import Callable

# An idle kernel ignores an interrupt, but Jupyter sends it to the kernel's children too. This one dies of it.
_LISTENER = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.stdin.read()"


def in_background(work: Callable[[], None], stop: Callable[[], None]) -> threading.Thread:
    """Start `work`. If the kernel is interrupted before it ends, `stop` is called."""
    listener = subprocess.Popen([sys.executable, "-S", "-c", _LISTENER], stdin=subprocess.PIPE)

    def listen() -> None:
        if listener.wait():
            stop()

    def work_and_hang_up() -> None:
        with listener:
            work()

    thread = threading.Thread(target=work_and_hang_up, daemon=True)
    threading.Thread(target=listen, daemon=True).start()
    thread.start()
    return thread
