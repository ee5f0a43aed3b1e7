"""The panel's study, in a process of its own. It reports to the run store, so it outlives a kernel.

Its folder there holds what is on show and nothing else. The study and its runs are stored as any others are.
"""

import linecache
import os
import pickle
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from json import dumps
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from archlab.display import plots
from archlab.display.theme import png
from archlab.errors import WARNED_BY, ArchlabError, first_line
from archlab.files import json_hash, read_json, runs_dir, write_atomically, writing_to
from archlab.model.code import KNOWN
from archlab.model.copying import pickled
from archlab.progress import SHOWN_BY
from archlab.runs.job import Job
from archlab.studies.live import LIVE, STOP, LiveRuns, StoppedError
from archlab.studies.study import Study

_REDRAW_SECONDS = _SECOND_CLICK_SECONDS = 2.0
_STOPPING = "Stopping after this step. If that never ends, press Stop again to end the process."
_SERVE = "import sys; from archlab.workbook.background import Background; Background(sys.argv[1]).serve()"


class Background:
    """Each machine has one in a store, since two studies at once would only share its cores."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = Path(folder or runs_dir() / ".panel" / json_hash(platform.node())[:8])

    def read(self, name: str) -> bytes:
        """Empty if it is not there yet."""
        try:
            return (self.folder / name).read_bytes()
        except OSError:
            return b""

    def text(self, name: str) -> str:
        return self.read(name).decode(errors="replace")

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode(errors="backslashreplace"))

    @property
    def about(self) -> dict[str, Any]:
        """What `start` was given."""
        with suppress(ValueError, TypeError):
            return dict(read_json(self.read("about")))
        return {}

    @property
    def busy(self) -> bool:
        with suppress(ValueError, psutil.Error):
            ours = str(self.folder) in psutil.Process(int(self.read("process"))).cmdline()
            return ours and not self.read("outcome")
        return False

    @property
    def status(self) -> str:
        if self.busy:
            return _STOPPING if (self.folder / STOP).exists() else self.text("status")
        if self.read("outcome") or not self.read("process"):
            return self.text("outcome")
        last_words = "".join(f" ({line})" for line in self.text("log").strip().splitlines()[-1:])
        return f"Its process was ended{last_words}. {self._going_on}"

    @property
    def _going_on(self) -> str:
        return f"Press {self.about.get('button')} with the same choices to go on from here."

    def stop(self) -> None:
        """Between two steps, so that nothing is lost. If it has had time to, and has not, then at once."""
        with suppress(OSError, psutil.Error):
            if not (asked := self.folder / STOP).exists():
                asked.touch()
            elif self.busy and time.time() - asked.stat().st_mtime > _SECOND_CLICK_SECONDS:
                psutil.Process(int(self.read("process"))).kill()  # and its workers end with it

    def start(
        self, work: Callable[[], Study], jobs: Iterable[Job], about: dict[str, Any], study_id: str = ""
    ) -> None:
        """Unless one is under way. `study_id` is of a study that stays on hand until `work` has ended."""
        codes = [job.code for job in jobs if job.code]
        # A cell's source is in no file, and an error quotes its line.
        cells = {name: x for name, x in [*linecache.cache.items()] if len(x) == 4 and x[1] is None}
        try:
            task = pickled((work, codes, cells))
        except Exception as error:
            raise ArchlabError(f"this study cannot go to another process: {first_line(error)}") from None
        with writing_to(self.folder), FileLock(self.folder.with_suffix(".lock")):
            if self.busy:
                return
            shutil.rmtree(self.folder, ignore_errors=True)
            write_atomically(self.folder / "task", task)
            for name, text in {"about": dumps(about), "study": study_id, "status": "Starting…"}.items():
                self._write(name, text)
            with (self.folder / "log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SERVE, str(self.folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # or a restart of the kernel would end it
                )
            threading.Thread(target=process.wait, daemon=True).start()
            self._write("process", str(process.pid))

    # The rest runs in the study's process.

    def serve(self) -> None:
        LIVE.set(live := LiveRuns(self.folder))
        WARNED_BY.set(self._warn)
        SHOWN_BY.set(lambda found: self._write("result", found._repr_html_()))
        try:
            work, codes, cells = pickle.loads(self.read("task"))
            (self.folder / "task").unlink()
            KNOWN.update({code.fingerprints: code for code in codes})
            linecache.cache.update(cells)
            self._write("status", "Checking each variant…")
            with self._drawing(live):
                study = work()
            self._write("study", study.id)
            self._write("result", study._repr_html_())
            if self.about.get("gain"):
                with self._drawing(live):
                    study.gain()
                self._write("result", study._repr_html_())
            outcome = "Finished."
        except StoppedError:
            outcome = f"Stopped. {self._going_on}"
        except Exception as error:
            outcome = f"Not finished: {error}"
        self._write("outcome", outcome)

    @contextmanager
    def _drawing(self, live: LiveRuns) -> Iterator[None]:
        """Only while it trains, since a card draws too, and times its steps."""
        done = threading.Event()
        (thread := threading.Thread(target=self._draw_until, args=[live, done], daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _warn(self, message: str) -> None:
        if (line := f"Warning: {message}\n") not in (before := self.text("warnings")):
            self._write("warnings", before + line)

    def _draw_until(self, live: LiveRuns, done: threading.Event) -> None:
        last, drawn = False, 0
        while not last:
            last = done.wait(_REDRAW_SECONDS)
            with suppress(ValueError):  # such as curves with no finite loss
                if len(curves := live.curves()) > drawn:
                    ended, drawn = (curves.step == curves.steps).sum(), len(curves)
                    self._write("status", f"Training. Runs finished: {ended}; steps in all: {drawn:,}.")
                    write_atomically(self.folder / "curves", png(plots.curves(curves)))
