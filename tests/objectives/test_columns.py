"""Tags and numbers, from the table to the exported model."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

import swin
from swin.data.batch import Batch, Position
from swin.objectives.multilabel import Multilabel
from swin.objectives.parts import Task
from tests.support import cli
from tests.support.objectives import (
    NUMBERS,
    PLAIN,
    TAGS,
    assert_plain_loop_agrees,
    normalised,
    read_table,
    write_table,
)

COLOURS, MEASURES = ["red", "green", "blue"], ["price", "depth"]


def trained(tiny, tables, output, task, **more):
    opts = {**PLAIN, **dict(zip(task[::2], task[1::2])), "DATA.BATCH_SIZE": 48, "TEST.CROP": False}
    return swin.train(tiny, {**opts, **more}, data=tables, output=output)


@pytest.fixture(scope="module")
def tagger(tiny, tables, tmp_path_factory):
    more = {"TRAIN.BALANCE": "loss", "MODEL.LABEL_SMOOTHING": 0}
    return trained(tiny, tables, tmp_path_factory.mktemp("tags"), TAGS, **more)


@pytest.fixture(scope="module")
def regressor(tiny, tables, tmp_path_factory):
    return trained(tiny, tables, tmp_path_factory.mktemp("numbers"), NUMBERS)


def test_tags_train_as_in_a_plain_loop(tagger, tables):
    paths, targets = read_table(tables / "train.csv", COLOURS)
    weights = (targets == 0).sum(0) / (targets == 1).sum(0)
    assert_plain_loop_agrees(
        tagger,
        lambda model: F.binary_cross_entropy_with_logits(
            model(normalised(paths)), targets.nan_to_num(), ~targets.isnan(), pos_weight=weights
        ),
    )


def test_numbers_train_as_in_a_plain_loop(regressor, tables):
    paths, targets = read_table(tables / "train.csv", MEASURES)
    known = ~targets.isnan()
    standard = torch.from_numpy((targets.numpy() - np.nanmean(targets, 0)) / np.nanstd(targets, 0))
    assert_plain_loop_agrees(
        regressor,
        lambda model: (model(normalised(paths))[known] - standard[known]).square().sum() / 96,
    )


def test_mixed_and_smoothed_tags_are_soft_targets():
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(2, (9, 2, 3), generator=generator).float()
    lam, outputs = torch.rand(9, generator=generator), torch.randn(9, 3, generator=generator)
    objective = Multilabel(Task(COLOURS, label_smoothing=0.2))
    batch = Batch.blank(9, ())._replace(targets={"labels": targets}, lam=lam)
    found = objective.loss(outputs, objective.prepare(batch, Position(0, 0, range(9))))
    soft = targets[:, 1].lerp(targets[:, 0], lam[:, None]) * 0.8 + 0.1
    expected = F.binary_cross_entropy_with_logits(outputs, soft, reduction="none").mean(1)
    torch.testing.assert_close(found, expected)


def through_onnx(run, paths, folder):
    swin.export(run.best, "onnx", folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    outputs = session.run(None, {"images": normalised(paths).numpy()})[0]
    return outputs, {key: json.loads(value) for key, value in stored.items()}


@pytest.mark.slow
def test_the_stored_thresholds_decide_in_eval_predict_and_onnx(tagger, tables, tmp_path):
    write_table(tmp_path / "new", "val", 20, seed=2)
    paths, targets = read_table(tmp_path / "new/val.csv", COLOURS)
    results = swin.load_predictor(tagger.best).predict(paths)
    chosen = np.array([[name in result["labels"] for name in COLOURS] for result in results])
    known = ~targets.isnan().numpy()
    f1 = [metrics.f1_score(t[k], c[k]) for t, c, k in zip(targets.numpy().T, chosen.T, known.T)]
    on_new_images = swin.evaluate(tagger.best, tmp_path / "new")
    assert on_new_images["macro_f1"] == pytest.approx(100 * np.mean(f1))
    scores = swin.evaluate(tagger.best, report=tmp_path)
    assert scores["map"] == max(line.get("map", 0) for line in tagger.metrics)
    assert "threshold" in (tmp_path / "report.html").read_text().lower()

    logits, stored = through_onnx(tagger, paths, tmp_path)
    assert stored["classes"] == COLOURS and stored["thresholds"] != [0.5] * 3
    assert (chosen == (1 / (1 + np.exp(-logits)) >= stored["thresholds"])).all()


@pytest.mark.slow
def test_numbers_come_back_in_the_users_units(regressor, tables, tmp_path):
    paths, targets = read_table(tables / "val.csv", MEASURES)
    results = swin.load_predictor(regressor.best).predict(paths)
    found = np.array([[result["values"][name] for name in MEASURES] for result in results])
    assert (found[:, 0] > 5000).all() and (abs(found[:, 1]) < 1).all()
    scores = swin.evaluate(regressor.best, report=tmp_path)
    assert scores["mae"] == pytest.approx(np.nanmean(abs(found - targets.numpy()), 0).mean(), 1e-4)
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert rows[2]["depth"] == ""
    assert [float(row["price (predicted)"]) for row in rows] == pytest.approx(found[:, 0])
    np.testing.assert_allclose(through_onnx(regressor, paths, tmp_path)[0], found, rtol=1e-4)
    with torch.no_grad():
        own = swin.load_model(regressor.best)(normalised(paths))
    np.testing.assert_allclose(own, found, rtol=1e-4)


def test_a_table_of_ids_gives_wide_rows_in_its_order(regressor, tables, tmp_path):
    ids, out = ["val7", "val11", "val0", "val7"], tmp_path / "submission.csv"
    (tmp_path / "test.csv").write_text("\n".join(["id", *ids]))
    flags = ["--csv", out, "--wide", "--opts", "DATA.IMAGE_DIRS", tables / "images"]
    cli("predict", tmp_path / "test.csv", "--checkpoint", regressor.best, *flags).ok()
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header == ["id", *MEASURES] and [row[0] for row in rows] == ids
    alone = swin.load_predictor(regressor.best).predict([tables / f"images/{n}.png" for n in ids])
    assert [float(row[1]) for row in rows] == pytest.approx([r["values"]["price"] for r in alone])


def test_a_metric_of_another_task_is_refused(project):
    project.train(opts=["TRAIN.BEST_METRIC", "mae"]).refused("TRAIN.BEST_METRIC", "macro_f1")
