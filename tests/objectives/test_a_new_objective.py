"""A task of someone's own, with its head and report section, in this one file."""

import csv

import pytest
import torch
from torch import nn

from swin.model import Head, HeadInput
from swin.objectives import OBJECTIVES
from swin.objectives.base import Objective
from swin.objectives.parts import ReportSection
from tests.support import SGD, changed, cli, distance
from tests.support.ipu import IPU
from tests.support.layouts import TWO, start

PLAIN = {"TRAIN.BASE_LR": 0.03, "AUG.AUTO_AUGMENT": "none", "TRAIN.CLIP_GRAD": 0, "TRAIN.EPOCHS": 4}
OPTS = changed(SGD, {**PLAIN, "MODEL.TASK": "colour"})


class ColourHead(Head):
    """Predicts a colour from each token of the last map, and averages the colours."""

    takes = HeadInput.MAP

    def __init__(self, arch):
        super().__init__(arch)
        self.hidden = nn.Linear(arch.stages[-1].dim, 16)
        nn.init.normal_(self.hidden.weight, std=0.02)
        nn.init.zeros_(self.hidden.bias)
        self.colour = nn.Linear(16, 3)
        nn.init.normal_(self.colour.weight, std=0.02)
        nn.init.zeros_(self.colour.bias)

    def forward(self, x):
        return self.colour(self.hidden(x).tanh()).mean((1, 2))


class MeanColour(Objective):
    """Learns the image's mean red, green and blue."""

    head = ColourHead

    def prepare(self, batch, position):
        if not batch.images.numel():
            return batch._replace(targets={"colour": torch.zeros(len(batch.images), 3)})
        return batch._replace(targets={"colour": batch.images.float().mean((2, 3)) / 255})

    def loss(self, outputs, batch):
        return (outputs - batch.targets["colour"]).square().mean(1)

    def report(self, records, split):
        rows = super().report(records, split).rows
        worst = f"{records['loss'].max():.5f}"
        return ReportSection(
            "<h2>The worst colour is off by {{ worst }}</h2>", {"worst": worst}, rows
        )


class PyramidHead(Head):
    takes = HeadInput.PYRAMID

    def __init__(self, arch):
        super().__init__(arch)
        self.colour = nn.Linear(sum(stage.dim for stage in arch.stages), 3)
        nn.init.normal_(self.colour.weight, std=0.02)
        nn.init.zeros_(self.colour.bias)

    def forward(self, maps):
        return self.colour(torch.cat([x.mean((1, 2)) for x in maps], 1))


class MeanColourOfAllStages(MeanColour):
    head = PyramidHead


class WithOwnInput(MeanColour):
    def model_input(self, images, batch):
        return images.flip(3)


class WithTargetsInEvaluation(MeanColour):
    needs_targets = True


def register():
    OBJECTIVES["colour"] = f"{__name__}.MeanColour"


def validation_losses(project, tag="default"):
    return [record["loss"] for record in project.metrics("val", tag)]


@pytest.mark.slow
def test_it_trains_alone_as_a_pipeline_and_on_the_ipu(project, monkeypatch, poptorch, tmp_path):
    project.train(opts=OPTS).refused("MODEL.TASK", "classification")
    monkeypatch.setitem(OBJECTIVES, "colour", f"{__name__}.MeanColour")
    project.train(opts=OPTS).ok()
    start(project, "2 stages", opts=OPTS, tag="pipeline", prepare=register).wait().ok()
    project.train(opts=[*OPTS, *IPU], tag="ipu").ok()

    losses = validation_losses(project)
    assert losses[-1] < losses[0] / 2
    weights = project.checkpoint()["model"]
    assert weights["head.colour.weight"].shape == (3, 16)
    for tag in ("pipeline", "ipu"):
        assert distance(project.checkpoint(tag)["model"], weights) < 1e-5
        assert validation_losses(project, tag) == pytest.approx(losses, rel=1e-3)

    best = ["--checkpoint", project.folder() / "best.pth", "--json"]
    assert cli("eval", *best, "--report", tmp_path).json()["loss"] == pytest.approx(min(losses))
    rows = csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines())
    worst = max(float(row["loss"]) for row in rows)
    assert f"The worst colour is off by {worst:.5f}" in (tmp_path / "report.html").read_text()
    answer = cli("predict", *best, min(project.data.glob("val/red/*"))).json()
    red, green, _ = answer["values"].values()
    assert red > green


def test_a_head_on_every_stage_trains_alone_and_is_refused_by_that_need(
    project, monkeypatch, poptorch
):
    monkeypatch.setitem(OBJECTIVES, "colour", f"{__name__}.MeanColourOfAllStages")
    project.train(opts=OPTS).ok()
    losses = validation_losses(project)
    assert losses[-1] < losses[0] / 2
    need = "every stage's feature map"
    project.train(opts=[*OPTS, *IPU], tag="ipu").refused(need, "ipu")
    project.train("--pipeline", opts=[*OPTS, *TWO], tag="pipeline").refused(need, "--pipeline")


@pytest.mark.parametrize(
    "name, need",
    [
        ("WithOwnInput", "its own `model_input`"),
        ("WithTargetsInEvaluation", "targets in evaluation"),
    ],
)
def test_the_ipu_refuses_a_task_by_what_it_needs(project, monkeypatch, poptorch, name, need):
    monkeypatch.setitem(OBJECTIVES, "colour", f"{__name__}.{name}")
    project.train(opts=[*OPTS, *IPU]).refused("colour", need, "ipu")
