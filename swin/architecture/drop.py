"""Decide which residual branches stochastic depth drops, and how often."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    import numpy as np

# Each curve maps block i of n to a fraction of the last block's drop rate.
CURVES: dict[str, Callable[[int, int], float]] = {
    "uniform": lambda i, n: 1.0,
    "linear": lambda i, n: i / (n - 1),
    "exp": lambda i, n: 2 ** (i / (n - 1)) - 1,
    "log": lambda i, n: math.log(i + 1) / math.log(n),
    "sin": lambda i, n: math.sin(math.pi * i / (n - 1) / 2),
    "sigmoid": lambda i, n: 1 / (1 + math.exp(-10 * (i / (n - 1) - 0.5))),
    "step": lambda i, n: 0.0,
}


def select_blocks(layers: str, depth: int) -> list[int]:
    """Return the block indices that a slice (`"::2"`) or a list (`"0,4,5"`) selects."""
    expected = f'a slice such as "::2" or a list such as "0,1" of blocks 0 to {depth - 1}'
    try:
        if ":" in layers:
            bounds = [int(part) if part.strip() else None for part in layers.split(":")]
            blocks = list(range(depth)[slice(*bounds)])
        else:
            blocks = [range(depth)[int(part)] for part in layers.split(",")]
    except (ValueError, IndexError, TypeError):
        raise ValueError(expected) from None
    if not blocks:
        raise ValueError(expected)
    return blocks


@dataclass(frozen=True)
class DropSchedule:
    """The stochastic depth settings, which give each block its drop rate."""

    rate: float = 0.0
    curve: str = "linear"
    layers: str = ":"
    whole_blocks: bool = False
    rescale: bool = True
    with_seeds: bool = False  # for a model that needs other noise too

    def block_rates(self, depth: int) -> list[float]:
        chosen = select_blocks(self.layers, depth)
        fractions = [CURVES[self.curve](block, depth) for block in range(depth - 1)] + [1.0]
        return [self.rate * fractions[block] if block in chosen else 0.0 for block in range(depth)]

    def draw_mask(self, depth: int, samples: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a float32 [samples, 2 * depth] mask that is 1 where a sample runs a branch.

        The columns alternate between each block's attention and its MLP. `with_seeds` adds a last
        one, of whole numbers from which a block can derive each sample's noise.
        """
        draws = rng.random((samples, depth, 2))
        if self.whole_blocks:
            draws[..., 1] = draws[..., 0]
        rates = [[rate] for rate in self.block_rates(depth)]
        mask = (draws >= rates).reshape(samples, 2 * depth).astype("float32")
        if not self.with_seeds:
            return mask
        seeded = rng.integers(2**24, size=(samples, 2 * depth + 1)).astype("float32")
        seeded[:, :-1] = mask
        return seeded
