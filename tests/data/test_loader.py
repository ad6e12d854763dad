import dataclasses
import io

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.transforms import RandomResizedCropAndInterpolation

from swin.data.batch import Batch
from swin.data.images.decode import LazyImage
from swin.data.loader import Shard, TrainingLoader
from swin.data.sources import builtin
from swin.data.transforms import augment
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import Preprocessing, as_tensor
from swin.model.drop import DropSchedule
from tests.data.downloads import class_folders

PREPROCESSING = Preprocessing((32, 32), 3, (0.5,) * 3, (0.25,) * 3, crop_pct=None)
FULL = Augmentation(policy="rand-m9-mstd0.5-inc1", erase_chance=0.5, shift=2)
NONE = Augmentation(crop_scale=(1, 1), hflip=0)


def loader(split, share=None, augmentation=FULL, mixing=None, size=15, seed=0):
    mixing = mixing or Mixing(0.8, 1.0, mode="elem")
    drop = DropSchedule(0.5)
    return TrainingLoader(
        split, PREPROCESSING, share or Shard(), augmentation, mixing, drop, 4, size, seed
    )


def batch_at(source, step):
    return next(source.batches(range(step, step + 1))).batch


@pytest.mark.parametrize("copies, workers", [(3, 0), (5, 0), (15, 0), (1, 2)])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_global_batch_is_the_same_however_it_is_shared(images, copies, workers, in_memory):
    split = builtin.fashion(builtin.SAMPLE, False) if in_memory else class_folders(images / "train")
    recipe = dataclasses.replace(NONE, hflip=0.5, shift=2, erase_chance=0.5) if in_memory else FULL
    whole = batch_at(loader(split, augmentation=recipe), 4)
    parts = [
        batch_at(loader(split, Shard(n, copies, True, workers), recipe), 4) for n in range(copies)
    ]
    assert all(map(torch.equal, whole.tensors(), Batch.joined(parts).tensors()))
    assert not torch.equal(
        whole.images, batch_at(loader(split, augmentation=recipe, seed=1), 4).images
    )


def test_an_epoch_sees_each_image_once_in_a_new_order(images):
    source = loader(class_folders(images / "train"), augmentation=NONE, mixing=Mixing(), size=12)
    seen = [
        bytes(image.numpy()) for loaded in source.batches(range(8)) for image in loaded.batch.images
    ]
    assert len(set(seen[:48])) == 48 and set(seen[:48]) == set(seen[48:]) and seen[:48] != seen[48:]


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("options", [{"mixup": 0.8}, {"cutmix": 1.0}, {"cutmix_sides": (0.2, 0.8)}])
def test_the_target_is_mixed_as_much_as_the_pixels(mode, options):
    batch = Batch.blank(7, (1, 20, 30))
    batch.targets["labels"][:] = torch.arange(7)[:, None]
    batch.images[:] = 40 * batch.targets["labels"][:, 0].reshape(-1, 1, 1, 1)
    batch.weights[:6] = 1
    batch.weights[3] = 0
    for step in range(10):
        mixed = Mixing(mode=mode, **options).apply(batch, range(7), 7, 0, step)
        expected = 40 * (
            mixed.lam * mixed.targets["labels"][:, 0]
            + (1 - mixed.lam) * mixed.targets["labels"][:, 1]
        )
        assert (mixed.images.float().mean((1, 2, 3)) - expected).abs().max() <= 0.501
        assert mixed.targets["labels"][:, 1].tolist() == [1, 0, 3, 2, 5, 4, 5] and mixed.lam[2] == 1
    assert mixed.lam[0] < 1


def smooth_jpeg(width, height):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(
        file, "JPEG", quality=95
    )
    return file.getvalue()


@pytest.mark.parametrize("reduced", [False, True])
def test_the_random_crop_is_timms(reduced, monkeypatch):
    content, sizes, resize = smooth_jpeg(800, 600), [], augment._resize_crop
    monkeypatch.setattr(
        augment, "_resize_crop", lambda crop, *rest: sizes.append(crop.size) or resize(crop, *rest)
    )
    augmenter = Augmenter(Augmentation(hflip=0, reduced_decode=reduced), PREPROCESSING)
    draws = Draws(0, 0, range(12))
    for row in range(12):
        ours = augmenter.one(LazyImage.open(content, False, 10**6), draws, row)
        augment.seed_libraries(draws.seeds[row][0])
        theirs = RandomResizedCropAndInterpolation(32, interpolation="bicubic")(
            Image.open(io.BytesIO(content))
        )
        expected = as_tensor(theirs).float()
        # On the reduced image's grid, each edge of the crop moves by less than a pixel.
        one_pixel_off = (expected[:, 1:, 1:] - expected[:, :-1, :-1]).abs().mean()
        assert (ours - expected).abs().mean() < (one_pixel_off if reduced else 0.3)
    assert min(map(min, sizes)) >= 32 and (max(map(max, sizes)) < 150) == reduced


def test_flips_and_erasing_happen_as_often_as_configured():
    augmenter, draws = (
        Augmenter(Augmentation(hflip=0.3, erase_chance=0.25), PREPROCESSING),
        Draws(0, 0, range(2000)),
    )
    images = torch.zeros(2000, 3, 8, 8, dtype=torch.uint8)
    assert augmenter.finish(images.clone(), draws).flatten(1).any(
        1
    ).float().mean() == pytest.approx(0.25, abs=0.04)
    images[..., 0] = 1
    assert augmenter.flip_all(images, draws)[:, 0, 0, -1].float().mean() == pytest.approx(
        0.3, abs=0.04
    )


def test_the_bundled_sample_is_balanced_and_small():
    counts = [
        np.bincount(builtin.fashion(builtin.SAMPLE, part).labels).tolist() for part in (True, False)
    ]
    assert counts == [[600] * 10, [100] * 10]
    assert sum(path.stat().st_size for path in builtin.SAMPLE.iterdir()) < 4e6
