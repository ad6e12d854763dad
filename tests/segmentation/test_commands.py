"""Segmentation through the real commands: its scores, its files, and its layouts."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics

import swin
from tests.segmentation.shapes import NAMES, OPTS, save, scene, words, write_scenes
from tests.support import Job, assert_equal, cli, distance, slow
from tests.support.npu import on_npu

SGD = {"TRAIN.OPTIMIZER.NAME": "sgd", "TRAIN.BASE_LR": 0.1, "TRAIN.EMA_DECAY": 0.8}


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def command(scenes, output, opts, *flags):
    return [
        "train",
        "--cfg",
        "segment",
        "--data-path",
        scenes,
        "--output",
        output,
        *flags,
        "--opts",
        *words(opts),
    ]


@pytest.mark.parametrize(
    "opts, tta", [({}, False), ({"TEST.SLIDING_WINDOW": False}, False), ({"DATA.ZOOM": 1.2}, True)]
)
def test_scores_are_scikit_learns_on_the_predicted_masks(segmenter, opts, tta, tmp_path):
    pairs = [scene(seed) for seed in (30, 31, 32)]
    for number, (image, mask) in enumerate(pairs):
        mask[:, :3] = 255
        save(image, tmp_path / f"images/{number}.png")
        save(mask, tmp_path / f"masks/{number}.png")
    opts = {**opts, "DATA.SEG.IGNORE": "255"}
    scores = swin.evaluate(segmenter.best, tmp_path, opts=opts, tta=tta)
    results = swin.load_predictor(segmenter.best, opts=opts).predict([i for i, _ in pairs], tta=tta)
    assert [result["mask"].shape for result in results] == [mask.shape for _, mask in pairs]
    truth = np.concatenate([mask[:, 3:].ravel() for _, mask in pairs])
    predicted = np.concatenate([result["mask"][:, 3:].ravel() for result in results])
    iou = 100 * metrics.jaccard_score(truth, predicted, average=None)
    assert 65 < scores["miou"] < 100
    assert scores["iou"] == pytest.approx(dict(zip(NAMES, iou)))
    assert scores["miou"] == pytest.approx(iou.mean())
    assert scores["dice"] == pytest.approx(
        100 * metrics.f1_score(truth, predicted, average="macro")
    )
    assert scores["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(truth, predicted))


def test_a_whole_image_is_predicted_as_by_the_model_and_its_transform(segmenter):
    opts = {"TEST.SLIDING_WINDOW": False}
    image, mask = scene(40)
    model = swin.load_model(segmenter.best, opts=opts)
    logits = F.interpolate(model(model.transform(image)[None]), mask.shape, mode="bilinear")
    predictor = swin.load_predictor(segmenter.best, opts=opts)
    assert (predictor.predict(image)[0]["mask"] == logits[0].argmax(0).numpy()).mean() > 0.999
    assert predictor.embed([image, scene(41)[0]]).shape == (2, 32)
    classifier = swin.load_model(segmenter.best, num_classes=5)
    assert classifier(classifier.transform(image)[None]).shape == (1, 5)


def test_predict_writes_masks_and_shares(segmenter, scenes, best, tmp_path):
    predict = ["predict", "--checkpoint", segmenter.best, scenes / "val/images"]
    for _ in range(2):  # it may replace its own files
        done = cli(
            *predict, "--masks", tmp_path / "out", "--csv", tmp_path / "a.csv", "--json"
        ).ok()
    lines = [json.loads(line) for line in done.out.splitlines()]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for number, line, row in zip((6, 7, 8), lines, rows):
        assert line["mask"] == str(tmp_path / f"out/{number}.png")
        mask = np.array(Image.open(line["mask"]))
        assert (mask == scene(number)[1]).mean() > 0.85
        assert line["values"]["roof"] == float(row["roof"]) == (mask == 1).mean()
    assert "roof" in cli(*predict).ok().out
    cli(*predict, "--masks", scenes / "val/masks").refused("6.png exists")
    cli(*predict, "--heatmaps", tmp_path).refused("--heatmaps")
    cli(*predict, "--min-confidence", 0.5).refused("--min-confidence", "segmentation")
    cli("predict", "--checkpoint", best, predict[-1], "--masks", tmp_path).refused("--masks")


def test_the_reports_and_tensorboard(segmenter, scenes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scores = cli("eval", "--checkpoint", segmenter.best, "--report", tmp_path, "--json").json()
    assert scores["miou"] == pytest.approx(segmenter.best_score)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 9 and f"{scores['iou']['tree']:.1f}%" in page
    found = swin.inspect_data("segment", OPTS, data=scenes, report=tmp_path)
    masks = np.concatenate([scene(number)[1].ravel() for number in range(6)])
    shares = dict(zip(NAMES, np.bincount(masks) / len(masks)))
    assert found["pixel_shares"]["train"] == pytest.approx(shares) and not found["warnings"]
    assert f"{shares['roof']:.1%} of the training pixels" in (tmp_path / "data.html").read_text()
    tags = EventAccumulator(str(segmenter.folder / "tensorboard")).Reload().Tags()
    assert {"train/augmented", "val/segmented"} <= set(tags["images"])


@pytest.fixture(scope="module")
def alone(scenes, tmp_path_factory):
    return swin.train(
        "segment", {**OPTS, **SGD}, data=scenes, output=tmp_path_factory.mktemp("one")
    )


def test_a_resumed_run_with_workers_is_the_uninterrupted_one(alone, scenes, tmp_path):
    swin.train("segment", {**OPTS, **SGD}, data=scenes, output=tmp_path, max_steps=3)
    opts = {**OPTS, **SGD, "DATA.NUM_WORKERS": 2}
    resumed = swin.train("segment", opts, data=scenes, output=tmp_path)
    assert_equal(weights(resumed.last), weights(alone.last))


@pytest.mark.parametrize("layout", [slow("2 ranks"), slow("3 ranks"), slow("npu"), "chunks"])
def test_any_layout_gives_one_result(layout, alone, scenes, tmp_path):
    if layout == "npu":
        on_npu(
            *command(scenes, tmp_path, {**SGD, "MODEL.DEVICE": "npu", "PRECISION": "float"})
        ).ok()
    elif layout == "chunks":
        opts = {"DATA.BATCH_SIZE": 3, "TRAIN.ACCUMULATION_STEPS": 2, "TRAIN.CHUNK_SIZE": 2}
        cli(*command(scenes, tmp_path, {**SGD, **opts}, "--use-checkpoint")).ok()
    else:
        ranks = int(layout[0])
        opts = {**SGD, "DATA.BATCH_SIZE": 6 // ranks}
        Job(*command(scenes, tmp_path, opts), ranks=ranks).wait().ok()
    folder = tmp_path / "segment/default"
    assert distance(weights(folder / "last.pth"), weights(alone.last)) < 1e-4
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["miou"] == pytest.approx(alone.metrics[-1]["miou"], abs=0.1)


_SHAPE = {"EMBED_DIM": 8, "DEPTHS": [2, 1], "NUM_HEADS": [1, 2], "WINDOW_SIZE": 4}
FEATURES = {
    "v2": {"MODEL.TYPE": "swinv2", "MODEL.SWINV2": _SHAPE},
    "mlp": {"MODEL.TYPE": "swin_mlp", "MODEL.SWIN_MLP": _SHAPE},
    "moe": {
        "MODEL.TYPE": "swin_moe",
        "MODEL.SWIN_MOE": {**_SHAPE, "MOE_BLOCKS": [[1], [0]], "NUM_EXPERTS": 2},
    },
    "stem, muon": {"MODEL.STEM": "conv", "TRAIN.OPTIMIZER.NAME": "muon"},
    "balanced loss": {"TRAIN.BALANCE": "loss", "MODEL.FREEZE_STAGES": 1},
    "sampler, whole images": {"TRAIN.BALANCE": "sampler", "TEST.SLIDING_WINDOW": False},
    "int16": {"PRECISION": "int16", "MODEL.SEG.AUX_CHANNELS": 0},
    # In grey, the classes differ by brightness alone.
    "bfloat16": {"PRECISION": "bfloat16", "MODEL.SWIN.IN_CHANS": 1, "AUG.COLOR_JITTER": 0},
    "own loss and model": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_it_learns_with(feature, scenes, tmp_path):
    opts = {**OPTS, "TRAIN.MIN_STEPS": 60, "TRAIN.EVAL_FREQ": 100, **FEATURES[feature]}
    del opts["TRAIN.EPOCHS"]
    if "MODEL.TYPE" in opts:
        opts = {key: value for key, value in opts.items() if not key.startswith("MODEL.SWIN.")}
    own = {}
    if feature == "own loss and model":
        own["model"] = swin.build_model(
            swin.load_config("segment", {**opts, "MODEL.NUM_CLASSES": 3})
        )
        own["model"].blocks()[0].mlp.act = torch.nn.SiLU()
        own["loss"] = lambda x, masks: F.cross_entropy(x, masks, reduction="none").mean((1, 2))
    run = swin.train("segment", opts, data=scenes, output=tmp_path, **own)
    assert run.best_score > 70
    scores = swin.evaluate(run.best, model=own.get("model"))
    assert scores["miou"] == pytest.approx(run.best_score, abs=0.01)


@pytest.mark.slow
def test_folds_and_a_hold_out(tmp_path):
    data = write_scenes(tmp_path / "data", val=0) / "train"
    folds = swin.cross_validate("segment", OPTS, data=data, folds=2, output=tmp_path)
    rows = list(csv.DictReader(folds.predictions.read_text().splitlines()))
    assert folds.scores["images"] == len({row["path"] for row in rows}) == 6
    run = swin.train("segment", OPTS, data=data, output=tmp_path)
    scores = swin.evaluate(run.best)
    assert (scores["images"], scores["miou"]) == (1, pytest.approx(run.best_score))


@pytest.mark.slow
def test_the_rehearsal_the_check_and_the_plan():
    assert "update 3/3" in cli("train", "--cfg", "segment", "--opts", *words({})).ok().out
    assert swin.check("segment", {**OPTS, "PRECISION": "int16", "MODEL.NUM_CLASSES": 3})["passed"]
    plan = swin.plan("upernet_swin_t_ade20k", {"MODEL.NUM_CLASSES": 150, "MODEL.PRETRAINED": ""})
    assert round(plan["parameters"] / 1e6, 1) == 59.9
    assert plan["stages"][0]["flops"] / 2e9 == pytest.approx(236, rel=0.02)


@pytest.mark.parametrize(
    "opts, flags, words",
    [
        ({"AUG.MIXUP": 0.8}, [], ["AUG.MIXUP"]),
        ({"AUG.AUTO_AUGMENT": "rand-m9"}, [], ["AUG.AUTO_AUGMENT"]),
        ({"TRAIN.PROBE": "first"}, [], ["TRAIN.PROBE"]),
        ({"TRAIN.IMG_SIZES": [16, 32]}, [], ["TRAIN.IMG_SIZES"]),
        ({"TEST.CALIBRATE": True}, [], ["TEST.CALIBRATE"]),
        ({"DATA.ZOOM": 2, "TEST.SLIDING_WINDOW": False}, [], ["DATA.ZOOM", "SLIDING_WINDOW"]),
        ({"MODEL.DEVICE": "ipu"}, [], ["ipu", "every stage's feature map"]),
        ({"IPU.LAYERS_PER_IPU": [2, 2]}, ["--pipeline"], ["--pipeline"]),
        ({}, ["--shard"], ["SHARD_SIZE"]),
    ],
)
def test_what_cannot_work_is_refused_by_name(opts, flags, words, scenes, tmp_path):
    cli(*command(scenes, tmp_path, opts, *flags)).refused("segmentation", *words)


@pytest.mark.parametrize(
    "key, value",
    [
        ("AUG.ZOOM", [1, 2]),
        ("DATA.ZOOM", 2),
        ("TEST.SLIDING_WINDOW", True),
        ("MODEL.SEG.CHANNELS", 8),
    ],
)
@pytest.mark.parametrize("task", ["classification", "regression", "simmim"])
def test_other_tasks_refuse_its_keys(task, key, value):
    with pytest.raises(swin.InputError, match=f"{key} .*MODEL.TASK {task}"):
        swin.load_config("swin_t", {"MODEL.TASK": task, key: value})


@pytest.mark.parametrize("start", ["checkpoint", "export", "model"])
def test_a_classifier_starts_from_a_segmenter(start, segmenter, images, tmp_path):
    opts = {"MODEL.DEVICE": "cpu", "DATA.NUM_WORKERS": 0, "TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 1e-9}
    model = None
    if start == "model":
        model = swin.load_model(segmenter.best)
        model.reset_classifier(3)
        swin.save(model, tmp_path / "reset.pth")
        opts["MODEL.PRETRAINED"] = ""
    elif start == "export":
        swin.export(segmenter.best, "hf", tmp_path / "hf")
        opts["MODEL.PRETRAINED"] = str(tmp_path / "hf")
    else:
        opts["MODEL.PRETRAINED"] = str(segmenter.best)
    run = swin.train("finetune", opts, data=images, output=tmp_path, model=model)
    stem = "patch_embed.proj.weight"
    expected = swin.load_model(segmenter.best).state_dict()[stem]
    torch.testing.assert_close(weights(run.last)[stem], expected, atol=1e-4, rtol=0)
    assert swin.evaluate(run.last, model=model)["images"] == 101


def test_a_transform_and_class_folders_are_refused(scenes, images, tmp_path):
    with pytest.raises(swin.InputError, match="`transform`.*segmentation"):
        swin.train("segment", OPTS, data=scenes, output=tmp_path, transform=lambda image: image)
    cli(*command(images, tmp_path, {})).refused("needs images with masks", "DATA.SEG.MASKS")
