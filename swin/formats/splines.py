"""Resize a relative position table as SimMIM does: near offsets stay, and far ones spread out."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor


def resize_geometrically(table: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a [1, height, width, heads] table by cubic splines. All sides must be odd."""
    vertical, horizontal = (_spline_matrix(*sides) for sides in zip(table.shape[1:3], size))
    return torch.einsum("iy,jx,byxh->bijh", vertical, horizontal, table.double()).float()


def geometric_offsets(side: int, target: int) -> np.ndarray:
    """Return where the `side` entries of a position table lie on an axis of `target` entries.

    Positions count from the centre, and the gaps between them grow geometrically outwards.
    """
    low, high = 1.01, 1.5
    powers = np.arange(side // 2)
    while high - low > 1e-6:
        factor = (low + high) / 2
        low, high = (low, factor) if (factor**powers).sum() > target // 2 else (factor, high)
    outward = (factor**powers).cumsum()
    return np.concatenate([-outward[::-1], [0], outward])


def _spline_matrix(side: int, target: int) -> Tensor:
    """Return the [target, side] matrix that interpolates with a not-a-knot cubic spline."""
    if side == target:
        return torch.eye(side, dtype=torch.float64)
    known = geometric_offsets(side, target)
    wanted = (np.arange(target) - target // 2).clip(known[0], known[-1])

    def basis(x: np.ndarray) -> np.ndarray:
        powers = x[:, None] ** np.arange(min(4, side))
        return np.hstack([powers, (x[:, None] - known[2:-2]).clip(min=0) ** 3])

    return torch.from_numpy(np.linalg.solve(basis(known).T, basis(wanted).T).T)
