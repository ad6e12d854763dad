"""Batches for training and evaluation. The data position is the step and nothing else."""

from __future__ import annotations

import functools
import itertools
import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Callable, Dict, Generator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.data import workers
from swin.data.augment import Augmentation, Augmenter, Draws
from swin.data.batch import Batch
from swin.data.mixing import Mixing
from swin.data.preprocess import Preprocessing
from swin.data.split import Split
from swin.data.stores import Arrays, Noise, Unreadable
from swin.errors import InputError
from swin.seeding import Stream, generator
from swin.spec.drop import DropSchedule

log = logging.getLogger(__name__)

Problems = Dict[int, str]  # index in the split -> why the image is unreadable

_ROWS_PER_JOB = 32
_LARGEST_CACHE = 2**29  # bytes


class Loaded(NamedTuple):
    batch: Batch
    problems: Problems


class Share(NamedTuple):
    """This process's part of the data."""

    copy: int = 0
    copies: int = 1
    reads_images: bool = True  # a later pipeline stage gets rows of weight 0 without pixels
    workers: int = 0


class UnreadableImages:
    """Names each unreadable image of a split once, and stops the run when there are too many."""

    def __init__(self, split: Split, largest_share: float) -> None:
        self.split = split
        self.largest_share = largest_share
        self.indices: set[int] = set()

    def note(self, problems: Problems) -> None:
        for index in sorted(problems.keys() - self.indices):
            self.indices.add(index)
            log.warning(f"Skipping {self.split.location(index)}: {problems[index]}.")
            if len(self.indices) > self.largest_share * self.split.whole_size:
                raise InputError(
                    f"{len(self.indices):,} or more images in {self.split.source} are unreadable, "
                    f"but DATA.MAX_UNREADABLE allows {self.largest_share:.1%} of "
                    f"{self.split.whole_size:,}. Mend or remove them, or raise that share."
                )


@dataclass
class _Reader:
    split: Split
    preprocessing: Preprocessing
    share: Share

    @functools.cached_property
    def _cache(self) -> Tensor | None:
        """A small set in memory is resized once, and then indexed a batch at a time."""
        store, (height, width) = self.split.store, self.preprocessing.size
        fits = isinstance(store, Arrays) and len(store.pixels) * height * width <= _LARGEST_CACHE
        if isinstance(store, Arrays) and fits and self.preprocessing.channels in (1, 3):
            return self.preprocessing.load_all(store)
        return None

    def _read(self, indices: np.ndarray, load: Callable[[int, int], Tensor] | None) -> Loaded:
        """`load(place in the batch, row of the store)`; None gives the evaluation transform."""
        if not self.share.reads_images:
            return Loaded(Batch.blank(len(indices), (0,)), {})
        batch, problems = Batch.blank(len(indices), self.preprocessing.shape), {}
        batch.labels[:] = torch.from_numpy(self.split.labels[indices])[:, None]
        batch.weights.fill_(1)
        rows = indices if self.split.rows is None else self.split.rows[indices]
        if load is None and self._cache is not None:
            return Loaded(batch._replace(images=self._cache[torch.from_numpy(rows)]), {})
        for place, row in enumerate(rows.tolist()):
            try:
                pixels = (
                    load(place, row) if load else self.preprocessing.load(self.split.store, row)
                )
                batch.images[place] = pixels
            except Unreadable as reason:
                batch.weights[place], problems[int(indices[place])] = 0, str(reason)
        return Loaded(batch, problems)


@dataclass
class EvaluationLoader(_Reader):
    @property
    def indices(self) -> range:
        """May be empty, when there are fewer images than ranks."""
        copy, copies, images = self.share.copy, self.share.copies, len(self.split)
        return range(images * copy // copies, images * (copy + 1) // copies)

    def batches(self, rows: int) -> Generator[Loaded, None, None]:
        jobs = (self.indices[start : start + rows] for start in range(0, len(self.indices), rows))
        with closing(workers.in_order(self._load, jobs, self.share.workers)) as loaded:
            yield from loaded

    def _load(self, indices: range) -> Loaded:
        return self._read(np.array(indices), None)


@dataclass
class TrainingLoader(_Reader):
    augmentation: Augmentation
    mixing: Mixing
    drop: DropSchedule
    depth: int
    global_batch: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        """The images left over differ from epoch to epoch."""
        return len(self.split) // self.global_batch

    def batches(self, steps: range, steps_per_batch: int = 1) -> Generator[Loaded, None, None]:
        """This process's rows of each step, with `steps_per_batch` steps joined into one batch."""
        count = self.global_batch // self.share.copies
        rows = range(self.share.copy * count, (self.share.copy + 1) * count)
        # Small images go in larger jobs, as their cost is in the calls.
        per_job = _ROWS_PER_JOB * max(1, 2**15 // int(np.prod(self.preprocessing.size)))
        parts = [rows[start : start + per_job] for start in range(0, count, per_job)]
        jobs = ((step, part, self._indices(step, part)) for step in steps for part in parts)
        per_batch = len(parts) * steps_per_batch
        with closing(workers.in_order(self._load, jobs, self.share.workers, per_batch)) as loaded:
            for first in steps[::steps_per_batch]:
                pieces = list(itertools.islice(loaded, per_batch))
                keep = self._masks(range(first, first + steps_per_batch), rows)
                batch = Batch.joined([piece.batch for piece in pieces])._replace(keep=keep)
                problems = {k: v for piece in pieces for k, v in piece.problems.items()}
                del pieces
                yield Loaded(batch, problems)

    def _masks(self, steps: Sequence[int], rows: range) -> Tensor:
        masks = [
            self.drop.draw(self.depth, self.global_batch, generator(self.seed, Stream.DROP, step))
            for step in steps
        ]
        return torch.from_numpy(np.concatenate([mask[rows.start : rows.stop] for mask in masks]))

    def _indices(self, step: int, rows: range) -> np.ndarray:
        epoch, within = divmod(step, self.steps_per_epoch)
        loaded = self.mixing.with_partners(rows, self.global_batch)
        order = _order(self.seed, epoch, len(self.split))[within * self.global_batch :]
        return order[loaded.start : loaded.stop].copy()

    @functools.cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.augmentation, self.preprocessing)

    def _load(self, job: tuple[int, range, np.ndarray]) -> Loaded:
        step, rows, indices = job
        if not self.share.reads_images:
            return self._read(np.array(rows), None)
        draws = Draws(self.seed, step, self.mixing.with_partners(rows, self.global_batch))
        augmenter, store = self._augmenter, self.split.store

        def augmented(place: int, row: int) -> Tensor:
            return augmenter.one(self.preprocessing.open(store, row), draws, place)

        if isinstance(store, Noise):
            batch, problems = self._read(indices, None)
        elif self.augmentation.crops or self.augmentation.recolours:
            batch, problems = self._read(indices, augmented)
            batch = batch._replace(images=augmenter.finish(batch.images, draws))
        else:
            batch, problems = self._read(indices, None)
            images = augmenter.flip_all(batch.images, draws)
            batch = batch._replace(images=augmenter.finish(images, draws))
        return Loaded(self.mixing.apply(batch, rows, self.global_batch, self.seed, step), problems)


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, images: int) -> np.ndarray:
    return generator(seed, Stream.ORDER, epoch).permutation(images)
