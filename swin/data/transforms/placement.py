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
    """Says where an image lies in the model's input. Sizes and corners are (down, across)."""

    source: Size  # of the image
    zoomed: Size  # of the whole image, were it resized
    canvas: Size  # of the model's input, before any quarter turn
    corner: Size = (0, 0)  # of the crop, in the zoomed image
    degrees: float = 0.0
    turns: int = 0  # quarter turns to the left
    flips: tuple[int, ...] = ()  # the axes to reverse: -2 is down, and -1 across

    @classmethod
    def drawn(cls, augmenter: Augmenter, source: Size, draws: Draws, sample: int) -> Placement:
        """Draw the zoom, the turns and the flips. `moved` then draws the crop."""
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
        """The image's pixels for each zoomed one, down and across."""
        return np.divide(self.source, self.zoomed)

    @property
    def extent(self) -> np.ndarray:
        """The size of the crop, which is less than the canvas where the image ends."""
        return np.minimum(self.canvas, self.zoomed)

    def moved(self, around: np.ndarray | None = None) -> Placement:
        """Draw the crop anywhere, or so that it holds the image's pixel `around`."""
        first, last = np.zeros(2, int), self.zoomed - self.extent
        if around is not None:
            pixel = (around / self.steps).astype(int)
            first, last = (pixel - self.extent + 1).clip(0, last), pixel.clip(0, last)
        top, left = map(random.randint, first, last)
        return replace(self, corner=(top, left))

    def window(self) -> tuple[tuple[slice, slice], Placement]:
        """Return the rows and columns of the image in the crop, and their placement alone."""
        first = (self.steps * self.corner).astype(int)
        last = np.ceil((self.corner + self.extent) * self.steps).astype(int).clip(0, self.source)
        source, zoomed = (tuple(size.tolist()) for size in (last - first, self.extent))
        alone = replace(self, source=source, zoomed=zoomed, corner=(0, 0))
        return (slice(first[0], last[0]), slice(first[1], last[1])), alone

    def cropped(self, mask: np.ndarray) -> np.ndarray:
        """Return the crop of a mask by the nearest pixel, without zooming all of it."""
        axes = zip(self.corner, self.extent, self.steps)
        rows, columns = ((step * (at + 0.5 + np.arange(n))).astype(int) for at, n, step in axes)
        return mask[np.ix_(rows, columns)]

    def image(self, image: AnyImage, augmenter: Augmenter) -> Tensor:
        """Return the model's input, recoloured before it is padded with the mean colour."""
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
        """Return the classes of the model's input, as int16, with IGNORED outside the image."""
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
        """Move rows of x0, y0, x1, y1, and return them with the share of each that the crop shows.

        This takes no account of `degrees`, as a turned box is no box.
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
