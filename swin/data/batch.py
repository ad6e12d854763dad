"""Defines the batches that the loader hands to a backend."""

from __future__ import annotations

from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor


class Batch(NamedTuple):
    """Images with their targets, mixup ratios, loss weights and stochastic-depth masks."""

    images: Tensor  # [samples, channels, height, width], 0 to 255: uint8, or float32 if deeper
    # Each tensor has a row for each sample. The loader gives `labels`, [samples, 2, ...]: the
    # sample's label and its mixup partner's. The task's `prepare` may replace or add tensors.
    targets: dict[str, Tensor]
    lam: Tensor  # float32 [samples]: the share of the image that is not the mixup partner's
    weights: Tensor  # float32 [samples]: 0 for padding and unreadable images, else 1
    keep: Tensor  # float32 [samples, branches]: the drop mask

    @classmethod
    def blank(
        cls, samples: int, shape: Sequence[int], branches: int = 0, dtype: torch.dtype = torch.uint8
    ) -> Batch:
        """Return a placeholder batch of black images of `shape`, each with a loss weight of 0.

        `branches` is the number of residual branches in the stochastic-depth mask, which keeps all.
        """
        return cls(
            torch.zeros(samples, *shape, dtype=dtype),
            {"labels": torch.zeros(samples, 2, dtype=torch.int64)},
            torch.ones(samples),
            torch.zeros(samples),
            torch.ones(samples, branches),
        )

    @classmethod
    def joined(cls, parts: Sequence[Batch]) -> Batch:
        """Concatenate batches along the sample axis. Their `targets` must have the same keys."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part.tensors() for part in parts))
        return parts[0].with_tensors([torch.cat(column) for column in columns])

    def with_labels(self, labels: np.ndarray) -> Batch:
        """Return a copy whose targets are `labels`, repeated in the mixup partner's slot."""
        values = torch.from_numpy(labels)
        values = values if values.is_floating_point() else values.long()
        return self._replace(targets={"labels": torch.stack([values, values], 1)})

    def tensors(self) -> list[Tensor]:
        """Return all tensors of the batch as a flat list, the targets last."""
        return [self.images, self.lam, self.weights, self.keep, *self.targets.values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Batch:
        """Rebuild a batch with the same target names from a flat list, as `tensors()` returns."""
        images, lam, weights, keep, *targets = tensors
        return Batch(images, dict(zip(self.targets, targets)), lam, weights, keep)

    def map(self, function: Callable[[Tensor], Any]) -> Batch:
        """Apply a function to every tensor of the batch."""
        return self.with_tensors([function(tensor) for tensor in self.tensors()])

    def take(self, rows: Any) -> Batch:
        """Return the samples that a slice, a mask or a tensor of indices selects."""
        return self.map(lambda tensor: tensor[rows])

    def split(self, samples: int) -> list[Batch]:
        """Cut the batch into batches of that many samples. The last may have fewer."""
        starts = range(0, len(self.images), samples)
        return [self.take(slice(start, start + samples)) for start in starts]


class Position(NamedTuple):
    """The position of a batch in a run, from which all of its randomness derives."""

    seed: int
    step: int | None  # None in evaluation
    samples: range  # within the global batch; in evaluation, within the split


Prepare = Callable[[Batch, Position], Batch]
Problems = Dict[int, str]  # index in the split -> why the image is unreadable


class Loaded(NamedTuple):
    """A batch, with a dict from each unreadable image's index in the data split to the reason."""

    batch: Batch
    problems: Problems
