"""A task of someone's own, in this one file, on every backend."""

import sys

import pytest
import torch

from swin.objectives import OBJECTIVES
from swin.objectives.base import Objective
from tests.backends.test_ipu import IPU
from tests.backends.test_layouts import start
from tests.support import SGD, STANDINS, Job, distance, swin

OPTS = [
    *SGD[:2],
    "TRAIN.BASE_LR",
    0.03,
    "MODEL.TASK",
    "colour",
    "AUG.AUTO_AUGMENT",
    "none",
    "TRAIN.CLIP_GRAD",
    0,
    "TRAIN.EPOCHS",
    4,
]


class MeanColour(Objective):
    """The head's three outputs learn the image's mean red, green and blue."""

    def prepare(self, batch, position):
        if not batch.images.numel():
            return batch._replace(targets=torch.zeros(len(batch.images), 3))
        return batch._replace(targets=batch.images.float().mean((2, 3)) / 255)

    def loss(self, outputs, batch):
        return (outputs - batch.targets).square().mean(1)


def register():
    OBJECTIVES["colour"] = f"{__name__}.MeanColour"
    sys.path.insert(0, str(STANDINS / "ipu"))


def test_it_trains_alone_as_a_pipeline_and_on_the_ipu(project, monkeypatch, tmp_path):
    project.train(opts=OPTS).refused("MODEL.TASK", "classification")
    monkeypatch.setitem(OBJECTIVES, "colour", f"{__name__}.MeanColour")
    project.train(opts=OPTS).ok()
    start(
        project, "4 stages with the 21k mapping", opts=OPTS, tag="pipeline", prepare=register
    ).wait().ok()
    Job(*project.command(opts=[*OPTS, *IPU], tag="ipu"), prepare=register).wait().ok()

    losses = [record["loss"] for record in project.metrics("val")]
    assert losses[-1] < losses[0] / 2
    for tag in ("pipeline", "ipu"):
        assert distance(project.checkpoint(tag)["model"], project.checkpoint()["model"]) < 1e-5
        assert [r["loss"] for r in project.metrics("val", tag)] == pytest.approx(losses, rel=1e-3)
    best = ["--checkpoint", project.folder() / "best.pth", "--json"]
    assert swin("eval", *best, "--report", tmp_path).json()["loss"] == pytest.approx(min(losses))
    red, green, _ = (
        swin("predict", *best, min(project.data.glob("val/red/*"))).json()["values"].values()
    )
    assert red > green
