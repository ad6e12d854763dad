"""A checkpoint of each released format must evaluate and resume, for ever. Never remake one."""

import json
import shutil

import pytest
import torch

from tests.support import ROOT, cli

FIXTURE = ROOT / "tests" / "fixtures" / "format_1"


def test_version_1_evaluates():
    expected = json.loads((FIXTURE / "expected.json").read_text())["eval"]
    scores = cli("eval", "--checkpoint", FIXTURE / "last.pth", "--json").json()
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_version_1_resumes_into_the_losses_of_its_own_release(tmp_path):
    folder = tmp_path / "format_1" / "default"
    folder.mkdir(parents=True)
    shutil.copy(FIXTURE / "last.pth", folder)
    cli("train", "--cfg", FIXTURE / "config.yaml", "--output", tmp_path, "--max-steps", 64).ok()
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    expected = json.loads((FIXTURE / "expected.json").read_text())["next_losses"]
    assert [record["loss"] for record in records] == pytest.approx(expected, rel=1e-4)


def test_a_newer_version_is_refused_by_name(project, tmp_path):
    project.folder().mkdir(parents=True)
    path = project.folder() / "last.pth"
    torch.save({"format_version": 2}, path)
    cli("eval", "--checkpoint", path).refused("format_version 2", "Upgrade")
    project.train().refused("format_version 2")
