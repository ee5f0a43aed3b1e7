"""Where a sweep's runs happen: in this process, in worker processes on this machine, or under torchrun."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import loky
import psutil
import torch

from archlab.errors import ArchlabError, warn
from archlab.model.code import KNOWN
from archlab.runs.train import Job, execute
from archlab.studies.live import StoppedError, live_callbacks
from archlab.training import hardware
from archlab.training.loop import Callback
from archlab.training.ranks import ALONE, Ranks

ATTEMPTS = 3  # a run that takes this many workers down with it is the cause, not a victim
# loky takes a worker that has grown by 300 MB for a leak and replaces it; a model is not a leak.
NO_RECYCLING = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**50)}
_IDLE_SECONDS = 120
_WORKER_BYTES = 600 << 20  # Python and torch, before any model
_GPU_WORKER_BYTES = 3 << 29  # the same with CUDA's libraries, of the machine's memory and of the card's
# A small run leaves a GPU idle while the host queues its work, so several of them share one.
_SMALL_RUN_BYTES, _SHARING_A_GPU = 1 << 30, 4


class Executor(Protocol):
    def machines(self, device: str) -> list[dict[str, Any]]:
        """A `hardware.describe_machine` of each kind of place where a run may land."""

    def at_once(self, job: Job) -> int:
        """How many runs like this one it trains at a time."""

    def run(self, jobs: Sequence[Job], split: str, root: Path) -> Generator[Job, None, None]:
        """Yield each job once its run, scored on `split`, is in the store at `root`."""


def complete(
    job: Job, split: str, root: Path, callbacks: Sequence[Callback] = (), ranks: Ranks = ALONE
) -> None:
    if job.code:
        KNOWN.setdefault(job.code.fingerprints, job.code)
    run = execute(job, root, callbacks=callbacks, ranks=ranks)
    if run.status == "finished":
        with job.dependencies.in_place():
            ranks.from_first(lambda: run.evaluate(split, job.corpus, audit=False))  # the sweep refuses a leak


def _serve(parent: int, n_threads: int) -> None:
    """Set a worker up: its share of the cores, and an end to it when its parent is gone."""

    def watch() -> None:
        # Not by getppid: on Windows that never changes, and may name a launcher in between.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    torch.set_num_threads(n_threads)
    threading.Thread(target=watch, daemon=True).start()


Seat = tuple[int, int, str | None]  # a worker's number, threads and GPU

# Workers outlive a sweep by _IDLE_SECONDS, since a study is several sweeps and torch is slow to import.
# Each has a pool of its own, because loky fails all of a pool's work when one of its workers dies.
_pools: dict[Seat, Any] = {}


def _submit(seat: Seat, job: Job, split: str, root: Path) -> Future[None]:
    _, n_threads, gpu = seat
    if seat not in _pools:
        env = {"OMP_NUM_THREADS": str(n_threads)} | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        _pools[seat] = loky.ProcessPoolExecutor(
            1,
            timeout=_IDLE_SECONDS,
            initializer=_serve,
            initargs=(os.getpid(), n_threads),
            env=env | NO_RECYCLING,
        )
    try:
        future: Future[None] = _pools[seat].submit(complete, job, split, root, live_callbacks(job))
        # loky starts a new worker for one that idled out, but watches it only from its next call on.
        _pools[seat].submit(int)
    except BrokenExecutor:  # it died while idle
        _dismiss(seat)
        return _submit(seat, job, split, root)
    return future


def _dismiss(seat: Seat) -> None:
    if pool := _pools.pop(seat, None):
        pool.shutdown(wait=True, kill_workers=True)


def dismiss_workers() -> None:
    """End the idle workers now."""
    for seat in list(_pools):
        _dismiss(seat)


class Local:
    """`workers` processes: by default as many as the GPUs, or else the cores, and memory allow."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers

    def machines(self, device: str) -> list[dict[str, Any]]:
        return hardware.describe_machines(device)

    def at_once(self, job: Job) -> int:
        return len(self.seats([job] * 1024))

    def seats(self, jobs: Sequence[Job]) -> list[Seat]:
        cores, devices = loky.cpu_count(only_physical_cores=True), {job.settings.device for job in jobs}
        gpus: list[str | None] = [None]
        if devices == {"cuda"}:
            count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = [*(visible.split(",")[:count] if visible else map(str, range(count)))]
        usual, needed = len(gpus), max(job.memory_needed for job in jobs)
        host = hardware.memory_available(torch.device("cpu"))
        if devices == {"cpu"}:
            usual = min(cores, host // (_WORKER_BYTES + 2 * needed))
        elif devices == {"cuda"} and needed < _SMALL_RUN_BYTES:
            card = min(hardware.memory_available(torch.device("cuda", index)) for index in range(len(gpus)))
            each = (
                min(cores, host // _GPU_WORKER_BYTES) // len(gpus),
                card // (_GPU_WORKER_BYTES + 4 * needed),
            )
            usual *= max(1, min(*each, _SHARING_A_GPU))
        count = max(1, min(self.workers or usual, len(jobs)))
        # A lone job of a parallel sweep still gets one worker's share, so its result is the same.
        n_threads = max(1, cores // max(1, self.workers or usual))
        return [(index, n_threads, gpus[index % len(gpus)]) for index in range(count)]

    def run(self, jobs: Sequence[Job], split: str, root: Path) -> Generator[Job, None, None]:
        on_cpu = all(job.settings.device == "cpu" for job in jobs)
        if self.workers == 1 or (self.workers is None and on_cpu and loky.cpu_count() == 1):
            for job in jobs:
                complete(job, split, root, live_callbacks(job))
                yield job
            return
        waiting, free = deque((job, 1) for job in jobs), self.seats(jobs)
        running: dict[Future[None], tuple[Seat, Job, int]] = {}
        try:
            while waiting or running:
                while waiting and free:
                    seat, (job, attempt) = free.pop(0), waiting.popleft()
                    running[_submit(seat, job, split, root)] = (seat, job, attempt)
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    seat, job, attempt = running.pop(future)
                    free.append(seat)
                    if not isinstance(future.exception(), BrokenExecutor):
                        future.result()
                        yield job
                        continue
                    _dismiss(seat)
                    if attempt == ATTEMPTS:
                        raise worker_killer(job)
                    warn(f"a worker died; run {job.id} goes on from its last checkpoint")
                    waiting.appendleft((job, attempt + 1))
        except StoppedError:
            wait(running)  # the others stop at their next step, and save it
            raise
        finally:
            for seat, _, _ in running.values():
                _dismiss(seat)


class Together:
    """Under torchrun, every process runs the same study, and they train each of its runs together."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def machines(self, device: str) -> list[dict[str, Any]]:
        return self.ranks.from_all(hardware.describe_machine(device))

    def at_once(self, job: Job) -> int:
        return 1

    def run(self, jobs: Sequence[Job], split: str, root: Path) -> Generator[Job, None, None]:
        for job in jobs:
            complete(job, split, root, ranks=self.ranks)
            yield job


def worker_killer(job: Job) -> ArchlabError:
    return ArchlabError(
        f"workers keep dying on {job.variant} with seed {job.settings.seed}, most likely for lack of memory; "
        "finished runs are kept, so try again with fewer workers or a smaller model"
    )
