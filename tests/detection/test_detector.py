"""Training, scoring and predicting boxes, against pycocotools and torchvision."""

import contextlib
import csv
import io
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

import swin
from swin.data.images.decode import LazyImage
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.placement import Placement
from swin.data.transforms.preprocess import Preprocessing
from swin.objectives.detection import evaluator, head
from tests.detection.scenes import scene
from tests.support import SGD, Job, cli, distance

UNNORMALIZED = (0.0,) * 3, (1.0,) * 3


def coco_scores(truth, results):
    """Return pycocotools' mAP and AP50, in percent."""
    coco, scoring = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    with contextlib.redirect_stdout(io.StringIO()):
        known = coco.COCO()
        known.dataset = truth
        known.createIndex()
        scorer = scoring.COCOeval(known, known.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return (100 * scorer.stats[:2]).tolist()


def test_it_learns_and_its_scores_are_pycocotools(detector, boxes, tmp_path):
    scores = swin.evaluate(detector, report=tmp_path / "report")
    assert scores["map50"] > 70 and scores["map"] == pytest.approx(
        np.mean([*scores["ap"].values()])
    )
    assert scores["intervals"]["map"][0] < scores["map"] < scores["intervals"]["map"][1]
    results = tmp_path / "results.json"
    cli("predict", "--checkpoint", detector, boxes / "valid", "--coco", results).ok()
    truth = json.loads((boxes / "valid/_annotations.coco.json").read_text())
    expected = coco_scores(truth, json.loads(results.read_text()))
    assert [scores["map"], scores["map50"]] == pytest.approx(expected, abs=1e-3)
    assert "By confidence" in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_matching_with_crowds_is_pycocotools(seed):
    rng = np.random.default_rng(seed)
    truth = {"images": [], "annotations": [], "categories": [{"id": 0}], "info": {}}
    results, scores, outcomes, objects = [], [], [], 0
    for image in range(6):
        true = np.hstack([rng.uniform(0, 30, (6, 2)), rng.uniform(10, 40, (6, 2))])
        found = true[rng.integers(6, size=12)] + rng.normal(0, 2, (12, 4))
        crowds, confidences = rng.random(6) < 0.2, np.sort(rng.random(12))[::-1]
        truth["images"].append({"id": image})
        ids = {"image_id": image, "category_id": 0}
        for box, is_crowd in zip(true.tolist(), crowds.tolist()):
            entry = {"id": len(truth["annotations"]) + 1, "bbox": box, "area": box[2] * box[3]}
            truth["annotations"].append({**ids, **entry, "iscrowd": int(is_crowd)})
        results += [{**ids, "bbox": b, "score": s} for b, s in zip(found.tolist(), confidences)]
        for rows in (true, found):
            rows[:, 2:] += rows[:, :2]
        rows = np.column_stack([found, np.zeros(12), confidences])
        outcomes.append(evaluator.outcomes(rows, np.column_stack([true, crowds, np.zeros(6)])))
        scores.append(confidences)
        objects += (~crowds).sum()
    ours = evaluator.average_precisions(np.hstack(scores), np.vstack(outcomes), objects)
    assert [ours.mean(), ours[0]] == pytest.approx(coco_scores(truth, results))


def test_a_difficult_object_is_neither_missed_nor_a_false_alarm():
    truth = np.array([[0, 0, 10, 10, 2, 0.0]])
    found = np.array([[0, 0, 10, 10, 0, 0.9], [0, 0, 10, 10, 0, 0.8], [0, 0, 3, 3, 0, 0.7]])
    ignored, miss = evaluator.IGNORED_MATCH, evaluator.MISS
    assert evaluator.outcomes(found, truth)[:, 0].tolist() == [ignored, ignored, miss]


def test_the_loss_is_torchvisions_terms_and_every_object_has_a_location():
    torch.manual_seed(0)
    points = head.locations([(8, 8), (4, 4)], [8, 16])
    boxes = torch.tensor([[2.0, 3, 30, 28], [33, 33, 35, 60], [10, 34, 26, 50]])
    targets = head.assigned(points, boxes, torch.tensor([1, 0, 2]))
    is_object, weights = targets["classes"] >= 0, targets["centreness"]
    assert set(targets["classes"].tolist()) == {head.BACKGROUND, 0, 1, 2}
    reach = 1 + 20 * torch.rand(80, 4)
    predicted = torch.cat([points[:, :2] - reach[:, :2], points[:, :2] + reach[:, 2:]], 1)
    logits = torch.randn(80, 4)
    truth = (targets["classes"][:, None] == torch.arange(3)).float()
    centring = torch.nn.functional.binary_cross_entropy_with_logits
    expected = sigmoid_focal_loss(logits[:, 1:], truth, reduction="sum") / is_object.sum()
    expected += centring(logits[is_object, 0], weights[is_object])
    expected += generalized_box_iou_loss(predicted, targets["boxes"]) @ weights / weights.sum()
    outputs = torch.cat([predicted, logits], 1)[None]
    ours = head.fcos_losses(outputs, {name: value[None] for name, value in targets.items()})
    assert float(ours) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_boxes_follow_their_image_through_any_placement(seed):
    rng = random.Random(seed)
    box = np.array([[20, 12, 60, 40.0]])
    pixels = np.zeros((48, 80, 3), np.uint8)
    pixels[12:40, 20:60] = 255
    size = rng.choice([(40, 64), (64, 64), (72, 40)])
    preprocessing = Preprocessing(size, 3, *UNNORMALIZED, whole=rng.choice(["pad", "squash"]))
    recipe = Augmentation(zoom=(0.6, 2), hflip=0.5, vflip=0.5, quarter_turn=0.5)
    augmenter = Augmenter(recipe, preprocessing)
    placement = Placement.drawn(augmenter, (48, 80), Draws(seed, 0, range(1)), 0).moved()
    image = placement.image(LazyImage(Image.fromarray(pixels)).decode(3), augmenter)
    rows, columns = (image[0] > 127).nonzero().T
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(placement.boxes(box)[0][0], seen, atol=1)


@pytest.mark.slow
def test_a_resume_is_exact_and_accumulation_changes_nothing(project):
    opts = [*SGD[:2], "TRAIN.EPOCHS", 2]
    project.train(opts=opts, tag="whole").ok()
    project.train("--max-steps", 3, opts=opts).ok()
    project.train(opts=opts).ok()
    project.assert_same_run("whole", "default")
    project.train("--batch-size", 2, "--accumulation-steps", 4, opts=opts, tag="parts").ok()
    assert distance(*(project.checkpoint(tag)["model"] for tag in ("whole", "parts"))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shard"]])
def test_two_ranks_give_one_ranks_result(project, flags):
    project.train(opts=SGD[:2], tag="one").ok()
    Job(*project.command("--batch-size", 4, *flags, opts=SGD[:2]), ranks=2).wait().ok()
    assert distance(*(project.checkpoint(tag)["model"] for tag in ("one", "default"))) < 1e-5
    assert project.metrics("val")[-1]["loss"] == pytest.approx(
        project.metrics("val", "one")[-1]["loss"], rel=1e-4
    )


def test_predict_writes_boxes_in_the_images_own_pixels(detector, tmp_path):
    image, objects = scene(201)
    image.resize((400, 240)).save(path := tmp_path / "large.png")
    command = ["predict", "--checkpoint", detector, path, "--min-confidence", 0.3]
    files = ["--csv", tmp_path / "a.csv", "--boxes", tmp_path / "drawn"]
    found = cli(*command, *files, "--json").json()["detections"]
    assert [each["score"] for each in found] == sorted((e["score"] for e in found), reverse=True)
    assert found[-1]["score"] >= 0.3
    np.testing.assert_allclose(
        found[0]["box"], 5 * np.array(dict(objects)[found[0]["label"]]), atol=35
    )
    assert len(list(csv.reader((tmp_path / "a.csv").open()))) == 1 + len(found)
    assert Image.open(tmp_path / "drawn/large.png.boxes.jpg").size == (400, 240)
    assert found[0]["label"] in cli(*command).ok().out


@pytest.mark.slow
def test_onnx_gives_the_same_boxes(detector, boxes, tmp_path):
    swin.export(detector, "onnx", path := tmp_path / "model.onnx")
    images = [scene(n)[0].resize(size) for n, size in ((1, (80, 48)), (2, (150, 201)))]
    ours, theirs = (
        swin.load_predictor(each).predict(images, min_confidence=0.2) for each in (detector, path)
    )
    for one, other in zip(ours, theirs):
        assert [e["label"] for e in one["detections"]] == [e["label"] for e in other["detections"]]
        np.testing.assert_allclose(
            *([e["box"] for e in r["detections"]] for r in (one, other)), atol=0.2
        )
    assert swin.evaluate(path, boxes)["map"] == pytest.approx(
        swin.evaluate(detector)["map"], abs=0.5
    )


@pytest.mark.slow
def test_folds_a_dry_run_and_a_second_training_from_it(project, detector, detect):
    project.train("--folds", 2, "--pretrained", detector, opts=["DATA.COPIES", "keep"]).ok()
    assert "missed" in (project.folder("default-folds") / "predictions.csv").read_text()
    cli("train", "--cfg", detect).ok()
    assert swin.load_predictor(detector).embed([scene(1)[0]]).shape == (1, 64)


def test_what_it_cannot_do_is_refused_by_name(project, detector, detect, boxes, tmp_path):
    cli("plan", "--cfg", detect, "--device", "ipu").refused("detection", "ipu")
    project.train(opts=["AUG.ROTATE", 10]).refused("AUG.ROTATE")
    project.train(opts=["AUG.MIXUP", 1]).refused("AUG.MIXUP", "detection")
    predict = ["predict", "--checkpoint", detector, boxes / "valid"]
    for flags in (["--tta"], ["--masks", tmp_path], ["--heatmaps", tmp_path]):
        cli(*predict, *flags).refused(flags[0], "detection")
    cli("export", "--checkpoint", detector, "--format", "hf", "--out", tmp_path).refused("onnx")
