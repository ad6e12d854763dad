"""What the loader hands to a backend."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor


class Batch(NamedTuple):
    images: Tensor  # uint8 [rows, channels, height, width]; the device normalises them
    labels: Tensor  # int64 [rows, 2]: the row's own class, and that of the image mixed into it
    share: Tensor  # float32 [rows]: how much of the target is the row's own class
    weights: Tensor  # float32 [rows]: 0 for padding and unreadable images, else 1
    keep: Tensor  # float32 [rows, branches]: the drop mask

    @classmethod
    def blank(cls, rows: int, shape: Sequence[int], branches: int = 0) -> Batch:
        """Black images of weight 0, with no branch dropped."""
        return cls(
            torch.zeros(rows, *shape, dtype=torch.uint8),
            torch.zeros(rows, 2, dtype=torch.int64),
            torch.ones(rows),
            torch.zeros(rows),
            torch.ones(rows, branches),
        )

    @classmethod
    def joined(cls, parts: Sequence[Batch]) -> Batch:
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts)))

    def split(self, rows: int) -> list[Batch]:
        return [Batch(*part) for part in zip(*(field.split(rows) for field in self))]
