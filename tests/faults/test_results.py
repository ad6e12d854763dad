"""Exit 0 means a usable result."""

import shutil

import pytest
import torch

from swin.engine.eager import EagerBackend
from tests.support import assert_equal, cli


@pytest.mark.parametrize("flags", [[], ["--max-steps", 2]], ids=["evaluated", "not evaluated"])
def test_a_short_run_that_diverges_in_its_first_update(project, flags):
    opts = ["TRAIN.EPOCHS", 1, "TRAIN.WARMUP_EPOCHS", 0, "TRAIN.BASE_LR", 1e30]
    result = project.train(*flags, opts=opts).refused("diverged", "TRAIN.BASE_LR", code=1)
    assert "Finished" not in result.out and not list(project.folder().rglob("*.pth*"))


def test_weights_that_give_nothing_finite_give_no_result(best, images, tmp_path):
    content = torch.load(best, weights_only=True)
    content["model"]["patch_embed.proj.weight"].fill_(3e38)
    torch.save(content, tmp_path / "diverged.pth")
    photo, out = min(images.glob("val/red/*")), tmp_path / "out"
    for line in (["eval", "--report"], ["predict", photo, "--csv"], ["embed", photo, "--out"]):
        cli(*line, out, "--checkpoint", tmp_path / "diverged.pth").refused("not finite", code=1)
        assert not out.exists()


@pytest.mark.parametrize("left", [0, 3])
def test_no_update_is_made_on_a_disk_that_has_vanished(project, tmp_path, monkeypatch, left):
    project.data = shutil.copytree(project.data, tmp_path / "data")
    opts, step = ["TRAIN.SAVE_STEPS", 1, "DATA.MAX_UNREADABLE", 1], EagerBackend.step
    moves = [(path, tmp_path / path.name) for path in sorted(project.data.glob("train/*/*"))[left:]]

    def step_and_vanish(*args):
        for there, away in moves:
            there.rename(away)
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(EagerBackend, "step", step_and_vanish)
        project.train(opts=opts).refused("be read", "same command", code=1)
    assert project.checkpoint()["step"] == 1
    for there, away in moves:
        away.rename(there)
    for tag in ("default", "whole"):
        project.train("--max-steps", 3, opts=opts, tag=tag).ok()
    assert_equal(project.checkpoint()["model"], project.checkpoint("whole")["model"])
