"""A checkpoint of each released format must evaluate and resume, for ever. Never remake one."""

import json
import shutil

import pytest
import torch

from tests.support import ROOT, cli

FIXTURES = ROOT / "tests" / "fixtures"
TASKS = ["classification", "multilabel", "regression", "simmim", "sampled"]
# Each holds a run stopped after 60 updates, and what its release computed from there.
RELEASED = ["format_1", *(f"release_0_2_0/{task}" for task in TASKS)]
# Percentages that count images. Another CPU's rounding may move an image across a threshold.
COUNTED = {"top1", "top5", "balanced_accuracy", "macro_f1", "map"}


def assert_scores(checkpoint, expected):
    scores = cli("eval", "--checkpoint", checkpoint, "--json").json()
    for key, value in expected.items():
        tolerance = {"abs": 0.15} if key in COUNTED else {"rel": 1e-4}
        assert scores[key] == pytest.approx(value, **tolerance), key


@pytest.mark.parametrize("name", RELEASED)
def test_it_evaluates_to_the_scores_of_its_own_release(name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    assert_scores(FIXTURES / name / "last.pth", expected["eval"])


@pytest.mark.parametrize("name", RELEASED)
def test_it_resumes_into_the_losses_of_its_own_release(name, tmp_path):
    fixture = FIXTURES / name
    expected = json.loads((fixture / "expected.json").read_text())
    folder = tmp_path / fixture.name / "default"
    folder.mkdir(parents=True)
    shutil.copy(fixture / "last.pth", folder)
    command = ["train", "--cfg", fixture / "config.yaml", "--output", tmp_path, "--max-steps"]
    for steps in (61, 64):  # the second start reads what this release stored of the run's rules
        cli(*command, steps).ok()
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records]
    if name.endswith("sampled"):  # 0.2.0 added a correction to the logits, which raised the loss
        assert all(0 < now < then for now, then in zip(losses, expected["next_losses"]))
        return
    assert losses == pytest.approx(expected["next_losses"], rel=1e-4)
    if "next_eval" in expected:  # of the EMA, on which no training loss depends
        assert_scores(folder / "last.pth", expected["next_eval"])


def test_a_newer_version_is_refused_by_name(project, tmp_path):
    project.folder().mkdir(parents=True)
    path = project.folder() / "last.pth"
    torch.save({"format_version": 2}, path)
    cli("eval", "--checkpoint", path).refused("format_version 2", "Upgrade")
    project.train().refused("format_version 2")
