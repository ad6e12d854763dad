"""Zooms, crops, turns, pads and flips an image together with its mask or its boxes."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.data.images.floats import AnyImage
from swin.data.masks import IGNORED
from swin.data.transforms.augment import Augmenter, Draws
from swin.data.transforms.preprocess import resize
from swin.model.geometry import Size
from swin.utils.seeding import seed_libraries


@dataclass(frozen=True)
class Placement:
    """One sample's random zoom, crop, rotation and flips, shared by its image, mask and boxes.

    Sizes are (height, width), and corners are (top, left).
    """

    source: Size  # of the image
    zoomed: Size  # of the whole image, were it resized
    canvas: Size  # of the model's input, before any quarter turn
    corner: Size = (0, 0)  # of the crop, in the zoomed image
    degrees: float = 0.0
    turns: int = 0  # quarter turns to the left
    flips: tuple[int, ...] = ()  # the axes to reverse: -2 is down, and -1 across

    @classmethod
    def drawn(cls, augmenter: Augmenter, source: Size, draws: Draws, sample: int) -> Placement:
        """Return a random zoom, rotation and flips for an image of size `source`.

        `sample` indexes the random numbers `draws`. Call `moved` next to choose the crop's
        position.
        """
        recipe, preprocessing = augmenter.recipe, augmenter.preprocessing
        seed_libraries(draws.seeds[sample][0])
        zoom = random.uniform(*recipe.zoom)
        height, width = (max(1, round(zoom * side)) for side in preprocessing.whole_size(*source))
        is_turned = draws.quarter_turn[sample] < recipe.quarter_turn
        chances = {-2: draws.vflip[sample] < recipe.vflip, -1: draws.flip[sample] < recipe.hflip}
        return cls(
            source,
            (height, width),
            preprocessing.size[::-1] if is_turned else preprocessing.size,
            degrees=(2 * draws.angle[sample] - 1) * recipe.rotation,
            turns=(1 if draws.direction[sample] < 0.5 else -1) if is_turned else 0,
            flips=tuple(axis for axis, is_flipped in chances.items() if is_flipped),
        )

    @property
    def steps(self) -> np.ndarray:
        """The number of source pixels per zoomed pixel, as (vertical, horizontal)."""
        return np.divide(self.source, self.zoomed)

    @property
    def extent(self) -> np.ndarray:
        """The crop's (height, width): the model's input size, capped by the zoomed image's."""
        return np.minimum(self.canvas, self.zoomed)

    def moved(self, around: np.ndarray | None = None) -> Placement:
        """Return a copy with a random crop position, which includes any pixel `around` (y, x)."""
        first, last = np.zeros(2, int), self.zoomed - self.extent
        if around is not None:
            pixel = (around / self.steps).astype(int)
            first, last = (pixel - self.extent + 1).clip(0, last), pixel.clip(0, last)
        top, left = map(random.randint, first, last)
        return replace(self, corner=(top, left))

    def window(self) -> tuple[tuple[slice, slice], Placement]:
        """Return slices of the source pixels that the crop covers, and a Placement for just those.

        This lets a caller decode only that region of a huge image.
        """
        first = (self.steps * self.corner).astype(int)
        last = np.ceil((self.corner + self.extent) * self.steps).astype(int).clip(0, self.source)
        source, zoomed = (tuple(size.tolist()) for size in (last - first, self.extent))
        alone = replace(self, source=source, zoomed=zoomed, corner=(0, 0))
        return (slice(first[0], last[0]), slice(first[1], last[1])), alone

    def cropped(self, mask: np.ndarray) -> np.ndarray:
        """Return the zoomed crop of a segmentation mask, by nearest-neighbour sampling."""
        axes = zip(self.corner, self.extent, self.steps)
        rows, columns = ((step * (at + 0.5 + np.arange(n))).astype(int) for at, n, step in axes)
        return mask[np.ix_(rows, columns)]

    def image(self, image: AnyImage, augmenter: Augmenter) -> Tensor:
        """Zoom, crop, rotate, recolour, pad and flip an image into [channels, height, width]."""
        preprocessing = augmenter.preprocessing
        top, left = self.corner * self.steps
        bottom, right = ((self.corner + self.extent) * self.steps).clip(0, self.source)
        height, width = self.extent.tolist()
        filter_ = preprocessing.evaluation_filter
        image = resize(image, (height, width), filter_, (left, top, right, bottom))
        if self.degrees:
            image = augmenter.rotated(image, self.degrees)
        pixels = augmenter.recoloured(image)
        return self._on_canvas(pixels, torch.tensor(preprocessing.fill).to(pixels)[:, None, None])

    def mask(self, mask: np.ndarray) -> Tensor:
        """Transform a segmentation mask like its image, to int16 classes padded with IGNORED."""
        part = self.cropped(mask)
        if self.degrees:
            numbers = Image.fromarray(part.astype(np.int32))
            part = np.array(numbers.rotate(self.degrees, fillcolor=IGNORED), np.int16)
        return self._on_canvas(torch.from_numpy(part), torch.tensor([[IGNORED]], dtype=torch.int16))

    def _on_canvas(self, crop: Tensor, fill: Tensor) -> Tensor:
        canvas = fill.expand(*fill.shape[:-2], *self.canvas).clone()
        canvas[..., : crop.shape[-2], : crop.shape[-1]] = crop
        return canvas.rot90(self.turns, (-2, -1)).flip(self.flips)

    def boxes(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform XYXY boxes like their image; return them and each one's visible fraction.

        Quarter turns are applied, but not the rotation by `degrees`, as boxes must stay
        axis-aligned.
        """
        corners = boxes.reshape(-1, 2, 2)[..., ::-1] / self.steps - self.corner  # [box, end, axis]
        seen = corners.clip(0, self.extent)
        shares = np.diff(seen, axis=1).prod((1, 2)) / np.diff(corners, axis=1).prod((1, 2))
        size, flips = self.canvas, list(self.flips)
        if self.turns:  # A quarter turn swaps the axes, and then reverses one of them.
            seen, size = seen[..., ::-1], size[::-1]
            flips.append(-2 if self.turns > 0 else -1)
        for axis in flips:
            seen[..., axis] = size[axis] - seen[:, ::-1, axis]
        return seen[..., ::-1].reshape(-1, 4), shares
