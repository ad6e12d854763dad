"""Random streams derived from the run's seed and a position, so that none has state to save."""

from __future__ import annotations

import contextlib
import enum
import random
from typing import Iterator

import numpy as np
import torch


class Stream(enum.IntEnum):
    """One value per use. Renumbering them changes what every stored run resumes into."""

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


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream.value, *position])


def derived_seed(seed: int, stream: Stream, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(2**63))


def uniforms(seed: int, stream: Stream, step: int, samples: range, per_sample: int) -> np.ndarray:
    """[samples, per_sample] in [0, 1). Each one's values are the same whatever the others."""
    source = np.random.PCG64([seed, stream.value, step]).advance(samples.start * per_sample)
    return np.random.Generator(source).random((len(samples), per_sample))


def seed_libraries(seed: int) -> None:
    """timm and torchvision draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
