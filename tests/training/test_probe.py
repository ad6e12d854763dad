"""What is built on embeddings: the probe, the recipe that starts from it, and wrong labels."""

import csv
import shutil

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import swin
from swin.objectives.classification import Classification
from swin.objectives.parts import Task
from swin.objectives.regression import Regression
from swin.run.probe import fit_probe
from tests.support import assert_equal, cli


def features_and_scale(rng, images, width):
    """The scale is that of the variance to which the penalty applies."""
    features = rng.normal(3, rng.uniform(0.2, 4, width), (images, width)).astype(np.float32)
    return features, features.var(0).mean()


@pytest.mark.parametrize("images, width, balanced", [(90, 12, False), (40, 64, True)])
def test_the_fit_is_logistic_regressions_at_that_penalty(images, width, balanced):
    rng = np.random.default_rng(images)
    features, scale = features_and_scale(rng, images, width)
    labels = (features[:, :3] + rng.normal((2, 0, -1), 1, (images, 3))).argmax(1)
    objective = Classification(Task("abc", balances_loss=balanced))
    objective.fit_targets(labels)
    probe = fit_probe(objective, torch.from_numpy(features), labels, seed=0)
    theirs = LogisticRegression(
        C=1 / (probe.penalty * scale * images),
        class_weight="balanced" if balanced else None,
        tol=1e-9,
        max_iter=5000,
    ).fit(features.astype(float), labels)
    found = (torch.from_numpy(features) @ probe.weight.T + probe.bias).softmax(1)
    np.testing.assert_allclose(found, theirs.predict_proba(features), atol=5e-3)


def test_for_numbers_it_is_ridge_regression():
    rng = np.random.default_rng(0)
    features, scale = features_and_scale(rng, 60, 10)
    targets = (100 * features[:, :1] + rng.normal(0, 80, (60, 1))).astype(np.float32)
    objective = Regression(Task(["price"]))
    objective.fit_targets(targets)
    probe = fit_probe(objective, torch.from_numpy(features), targets, seed=0)
    expected = Ridge(probe.penalty * scale * 60 / 2).fit(features, targets[:, 0]).predict(features)
    found = objective.decode(torch.from_numpy(features) @ probe.weight.T + probe.bias)
    np.testing.assert_allclose(found[:, 0], expected, atol=1)


def test_embeddings_are_what_the_head_sees(best, images, tmp_path):
    cli("embed", images / "val/red", "--checkpoint", best, "--out", tmp_path / "e.npz").ok()
    stored, predictor = np.load(tmp_path / "e.npz"), swin.load_predictor(best)
    paths, embeddings = stored["paths"].tolist(), stored["embeddings"]
    assert embeddings.shape == (33, 32) and embeddings.dtype == np.float32
    np.testing.assert_array_equal(predictor.embed(paths), embeddings)
    chances = swin.load_model(best).head(torch.from_numpy(embeddings)).softmax(1).amax(1)
    expected = [result["predictions"][0]["probability"] for result in predictor.predict(paths)]
    assert chances.tolist() == pytest.approx(expected, 1e-5)


def test_a_probe_changes_only_the_head_and_lists_wrong_labels(best, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for source, target in (("red", "blue"), ("green", "red")):
        min(data.glob(f"train/{source}/*")).rename(data / "train" / target / f"was {source}.png")
    given = {"data": data, "pretrained": best, "output": tmp_path}
    run = swin.train("probe", **given)
    before, after = (torch.load(path, weights_only=True)["model"] for path in (best, run.best))
    for state in (before, after):
        del state["head.weight"], state["head.bias"]
    assert_equal(after, before)
    assert swin.evaluate(run.best)["top1"] == run.metrics[-1]["top1"] > 95
    assert swin.train("probe", **given).metrics == run.metrics

    tuned = swin.train("finetune", ["TRAIN.EPOCHS", 1], **given)
    assert tuned.metrics[-1]["top1"] > 95
    cli("eval", "--checkpoint", tuned.best, "--split", "train", "--report", tmp_path).ok()
    rows = list(csv.DictReader((tmp_path / "suspects.csv").read_text().splitlines()))
    assert len(rows) == 48
    assert all(row["path"].endswith(f"was {row['suggestion']}.png") for row in rows[:2])


def test_weights_that_cannot_be_fetched_point_to_the_flag(images, tmp_path):
    result = cli("train", "--cfg", "probe", "--data-path", images, "--output", tmp_path)
    result.refused("--pretrained")


def test_a_small_set_gets_more_epochs_unless_they_are_given(best, images, tmp_path):
    given = {"data": images, "pretrained": best, "output": tmp_path, "max_steps": 1}
    for opts, epochs in (([], 6), (["TRAIN.EPOCHS", 2], 2)):  # of six updates each
        run = swin.train("finetune", opts, tag=str(epochs), **given)
        assert epochs == swin.load_config(run.folder / "config.yaml").TRAIN.EPOCHS


def test_a_run_of_the_released_finetune_resumes_as_it_began(best, images, tmp_path):
    recipe = {
        "DATA.BATCH_SIZE": 16,
        "MODEL.LABEL_SMOOTHING": 0.1,
        "TRAIN": {"EPOCHS": 10, "WARMUP_EPOCHS": 1, "BASE_LR": 5e-4, "LAYER_DECAY": 0.8},
        "AUG": {"AUTO_AUGMENT": "rand-m5-mstd0.5-inc1", "COLOR_JITTER": 0.4},
    }
    added = {"PROBE": "none", "MIN_STEPS": 0, "EVAL_FREQ": 1}
    recipe["TRAIN"].update(added)
    given = {"data": images, "pretrained": best, "output": tmp_path}
    whole = swin.train("finetune", recipe, tag="whole", max_steps=4, **given)
    last = swin.train("finetune", recipe, max_steps=2, **given).last
    stored = torch.load(last, weights_only=True)
    for key in added:
        del stored["config"]["TRAIN"][key]
    del stored["run"]["first_version"]
    stored["run"]["swin_version"] = "0.1.0"
    torch.save(stored, last)
    swin.train("finetune", max_steps=4, **given)
    assert_equal(*(torch.load(path, weights_only=True)["model"] for path in (last, whole.last)))


def test_the_inner_folds_keep_groups_together():
    """Labels that only the group reveals can be predicted only through a leak."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 5)
    features = torch.from_numpy(rng.standard_normal((30, 64), np.float32)[groups])
    labels = (groups % 2).astype(np.int32)
    objective = Classification(Task("ab"))
    objective.fit_targets(labels)
    assert fit_probe(objective, features, labels, seed=0).losses.mean() < 0.2
    assert fit_probe(objective, features, labels, seed=0, groups=groups).losses.mean() > 0.5
