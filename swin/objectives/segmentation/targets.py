"""Loads each image together with its mask, and augments the two alike."""

from __future__ import annotations

import functools
import math
import random
from dataclasses import replace
from typing import Any, Generator, Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.data.audit.labels import pixel_shares
from swin.data.batch import Batch, Loaded, Position
from swin.data.images.floats import AnyImage
from swin.data.loader import EvaluationLoader, TrainingLoader
from swin.data.masks import IGNORED
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.preprocess import Preprocessing, resize
from swin.errors import Unreadable
from swin.model.geometry import Size
from swin.objectives.parts import Targets
from swin.objectives.segmentation.drawing import colours_of, overlaid
from swin.utils.seeding import seed_libraries

_CACHED_PIXELS = 2**27  # of decoded images, which each give many crops in an epoch
# As in the paper's recipe, a crop is drawn again if one class fills this much of it.
_DOMINANT, _DRAWS = 0.75, 10
_DRAWN = 32  # images of a training batch that TensorBoard shows


class PairAugmenter(Augmenter):
    """Zooms, crops, turns and flips a split's images and masks alike."""

    def __init__(self, recipe: Augmentation, preprocessing: Preprocessing, split: Split) -> None:
        super().__init__(recipe, preprocessing)
        self._split = split
        self._decoded: dict[int, tuple[AnyImage, np.ndarray]] = {}
        self._room = _CACHED_PIXELS if preprocessing.slides else 0

    def pair(self, row: int, draws: Draws, sample: int) -> tuple[Tensor, Tensor]:
        """Return a crop of one row of the store, and its classes. It may raise Unreadable."""
        recipe = self.recipe
        image, mask = self._decode(row)
        seed_libraries(draws.seeds[sample][0])
        is_turned = draws.quarter_turn[sample] < recipe.quarter_turn
        size = self.preprocessing.size[:: -1 if is_turned else 1]
        image, mask = self._crop(image, mask, (size[0], size[1]))
        if recipe.rotation:
            degrees = (2 * draws.angle[sample] - 1) * recipe.rotation
            image = self._rotated(image, degrees)
            numbers = Image.fromarray(mask.astype(np.int32))
            mask = np.array(numbers.rotate(degrees, fillcolor=IGNORED), np.int16)
        pixels = self.recoloured(image)

        padded = torch.tensor(self.preprocessing.fill).to(pixels)[:, None, None].repeat(1, *size)
        classes = torch.full(size, IGNORED, dtype=torch.int16)
        padded[:, : len(mask), : mask.shape[1]] = pixels
        classes[: len(mask), : mask.shape[1]] = torch.from_numpy(mask)
        turns = (1 if draws.direction[sample] < 0.5 else -1) if is_turned else 0
        chances = {-2: draws.vflip[sample] < recipe.vflip, -1: draws.flip[sample] < recipe.hflip}
        flips = [axis for axis, is_flipped in chances.items() if is_flipped]
        return padded.rot90(turns, (-2, -1)).flip(flips), classes.rot90(turns).flip(flips)

    def _decode(self, row: int) -> tuple[AnyImage, np.ndarray]:
        if row in self._decoded:
            return self._decoded[row]
        assert self._split.masks is not None
        photo, mask = self._split.masks.read(row)
        pair = self.preprocessing.decode(photo), mask
        if self._room > 0 and not self._split.store.may_be_random:
            self._room -= mask.size * math.ceil(self.preprocessing.channels / 4)
            self._decoded[row] = pair
        return pair

    def _crop(self, image: AnyImage, mask: np.ndarray, size: Size) -> tuple[AnyImage, np.ndarray]:
        """Return at most `size` pixels of the zoomed pair, without zooming all of it."""
        zoom = random.uniform(*self.recipe.zoom)
        zoomed = [max(1, round(zoom * side)) for side in self.preprocessing.whole_size(*mask.shape)]
        steps = np.divide(mask.shape, zoomed)  # stored pixels for each zoomed one
        extent = np.minimum(size, zoomed)
        for _ in range(_DRAWS):
            corner = np.array([random.randint(0, spare) for spare in zoomed - extent])
            centres = (
                step * (at + 0.5 + np.arange(n)) for at, n, step in zip(corner, extent, steps)
            )
            part = mask[np.ix_(*(axis.astype(int) for axis in centres))]
            counts = np.bincount(part[part != IGNORED], minlength=1)
            if counts.max() < _DOMINANT * counts.sum():
                break
        (top, left), (bottom, right) = (
            corner * steps,
            ((corner + extent) * steps).clip(0, mask.shape),
        )
        filter_ = self.preprocessing.evaluation_filter
        return resize(image, part.shape, filter_, (left, top, right, bottom)), part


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
    """Yields one image at a time, as images differ in size. Each mask keeps its stored size."""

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
                pixels = self.preprocessing.pixels(image)
            except Unreadable as reason:
                yield Loaded(batch, {index: str(reason)})
                continue
            batch.weights.fill_(1)
            targets = {"masks": torch.from_numpy(mask)[None]}
            yield Loaded(batch._replace(images=pixels[None], targets=targets), {})


class MaskTargets(Targets):
    """Gives a class for each pixel. A split's labels count each image's pixels by class."""

    targets = TargetKind.MASK
    training_loader = MaskTrainingLoader
    evaluation_loader = MaskEvaluationLoader

    @classmethod
    def adapt_preprocessing(
        cls, preprocessing: Preprocessing, settings: Mapping[str, Any]
    ) -> Preprocessing:
        whole = "windows" if settings["TEST.SLIDING_WINDOW"] else preprocessing.resize
        zoom = settings["DATA.ZOOM"]
        return replace(preprocessing, crop_pct=None, pads=False, whole=whole, zoom=zoom)

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        return labels @ rarity(labels) / labels.sum(1).clip(min=1)

    def epoch_of(self, split: Split) -> Split:
        """Repeat each image that is read in windows, until an epoch's crops add up to its area."""
        preprocessing = self.task.preprocessing
        if split.masks is None or not preprocessing.slides:
            return split
        areas = split.masks.sizes[slice(None) if split.rows is None else split.rows].prod(1)
        crops = np.ceil(areas * preprocessing.zoom**2 / math.prod(preprocessing.size)).astype(int)
        return split.part(np.repeat(np.arange(len(split)), crops))

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Give a blank or synthetic image, which has a class but no mask, that class all over."""
        if "masks" in batch.targets:
            return batch
        masks = batch.targets["labels"][:, :1, None].expand(-1, *batch.images.shape[2:])
        return batch._replace(targets={"masks": masks.short().contiguous()})

    def is_labelled(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0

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
        return dict(zip(self.task.classes, colours_of(len(self.task.classes)).tolist()))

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
        pairs = zip(batch.images[:_DRAWN].cpu(), batch.targets["masks"][:_DRAWN].cpu())
        return torch.stack([overlaid(pixels, mask) for pixels, mask in pairs])


def rarity(pixels: np.ndarray) -> np.ndarray:
    """Weigh each class by the inverse root of its share. The mean pixel's weight is 1."""
    shares = pixels.sum(0, dtype=np.float64) / pixels.sum(dtype=np.float64)
    weights = np.where(shares > 0, shares.clip(min=1e-6) ** -0.5, 0)
    return weights / (weights @ shares)
