"""A sweep on a Dask cluster. The workers share no disk with this process: everything travels as bytes."""

import os
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from archlab.data.corpus import Corpus
from archlab.errors import ArchlabError, warn
from archlab.options import Options
from archlab.runs import store
from archlab.runs.train import Job
from archlab.studies import remote
from archlab.studies.executors import ATTEMPTS, worker_killer
from archlab.training import hardware

_CONNECT_SECONDS = 10
_WAIT_VARIABLE, _WAIT_MINUTES = "ARCHLAB_WORKER_MINUTES", 30
_LOST = "lost the Dask scheduler; finished runs and checkpoints are kept, so call again"


@contextmanager
def connect(cluster: Any) -> Iterator["Cluster"]:
    """`cluster` is a scheduler's address or file, a Dask cluster object, or a Client (left open)."""
    try:
        from distributed import Client
    except ImportError:
        raise ArchlabError('a cluster needs Dask: run pip install -e ".[cluster]" in the workbook') from None
    if isinstance(cluster, Client):
        yield Cluster(cluster)
        return
    if isinstance(cluster, Path) or (isinstance(cluster, str) and cluster.endswith(".json")):
        if not Path(cluster).is_file():
            raise ArchlabError(f"no scheduler file at {cluster}")
        where = {"scheduler_file": str(cluster)}
    elif cluster and (isinstance(cluster, str) or hasattr(cluster, "scheduler_address")):
        where = {"address": cluster}
    else:  # Dask would start a cluster of its own
        raise ArchlabError(
            f"cluster={cluster!r}: should be a scheduler's address, such as tcp://127.0.0.1:8786"
        )
    try:
        client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ArchlabError(f"cannot reach a Dask scheduler at {cluster}: {error}") from None
    with client:
        yield Cluster(client)


class Cluster:
    """Each run is tied to one free worker. Left to itself, Dask would queue runs where the corpus is."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._surveys: dict[str, list[dict[str, Any]]] = {}
        self._corpora: dict[tuple[str, str], Any] = {}

    def at_once(self, job: Job) -> int:
        return max(1, len(self._workers()))

    def _workers(self) -> set[str]:
        try:
            if self.client.status == "running":
                return set(self.client.nthreads())
        except OSError:
            pass
        raise ArchlabError(_LOST)

    def _await_workers(self, why: str) -> None:
        minutes = _Waiting.read({"minutes": os.environ.get(_WAIT_VARIABLE, _WAIT_MINUTES)}).minutes
        warn(f"{why}; waiting up to {minutes:g} minutes for one ({_WAIT_VARIABLE} sets that)")
        deadline = time.monotonic() + 60 * minutes
        while not self._workers():
            if time.monotonic() > deadline:
                raise ArchlabError(
                    f"{why}, and none came in {minutes:g} minutes; see the workers' logs, such as "
                    "slurm-*.out. Finished runs and checkpoints are kept, so start workers and call again"
                )
            time.sleep(0.5)

    def machines(self, device: str) -> list[dict[str, Any]]:
        while not self._surveys.get(device):
            if not self._workers():
                self._await_workers("the cluster has no workers yet")
            try:
                answers = self.client.run(hardware.describe_machine, device, on_error="return")
            except Exception as error:
                raise ArchlabError(
                    f"the workers cannot run archlab; is it installed there? ({error})"
                ) from None
            for answer in answers.values():
                # An OSError is a worker that died just now.
                if isinstance(answer, Exception) and not isinstance(answer, OSError):
                    raise ArchlabError(f"a worker cannot take this sweep: {answer}")
            self._surveys[device] = [answer for answer in answers.values() if isinstance(answer, dict)]
        return self._surveys[device]

    def _submit(self, worker: str, *work: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(*work, pure=False, workers=[worker])

    def _start(self, job: Job, split: str, root: Path, worker: str) -> Any:
        if (job.corpus.hash, worker) not in self._corpora:
            self._corpora[job.corpus.hash, worker] = self._submit(worker, remote.carry, _token_files(job))
        tokens, stored = self._corpora[job.corpus.hash, worker], store.RunFolder(root / job.id).pack()
        return self._submit(worker, remote.work, job.but(log_to=None), split, remote.code(), tokens, stored)

    def _fetch(self, one: "_Running", root: Path) -> bool:
        """Bring home what is new of a run: its latest checkpoint, or all of it. Returns whether any was."""
        asked = remote.collect, one.future.key, one.stamp
        answer = self.client.run(*asked, workers=[one.worker], on_error="return").get(one.worker)
        if not isinstance(answer, tuple):  # nothing new, or the worker has just died
            return False
        one.stamp, files = answer
        store.RunFolder(root / one.job.id).unpack(files)
        return True

    def run(self, jobs: Sequence[Job], split: str, root: Path) -> Generator[Job, None, None]:
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        waiting, woken, deaths = deque(jobs), threading.Event(), Counter[str]()
        running: list[_Running] = []
        try:
            while waiting or running:
                present = self._workers()
                for one in [*running]:
                    status, alive = one.future.status, one.worker in present
                    if status == "error" and not isinstance(one.future.exception(), KilledWorker):
                        raise one.future.exception()
                    if alive and status == "pending":
                        if self._fetch(one, root):  # so its workers only run out of time
                            deaths[one.job.id] = 0
                        continue
                    if alive and status == "finished":
                        self._fetch(one, root)
                    running.remove(one)
                    one.future.cancel()
                    if (run := one.job.stored(root)) and (run.has_score(split) or run.problem):
                        yield one.job
                        continue
                    deaths[one.job.id] += 1
                    if deaths[one.job.id] == ATTEMPTS:
                        raise worker_killer(one.job)
                    warn(f"a worker left; run {one.job.id} goes on from its last checkpoint")
                    waiting.appendleft(one.job)
                    present.discard(one.worker)
                for worker in sorted(present - {one.worker for one in running})[: len(waiting)]:
                    job = waiting.popleft()
                    running.append(_Running(job, worker, self._start(job, split, root, worker)))
                    running[-1].future.add_done_callback(lambda _: woken.set())
                if waiting and not running and not self._workers():
                    self._await_workers("every worker has left the cluster")
                elif running or waiting:
                    woken.wait(1)
                    woken.clear()
        except (CancelledError, CommClosedError):
            raise ArchlabError(_LOST) from None
        finally:
            if running and self.client.status == "running":
                with suppress(OSError):
                    self.client.cancel([one.future for one in running])


@dataclass(eq=False)
class _Running:
    job: Job
    worker: str
    future: Any
    stamp: int = 0  # of the checkpoint last fetched


class _Waiting(Options):
    minutes: float = Field(ge=0)


def _token_files(job: Job) -> dict[str, bytes]:
    """A generated task has none."""
    corpus = job.corpus
    return {x: (corpus.folder / x).read_bytes() for x in corpus.files} if isinstance(corpus, Corpus) else {}
