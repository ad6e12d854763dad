"""TRACKERS, with the real packages: MLflow on a local store, and wandb offline."""

import importlib.util
import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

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
    run_id = json.loads((project.folder() / "trackers.json").read_text())["wandb"]
    files = sorted(project.folder().glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{run_id}.wandb"}
    assert b"TRAIN.BASE_LR" in files[0].read_bytes() and b"val/top1" in files[-1].read_bytes()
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
