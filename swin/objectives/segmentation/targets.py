"""Loads each image together with its mask, and augments the two alike."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, Generator, Mapping

import numpy as np
import torch
from torch import Tensor

from swin.data.audit.labels import pixel_shares
from swin.data.batch import Batch, Loaded, Position
from swin.data.images.floats import AnyImage
from swin.data.loader import EvaluationLoader, TrainingLoader
from swin.data.masks import IGNORED
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.placement import Placement
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import Unreadable
from swin.model.geometry import ceil_div
from swin.objectives.drawing import DRAWN, mask_colours, overlaid
from swin.objectives.parts import Settings, Targets
from swin.objectives.segmentation.windows import MaskView
from swin.utils.seeding import seed_libraries

_CACHED_PIXELS = 2**27  # of decoded images, which each give many crops in an epoch
# As in the paper's recipe, a crop is drawn again if one class fills this much of it.
_DOMINANT, _DRAWS = 0.75, 10
_PIXELS_OF_A_CLASS = 1000  # of each mask, among which a crop on an object chooses


class PairAugmenter(Augmenter):
    """Applies the same random zoom, crop, rotation and flip to an image and its class mask."""

    def __init__(self, recipe: Augmentation, preprocessing: Preprocessing, split: Split) -> None:
        super().__init__(recipe, preprocessing)
        assert split.masks is not None
        self._split, self._masks = split, split.masks
        self._object_pixels: dict[int, list[np.ndarray]] = {}
        self._decoded: dict[int, tuple[AnyImage, np.ndarray]] = {}
        self._room = _CACHED_PIXELS if preprocessing.slides else 0

    def pair(self, row: int, draws: Draws, sample: int) -> tuple[Tensor, Tensor]:
        """Return a random training crop of image `row` of the dataset's storage, and its mask.

        `sample` is the image's index in the batch's random numbers, `draws`. A corrupt file raises
        Unreadable.
        """
        height, width = self._masks.sizes[row].tolist()
        is_on_disk = row not in self._decoded and self._split.store.names
        # A scene is never decoded whole: only the crop's window is read.
        whole = None if is_on_disk and self._masks.open(row)[0].is_scene else self._decode(row)
        placement = Placement.drawn(self, (height, width), draws, sample)
        point = self._object_pixel(row, whole and whole[1], draws.seeds[sample][1])
        for _ in range(_DRAWS):
            placement = placement.moved(point)
            if point is not None or not whole or _is_varied(placement.cropped(whole[1])):
                break
        if not whole:
            window, placement = placement.window()
            photo, mask = self._masks.read(row, window)
            whole = self.preprocessing.decode(photo), mask
        return placement.image(whole[0], self), placement.mask(whole[1])

    def _decode(self, row: int) -> tuple[AnyImage, np.ndarray]:
        if row in self._decoded:
            return self._decoded[row]
        photo, mask = self._masks.read(row)
        pair = self.preprocessing.decode(photo), mask
        if self._room > 0 and not self._split.store.may_be_random:
            self._room -= mask.size * math.ceil(self.preprocessing.channels / 4)
            self._decoded[row] = pair
        return pair

    def _object_pixel(self, row: int, mask: np.ndarray | None, seed: int) -> np.ndarray | None:
        """Return a random foreground pixel (y, x) of image `row` for a crop to include, or None.

        A pixel is drawn with probability AUG.OBJECT_CROPS, from a random class other than class 0.
        If `mask` is None, the image's mask is read from disk.
        """
        rng = np.random.default_rng(seed)
        if rng.random() >= self.recipe.object_crops:
            return None
        pixels = self._object_pixels.get(row)
        if pixels is None:
            is_kept = mask is None or row in self._decoded
            whole = self._masks.classes(row, self._masks.open(row)[1]) if mask is None else mask
            pixels = _some_pixels_by_class(whole)
            if is_kept:
                self._object_pixels[row] = pixels
        return rng.choice(pixels[rng.integers(len(pixels))]) if pixels else None


def _is_varied(mask: np.ndarray) -> bool:
    counts = np.bincount(mask[mask != IGNORED], minlength=1)
    return counts.max() < _DOMINANT * counts.sum()


def _some_pixels_by_class(mask: np.ndarray) -> list[np.ndarray]:
    """Return an array of up to 1,000 (y, x) pixels for each class in the mask, except class 0."""
    spaced = []
    for value in range(1, mask.max() + 1):
        if len(places := np.flatnonzero(mask == value)):
            kept = places[:: ceil_div(len(places), _PIXELS_OF_A_CLASS)]
            spaced.append(np.column_stack(np.unravel_index(kept, mask.shape)))
    return spaced


class MaskTrainingLoader(TrainingLoader):
    """Yields training crops whose target `masks` is int16 [samples, height, width]."""

    @functools.cached_property
    def _pair_augmenter(self) -> PairAugmenter:
        return PairAugmenter(self.augmentation, self.preprocessing, self.split)

    def _augment(self, step: int, samples: range, indices: np.ndarray) -> Loaded:
        if self.split.masks is None:  # sample or synthetic images, whose masks `prepare` makes up
            return super()._augment(step, samples, indices)
        draws = Draws(self.seed, step, samples)
        masks = torch.full((len(indices), *self.preprocessing.size), IGNORED, dtype=torch.int16)

        def augmented(sample: int, row: int) -> Tensor:
            seed_libraries(draws.seeds[sample][0] + 1)
            pixels, masks[sample] = self._pair_augmenter.pair(row, draws, sample)
            return pixels

        batch, problems = self._read(indices, augmented)
        return Loaded(batch._replace(targets={"masks": masks}), problems)


class MaskEvaluationLoader(EvaluationLoader):
    """Yields one image at a time, as a `MaskView`, with its mask at the stored size."""

    def batch_size(self, limit: int) -> int:
        return 1

    def batches(self, samples: int) -> Generator[Loaded, None, None]:
        if self.split.masks is None:
            yield from super().batches(samples)
            return
        for index in self.indices:
            batch = Batch.blank(1, ())
            try:
                image, mask = self.split.masks.read(self.split.row(index))
                view: Any = MaskView(self.preprocessing, image)
            except Unreadable as reason:
                yield Loaded(batch, {index: str(reason)})
                continue
            batch.weights.fill_(1)
            targets = {"masks": torch.from_numpy(mask)[None]}
            yield Loaded(batch._replace(images=view, targets=targets), {})


class MaskTargets(Targets):
    """Builds segmentation targets. A dataset's `labels` are each image's pixel counts by class."""

    targets = TargetKind.MASK
    training_loader = MaskTrainingLoader
    evaluation_loader = MaskEvaluationLoader

    @classmethod
    def adapt_preprocessing(cls, preprocessing: Preprocessing, settings: Settings) -> Preprocessing:
        whole = "windows" if settings["TEST.SLIDING_WINDOW"] else preprocessing.resize
        zoom = settings["DATA.ZOOM"]
        return replace(preprocessing, crop_pct=None, pads=False, whole=whole, zoom=zoom)

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        return labels @ rarity(labels) / labels.sum(1).clip(min=1)

    def epoch_of(self, split: Split) -> Split:
        """Return one epoch's samples. For sliding-window runs, large images are repeated.

        Each image then occurs often enough for the areas of its training crops to add up to its
        own.
        """
        preprocessing = self.task.preprocessing
        if split.masks is None or not preprocessing.slides:
            return split
        areas = split.masks.sizes[slice(None) if split.rows is None else split.rows].prod(1)
        crops = np.ceil(areas * preprocessing.zoom**2 / math.prod(preprocessing.size)).astype(int)
        return split.part(np.repeat(np.arange(len(split)), crops))

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Return the batch with target masks, and with loss weights suited to the `ce_dice` loss.

        For `ce_dice`, each crop's weight is scaled by its fraction of labelled pixels, so that the
        weighted mean loss is a mean over the labelled pixels of the global batch.
        """
        if "masks" not in batch.targets:  # A blank or synthetic image has its class all over.
            masks = batch.targets["labels"][:, :1, None].expand(-1, *batch.images.shape[2:])
            return batch._replace(targets={"masks": masks.short().contiguous()})
        if self.has_dice:
            labelled = (batch.targets["masks"] != IGNORED).float().mean((1, 2))
            return batch._replace(weights=batch.weights * labelled)
        return batch

    @property
    def has_dice(self) -> bool:
        return self.task.settings["MODEL.SEG.LOSS"] == "ce_dice" and self.task.loss is None

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        masks = splits["train"].masks
        if masks is None:
            return {}
        ignored = list(dict.fromkeys(masks.legend.ignore))
        return {
            "pixel_shares": {name: pixel_shares(split) for name, split in splits.items()},
            "legend": {"CLASSES": list(masks.legend.classes), "IGNORE": ignored},
        }

    def describe_crops(self, augmentation: Augmentation, epoch: Split) -> str:
        least, most = augmentation.zoom
        return f"an epoch takes {len(epoch):,} crops, at {least:g} to {most:g}x that"

    def class_colours(self) -> dict[str, list[int]]:
        return dict(zip(self.task.classes, mask_colours(len(self.task.classes)).tolist()))

    def preview(
        self, split: Split, index: int, augmentation: Augmentation, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        if split.masks is None:
            return super().preview(split, index, augmentation, draws)
        row = split.row(index)
        pixels = self.task.preprocessing.load(split.store, row)
        augmented = PairAugmenter(augmentation, self.task.preprocessing, split).pair(row, draws, 0)
        return overlaid(pixels, torch.from_numpy(split.masks.read(row)[1])), overlaid(*augmented)

    def drawn(self, batch: Batch) -> Tensor:
        pairs = zip(batch.images[:DRAWN].cpu(), batch.targets["masks"][:DRAWN].cpu())
        return torch.stack([overlaid(pixels, mask) for pixels, mask in pairs])


def rarity(pixels: np.ndarray) -> np.ndarray:
    """Return class weights of 1 / sqrt(pixel frequency), scaled so that the mean pixel has 1.

    `pixels` is [images, classes] of pixel counts. A class that has no pixels gets the weight 0.
    """
    shares = pixels.sum(0, dtype=np.float64) / pixels.sum(dtype=np.float64)
    weights = np.where(shares > 0, shares.clip(min=1e-6) ** -0.5, 0)
    return weights / (weights @ shares)
