"""What reaches TensorBoard and Weights & Biases, read back from their own files."""

import json
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import archlab
from archlab.runs.trackers import tracking
from helpers import TINY, runs_dir


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {x.step: x.value for x in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_a_resumed_run_whole_and_a_stored_one_too(text, tmp_path):
    settings = TINY | {"eval_every": 6}
    with pytest.raises(ZeroDivisionError):
        archlab.train(corpus=text, callbacks=[lambda _, row: 1 / (row["step"] - 5)], **settings)
    run = archlab.train(corpus=text, log_to="tensorboard", **settings)
    assert archlab.sweep([{}], text, log_to=f"tensorboard:{tmp_path / 'a b'}", **settings).run_id[0] == run.id
    for place in (runs_dir() / "tensorboard", tmp_path / "a b"):
        (found,) = map(curves, place.iterdir())
        assert found["loss"] == pytest.approx(dict(zip(run.history.step, run.history.loss, strict=True)))
        assert list(found["val_loss"]) == [6, 12] and found["valid/loss"] == {12: pytest.approx(run.val_loss)}


def test_a_study_sends_each_run_once(text):
    for _ in range(2):
        archlab.compare(
            ["baseline", "classic"], text, 2, tune=False, audit=False, workers=1, log_to="tensorboard", **TINY
        )
    assert len(list(runs_dir().glob("tensorboard/*/events*"))) == 4


def test_wandb_gets_every_step(text, tmp_path, monkeypatch):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    run = archlab.train(corpus=text, log_to="wandb:tales", **TINY)
    wandb.teardown()
    (written,) = (path.read_bytes() for path in runs_dir().glob(f"wandb/offline-run-*/run-{run.id}-*.wandb"))
    for value in (*run.history.loss, run.val_loss):  # its records hold each value as JSON
        assert json.dumps(value).encode() in written
    assert b"tales" in written


@pytest.fixture
def project(monkeypatch):
    """Stands in for W&B: `live` has each run's arguments by its id, and a `deleted` id is refused."""
    import wandb

    held = SimpleNamespace(live={}, deleted=set(), mode="online")

    def init(**given):
        assert given["id"] not in held.deleted, "was previously created and deleted"
        held.live[given["id"]] = given
        return MagicMock(step=0)

    def runs(path, filters):
        if not (held.live or held.deleted):
            raise ValueError(f"Could not find project {path}")
        wanted = filters["config.run_id"]
        yield from (
            SimpleNamespace(id=x) for x, its in held.live.items() if its["config"]["run_id"] == wanted
        )

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=held))
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(runs=runs))
    return held


def send(log_to, label=None):
    record = {"id": "0123456789abcdef", "variant": "baseline", "status": "finished", "step": 1}
    record |= {"settings": {"seed": 3}, "corpus": {"name": "notes"}}
    with tracking(log_to, record, runs_dir(), [{"step": 1, "loss": 2.0}], label):
        pass


def test_a_label_names_and_groups_a_run(project):
    for tool in ("wandb", "tensorboard"):
        send(tool, "gelu")
    (sent,) = project.live.values()
    assert (sent["name"], sent["group"], sent["config"]["variant"]) == ("gelu-seed3-01234567", "gelu", "gelu")
    assert curves(runs_dir() / "tensorboard/gelu-seed3-01234567") == {"loss": {1: 2.0}}


def test_wandb_keeps_one_copy_of_a_run_and_gets_it_again_once_deleted(project):
    for _ in range(2):
        send("wandb")
        send("wandb")
        assert len(project.live) == 1
        project.deleted.add(project.live.popitem()[0])


def test_offline_a_copy_that_was_uploaded_may_have_been_deleted(project):
    project.mode = "offline"
    send("wandb")
    (first,) = project.live
    (folder := runs_dir() / f"wandb/offline-run-1-{first}").mkdir(parents=True)
    (folder / f"run-{first}.wandb").touch()
    send("wandb")
    assert [*project.live] == [first]
    (folder / f"run-{first}.wandb.synced").touch()
    send("wandb")
    assert len(project.live) == 2


def test_a_tracker_that_is_unknown_or_missing_is_refused_before_training(text, monkeypatch):
    monkeypatch.setattr("archlab.runs.trackers.find_spec", lambda name: None)
    for name, cause in {"board": "should be tensorboard", "wandb": "pip install wandb"}.items():
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.train(corpus=text, log_to=name, **TINY)
    assert archlab.list_runs().empty
