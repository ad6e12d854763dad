"""Confidence intervals, absent classes and cross-fitted thresholds, on made-up outputs."""

import numpy as np
import pytest
import torch
from scipy import stats

from swin.objectives.classification import Classification
from swin.objectives.multilabel import Multilabel
from swin.objectives.parts import Task
from swin.objectives.regression import Regression
from swin.objectives.segmentation import Segmentation
from swin.run.evaluation import summarize


def task(outputs, **more):
    return Task([f"n{number}" for number in range(outputs)], **more)


def records_of(objective, outputs, targets, groups=None):
    index = torch.arange(len(targets))
    outputs = torch.tensor(outputs).float()
    records = objective.accumulate(outputs, objective.batch_of(targets), len(targets))
    groups = index if groups is None else torch.tensor(groups)
    return {**records, "index": index, "split_group": groups}


def classified(labels, predicted, groups=None, classes=2):
    objective = Classification(task(classes))
    records = records_of(objective, np.eye(classes)[predicted], labels, groups)
    return summarize(objective, records, len(labels))


def wilson(right, images):
    interval = stats.binomtest(right, images).proportion_ci(method="wilson")
    return [100 * interval.low, 100 * interval.high]


# The largest size is resampled in part.
@pytest.mark.parametrize(
    "right, images, slack", [(30, 34, 3), (34, 34, 0.01), (0, 34, 0.01), (45_000, 50_000, 0.04)]
)
def test_accuracy_gets_the_binomial_interval(right, images, slack):
    labels = np.arange(images) % 2
    scores = classified(labels, np.where(np.arange(images) < right, labels, 1 - labels))
    assert scores.intervals["top1"] == pytest.approx(wilson(right, images), abs=slack)


def test_copies_of_an_image_in_one_group_add_no_certainty():
    labels, predicted = np.arange(30) % 2, np.arange(30) // 2 % 2
    once = classified(labels, predicted).intervals["top1"]
    repeated = labels.repeat(10), predicted.repeat(10)
    assert classified(*repeated, np.arange(30).repeat(10)).intervals["top1"] == pytest.approx(once)
    assert np.ptp(classified(*repeated).intervals["top1"]) < np.ptp(once) / 2
    assert classified(*repeated, np.zeros(300, int)).intervals == {}


def test_a_rare_class_without_a_mistake_is_uncertain_and_an_absent_one_is_named():
    labels = (np.arange(100) < 2).astype(int)
    scores = classified(labels, labels, classes=3)
    assert scores.intervals["top1"][0] > 95 and scores.intervals["balanced_accuracy"][0] < 70
    assert scores.as_dict()["absent"] == ["n2"] and "'n2'" in scores.line()


def test_an_error_gets_about_students_interval():
    errors = np.random.default_rng(0).normal(size=(400, 1))
    objective = Regression(task(1))
    targets = np.arange(400, dtype=np.float32)[:, None]
    scores = summarize(objective, records_of(objective, targets + errors, targets), 400)
    expected = stats.ttest_1samp(abs(errors[:, 0]), 0).confidence_interval()
    assert scores.intervals["mae"] == pytest.approx(list(expected), abs=0.01)
    assert scores.intervals["r2"][1] <= 1


def mask_records(matrices):
    """Return the records of images that have those confusion matrices."""
    cells = [[(*cell, m[tuple(cell)]) for cell in np.argwhere(m)] for m in np.array(matrices)]
    return {
        "confusions": torch.tensor([cell for image in cells for cell in image]),
        "confusion_rows": torch.tensor(list(map(len, cells))),
        "loss_sum": torch.ones(len(cells)),
        **dict.fromkeys(("index", "split_group"), torch.arange(len(cells))),
    }


def test_masks_are_resampled_by_image():
    rng = np.random.default_rng(0)
    matrices = rng.integers(1, 50, (60, 2, 2)) * rng.integers(2, size=(60, 2, 2)) + [
        [90, 0],
        [0, 9],
    ]

    def miou(images):
        matrix = matrices[images].sum(0)
        return 100 * np.mean(
            matrix.diagonal() / (matrix.sum(0) + matrix.sum(1) - matrix.diagonal())
        )

    expected = stats.bootstrap([np.arange(60)], miou, n_resamples=2000, random_state=0)
    scores = summarize(Segmentation(task(2)), mask_records(matrices), 60)
    assert scores.intervals["miou"] == pytest.approx(list(expected.confidence_interval), abs=0.6)


def test_finding_nothing_in_empty_masks_is_not_a_perfect_score():
    scores = summarize(Segmentation(task(2)), mask_records([[[64, 0], [0, 0]]] * 4), 4)
    assert scores.values["miou"] == scores.values["dice"] == 50 and scores.absent == ["n1"]


def test_cross_fitted_f1_is_that_of_new_images():
    rng = np.random.default_rng(0)
    objective = Multilabel(task(300))

    def draw(images):
        tags = (rng.random((images, 300)) < 0.1).astype(np.float32)
        return records_of(objective, rng.normal(1.5 * tags - 1), tags)

    records = draw(40)
    objective.calibrate(records)
    on_new_images = objective.summarize(draw(1000))["macro_f1"]
    assert objective.summarize(records)["macro_f1"] > on_new_images + 12
    objective.cross_fit(records)
    assert objective.summarize(records)["macro_f1"] == pytest.approx(on_new_images, abs=4)


def test_tags_are_the_same_with_and_without_the_temperature():
    state = {"temperature": 0.3, "thresholds": [0.1, 0.9, 0.6]}
    outputs = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    expected = (outputs / 0.3).sigmoid() >= torch.tensor(state["thresholds"])
    for calibrates in (True, False):
        objective = Multilabel(task(3, calibrates=calibrates))
        objective.load(state)
        labels = [objective.postprocess(output, 1)["labels"] for output in outputs]
        assert [[f"n{n}" in row for n in range(3)] for row in labels] == expected.tolist()
