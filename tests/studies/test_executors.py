"""Real worker processes, local and under a Dask scheduler on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import archlab
from archlab.runs.job import Job
from archlab.studies import cluster as cluster_module
from archlab.studies import executors, workers
from archlab.training import hardware
from helpers import ROOT, TINY, prose, python, runs_dir, same_weights, wait_until
from null_ideas import NULL
from own_layers import Plain

RUNS = [{"seed": seed} for seed in range(3)]
SLOW = TINY | {"steps": 150, "dropout": 0.1, "n_layers": 1}
ENDLESS = [{"seed": 0}, {"seed": 1, "steps": 10**7}, {"seed": 2, "steps": 10**7}, {"seed": 3}]


@pytest.fixture(scope="module", autouse=True)
def no_workers_left():
    workers.dismiss_workers()  # those of earlier tests, which these would count
    yield
    workers.dismiss_workers()


@pytest.fixture(scope="module")
def in_series(tmp_path_factory):
    """The same sweep in this process and in another store."""
    (text := tmp_path_factory.mktemp("series") / "notes.txt").write_text(prose(), "utf-8", newline="\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARCHLAB_RUNS", str(text.with_name("runs")))
        return archlab.sweep(RUNS, text, workers=1, **SLOW)


def results(table):
    return table.drop(columns="train_seconds").to_dict("records")


def statuses(folder, pattern="*/run.json"):
    found = []
    for path in folder.glob(pattern):
        try:
            found.append(json.loads(path.read_bytes())["status"])
        except FileNotFoundError:  # a Dask worker has just cleared its scratch space
            continue
    return sorted(found)


@contextmanager
def meanwhile(condition, action):
    """Do `action` when `condition` first holds. If it never does, fail instead of training for ever."""
    acted = []

    def watch():
        try:
            wait_until(condition, 60)
        except AssertionError:
            return interrupt()
        acted.append(action())

    thread = threading.Thread(target=watch)
    thread.start()
    yield
    thread.join()
    assert acted


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def local_workers():
    return [pid for pool in workers._pools.values() for pid in pool._processes]


def test_a_killed_local_worker_changes_nothing_and_a_repeat_starts_none(text, monkeypatch, in_series):
    survivors = []

    def kill():
        victim, survivor = local_workers()
        survivors.append(survivor)
        os.kill(victim, signal.SIGKILL)

    with (
        pytest.warns(archlab.ArchlabWarning, match="a worker died"),
        meanwhile(lambda: statuses(runs_dir()).count("unfinished") == 2, kill),
    ):
        table = archlab.sweep(RUNS, text, workers=2, **SLOW)
    assert survivors[0] in local_workers()
    assert results(table) == results(in_series)
    monkeypatch.setattr(executors, "submit", None)
    assert archlab.sweep(RUNS, text, workers=2, **SLOW).equals(table)


def test_the_death_of_a_worker_that_replaced_an_idle_one_is_seen(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(workers, "serve", lambda *_: None)
    worker = workers.LocalWorker(99, 1, None)
    workers.submit(worker, int).result(60)
    wait_until(lambda: not workers._pools[worker]._processes)
    time.sleep(0.2)
    assert isinstance(workers.submit(worker, os._exit, 1).exception(60), BrokenExecutor)
    workers.dismiss(worker)


class Scripted(executors.Attempt):
    """Its worker's `fate` is to finish, to die, or to die once a checkpoint has been fetched."""

    def __init__(self, job, fate):
        super().__init__(job, Future())
        if fate == "finish":
            self.future.set_result(None)
        elif fate == "die":
            self.future.set_exception(BrokenExecutor())

    def fetch_checkpoint(self):
        self.future.set_exception(BrokenExecutor())
        return True


@pytest.mark.filterwarnings("ignore:a worker died")
def test_three_deaths_with_no_checkpoint_between_them_stop_the_sweep(text):
    job = Job.read("baseline", text, TINY)

    def finished(*fates):
        fates = list(fates)
        return list(executors.share_out([job], lambda: ["a"], lambda _, job: Scripted(job, fates.pop(0))))

    assert finished("die", "die", "checkpoint", "die", "finish") == [job]
    with pytest.raises(archlab.ArchlabError, match="workers keep dying on baseline"):
        finished("die", "die", "die")


def test_a_late_worker_gets_work_and_the_job_of_one_that_leaves():
    present, started = ["early"], []

    def start(worker, job):
        started.append((worker, job.id))
        present[:] = ["early", "late"] if worker == "early" else ["late"]
        return Scripted(job, "finish") if worker == "late" else executors.Attempt(job, Future())

    with pytest.warns(archlab.ArchlabWarning, match="run a goes on"):
        ended = executors.share_out([SimpleNamespace(id=x) for x in "ab"], present.copy, start)
        assert [job.id for job in ended] == ["b", "a"]
    assert started == [("early", "a"), ("late", "b"), ("late", "a")]


def test_a_workers_error_reaches_the_caller(text):
    with pytest.raises(archlab.ArchlabError, match="needs at least"):
        archlab.sweep([{"d_model": 2**19}], text, workers=2, **TINY)


def test_an_interrupt_ends_the_workers_keeps_finished_runs_and_starts_no_more(text):
    stuck, pids = ["finished", "unfinished", "unfinished"], []
    with (
        meanwhile(lambda: statuses(runs_dir()) == stuck, lambda: (pids.extend(local_workers()), interrupt())),
        pytest.raises(KeyboardInterrupt),
    ):
        archlab.sweep(ENDLESS, text, workers=2, **TINY)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert statuses(runs_dir()) == stuck


def test_workers_do_not_outlive_a_killed_parent(text):
    parent = python(f"import archlab; archlab.sweep({ENDLESS[1:3]}, {str(text)!r}, workers=2, **{TINY})")
    wait_until(lambda: len(statuses(runs_dir())) == 2)
    children = psutil.Process(parent.pid).children()
    parent.kill()
    parent.wait()

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 2 and wait_until(lambda: all(map(gone, children)), 30)


def test_each_gpu_gets_a_worker_and_small_runs_share_one(text, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(executors.loky, "cpu_count", lambda **_: 7)
    monkeypatch.setattr(hardware, "memory_available", lambda device: 16 << 30)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    small = Job.read("baseline", text, TINY | {"device": "cuda"})
    large = small.but(d_model=4096)
    assert [x.gpu for x in executors.Local().workers_for([large])] == ["4", "6", "7"]
    assert [x.gpu for x in executors.Local().workers_for([small])] == ["4", "6", "7"] * 2
    assert [x.gpu for x in executors.Local(4).workers_for([large])] == ["4", "6", "7", "4"]


def test_a_sweep_shows_the_settings_that_vary(text):
    runs = [{"variant": "classic", "dropout": 0.5}, {"tokenizer": "byte"}, {"tokenizer": "byte"}]
    table = archlab.sweep(runs, text, workers=1, **TINY)
    expected = [["classic", 0.5, "char"], ["baseline", 0.0, "byte"], ["baseline", 0.0, "byte"]]
    assert table[["variant", "dropout", "tokenizer"]].values.tolist() == expected
    assert len(archlab.list_runs()) == 2


class Dask:
    """A scheduler and workers as separate programs, each worker with a store and scratch space of its own."""

    def __init__(self, folder):
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []
        self.scheduler = self._start("scheduler", "--port", "0")
        wait_until(lambda: self.file.exists() and self.file.read_text().rstrip().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def _start(self, role, *options):
        private = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        env = os.environ | dict.fromkeys(("ARCHLAB_RUNS", "ARCHLAB_DATA"), str(self.folder / "unused"))
        command = [sys.executable, "-m", "dask", role, "--scheduler-file", self.file, *private, *options]
        return subprocess.Popen(command, env=env | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL)

    def fill(self, count):
        from distributed import Client

        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < count:
            options = ["--no-nanny", "--nthreads", "1", "--local-directory", self.folder]
            self.workers.append(self._start("worker", *options))
        with Client(self.address) as client:
            client.wait_for_workers(count, timeout=120)
        return self

    def training(self):
        return statuses(self.folder, "dask-scratch-space/*/*/*/run.json").count("unfinished")


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    dask = Dask(tmp_path_factory.mktemp("dask"))
    yield dask
    for process in (*dask.workers, dask.scheduler):
        process.kill()
        process.wait()


@pytest.fixture
def dask(scheduler):
    return scheduler.fill(2)


def test_an_interrupt_stops_a_clusters_running_work(dask, text):
    def ready():
        return statuses(runs_dir()) == ["finished"] and dask.training() == 2

    with meanwhile(ready, interrupt), pytest.raises(KeyboardInterrupt):
        archlab.sweep(ENDLESS[:3], text, cluster=dask.address, **TINY)
    assert wait_until(lambda: dask.training() == 0, 30) and statuses(runs_dir()) == ["finished"]


def test_a_cluster_needs_none_of_this_machines_files(dask, text, monkeypatch):
    carry, sent = cluster_module._token_files, {}

    def carry_then_delete(job):
        sent.update({} if sent else carry(job))
        for path in (text, *job.corpus.folder.iterdir()):
            path.unlink(missing_ok=True)
        return sent

    monkeypatch.setattr(cluster_module, "_token_files", carry_then_delete)
    study = archlab.compare(
        ["baseline", "classic"], text, 2, cluster=dask.file, tune=False, audit=False, **TINY
    )
    run = archlab.load_run(study.runs.run_id[0])
    assert run.val_loss == study.runs.score[0] and len(run.generate("the", 4)) == 7
    assert not (dask.folder / "unused").exists()


@pytest.mark.parametrize("task", ["sort", "parse"])
def test_a_cluster_takes_other_tasks(dask, task):
    table = archlab.sweep([{}], cluster=dask.address, split="test", task=task, **TINY)
    assert archlab.load_run(table.run_id[0]).evaluate("test")["loss"] == table.score[0] > 0


def test_a_cluster_trains_a_class_from_a_cell_and_sees_an_edit(dask, text, monkeypatch):
    cell = {"__name__": "__main__", "Plain": Plain, "SHARP": 1.0}
    exec("class Mine(Plain):\n def forward(self, q, *rest): return super().forward(SHARP * q, *rest)", cell)
    archlab.register("mine", kernel=cell["Mine"])
    for cell["SHARP"] in (1.0, 9.0):
        monkeypatch.setenv("ARCHLAB_RUNS", f"{runs_dir()}-there")
        there = archlab.sweep([{"variant": "mine"}], text, cluster=dask.address, **TINY)
        monkeypatch.setenv("ARCHLAB_RUNS", f"{runs_dir()}-here")
        assert archlab.train("mine", text, **TINY).val_loss == there.score[0]


def test_a_cluster_takes_every_slot(dask, monkeypatch, tmp_path):
    def echo(batch_size, seq_len, generator, vocab_size=6):
        return [torch.randint(vocab_size, (batch_size, seq_len), generator=generator)] * 2

    together = [{slot: NULL[slot] for slot in ("kernel", "feed_forward", "norm", "positions", "loss")}]
    together += [{"layers": NULL["layers"], "activation": NULL["activation"]}, {"block": NULL["block"]}]
    together += [{"model": NULL["model"], "optimizer": NULL["optimizer"]}]
    there = archlab.sweep(together, task=echo, cluster=dask.address, **TINY)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "here"))
    here = archlab.sweep(together, task=echo, workers=1, **TINY)
    assert list(there.run_id) == list(here.run_id) and list(there.score) == pytest.approx(list(here.score))


def test_a_cluster_takes_up_a_local_checkpoint(dask, text, monkeypatch):
    def stop(model, row):
        if row["step"] == 5:
            raise KeyboardInterrupt
        return {"local": 1}

    with pytest.raises(KeyboardInterrupt):
        archlab.train(corpus=text, callbacks=[stop], **TINY)
    run = archlab.load_run(archlab.sweep([{}], text, cluster=dask.address, split="test", **TINY).run_id[0])
    assert run.history.local.sum() == 4 and run.has_score("test") and not list(run.path.glob("checkpoint*"))
    monkeypatch.setenv("ARCHLAB_RUNS", f"{runs_dir()}-other")
    assert same_weights(run.model, archlab.train(corpus=text, **TINY).model)


def test_a_worker_with_other_numerics_is_refused(dask, text, monkeypatch):
    monkeypatch.setattr("archlab.runs.numerics.CORE", "other")
    with pytest.raises(archlab.ArchlabError, match="install the same on both"):
        archlab.sweep(RUNS, text, cluster=dask.address, **TINY)


def test_a_killed_dask_worker_changes_nothing(dask, text, in_series):
    with (
        pytest.warns(archlab.ArchlabWarning, match="a worker died") as warned,
        meanwhile(lambda: dask.training() == 2, dask.workers[0].kill),
    ):
        table = archlab.sweep(RUNS, text, cluster=dask.address, **SLOW)
    assert dask.workers[0].wait() == -signal.SIGKILL
    assert sum("a worker died" in str(warning.message) for warning in warned) == 1
    assert results(table) == results(in_series)


def test_when_every_worker_leaves_the_checkpoint_is_home_and_a_slurm_job_takes_it_up(
    scheduler, text, monkeypatch, tmp_path
):
    from dask_jobqueue.slurm import SLURMJob
    from distributed import Client

    dask = scheduler.fill(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # importing dask_jobqueue replaces it

    def hurry():
        import archlab.runs.train as module

        module.CHECKPOINT_SECONDS = 0

    gate = str(tmp_path / "gate")

    def waiting(model, step):
        while step == 6 and not os.path.exists(gate):
            time.sleep(0.05)

    def home():
        return [path for path in runs_dir().glob("*/run.json") if json.loads(path.read_bytes())["step"] == 6]

    with Client(dask.address) as client:
        client.run(hurry)
    monkeypatch.setenv("ARCHLAB_WORKER_MINUTES", "0.01")
    settings = TINY | {"before_step": waiting}
    with (
        pytest.warns(archlab.ArchlabWarning, match="every worker has left"),
        meanwhile(home, lambda: [(worker.kill(), worker.wait()) for worker in dask.workers]),
        pytest.raises(archlab.ArchlabError, match=r"none came in 0.01 minutes"),
    ):
        archlab.sweep([{}], text, cluster=dask.address, **settings)
    before = archlab.load_run(home()[0].parent).history
    Path(gate).touch()
    # The recipe in the docs, with its script run as Slurm would run it, where TMPDIR is not set.
    recipe = re.search(r"SLURMCluster(\(.*?\n\)) as", (ROOT / "docs/running.md").read_text("utf-8"), re.S)[1]
    options = eval(f"dict{recipe}") | {"interface": "lo", "cores": 1, "nanny": False}
    del options["scheduler_options"]
    script = (
        SLURMJob(dask.address, name="job", **options)
        .job_script()
        .replace(sys.executable, f"exec {sys.executable}")
    )
    env = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
    dask.workers = [subprocess.Popen(["bash", "-c", script], env=env, stderr=subprocess.DEVNULL)]
    monkeypatch.setenv("ARCHLAB_WORKER_MINUTES", "2")
    with pytest.warns(archlab.ArchlabWarning, match="no workers yet"):
        table = archlab.sweep([{}], text, cluster=dask.address, log_to="tensorboard", **settings)
    after = archlab.load_run(table.run_id[0]).history
    # To the very seconds, so they were not trained again.
    assert len(after) == 12 and after[:6].equals(before)
    assert len(list(runs_dir().glob("tensorboard/*/events*"))) == 1
    dask.workers[0].kill()
    dask.workers[0].wait()


def test_a_lost_scheduler_is_explained(scheduler, text, monkeypatch):
    dask = scheduler.fill(1)
    before = dask.training()  # what a killed worker left behind
    with (
        meanwhile(lambda: dask.training() > before, dask.scheduler.kill),
        pytest.raises(archlab.ArchlabError, match="lost the Dask scheduler"),
    ):
        archlab.sweep(ENDLESS[1:2], text, cluster=dask.address, **TINY)
    monkeypatch.setattr(cluster_module, "_CONNECT_SECONDS", 1)
    with pytest.raises(archlab.ArchlabError, match="cannot reach a Dask scheduler"):
        archlab.sweep(RUNS, text, cluster=dask.address, **TINY)
