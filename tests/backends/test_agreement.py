"""Ranks that were given different things work together, or say what differs. None hangs."""

import functools
import os

import pytest
import torch

import swin
from tests.pairs.colours import Colours
from tests.support import Job

HALF = {"DATA.BATCH_SIZE": 6, "TRAIN.EPOCHS": 1}


def rank():
    return int(os.environ["RANK"])


def on_two_ranks(function, *arguments):
    return Job(ranks=2, main=functools.partial(function, *arguments)).wait()


def stop_at_the_second_update(line):
    if line["step"] == 2:
        raise swin.StopTraining


def fail(line):
    raise ConnectionError("the tracker is down")


def train_again_and_again(project):
    given = {"data": project.data, "output": project.output}
    swin.train(project.cfg, HALF, callbacks=[] if rank() else [stop_at_the_second_update], **given)
    with pytest.raises(swin.RunError if rank() else ConnectionError):
        swin.train(project.cfg, HALF, tag="failed", callbacks=[] if rank() else [fail], **given)
    for tag in ("third", "fourth"):
        run = swin.train(project.cfg, HALF, tag=tag, **given)
    report = None if rank() else project.output / "report"
    swin.evaluate(run.last, split="train", report=report)


@pytest.mark.slow
def test_callbacks_and_a_report_on_rank_0_alone_and_repeated_calls(project):
    on_two_ranks(train_again_and_again, project).ok()
    steps = [project.checkpoint(tag)["step"] for tag in ("default", "failed", "third", "fourth")]
    assert steps == [2, 1, 4, 4]
    assert (project.output / "report/suspects.csv").exists()


def train_with_a_difference(project, best, other):
    data = Colours("train", "classes")
    order = torch.randperm(80, generator=torch.Generator().manual_seed(rank())).tolist()
    differences = {
        "the training data": {"data": torch.utils.data.Subset(data, order[:60])},
        r"SEED \(0 and 1\)": {"opts": {**HALF, "SEED": rank()}},
        r"max_steps \(1 and 2\)": {"max_steps": 1 + rank()},
        "the weights": {"pretrained": other if rank() else best},
        "nowhere does not exist": {"data": "nowhere" if rank() else project.data},
    }
    for words, changes in differences.items():
        given = {"opts": HALF, "data": data, "output": project.output, **changes}
        with pytest.raises(swin.InputError, match=words):
            swin.train(project.cfg, **given)
    with pytest.raises(swin.InputError, match="Ranks 0 and 1 differ in the weights"):
        swin.evaluate(other if rank() else best)


@pytest.mark.slow
def test_ranks_that_differ_are_refused_on_every_rank(project, best, tmp_path):
    other = torch.load(best, weights_only=True)
    other["model"]["head.bias"] += 1
    torch.save(other, tmp_path / "other.pth")
    on_two_ranks(train_with_a_difference, project, best, tmp_path / "other.pth").ok()
    assert not list(project.output.rglob("*.pth"))
