"""Losses that reduce over the batch train as their forms for each sample do."""

import functools

import pytest
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn

import swin
from tests.support import SGD, distance

WEIGHTS = torch.tensor([1.0, 2, 5])


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (nn.CrossEntropyLoss(), {}),
        (nn.CrossEntropyLoss(WEIGHTS), {"weight": WEIGHTS}),
        (F.cross_entropy, {}),
        (functools.partial(F.cross_entropy, weight=WEIGHTS), {"weight": WEIGHTS}),
        (LabelSmoothingCrossEntropy(0.2), {"label_smoothing": 0.2}),
        (SoftTargetCrossEntropy(), {}),
    ],
)
def test_it_trains_as_its_form_for_each_sample(project, loss, options):
    def by_sample(outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="none", **options)

    given = {"data": project.data, "output": project.output, "max_steps": 2}
    for tag, each in {"ordinary": loss, "default": by_sample}.items():
        swin.train(project.cfg, SGD, loss=each, tag=tag, **given)
    assert distance(*(project.checkpoint(tag)["model"] for tag in ("ordinary", "default"))) < 1e-5


def test_a_mean_whose_weights_would_cancel_is_refused(project):
    def weighted(outputs, targets):
        return F.cross_entropy(outputs, targets, WEIGHTS)

    with pytest.raises(swin.InputError, match="class weights"):
        swin.train(project.cfg, data=project.data, output=project.output, loss=weighted)
