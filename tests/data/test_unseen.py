"""A score on images that trained the model never passes without a word."""

import shutil

import pytest
import torch

from tests.data.downloads import class_folders
from tests.support import assert_equal, cli

SEEN = "holds images that trained"


@pytest.fixture
def unsplit(project, images, tmp_path):
    project.data = shutil.copytree(images / "val", tmp_path / "unsplit")
    return project


def test_a_changed_copy_of_the_training_folder(unsplit, images, tmp_path):
    unsplit.train().ok()
    command = ["eval", "--checkpoint", unsplit.folder() / "last.pth", "--data-path"]
    copy = shutil.copytree(unsplit.data, tmp_path / "copy")
    assert not cli(*command, copy).ok().err
    assert not cli(*command, images / "train").ok().err
    min(copy.glob("red/*")).unlink()
    assert SEEN in cli(*command, copy).ok().err


def test_fine_tuning_with_another_hold_out(unsplit):
    unsplit.train().ok()
    flags = ["--pretrained", unsplit.folder() / "last.pth", "--max-steps", 1]
    assert SEEN not in unsplit.train(*flags, tag="same").ok().err
    assert SEEN in unsplit.train(*flags, opts=["SEED", 99], tag="other").ok().err


def test_resuming_with_another_hold_out_restarts_the_best_score(unsplit):
    unsplit.train().ok()
    last, best = unsplit.folder() / "last.pth", unsplit.checkpoint(name="best.pth")
    unbeatable = unsplit.checkpoint()
    unbeatable["progress"]["best_top1"] = 101.0
    torch.save(unbeatable, last)
    result = unsplit.train("--resume", last, opts=["SEED", 99, "TRAIN.EPOCHS", 3]).ok()
    assert "some may have trained it" in result.err
    assert "warning: Resuming although" in (unsplit.folder() / "train.log").read_text()
    assert unsplit.checkpoint(name="best.pth")["step"] > unbeatable["step"]
    assert_equal(unsplit.checkpoint(name="earlier-best-1.pth")["model"], best["model"])


def test_one_unreadable_image_among_the_few_held_out_is_no_large_share(unsplit):
    held_out = class_folders(unsplit.data).hold_out(0.1, 0)[1]
    with open(held_out.location(0), "wb") as file:
        file.write(b"broken")
    assert "8 images (1 unreadable skipped)" in unsplit.train(opts=["SEED", 0]).ok().out


def test_a_class_with_nothing_to_hold_out_is_named(unsplit):
    for path in sorted(unsplit.data.glob("red/*"))[1:]:
        path.unlink()
    assert "none for validation: 'red'" in unsplit.train("--max-steps", 1).ok().err
