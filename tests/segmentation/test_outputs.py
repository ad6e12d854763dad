"""The loss for small objects, and what a segmenter reads and writes: scenes, scans and exports."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import swin
from swin.data.batch import Batch, Position
from swin.data.images import rasters
from swin.data.images.decode import LazyImage
from swin.errors import Unreadable
from swin.objectives.parts import Task
from swin.objectives.segmentation import Segmentation
from tests.segmentation.shapes import NAMES, OPTS, save, scene
from tests.support import cli, distance

SHORT = {**OPTS, "TRAIN.EPOCHS": 1}


def test_the_loss_is_over_the_batchs_labelled_pixels_plus_each_images_dice():
    torch.manual_seed(0)
    logits, masks = torch.randn(3, 3, 6, 6), torch.randint(3, (3, 6, 6))
    masks[0, 1:] = -100
    masks[1][masks[1] == 2] = 0
    task = Segmentation(Task(NAMES, settings={"MODEL.SEG.LOSS": "ce_dice"}))
    batch = Batch.blank(3, ())._replace(targets={"masks": masks}, weights=torch.ones(3))
    batch = task.prepare(batch, Position(0, 0, range(3)))
    losses = task(lambda features, with_auxiliary: [features], logits, batch)
    expected = F.cross_entropy(logits, masks)
    for probabilities, mask in zip(logits.softmax(1), masks):
        pairs = [(probabilities[n][mask >= 0], mask[mask >= 0] == n) for n in (1, 2) if n in mask]
        dice = torch.stack([2 * p[true].sum() / (p.sum() + true.sum()) for p, true in pairs])
        expected += (1 - dice.mean()) * (mask >= 0).sum() / (masks >= 0).sum()
    assert float(losses @ batch.weights / batch.weights.sum()) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    "loss", [torch.nn.CrossEntropyLoss(ignore_index=255), lambda x, y: F.cross_entropy(x, y)]
)
def test_an_ordinary_loss_leaves_out_ignored_pixels(loss):
    logits, masks = torch.randn(2, 3, 6, 6, requires_grad=True), torch.randint(3, (2, 6, 6))
    masks[0] = -100
    batch = Batch.blank(2, ())._replace(targets={"masks": masks})
    task = Segmentation(Task(NAMES, loss=loss, settings={"MODEL.SEG.LOSS": "ce"}))
    losses = task(lambda features, with_auxiliary: [features], logits, batch)
    assert losses.tolist() == pytest.approx([0, F.cross_entropy(logits, masks).item()])
    assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


def test_a_third_of_the_crops_find_a_small_object(tmp_path):
    for number in range(2):
        mask = np.zeros((400, 400), np.uint8)
        mask[90 * number :, 395:][:3] = 1
        save(mask * 200 + number, tmp_path / f"data/images/{number}.png")
        save(mask, tmp_path / f"data/masks/{number}.png")
    shown = []

    def loss(logits, masks):
        shown.extend((masks == 1).flatten(1).any(1).tolist())
        return F.cross_entropy(logits, masks, reduction="none").mean((1, 2))

    opts = {**SHORT, "DATA.VAL_SHARE": 0, "DATA.BATCH_SIZE": 32, "DATA.COPIES": "keep"}
    swin.train("segment", opts, data=tmp_path / "data", output=tmp_path, loss=loss, max_steps=4)
    assert 0.2 < np.mean(shown) < 0.5


def test_each_class_is_logged(segmenter):
    line = segmenter.metrics[-1]
    assert list(line["iou"]) == NAMES
    assert line["foreground_dice"] == pytest.approx(
        np.mean([line["dice_by_class"][n] for n in NAMES[1:]])
    )


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3"],
        ["0-9", "127-130", "233-255"],
        ["0", "300", "7"],
        ["0", "#FF0000", "#00FF80"],
    ],
)
def test_predicted_files_have_the_training_masks_values(segmenter, values, tmp_path):
    image = tmp_path / "a.png"
    save(scene(30)[0], image)
    legend = ",".join(map("=".join, zip(NAMES, values)))
    command = [
        "predict",
        "--checkpoint",
        segmenter.last,
        image,
        "--opts",
        "DATA.SEG.CLASSES",
        legend,
    ]
    indices = swin.load_predictor(segmenter.last).predict([image])[0]["mask"]
    cli(*command, "--masks", tmp_path / "values").ok()
    stored = {"1": [1, 2, 3], "0-9": [0, 127, 255], "0": [0, 300, 7]}[values[0]]
    stored = [[0, 0, 0], [255, 0, 0], [0, 255, 128]] if "#" in legend else stored
    np.testing.assert_array_equal(Image.open(tmp_path / "values/a.png"), np.array(stored)[indices])
    cli(*command, "TEST.MASK_FILES", "indices", "--masks", tmp_path / "indices").ok()
    np.testing.assert_array_equal(Image.open(tmp_path / "indices/a.png"), indices)


def test_probabilities_and_an_ensemble(segmenter, scenes, tmp_path):
    other = swin.train("segment", SHORT, data=scenes, output=tmp_path, max_steps=2).last
    image = scenes / "val/images/6.png"
    alone = [
        swin.load_predictor(each, opts={"TEST.BLEND": False}) for each in (segmenter.last, other)
    ]
    both = swin.load_predictor([segmenter.last, other], opts={"TEST.BLEND": False})
    first, second, mean = (p.predict([image], probabilities=True)[0] for p in (*alone, both))
    np.testing.assert_allclose(
        mean["probabilities"], (first["probabilities"] + second["probabilities"]) / 2, atol=1e-5
    )
    np.testing.assert_array_equal(first["mask"], first["probabilities"].argmax(0))
    assert "probabilities" not in both.predict([image])[0]
    twice = swin.evaluate([segmenter.last] * 2, opts={"TEST.BLEND": False})
    assert twice["miou"] == pytest.approx(
        swin.evaluate(segmenter.last, opts={"TEST.BLEND": False})["miou"]
    )
    cli("predict", "--checkpoint", other, image, "--probabilities", tmp_path / "p").ok()
    assert np.load(tmp_path / "p/6.npy").shape == first["probabilities"].shape


def geotiff(path, bands, **profile):
    rasterio = pytest.importorskip("rasterio")
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32640", "transform": rasterio.Affine(0.5, 0, 320000, 0, -0.5, 2780000)}
    shape = dict(zip(("count", "height", "width"), bands.shape))
    with rasterio.open(
        path, "w", driver="GTiff", dtype=bands.dtype, **shape, **place, **profile
    ) as file:
        file.write(bands)
    return path


def test_a_scene_is_read_in_windows_and_its_mask_keeps_its_place(segmenter, tmp_path, monkeypatch):
    pixels = np.array(scene(30, (90, 120))[0]).clip(min=1).transpose(2, 0, 1)
    pixels[:, :, :20] = 0
    path = geotiff(tmp_path / "scene.tif", pixels, nodata=0)
    whole = swin.load_predictor(segmenter.last).predict([path])[0]["mask"]
    assert (whole[:, :20] == 255).all() and (whole[:, 20:] < 3).all()

    monkeypatch.setattr(rasters, "_SCENE_PIXELS", 0)
    command = ["predict", "--checkpoint", segmenter.last, path, "--opts", "DATA.MAX_PIXELS", 5000]
    shares = cli(
        *command, "--masks", tmp_path / "m", "--probabilities", tmp_path / "p", "--json"
    ).json()
    assert shares["values"]["roof"] == pytest.approx((whole[:, 20:] == 1).mean())
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(path) as source, rasterio.open(tmp_path / "m/scene.tif") as mask:
        assert (mask.crs, mask.transform, mask.nodata) == (source.crs, source.transform, 255)
        np.testing.assert_array_equal(mask.read(1), whole)
    with rasterio.open(tmp_path / "p/scene.tif") as probabilities:
        np.testing.assert_array_equal(probabilities.read()[:, :, 20:].argmax(0), whole[:, 20:])


@pytest.mark.slow
def test_training_on_scenes_reads_windows_and_resumes_to_the_bit(tmp_path, monkeypatch):
    for number in range(3):
        image, mask = scene(number, (96, 96))
        bands = np.array(image, np.uint16).transpose(2, 0, 1)[[2, 1, 0, 0]] * 40 + 1
        bands[:, :8] = 0
        geotiff(tmp_path / f"data/images/{number}.tif", bands, nodata=0)
        geotiff(tmp_path / f"data/masks/{number}.tif", mask[None])
    monkeypatch.setattr(rasters, "_SCENE_PIXELS", 0)
    opts = {**OPTS, "TRAIN.EPOCHS": 6, "TRAIN.EVAL_FREQ": 6, "DATA.BANDS": [3, 2, 1]}
    given = {"data": tmp_path / "data", "output": tmp_path}
    whole = swin.train("segment", opts, tag="whole", **given)
    swin.train("segment", opts, max_steps=3, **given)
    resumed = swin.train("segment", opts, **given)
    assert distance(*(torch.load(run.last)["model"] for run in (whole, resumed))) == 0
    assert whole.metrics[-1]["pixel_accuracy"] > 75


def dicom(pixels, photometric="MONOCHROME2", **tags):
    pydicom = pytest.importorskip("pydicom")
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(pixels, photometric, 12)
    file.update(tags)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def test_dicom_is_read_in_its_own_units_and_a_volume_is_refused():
    stored = np.arange(12, dtype=np.uint16).reshape(3, 4) * 300
    scan = LazyImage.open(dicom(stored, RescaleSlope=2, RescaleIntercept=-1024), True, 100)
    np.testing.assert_array_equal(scan.stored()[0], 2.0 * stored - 1024)
    negative = LazyImage.open(dicom(stored, "MONOCHROME1"), True, 100)
    np.testing.assert_array_equal(negative.stored()[0], 4095 - stored)
    with pytest.raises(Unreadable, match="volume of 2 frames"):
        LazyImage.open(dicom(np.stack([stored] * 2)), True, 100)


def test_a_classifier_takes_its_range_from_dicom(tiny, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        stored = rng.integers(0, 500, (32, 32), np.uint16) + np.uint16(1000 * (number % 2))
        (tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"data/{number % 2}/{number}.dcm").write_bytes(
            dicom(stored, RescaleSlope=1, RescaleIntercept=-1000)
        )
    run = swin.train(tiny, data=tmp_path / "data", output=tmp_path, max_steps=1)
    low, high = torch.load(run.last)["config"]["DATA"]["PIXEL_RANGE"]
    assert -1300 < low < -1000 and 499 < high < 800


@pytest.mark.slow
def test_the_hf_export_gives_our_masks_in_a_pipeline_and_keeps_its_values(scenes, tmp_path):
    shape = {"MODEL.SWIN.DEPTHS": [1] * 4, "MODEL.SWIN.NUM_HEADS": [1] * 4, "DATA.IMG_SIZE": 64}
    opts = {**OPTS, **shape, "TRAIN.EPOCHS": 8, "DATA.SEG.CLASSES": "tree=2,ground=0,roof=1"}
    run = swin.train("segment", opts, data=scenes, output=tmp_path)
    swin.export(run.last, "hf", tmp_path / "hf")
    segmenter = pytest.importorskip("transformers").pipeline(
        "image-segmentation", str(tmp_path / "hf")
    )
    image = Image.fromarray(np.array(scene(30, (48, 60))[0]))
    predictor = swin.load_predictor(run.last)
    ours = predictor.predict([image])[0]["mask"]
    for part in segmenter(image):
        assert (
            (np.array(part["mask"]) > 0) == (ours == predictor.classes.index(part["label"]))
        ).mean() > 0.999
    assert swin.evaluate(tmp_path / "hf", scenes)["miou"] == pytest.approx(
        swin.evaluate(run.last)["miou"], abs=0.01
    )
