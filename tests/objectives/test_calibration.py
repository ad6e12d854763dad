"""TEST.CALIBRATE: the fit, and that every command gives the same calibrated probabilities."""

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import swin
from swin.data.batch import Batch
from swin.objectives.classification import Classification
from swin.objectives.multilabel import Multilabel
from swin.objectives.parts import Task
from swin.objectives.sampled import ChunkedSoftmax
from tests.support import assert_equal, slow


def fitted(kind, logits, targets):
    objective = kind(Task(list("abcde"), calibrates=True))
    batch = Batch.blank(len(logits), (0, 0, 0)).with_labels(targets.numpy())
    records = objective.accumulate(logits, objective.prepare(batch, None), len(logits))
    objective.calibrate(records)
    return objective, records


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_it_finds_the_temperature_that_drew_the_labels(temperature):
    torch.manual_seed(0)
    true = 2 * torch.randn(5000, 5)
    labels = torch.multinomial(true.softmax(1), 1)[:, 0]
    objective, records = fitted(Classification, true * temperature, labels)
    assert objective.temperature == pytest.approx(temperature, rel=0.05)
    scaled = true * temperature / objective.temperature
    torch.testing.assert_close(records["loss"], F.cross_entropy(scaled, labels, reduction="none"))

    tags = torch.bernoulli(true.sigmoid())
    tags[::3, 1] = torch.nan
    objective, _ = fitted(Multilabel, true * temperature, tags)
    assert objective.temperature == pytest.approx(temperature, rel=0.05)


def test_a_few_right_answers_do_not_make_it_certain():
    labels = torch.arange(20) % 5
    _, records = fitted(Classification, 4.0 * F.one_hot(labels), labels)
    assert 0.94 < records["confidence"].mean() < 0.995


def test_a_head_that_is_evaluated_in_chunks_applies_it():
    torch.manual_seed(0)
    head, features = torch.nn.Linear(4, 5), torch.randn(1, 4)
    objective = ChunkedSoftmax(Task(list("abcde"), calibrates=True))
    objective.load({"temperature": 2.0})
    (output,) = objective.infer(head, features, Batch.blank(1, (0, 0, 0)))
    expected = (head(features) / 2).softmax(1).max().item()
    assert objective.topk(output, 1)[0][1] == pytest.approx(expected)


@pytest.mark.parametrize("task", ["classification", slow("multilabel")])
def test_it_leaves_the_weights_and_reaches_every_command(project, best, tmp_path, task):
    opts = ["MODEL.TASK", task, "TRAIN.EPOCHS", 1, "MODEL.PRETRAINED", best]
    project.train(opts=opts, tag="plain").ok()
    project.train(opts=[*opts, "TEST.CALIBRATE", True]).ok()
    assert_equal(project.checkpoint()["model"], project.checkpoint("plain")["model"])
    temperature = project.checkpoint()["objective"]["temperature"]
    assert abs(temperature - 1) > 0.05
    last = project.folder() / "last.pth"
    loss = swin.evaluate(last)["loss"]
    assert loss == pytest.approx(project.metrics("val")[-1]["loss"], rel=1e-5)
    assert loss < project.metrics("val", "plain")[-1]["loss"]

    image = Image.open(min(project.data.glob("val/red/*")))
    plain = swin.load_model(project.folder("plain") / "last.pth")
    pixels = plain.transform(image)[None]
    logits = plain(pixels)[0] / temperature
    expected = (logits.softmax(0) if task == "classification" else logits.sigmoid()).max().item()
    swin.export(last, "official", tmp_path / "exported.pth")
    for weights in (last, tmp_path / "exported.pth"):
        (result,) = swin.load_predictor(weights).predict([image])
        assert result["predictions"][0]["probability"] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(swin.load_model(last)(pixels)[0], logits)


@pytest.mark.slow
def test_a_probe_of_an_earlier_release_is_still_the_same_run(images, best, tmp_path):
    given = {"data": images, "pretrained": best, "output": tmp_path}
    run = swin.train("probe", **given)
    stored = torch.load(run.last, weights_only=True)
    assert stored["objective"].pop("temperature") != 1
    del stored["config"]["TEST"]["CALIBRATE"]
    del stored["run"]["first_version"]
    stored["run"]["swin_version"] = "0.2.0"
    torch.save(stored, run.last)
    assert swin.train("probe", **given).metrics == run.metrics
