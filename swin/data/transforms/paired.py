"""Augments an image together with its mask, and draws a mask over its image."""

from __future__ import annotations

import colorsys
import math
import random

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.data.images.floats import AnyImage
from swin.data.masks import IGNORED
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.preprocess import Preprocessing, as_tensor, as_viewable, resize
from swin.model.geometry import Size
from swin.utils.seeding import seed_libraries

_CACHED_PIXELS = 2**27  # of decoded images, which each give many crops in an epoch
# As in the paper's recipe, a crop is drawn again if one class fills this much of it.
_DOMINANT, _DRAWS = 0.75, 10
_GOLDEN = 0.618034  # of a turn between the hues of neighbouring classes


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

        whole = torch.tensor(self.preprocessing.fill).to(pixels)[:, None, None].repeat(1, *size)
        classes = torch.full(size, IGNORED, dtype=torch.int16)
        whole[:, : len(mask), : mask.shape[1]] = pixels
        classes[: len(mask), : mask.shape[1]] = torch.from_numpy(mask)
        turns = (1 if draws.direction[sample] < 0.5 else -1) if is_turned else 0
        chances = {-2: draws.vflip[sample] < recipe.vflip, -1: draws.flip[sample] < recipe.hflip}
        flips = [axis for axis, is_flipped in chances.items() if is_flipped]
        return whole.rot90(turns, (-2, -1)).flip(flips), classes.rot90(turns).flip(flips)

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


def colours_of(classes: int) -> Tensor:
    """Return a colour for each class, as uint8 [classes, 3]. The first is black."""
    hues = (colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.8, 1 - n % 3 / 8) for n in range(classes - 1))
    return (255 * torch.tensor([(0, 0, 0), *hues])).byte()


def shrunk(mask: Tensor, size: Size) -> Tensor:
    """Resize [height, width] of classes by the nearest pixel."""
    rows, columns = (
        ((torch.arange(n) + 0.5) * side / n).long() for n, side in zip(size, mask.shape)
    )
    return mask[rows][:, columns]


def overlaid(pixels: Tensor, mask: Tensor, strength: float = 0.45) -> Tensor:
    """Tint an image with its classes' colours, and what is ignored with white."""
    image = as_tensor(as_viewable(pixels))
    mask = shrunk(mask, (image.shape[1], image.shape[2])).long()
    tints = colours_of(max(1, int(mask.max()) + 1))[mask.clamp(min=0)]
    tints[mask == IGNORED] = 255
    return image.float().lerp(tints.permute(2, 0, 1).float(), strength).round().byte()


def with_enough_crops(split: Split, preprocessing: Preprocessing) -> Split:
    """Repeat each image that is read in windows, until an epoch's crops add up to its area."""
    if split.masks is None or not preprocessing.slides:
        return split
    areas = split.masks.sizes[slice(None) if split.rows is None else split.rows].prod(1)
    crops = np.ceil(areas * preprocessing.zoom**2 / math.prod(preprocessing.size)).astype(int)
    return split.part(np.repeat(np.arange(len(split)), crops))
