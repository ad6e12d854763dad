"""A score on images that trained the model is never reported."""

import csv
import shutil

import pytest
import torch

import swin
from tests.support import cli
from tests.support.images import write_classes


@pytest.fixture
def unsplit(project, images, tmp_path):
    project.data = shutil.copytree(images / "val", tmp_path / "unsplit")
    return project


def listed(project, side, tag="default"):
    rows = csv.DictReader((project.folder(tag) / "split.csv").read_text().splitlines())
    return {row["path"] for row in rows if row["split"] == side}


def test_a_folder_that_moves_and_grows_keeps_its_hold_out(unsplit, tmp_path):
    unsplit.train("--max-steps", 1).ok()
    last, held = unsplit.folder() / "last.pth", listed(unsplit, "val")
    before = swin.evaluate(last)
    assert before["images"] == len(held) == 9
    unsplit.data = write_classes(unsplit.data.rename(tmp_path / "moved"), 30, seed=7)
    assert swin.evaluate(last, unsplit.data)["loss"] == pytest.approx(before["loss"])
    unsplit.train("--resume", last, "--max-steps", 2, opts=["SEED", 99]).ok()
    assert listed(unsplit, "val") == held and len(listed(unsplit, "train")) == 122


def test_images_that_trained_the_pretrained_weights_are_not_held_out(unsplit):
    unsplit.train("--max-steps", 1).ok()
    write_classes(unsplit.data, 30, seed=7)
    flags = ["--pretrained", unsplit.folder() / "last.pth", "--max-steps", 1]
    unsplit.train(*flags, opts=["SEED", 99], tag="next").ok()
    assert len(listed(unsplit, "val", "next")) == 12
    assert not listed(unsplit, "val", "next") & listed(unsplit, "train")
    unsplit.train(*flags, opts=["SEED", 99, "DATA.COPIES", "keep"], tag="keep").ok()
    assert listed(unsplit, "val", "keep") & listed(unsplit, "train")


def test_eval_leaves_out_copies_of_training_images_and_counts_them(unsplit, tmp_path):
    unsplit.train("--max-steps", 1).ok()
    other = write_classes(tmp_path / "other", 12, seed=7)
    shutil.copy(unsplit.data / min(listed(unsplit, "train")), other / "blue/renamed.png")
    command = ["eval", "--checkpoint", unsplit.folder() / "last.pth", "--data-path", other]
    assert "1 of the 13 images" in cli(*command).ok().out
    assert cli(*command, "--json").json()["images"] == 12
    assert cli(*command, "--json", "--opts", "DATA.COPIES", "keep").json()["images"] == 13


def test_a_checkpoint_without_a_record_never_scores_its_training_images(unsplit, tmp_path):
    unsplit.train("--max-steps", 1, opts=["DATA.COPIES", "keep"]).ok()
    checkpoint, path = unsplit.checkpoint(), tmp_path / "earlier.pth"
    for key in ("held_rows", "held_hashes", "seen_hashes"):
        del checkpoint["run"][key]
    torch.save(checkpoint, path)
    assert swin.evaluate(path)["loss"] == swin.evaluate(unsplit.folder() / "last.pth")["loss"]
    write_classes(unsplit.data, 3, seed=7)
    cli("eval", "--checkpoint", path).refused("has changed")
    moved = shutil.copytree(unsplit.data, tmp_path / "moved")
    cli("eval", "--checkpoint", path, "--data-path", moved).refused("holds images that trained")
    unsplit.train("--pretrained", path, tag="next").refused("holds images that trained")


def test_one_unreadable_image_among_the_few_held_out_is_no_large_share(unsplit):
    unsplit.train("--max-steps", 1, tag="first").ok()
    (unsplit.data / min(listed(unsplit, "val", "first"))).write_bytes(b"broken")
    assert "(1 unreadable skipped)" in unsplit.train().ok().out
