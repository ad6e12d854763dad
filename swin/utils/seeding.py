"""Derive random numbers from the run's seed and a position, such as the step or the sample.

A checkpoint therefore needs no generator's state to resume exactly.
"""

from __future__ import annotations

import contextlib
import enum
import random
from typing import Iterator

import numpy as np
import torch


class Stream(enum.IntEnum):
    """The id of each use of randomness. Renumbering one changes how every stored run resumes."""

    ORDER = 1
    AUGMENT = 2
    MIX = 3
    DROP = 4
    DROPOUT = 5
    SYNTHETIC = 6
    HOLD_OUT = 7
    CLASSES = 8
    MASK = 9
    FOLDS = 10
    TURN = 11


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return a new generator that depends only on the seed, the stream and the position."""
    return np.random.default_rng([seed, stream.value, *position])


def derived_seed(seed: int, stream: Stream, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(2**63))


def uniforms(seed: int, stream: Stream, step: int, samples: range, per_sample: int) -> np.ndarray:
    """Return [samples, per_sample] uniform random numbers in [0, 1) for one training step.

    A sample's numbers depend on its index in the global batch, not on how ranks divide that batch.
    """
    source = np.random.PCG64([seed, stream.value, step]).advance(samples.start * per_sample)
    return np.random.Generator(source).random((len(samples), per_sample))


def seed_libraries(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, which timm and torchvision use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def hashed_keys(keys: torch.Tensor, count: int) -> torch.Tensor:
    """Derive `count` pseudo-random 32-bit seeds from each int64 seed, alike on any device."""
    return _scrambled(_scrambled(keys)[..., None] + torch.arange(count, device=keys.device))


def hashed_uniforms(keys: torch.Tensor, count: int) -> torch.Tensor:
    """Derive `count` pseudo-random float32 numbers in (0, 1) from each int64 seed in `keys`."""
    return ((hashed_keys(keys, count) >> 9).float() + 0.5) / 2**23


def _scrambled(x: torch.Tensor) -> torch.Tensor:
    for _ in range(2):  # the factor has 27 bits, so no product overflows
        x = ((x ^ (x >> 16)) * 0x45D9F3B).bitwise_and_(2**32 - 1)
    return x ^ (x >> 16)
