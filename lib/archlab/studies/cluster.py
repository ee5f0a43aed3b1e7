"""A sweep on a Dask cluster. The workers share no disk with this process: everything travels as bytes."""

import tempfile
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from archlab import __version__
from archlab.data import corpus
from archlab.errors import ArchlabError, warn
from archlab.files import write_atomically
from archlab.runs import store
from archlab.runs.numerics import numerics
from archlab.runs.train import Job
from archlab.studies.executors import complete, worker_killer
from archlab.training import hardware

_CONNECT_SECONDS = 10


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


def _code() -> dict[str, Any]:
    return {"archlab": __version__, **numerics()}


def _carry(files: dict[str, bytes]) -> dict[str, bytes]:
    return files


class _UnwantedError(Exception):
    pass


def _work(
    job: Job, split: str, code: dict[str, Any], tokens: dict[str, bytes], stored: dict[str, bytes]
) -> Any:
    """On a worker: rebuild the corpus and any checkpoint in scratch space, train, and return the run."""
    from distributed import get_worker

    if _code() != code:
        raise ArchlabError(f"a worker has {_code()} but this machine has {code}; install the same on both")
    worker = get_worker()
    key = worker.get_current_task()

    def stop_if_unwanted(*_: Any) -> None:
        # Dask cannot stop a running thread, so the run looks after itself. This also covers a
        # notebook that was killed: the scheduler cancels a lost client's tasks.
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise _UnwantedError

    with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
        root = Path(scratch)
        for name, content in tokens.items():
            write_atomically(root / name, content)
        if isinstance(job.corpus, corpus.Corpus):
            job = replace(job, corpus=replace(job.corpus, folder=root))
        folder = store.RunFolder(root / job.id)
        folder.unpack(stored)
        with suppress(_UnwantedError), hardware.threads(worker.state.nthreads):
            complete(job, split, root, [stop_if_unwanted])
            return folder.pack()
    return None


class Cluster:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._surveys: dict[str, list[dict[str, Any]]] = {}
        self._corpora: dict[str, Any] = {}

    def at_once(self, job: Job) -> int:
        return max(1, len(self.client.nthreads()))

    def machines(self, device: str) -> list[dict[str, Any]]:
        while not self._surveys.get(device):
            if not self.client.nthreads():
                warn("the cluster has no workers yet; waiting for the first")
                self.client.wait_for_workers(1)
            try:
                answers = self.client.run(hardware.survey, device, on_error="return")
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

    def _tokens(self, job: Job) -> Any:
        # A task, not a scatter: the scheduler keeps its input, so it outlives the workers that hold it.
        if job.corpus.hash not in self._corpora:
            files = {}  # a generated task has none
            if isinstance(job.corpus, corpus.Corpus):
                files = {name: (job.corpus.folder / name).read_bytes() for name in corpus.FILES}
            self._corpora[job.corpus.hash] = self.client.submit(_carry, files, pure=False)
        return self._corpora[job.corpus.hash]

    def _workers(self) -> set[str]:
        try:
            return set(self.client.nthreads())
        except OSError:
            raise CancelledError from None

    def _submit(self, job: Job, split: str, root: Path, worker: str) -> Any:
        stored = store.RunFolder(root / job.id).pack()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            work = _work, job, split, _code(), self._tokens(job), stored
            return self.client.submit(*work, pure=False, workers=[worker], allow_other_workers=True)

    def run(self, jobs: Sequence[Job], split: str, root: Path) -> Generator[Job, None, None]:
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        waiting, done = deque(jobs), SimpleQueue[Any]()
        running: dict[Any, tuple[Job, str]] = {}
        try:
            while waiting or running:
                if self.client.status != "running":
                    raise CancelledError
                # One run to each free worker. Left to itself, Dask queues runs where the corpus is.
                busy = {worker for _, worker in running.values()}
                for worker in sorted(self._workers() - busy)[: len(waiting)] if waiting else ():
                    future = self._submit(waiting[0], split, root, worker)
                    running[future] = waiting.popleft(), worker
                    future.add_done_callback(done.put)
                try:
                    future = done.get(timeout=1)
                except Empty:
                    continue
                job, _ = running[future]
                store.RunFolder(root / job.id).unpack(future.result())
                del running[future]
                future.release()
                yield job
        except KilledWorker:
            raise worker_killer(job) from None
        except (CancelledError, CommClosedError):
            raise ArchlabError("lost the Dask scheduler; finished runs are kept, so call again") from None
        finally:
            if running and self.client.status == "running":
                with suppress(OSError):
                    self.client.cancel(list(running))
