"""Defines the batches that the loader hands to a backend."""

from __future__ import annotations

from typing import Callable, Dict, NamedTuple, Sequence

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Images with their targets, mixing weights, sample weights and drop masks."""

    images: Tensor  # [samples, channels, height, width], 0 to 255: uint8, or float32 if deeper
    # [samples, 2, ...]: the sample's own target, and that of the image mixed into it.
    # Only the objective reads them, and its `prepare` may put others in their place.
    targets: Tensor
    lam: Tensor  # float32 [samples]: how much of the image is the sample's own
    weights: Tensor  # float32 [samples]: 0 for padding and unreadable images, else 1
    keep: Tensor  # float32 [samples, branches]: the drop mask

    @classmethod
    def blank(
        cls, samples: int, shape: Sequence[int], branches: int = 0, dtype: torch.dtype = torch.uint8
    ) -> Batch:
        """Return black images of weight 0, with no branch dropped."""
        return cls(
            torch.zeros(samples, *shape, dtype=dtype),
            torch.zeros(samples, 2, dtype=torch.int64),
            torch.ones(samples),
            torch.zeros(samples),
            torch.ones(samples, branches),
        )

    @classmethod
    def joined(cls, parts: Sequence[Batch]) -> Batch:
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts)))

    def split(self, samples: int) -> list[Batch]:
        return [Batch(*part) for part in zip(*(field.split(samples) for field in self))]


class Position(NamedTuple):
    """The position of a batch in a run, from which all of its randomness derives."""

    seed: int
    step: int | None  # None in evaluation
    samples: range  # within the global batch; in evaluation, within the split


Prepare = Callable[[Batch, Position], Batch]
Problems = Dict[int, str]  # index in the split -> why the image is unreadable


class Loaded(NamedTuple):
    """A batch, with the reason for each of its images that could not be read."""

    batch: Batch
    problems: Problems
