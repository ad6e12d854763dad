"""Every score against scikit-learn's, with ties and absent classes."""

import numpy as np
import pytest
import torch
from sklearn import metrics as theirs

from swin.data.batch import Batch, Position
from swin.objectives.classification import Classification
from swin.objectives.multilabel import Multilabel
from swin.objectives.parts import Task
from swin.objectives.regression import Regression

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn's, of absent classes
SEEDS = range(15)


def records_of(objective, outputs, targets):
    targets = torch.from_numpy(targets)
    batch = Batch.blank(len(targets), ()).with_labels(targets.numpy())
    batch = objective.prepare(batch, Position(0, None, range(len(targets))))
    return objective.accumulate(torch.from_numpy(outputs).float(), batch, len(targets))


def names(count):
    return Task([f"n{number}" for number in range(count)])


@pytest.mark.parametrize("seed", SEEDS)
def test_classification(seed):
    rng = np.random.default_rng(seed)
    classes, images = rng.integers(2, 9), rng.integers(12, 60)
    labels = rng.choice(rng.permutation(classes)[: max(2, classes - 2)], images)
    outputs = rng.normal(size=(6, classes))[rng.integers(6, size=images)]  # many rows are equal
    objective = Classification(names(classes))
    found = objective.summarize(records_of(objective, outputs, labels))

    predicted, chances = outputs.argmax(1), torch.from_numpy(outputs).softmax(1).numpy()
    expected = {
        "top1": theirs.accuracy_score(labels, predicted),
        "balanced_accuracy": theirs.balanced_accuracy_score(labels, predicted),
        "macro_f1": theirs.f1_score(labels, predicted, average="macro"),
        "auroc": np.mean([theirs.roc_auc_score(labels == n, chances[:, n]) for n in set(labels)]),
        "loss": theirs.log_loss(labels, chances, labels=range(classes)) / 100,
    }
    if classes > 5:
        expected["top5"] = theirs.top_k_accuracy_score(labels, outputs, k=5, labels=range(classes))
    assert found == pytest.approx({name: 100 * value for name, value in expected.items()}, 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_multilabel(seed):
    rng = np.random.default_rng(seed)
    targets = (rng.random((40, 4)) < (0.5, 0.3, 0.4, 0)).astype(np.float32)
    outputs = np.round(rng.normal(targets, 1))
    targets[rng.random(targets.shape) < 0.15] = np.nan
    objective = Multilabel(names(4))
    records = records_of(objective, outputs, targets)
    objective.calibrate(records)

    expected = {"map": [], "macro_f1": [], "auroc": []}
    for truth, logits in zip(targets.T, outputs.T):
        truth, logits = truth[~np.isnan(truth)], logits[~np.isnan(truth)]
        if not truth.any():  # A tag without a positive is left out of the means.
            continue
        expected["map"].append(theirs.average_precision_score(truth, logits))
        expected["macro_f1"].append(max(theirs.f1_score(truth, logits >= n) for n in set(logits)))
        expected["auroc"].append(theirs.roc_auc_score(truth, logits))
    found = objective.summarize(records)
    for name, values in expected.items():
        assert found[name] == pytest.approx(100 * np.mean(values)), name


@pytest.mark.parametrize("seed", SEEDS)
def test_regression_is_scored_in_the_users_units(seed):
    rng = np.random.default_rng(seed)
    targets = rng.normal((1000, -2), (300, 0.01), (30, 2))
    targets[rng.random(targets.shape) < 0.2] = np.nan
    objective, outputs = Regression(names(2)), rng.normal(size=(30, 2))
    objective.fit_targets(targets)
    predicted = outputs * np.nanstd(targets, 0) + np.nanmean(targets, 0)
    pairs = [(t[~np.isnan(t)], p[~np.isnan(t)]) for t, p in zip(targets.T, predicted.T)]
    found = objective.summarize(records_of(objective, outputs, targets))
    scorers = theirs.mean_absolute_error, theirs.root_mean_squared_error, theirs.r2_score
    for name, score in zip(("mae", "rmse", "r2"), scorers):
        assert found[name] == pytest.approx(np.mean([score(*pair) for pair in pairs]), 1e-4)
