"""An image and its mask move together, and an image of any size gets each pixel's output once."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F

import swin
from swin.config import load
from swin.data.masks import IGNORED
from swin.data.spec import TargetKind
from swin.data.transforms.preprocess import Preprocessing
from swin.objectives.segmentation import windows as tiling
from swin.run.resolve.data import training_data
from tests.data.downloads import loader_of
from tests.segmentation.shapes import OPTS, save, scene


@pytest.mark.parametrize("bands", [3, 5])
def test_each_pixel_of_a_crop_keeps_its_class(bands, tmp_path):
    """With the nearest filter, an image that spells its classes must equal its mask exactly."""
    rng = random.Random(bands)
    (tmp_path / "images").mkdir()
    for number in range(7):
        # With odd sides, no zoom puts a pixel's centre on the border of two.
        size = rng.randrange(9, 70, 2), rng.randrange(9, 70, 2)
        mask = np.random.default_rng(number).integers(3, size=size).astype(np.uint8)
        save(mask, tmp_path / f"masks/{number}.png")
        if bands == 3:
            save(np.dstack([20 + 20 * mask] * 3), tmp_path / f"images/{number}.png")
        else:
            deep = np.stack([200 + 200 * mask.astype(np.uint16)] * 5)
            tifffile.imwrite(
                tmp_path / f"images/{number}.tif",
                deep,
                photometric="minisblack",
                planarconfig="separate",
            )
    for trial in range(8):
        opts = {
            "DATA.DATA_PATH": tmp_path,
            "DATA.INTERPOLATION": "nearest",
            "DATA.IMG_SIZE": [rng.choice([16, 32]), rng.choice([16, 48])],
            "DATA.RESIZE": rng.choice(["crop", "pad", "squash"]),
            "TEST.SLIDING_WINDOW": trial % 2 == 0,
            "DATA.ZOOM": 1.5 if trial % 4 == 0 else 1,
            "AUG.ZOOM": [0.4, 2.5],
            "AUG.COLOR_JITTER": 0,
            "AUG.ROTATE": rng.choice([0, 40]),
            "AUG.ROT90": 0.5,
            "AUG.VFLIP": 0.5,
            "MODEL.SWIN.IN_CHANS": bands,
            "DATA.PIXEL_RANGE": [0, 2550] if bands == 5 else None,
            "SEED": trial,
        }
        cfg, data = training_data(load("segment", {**OPTS, **opts}), targets=TargetKind.MASK)
        for batch, _ in loader_of(cfg, data.train, 6).batches(range(3)):
            spelled = (batch.images[:, 0].float() / 20 - 1).round()
            is_fill = batch.images[:, 0] > 100
            agrees = torch.where(
                is_fill, batch.targets["masks"] == IGNORED, spelled == batch.targets["masks"]
            )
            assert agrees.all(), opts


def test_an_epoch_covers_a_few_large_images(tmp_path):
    for number, size in enumerate([(200, 300), (100, 100), (64, 64)]):
        for kind, values in zip(("images", "masks"), scene(number, size)):
            save(values, tmp_path / ("val" if number == 2 else "train") / kind / f"{number}.png")
    run = swin.train("segment", {**OPTS, "TRAIN.EPOCHS": 1}, data=tmp_path, output=tmp_path / "out")
    assert run.metrics[-1]["step"] == (59 + 10) // 6


def joined(infer, pixels, size, preprocessing, batch_size, blends=False):
    """Return the logits of an image of `size`, of which the model sees `pixels`."""
    view = SimpleNamespace(preprocessing=preprocessing, size=size, rows=lambda at: pixels[:, at])
    rows, strips = zip(*tiling.logit_strips(infer, view, blends, batch_size))
    assert [each.start for each in rows] == [0, *(each.stop for each in rows[:-1])]
    return torch.cat(strips, 1)


def test_blending_is_a_mean_over_windows_that_fades_each_towards_its_edges():
    pixels = torch.rand(2, 40, 28)
    preprocessing = Preprocessing((16, 16), 2, (0,) * 2, (1,) * 2, whole="windows")
    total, weights = torch.zeros(2, 40, 28), torch.zeros(40, 28)
    tent = torch.cat([torch.arange(8), torch.arange(8).flip(0)]) + 0.5
    for top in (0, 12, 24):
        for left in (0, 12):
            at = slice(top, top + 16), slice(left, left + 16)
            total[(..., *at)] += pixels[(..., *at)].cumsum(2) * tent.outer(tent)
            weights[at] += tent.outer(tent)
    found = joined(lambda images: images.cumsum(3), pixels, (40, 28), preprocessing, 3, True)
    torch.testing.assert_close(found, total / weights)


def test_windows_answer_for_each_pixel_once_and_from_their_middles():
    rng = random.Random(0)
    for _ in range(40):
        window, size = [(rng.randint(4, most), rng.randint(4, most)) for most in (24, 90)]
        pixels = torch.rand(3, *size)

        def infer(images, window=window):
            assert len(images) <= 5 and all(a <= b for a, b in zip(images.shape[2:], window))
            return F.avg_pool2d(images, 3, 1, 1) if min(window) >= 12 else images

        preprocessing = Preprocessing(window, 3, (0,) * 3, (1,) * 3, whole="windows")
        found = joined(infer, pixels, size, preprocessing, 5)
        expected = F.avg_pool2d(pixels, 3, 1, 1) if min(window) >= 12 else pixels
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("zoom", [0.5, 1.5, 2])
def test_zoomed_windows_put_each_answer_back_where_it_belongs(zoom):
    ramp = torch.arange(150.0) + torch.arange(100.0)[:, None]
    pixels = ramp.expand(3, -1, -1)

    def infer(images):
        assert images.shape[2:] == (24, 48)
        assert images[0, 0, 12, 25] - images[0, 0, 12, 19] == pytest.approx(6 / zoom, abs=0.01)
        return images

    preprocessing = Preprocessing((24, 48), 3, (0,) * 3, (1,) * 3, whole="windows", zoom=zoom)
    found = joined(infer, pixels, (100, 150), preprocessing, 5)
    torch.testing.assert_close(found[:, 4:-4, 4:-4], pixels[:, 4:-4, 4:-4], atol=0.1, rtol=0)


@pytest.mark.parametrize("classes, most", [(2, 6), (30, 2), (150, 1)])
def test_many_classes_go_through_in_few_windows(classes, most):
    batches = []

    def infer(images):
        batches.append(len(images))
        return torch.zeros(()).expand(len(images), classes, 224, 224)

    preprocessing = Preprocessing((224, 224), 1, (0,), (1,), whole="windows")
    pixels = torch.zeros(1, 300, 1000, dtype=torch.uint8)
    joined(infer, pixels, (300, 1000), preprocessing, 128)
    assert max(batches) == most


def test_strips_are_a_bilinear_resize(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(tiling, "_MOST_VALUES", 700)
    preprocessing = Preprocessing((8, 8), 3, (0,) * 3, (1,) * 3, whole="crop")
    for _ in range(30):
        seen, size = [(rng.randint(1, 60), rng.randint(1, 60)) for _ in range(2)]
        pixels = torch.rand(3, *seen)
        found = joined(lambda x: x, pixels, size, preprocessing, 1)
        expected = F.interpolate(pixels[None], size, mode="bilinear")[0]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_the_papers_recipe_fits_an_image_into_2048_by_512():
    pass

    preprocessing = load("upernet_swin_t_ade20k").preprocessing
    sizes = [preprocessing.whole_size(*size) for size in [(256, 384), (2000, 1000), (100, 1000)]]
    assert sizes == [(512, 768), (1024, 512), (205, 2048)]
