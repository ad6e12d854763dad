"""TRACKERS, with the real packages: MLflow on a local store, and wandb offline."""

import importlib.util
import json
import os
import shutil
import signal
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import swin
from swin.errors import Stopped
from swin.run import records

MLFLOW = ["TRACKERS", "[mlflow]"]


@pytest.fixture
def client(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return mlflow.MlflowClient()


def only_run(client):
    (run,) = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    return run


def assert_has_every_line(client, project):
    for split, name in (("train", "loss"), ("val", "top1")):
        history = client.get_metric_history(only_run(client).info.run_id, f"{split}/{name}")
        expected = [(line["step"], line[name]) for line in project.metrics(split)]
        assert sorted((metric.step, metric.value) for metric in history) == expected


@pytest.mark.slow
def test_mlflow_reads_a_killed_and_resumed_run_as_one(project, client, reference, tmp_path):
    project.train("--max-steps", 2, opts=MLFLOW).ok()
    shutil.copy(project.folder() / "last.pth", tmp_path / "early.pth")
    project.train("--max-steps", 3, opts=MLFLOW).ok()
    (tmp_path / "early.pth").replace(project.folder() / "last.pth")  # as if killed before a save
    assert not project.train(opts=[*MLFLOW, "SAVE_FREQ", 2]).ok().err
    run = only_run(client)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "default")
    assert run.data.params["TRAIN.BASE_LR"] == "0.005" and run.data.tags["resumed.SAVE_FREQ"] == "2"
    assert_has_every_line(client, project)
    reference(tag="untracked")
    project.assert_same_run("default", "untracked")


@pytest.mark.slow
def test_a_tracker_that_fails_is_one_warning_and_catches_up(project, client, monkeypatch):
    log_batch = type(client).log_batch

    def failing(self, run_id, metrics=(), **others):
        if any(metric.step > 1 for metric in metrics):
            raise OSError("The disk is full.")
        return log_batch(self, run_id, metrics, **others)

    with monkeypatch.context() as patch:
        patch.setattr(type(client), "log_batch", failing)
        assert project.train("--max-steps", 5, opts=MLFLOW).ok().err.count("The disk is full") == 1
    project.train(opts=MLFLOW).ok()
    assert_has_every_line(client, project)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme:store")
    assert "TRACKERS" in project.train("--max-steps", 1, opts=MLFLOW, tag="other").ok().err


def tracked_id(project, name="mlflow"):
    return json.loads((project.folder() / "trackers.json").read_text())[name]


@pytest.mark.slow
def test_going_back_begins_another_run_in_the_named_experiment(project, client, monkeypatch):
    experiment = client.create_experiment("named")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    project.train(opts=MLFLOW).ok()
    first = tracked_id(project)
    first_losses = [line["loss"] for line in project.metrics("train")]
    earlier = min((project.folder() / "checkpoints").iterdir())
    project.train("--resume", earlier, opts=[*MLFLOW, "TRAIN.BASE_LR", 1e-4]).ok()
    losses = [line["loss"] for line in project.metrics("train")]
    assert losses != first_losses
    for run_id, expected in [(first, first_losses), (tracked_id(project), losses)]:
        history = sorted(client.get_metric_history(run_id, "train/loss"), key=lambda m: m.step)
        assert [metric.value for metric in history] == expected
        run = client.get_run(run_id)
        assert (run.info.experiment_id, run.info.status) == (experiment, "FINISHED")
        assert run.data.params["DATA.DATA_PATH"] == project.data.name
        assert str(project.output.parent) not in repr(run.data)


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_up_training(project, client, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(records, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(type(client), "get_experiment_by_name", lambda *_: answers.wait() / 0)
    before = set(threading.enumerate())
    try:
        assert "did not answer" in project.train("--max-steps", 2, opts=MLFLOW).ok().err
        assert project.checkpoint()["step"] == 2
    finally:
        answers.set()
        for thread in set(threading.enumerate()) - before:
            thread.join(1)


@pytest.mark.slow
def test_wandb_gets_one_id_and_every_step(project, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    logged = []
    log = wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, line: (log(run, line), logged.append(line)))
    try:
        for flags in (["--max-steps", 3], []):
            assert "failed" not in project.train(*flags, opts=["TRACKERS", "wandb"]).ok().err
    finally:
        wandb.teardown()
    run_id = tracked_id(project, "wandb")
    files = sorted(project.folder().glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{run_id}.wandb"}
    sent = b"".join(path.read_bytes() for path in files)
    assert b"BASE_LR" in sent and b"TRAIN.BASE_LR" not in sent and b"val/top1" in sent
    assert bytes(project.data) not in sent and bytes(project.output) not in sent
    losses = [(line["step"], line["train/loss"]) for line in logged if "train/loss" in line]
    assert losses == [(line["step"], line["loss"]) for line in project.metrics("train")]


def test_a_missing_package_is_named_before_the_run(project, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "wandb" and find(n, *a))
    project.train(opts=["TRACKERS", "wandb"]).refused("pip install wandb")
    assert not project.output.exists()


def test_tensorboard_has_the_hyperparameters(finished):
    events = EventAccumulator(str(finished.folder() / "tensorboard")).Reload()
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    values = parse_session_start_info_plugin_data(content).hparams
    assert values["TRAIN.EPOCHS"].number_value == 6
    assert values["MODEL.SWIN.DEPTHS"].string_value == "[2, 2, 2]"


@pytest.mark.slow
def test_a_run_that_a_signal_stops_is_not_finished(project, client):
    given = {"data": project.data, "output": project.output}
    callbacks = [lambda line: os.kill(os.getpid(), signal.SIGTERM)]
    with pytest.raises((Stopped, SystemExit)):
        swin.train(project.cfg, MLFLOW, callbacks=callbacks, **given)
    assert only_run(client).info.status == "KILLED"
