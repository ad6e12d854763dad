"""Applies mixup and CutMix to neighbours in the global batch, alike for any number of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np
import torch

from swin.data.batch import Batch
from swin.utils.seeding import Stream, generator

_VALUES_IN_CACHE = 2**17


@dataclass(frozen=True)
class Mixing:
    """Holds the settings of mixup and CutMix, and applies them to a slice of the global batch."""

    mixup: float = 0.0
    cutmix: float = 0.0
    cutmix_sides: Sequence[float] | None = None
    chance: float = 1.0
    cutmix_chance: float = 0.5
    mode: str = "batch"

    @property
    def active(self) -> bool:
        return self.chance > 0 and bool(self.mixup or self.cutmix or self.cutmix_sides)

    def with_partners(self, samples: range, total: int) -> range:
        """Extend `samples`, a range in a global batch of `total`, to include mixup partners."""
        if not self.active:
            return samples
        partners = _partners(samples, total)
        return range(min(samples.start, partners.min()), max(samples.stop, partners.max() + 1))

    def apply(self, batch: Batch, samples: range, total: int, seed: int, step: int) -> Batch:
        """Apply mixup or CutMix, and return a batch of just `samples`, each with both labels.

        `samples` is a range in a global batch of `total` images. `batch` must hold those samples
        and their partners, which is the range that `with_partners` returns.
        """
        if not self.active:
            return batch
        first = self.with_partners(samples, total).start
        unmixed = batch.take(slice(samples.start - first, samples.stop - first))
        partners = torch.from_numpy(_partners(samples, total) - first)
        height, width = batch.images.shape[2:]

        lam, boxes = self._draw(samples, total, (height, width), generator(seed, Stream.MIX, step))
        lam[batch.weights[partners].numpy() == 0] = 1  # nothing of an unreadable image
        images = unmixed.images.clone(memory_format=torch.contiguous_format)
        sides = images.numpy(), batch.images.numpy(), partners.numpy()
        _blend(*sides, np.where(boxes[:, 0] < 0, lam, 1).astype(np.float32))
        _paste(*sides, np.where(lam[:, None] < 1, boxes, -1))
        labels = unmixed.targets["labels"][:, 0], batch.targets["labels"][partners, 0]
        targets = {"labels": torch.stack(labels, 1)}
        return unmixed._replace(images=images, targets=targets, lam=torch.from_numpy(lam).float())

    def _draw(
        self, samples: range, total: int, size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw each sample's mixing ratio (lambda) and CutMix box (top, bottom, left, right).

        A sample that uses mixup has a box of -1. `total` is the size of the global batch.
        """
        group = {"batch": total, "pair": 2, "elem": 1}[self.mode]
        count = -(-total // group)
        can_cut = bool(self.cutmix or self.cutmix_sides)
        cuts = rng.random(count) < (self.cutmix_chance if self.mixup and can_cut else can_cut)
        alpha = np.where(cuts, self.cutmix or 1.0, self.mixup or 1.0)
        lam, sides = rng.beta(alpha, alpha), np.array(size)
        if self.cutmix_sides:
            least, most = self.cutmix_sides
            extent = (rng.uniform(least, most, (count, 2)) * sides).astype(int)
            start = rng.integers(sides - extent + 1)
            stop = start + extent
        else:
            half = (np.sqrt(1 - lam)[:, None] * sides).astype(int) // 2
            centre = rng.integers(sides, size=(count, 2))
            start, stop = (centre - half).clip(0, sides), (centre + half).clip(0, sides)
        lam = np.where(cuts, 1 - (stop - start).prod(1) / sides.prod(), lam)
        lam[rng.random(count) >= self.chance] = 1
        boxes = np.where(cuts[:, None], np.stack([start, stop], 2).reshape(count, 4), -1)
        chosen = np.array(samples) // group
        return lam[chosen], boxes[chosen]


def _blend(images: np.ndarray, pool: np.ndarray, partners: np.ndarray, lam: np.ndarray) -> None:
    blended, length = np.flatnonzero(lam < 1), max(1, _VALUES_IN_CACHE // images[0].size)
    for start in range(0, len(blended), length):
        samples = blended[start : start + length]
        others = pool[partners[samples]]
        values = np.subtract(images[samples], others, dtype=np.float32)
        values *= lam[samples, None, None, None]
        values += others
        images[samples] = np.rint(values, out=values) if images.dtype == np.uint8 else values


def _paste(images: np.ndarray, pool: np.ndarray, partners: np.ndarray, boxes: np.ndarray) -> None:
    for box in np.unique(boxes[boxes[:, 0] >= 0], axis=0):
        samples = np.flatnonzero((boxes == box).all(1))
        down, across = slice(*box[:2]), slice(*box[2:])
        images[samples, :, down, across] = pool[partners[samples], :, down, across]


def _partners(samples: range, total: int) -> np.ndarray:
    """Return each sample's mixup partner in a batch of `total`: 0 with 1, 2 with 3, and so on.

    The last sample of an odd-sized batch takes the sample before it.
    """
    partners = np.array(samples) ^ 1
    return np.where(partners < total, partners, max(total - 2, 0))
