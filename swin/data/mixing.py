"""Mixup and CutMix between neighbours in the global batch, so that no layout changes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np
import torch

from swin.data.batch import Batch
from swin.seeding import Stream, generator

_VALUES_IN_CACHE = 2**17


@dataclass(frozen=True)
class Mixing:
    mixup: float = 0.0
    cutmix: float = 0.0
    cutmix_sides: Sequence[float] | None = None
    chance: float = 1.0
    cutmix_chance: float = 0.5
    mode: str = "batch"

    @property
    def active(self) -> bool:
        return self.chance > 0 and bool(self.mixup or self.cutmix or self.cutmix_sides)

    def with_partners(self, rows: range, total: int) -> range:
        """The rows to load in order to mix `rows`."""
        if not self.active:
            return rows
        partners = _partners(rows, total)
        return range(min(rows.start, partners.min()), max(rows.stop, partners.max() + 1))

    def apply(self, batch: Batch, rows: range, total: int, seed: int, step: int) -> Batch:
        """`batch` holds `with_partners(rows)`. The result holds `rows`."""
        if not self.active:
            return batch
        first = self.with_partners(rows, total).start
        own = Batch(*(field[rows.start - first : rows.stop - first] for field in batch))
        partners = torch.from_numpy(_partners(rows, total) - first)
        height, width = batch.images.shape[2:]

        share, boxes = self._draw(rows, total, (height, width), generator(seed, Stream.MIX, step))
        share[batch.weights[partners].numpy() == 0] = 1  # nothing of an unreadable image
        images = own.images.clone(memory_format=torch.contiguous_format)
        sides = images.numpy(), batch.images.numpy(), partners.numpy()
        _blend(*sides, np.where(boxes[:, 0] < 0, share, 1).astype(np.float32))
        _paste(*sides, np.where(share[:, None] < 1, boxes, -1))
        labels = torch.stack([own.labels[:, 0], batch.labels[partners, 0]], 1)
        return own._replace(images=images, labels=labels, share=torch.from_numpy(share).float())

    def _draw(
        self, rows: range, total: int, size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's own share, and its box (top, bottom, left, right), which is -1 for mixup."""
        group = {"batch": total, "pair": 2, "elem": 1}[self.mode]
        count = -(-total // group)
        can_cut = bool(self.cutmix or self.cutmix_sides)
        cuts = rng.random(count) < (self.cutmix_chance if self.mixup and can_cut else can_cut)
        alpha = np.where(cuts, self.cutmix or 1.0, self.mixup or 1.0)
        share, sides = rng.beta(alpha, alpha), np.array(size)
        if self.cutmix_sides:
            extent = (
                rng.uniform(self.cutmix_sides[0], self.cutmix_sides[1], (count, 2)) * sides
            ).astype(int)
            start = rng.integers(sides - extent + 1)
            stop = start + extent
        else:
            half = (np.sqrt(1 - share)[:, None] * sides).astype(int) // 2
            centre = rng.integers(sides, size=(count, 2))
            start, stop = (centre - half).clip(0, sides), (centre + half).clip(0, sides)
        share = np.where(cuts, 1 - (stop - start).prod(1) / sides.prod(), share)
        share[rng.random(count) >= self.chance] = 1
        boxes = np.where(cuts[:, None], np.stack([start, stop], 2).reshape(count, 4), -1)
        chosen = np.array(rows) // group
        return share[chosen], boxes[chosen]


def _blend(images: np.ndarray, pool: np.ndarray, partners: np.ndarray, share: np.ndarray) -> None:
    blended, length = np.flatnonzero(share < 1), max(1, _VALUES_IN_CACHE // images[0].size)
    for start in range(0, len(blended), length):
        rows = blended[start : start + length]
        others = pool[partners[rows]]
        values = np.subtract(images[rows], others, dtype=np.float32)
        values *= share[rows, None, None, None]
        values += others
        images[rows] = np.rint(values, out=values)


def _paste(images: np.ndarray, pool: np.ndarray, partners: np.ndarray, boxes: np.ndarray) -> None:
    for box in np.unique(boxes[boxes[:, 0] >= 0], axis=0):
        rows = np.flatnonzero((boxes == box).all(1))
        down, across = slice(*box[:2]), slice(*box[2:])
        images[rows, :, down, across] = pool[partners[rows], :, down, across]


def _partners(rows: range, total: int) -> np.ndarray:
    """0 with 1, 2 with 3, and so on. The last of an odd batch takes the row before it."""
    partners = np.array(rows) ^ 1
    return np.where(partners < total, partners, max(total - 2, 0))
