"""Lopsided classes, and which weights become the result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight

import swin
from swin.run.folder import Progress
from tests.support import COLOURS, picture, write_classes
from tests.support.objectives import PLAIN, assert_plain_loop_agrees, normalised


def imbalanced(*counts):
    rng, names = np.random.default_rng(0), np.repeat(list(COLOURS), counts).tolist()
    return [(np.array(picture(COLOURS[name], rng, (32, 32))), name) for name in names]


def test_a_balanced_loss_has_scikit_learns_weights(tiny, tmp_path):
    data, labels = imbalanced(8, 3, 1), np.repeat([0, 1, 2], [8, 3, 1])
    opts = {**PLAIN, "TRAIN.BALANCE": "loss", "MODEL.LABEL_SMOOTHING": 0, "DATA.COPIES": "keep"}
    run = swin.train(tiny, opts, data=data, val_data=data, output=tmp_path)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels)).float()
    images = normalised([image for image, _ in data])
    assert_plain_loop_agrees(
        run, lambda m: F.cross_entropy(m(images), torch.tensor(labels), weights)
    )


def test_a_balanced_sampler_shows_each_class_equally_often(tiny, tmp_path):
    seen, data = [], imbalanced(30, 4, 2)

    def loss(outputs, targets):
        seen.append(targets)
        return F.cross_entropy(outputs, targets, reduction="none")

    opts = {**PLAIN, "TRAIN.BALANCE": "sampler", "TRAIN.EPOCHS": 3, "DATA.COPIES": "keep"}
    swin.train(tiny, opts, data=data, val_data=data, output=tmp_path, loss=loss)
    counts = torch.cat(seen).bincount()
    assert (counts / counts.sum()).tolist() == pytest.approx([1 / 3] * 3, abs=0.07)


def test_the_summary_names_an_imbalance(project, tmp_path):
    assert "TRAIN.BALANCE" not in project.train("--max-steps", 1, tag="even").ok().out
    project.data = write_classes(tmp_path / "data", 9)
    write_classes(project.data, 30, seed=1, colours={"red": COLOURS["red"]})
    done = project.train("--max-steps", 1).ok()
    assert "TRAIN.BALANCE" in done.out and not done.err


@pytest.mark.parametrize(
    "score, loss, higher_is_better, wins",
    [(90, 0.4, True, True), (90, 0.5, True, False), (91, 9, True, True), (91, 0, False, False)],
)
def test_the_loss_breaks_a_tie(score, loss, higher_is_better, wins):
    progress = Progress(best_step=4, best_score=90, best_loss=0.5)
    assert progress.is_beaten_by(score, loss, higher_is_better) == wins


def test_best_follows_the_chosen_metric_and_holds_only_weights(project):
    project.train(opts=["TRAIN.EPOCHS", 4, "TRAIN.BEST_METRIC", "loss"]).ok()
    lowest = min(project.metrics("val"), key=lambda line: line["loss"])
    assert project.checkpoint(name="best.pth")["step"] == lowest["step"]
    sizes = [(project.folder() / name).stat().st_size for name in ("best.pth", "last.pth")]
    assert sizes[0] < sizes[1] / 2


def test_patience_survives_a_resume(project):
    rates = ["TRAIN.BASE_LR", 0, "TRAIN.MIN_LR", 0, "TRAIN.WARMUP_LR", 0]
    opts = [*rates, "TRAIN.EPOCHS", 9, "TRAIN.PATIENCE", 2]
    project.train("--max-steps", 9, opts=opts).ok()
    assert "without a gain" in project.train(opts=opts).ok().out
    assert "already" in project.train(opts=opts).ok().out
    assert [line["step"] for line in project.metrics("val")] == [4, 8, 12]
