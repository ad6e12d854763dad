"""ONNX files that take raw pixels, and `eval` and `predict` on what is shipped."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import swin
from swin.data.images.decode import LazyImage
from swin.data.transforms.preprocess import Preprocessing
from swin.formats.onnx import EndToEnd
from swin.objectives.parts import Task
from swin.objectives.regression import Regression
from tests.segmentation.shapes import OPTS, scene, write_scenes
from tests.support import cli
from tests.support.paths import examples
from tests.support.scores import flat

pytest.importorskip("onnxruntime")

FRAMINGS = [{}, {"crop_rounding": "down"}, {"crop_squash": True}, {"crop_pct": None}]
FRAMINGS.append({"crop_pct": None, "pads": True})


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("filter_", ["nearest", "bilinear", "hamming", "bicubic", "lanczos"])
def test_the_graphs_pixels_are_pillows(framing, filter_):
    rng = np.random.default_rng(0)
    preprocessing = Preprocessing((24, 32), 3, (0.3,) * 3, (1.0,) * 3, filter_, **framing)
    module = EndToEnd(torch.nn.Flatten(), Regression(Task([], preprocessing=preprocessing)))
    for height, width in rng.integers(9, 200, (6, 2)):
        # Pillow clips between its two passes, whose order varies, so this stays clear of the ends.
        image = rng.integers(64, 192, (height, width, 3), np.uint8)
        expected = preprocessing.pixels(LazyImage.of(image, False, "")).flatten()
        errors = (255 * (module(torch.from_numpy(image))["values"] + 0.3) - expected).abs()
        # A centre that falls exactly between two pixels may go to either.
        assert errors.median() < 0.01 if filter_ == "nearest" else errors.max() < 2.01


@pytest.fixture(scope="module")
def shipped(best, tmp_path_factory):
    path = tmp_path_factory.mktemp("shipped") / "model.onnx"
    cli("export", "--checkpoint", best, "--format", "onnx", "--end-to-end", "--out", path).ok()
    return path


@pytest.mark.slow
def test_the_manuals_client_needs_neither_swin_nor_torch(shipped, best, images, tmp_path):
    (tmp_path / "model.onnx").symlink_to(shipped)
    Image.open(min(images.glob("val/red/*"))).resize((301, 77)).save(tmp_path / "photo.jpg")
    (client,) = examples("weights.md")
    check = "\nimport sys\nassert not {'swin', 'torch'} & set(sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", client + check], cwd=tmp_path, text=True)
    expected = swin.load_predictor(best).predict([tmp_path / "photo.jpg"])[0]["predictions"][0]
    assert out.split()[0] == expected["label"] and len(client.strip().splitlines()) <= 10
    assert float(out.split()[1]) == pytest.approx(expected["probability"], abs=0.01)


@pytest.mark.slow
def test_eval_scores_each_kind_of_file_as_it_does_the_checkpoint(shipped, best, images, tmp_path):
    swin.export(best, "onnx", tmp_path / "plain.onnx")
    swin.export(best, "onnx", tmp_path / "int8.onnx", int8=True, end_to_end=True)
    expected = swin.evaluate(best)["loss"]
    for path, tolerance in (
        (shipped, 2e-3),
        (tmp_path / "plain.onnx", 1e-4),
        (tmp_path / "int8.onnx", 0.05),
    ):
        assert swin.evaluate(path, images, report=tmp_path / path.stem)["loss"] == pytest.approx(
            expected, abs=tolerance
        )
    predict = ["predict", "--checkpoint", shipped, images / "val/red"]
    assert "red" in cli(*predict, "--tta").ok().out
    cli(*predict, "--heatmaps", tmp_path / "maps").refused("only predictions")
    cli(*predict, "--opts", "DATA.IMG_SIZE", 64).refused("its own model")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_tags_and_numbers(tiny, task, tmp_path):
    rng = np.random.default_rng(0)
    data = [
        (rng.integers(0, 80 * (n % 3 + 1), (40, 50, 3), np.uint8), [n % 3 == 0, n % 2])
        for n in range(40)
    ]
    data = [
        (image, [float(v) * (30 if task == "regression" else 1) for v in t]) for image, t in data
    ]
    opts = {"MODEL.TASK": task, "TEST.CALIBRATE": task == "multilabel", "DATA.VAL_SHARE": 0.3}
    run = swin.train(tiny, opts, data=data, output=tmp_path)
    swin.export(run.last, "onnx", tmp_path / "model.onnx", end_to_end=True)
    ours, theirs = (
        swin.load_predictor(p).predict([image for image, _ in data[:6]])
        for p in (run.last, tmp_path / "model.onnx")
    )
    assert flat(theirs) == pytest.approx(flat(ours), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"DATA.ZOOM": 1.5}, {"TEST.SLIDING_WINDOW": False, "DATA.RESIZE": "squash"}]
)
def test_masks_come_at_the_images_own_size(keys, tmp_path):
    scenes = write_scenes(tmp_path / "data")
    opts = {**OPTS, "TRAIN.EPOCHS": 8, "TRAIN.EVAL_FREQ": 8, **keys}
    run = swin.train("segment", opts, data=scenes, output=tmp_path)
    swin.export(run.last, "onnx", path := tmp_path / "model.onnx", end_to_end=True)
    images = [scene(30, size)[0] for size in ((32, 32), (67, 131))]
    for ours, theirs in zip(*(swin.load_predictor(p).predict(images) for p in (run.last, path))):
        assert (ours["mask"] == theirs["mask"]).mean() > 0.98
    assert swin.load_predictor(path).predict([scene(30, (20, 30))[0]])[0]["mask"].shape == (20, 30)
    assert swin.evaluate(path, scenes)["miou"] == pytest.approx(
        swin.evaluate(run.last)["miou"], abs=3
    )


def test_what_a_graph_cannot_take_is_refused(best, tmp_path):
    command = ["export", "--checkpoint", best, "--end-to-end", "--out", tmp_path / "a.onnx"]
    cli(*command, "--format", "timm").refused("--end-to-end", "--format onnx")
    cli(*command, "--format", "onnx", "--opts", "DATA.PIXEL_RANGE", "0,4095").refused("8-bit")
    (tmp_path / "cut.onnx").write_text("cut")
    cli("eval", "--checkpoint", tmp_path / "cut.onnx").refused("cut.onnx is not a whole export")
