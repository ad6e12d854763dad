"""Random streams derived from the run's seed and a position, so that none has state to save."""

from __future__ import annotations

import enum

import numpy as np


class Stream(enum.IntEnum):
    """One value per use. Renumbering them changes what every stored run resumes into."""

    ORDER = 1
    AUGMENT = 2
    MIX = 3
    DROP = 4
    DROPOUT = 5
    SYNTHETIC = 6
    HOLD_OUT = 7


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream.value, *position])


def derived_seed(seed: int, stream: Stream, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(2**63))


def uniforms(seed: int, stream: Stream, step: int, rows: range, per_row: int) -> np.ndarray:
    """[rows, per_row] in [0, 1). A row's values do not depend on which others are asked for."""
    source = np.random.PCG64([seed, stream.value, step]).advance(rows.start * per_row)
    return np.random.Generator(source).random((len(rows), per_row))
