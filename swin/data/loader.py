"""Batches for training and evaluation. The data position is the step and nothing else."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.architecture.drop import DropSchedule
from swin.data import workers
from swin.data.batch import Batch, Loaded, Position, Prepare, Problems
from swin.data.io.stores import Arrays, DatasetStore, SyntheticStore, Unreadable
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, RunError
from swin.utils.seeding import Stream, generator, seed_libraries
from swin.utils.text import printable

log = logging.getLogger(__name__)

_SAMPLES_PER_JOB = 32
_MOST_PER_JOB = 1024  # so that the indices of a worker's jobs fit its pipe
_LARGEST_CACHE = 2**29  # bytes


class Shard(NamedTuple):
    """This process's part of the data."""

    dp_rank: int = 0
    dp_size: int = 1
    reads_images: bool = True  # a later pipeline stage gets samples of weight 0 without pixels
    workers: int = 0
    cpus: frozenset[int] = frozenset()  # where the workers may run; empty: wherever we do


class UnreadableImages:
    """Names each unreadable image of a split once, and stops the run when there are too many."""

    def __init__(self, split: Split, max_fraction: float) -> None:
        self.split = split
        self.max_fraction = max_fraction
        self.indices: set[int] = set()

    def note(self, problems: Problems) -> None:
        for index in sorted(problems.keys() - self.indices):
            self.indices.add(index)
            log.warning(printable(f"Skipping {self.split.location(index)}: {problems[index]}."))
            if len(self.indices) > self.max_fraction * self.split.whole_size:
                raise InputError(
                    f"{len(self.indices):,} or more images in {self.split.source} are unreadable, "
                    f"but DATA.MAX_UNREADABLE allows {self.max_fraction:.1%} of "
                    f"{self.split.whole_size:,}. Fix or remove them, or raise that fraction."
                )


@dataclass
class _Reader:
    split: Split
    preprocessing: Preprocessing
    shard: Shard

    @functools.cached_property
    def _cache(self) -> Tensor | None:
        """A small set in memory is resized once, and then indexed a batch at a time."""
        store, (height, width) = self.split.store, self.preprocessing.size
        fits = isinstance(store, Arrays) and len(store.pixels) * height * width <= _LARGEST_CACHE
        if isinstance(store, Arrays) and fits and self.preprocessing.channels in (1, 3):
            return self.preprocessing.load_all(store)
        return None

    def _in_order(
        self, load: Callable[[Any], Loaded], jobs: Iterable[Any], samples: int, ahead: int = 0
    ) -> Generator[Loaded, None, None]:
        """A job has at most `samples` images, of up to four bytes a value."""
        job_bytes = 4 * samples * math.prod(self.preprocessing.shape)
        return workers.in_order(load, jobs, self.shard.workers, job_bytes, ahead, self.shard.cpus)

    def _read(self, indices: np.ndarray, load: Callable[[int, int], Tensor] | None) -> Loaded:
        """`load(place in the batch, row of the store)`; None gives the evaluation transform."""
        shape = self.preprocessing.shape if self.shard.reads_images else (0, 0, 0)
        labels = torch.from_numpy(self.split.labels[indices])
        labels = labels if labels.is_floating_point() else labels.long()
        batch = Batch.blank(len(indices), shape, dtype=self.preprocessing.dtype)
        batch = batch._replace(targets=torch.stack([labels, labels], 1))
        problems: Problems = {}
        if not self.shard.reads_images:
            return Loaded(batch, problems)
        batch.weights.fill_(1)
        rows = indices if self.split.rows is None else self.split.rows[indices]
        if load is None and self._cache is not None:
            return Loaded(batch._replace(images=self._cache[torch.from_numpy(rows)]), {})
        read = load or (lambda place, row: self.preprocessing.load(self.split.store, row))
        for place, row in enumerate(rows.tolist()):
            try:
                batch.images[place] = self._retry(functools.partial(read, place, row))
            except Unreadable as reason:
                batch.weights[place], problems[int(indices[place])] = 0, str(reason)
        return Loaded(batch, problems)

    def _retry(self, read: Callable[[], Tensor]) -> Tensor:
        """Only a fault of the image itself may cost it its weight, and not one of its disk."""
        try:
            return read()
        except Unreadable as reason:
            if not self.split.sampled_files():
                raise RunError(
                    f"{self.split.source} can no longer be read ({reason}). Nothing was learned "
                    "from blank images. When it is back, run the same command again."
                ) from None
        return read()


@dataclass
class EvaluationLoader(_Reader):
    prepare: Prepare | None = None

    @property
    def indices(self) -> range:
        """May be empty, when there are fewer images than ranks."""
        dp_rank, dp_size, images = self.shard.dp_rank, self.shard.dp_size, len(self.split)
        return range(images * dp_rank // dp_size, images * (dp_rank + 1) // dp_size)

    def batches(self, samples: int) -> Generator[Loaded, None, None]:
        jobs = (
            self.indices[start : start + samples] for start in range(0, len(self.indices), samples)
        )
        with closing(self._in_order(self._load, jobs, samples)) as loaded:
            yield from loaded

    def _load(self, indices: range) -> Loaded:
        batch, problems = self._read(np.array(indices), None)
        if self.prepare:
            batch = self.prepare(batch, Position(0, None, indices))
        return Loaded(batch, problems)


@dataclass
class TrainingLoader(_Reader):
    augmentation: Augmentation
    mixing: Mixing
    drop: DropSchedule
    depth: int
    global_batch: int
    seed: int
    prepare: Prepare | None = None
    sample_weights: np.ndarray | None = None  # how often to draw each image; None: once an epoch

    @property
    def steps_per_epoch(self) -> int:
        """The images left over differ from epoch to epoch."""
        return len(self.split) // self.global_batch

    def batches(self, steps: range, steps_per_batch: int = 1) -> Generator[Loaded, None, None]:
        """This rank's samples of each step, with `steps_per_batch` steps joined into one."""
        count = self.global_batch // self.shard.dp_size
        samples = range(self.shard.dp_rank * count, (self.shard.dp_rank + 1) * count)
        # Small images go in larger jobs, as their cost is in the calls.
        per_job = _SAMPLES_PER_JOB * max(1, 2**15 // int(np.prod(self.preprocessing.size)))
        per_job = min(per_job, _MOST_PER_JOB)
        parts = [samples[start : start + per_job] for start in range(0, count, per_job)]
        jobs = ((step, part, self._indices(step, part)) for step in steps for part in parts)
        per_batch = len(parts) * steps_per_batch
        with closing(self._in_order(self._load, jobs, len(parts[0]), per_batch)) as loaded:
            for first in steps[::steps_per_batch]:
                pieces = list(itertools.islice(loaded, per_batch))
                keep = self._masks(range(first, first + steps_per_batch), samples)
                batch = Batch.joined([piece.batch for piece in pieces])._replace(keep=keep)
                problems = {k: v for piece in pieces for k, v in piece.problems.items()}
                del pieces
                yield Loaded(batch, problems)

    def _masks(self, steps: Sequence[int], samples: range) -> Tensor:
        masks = [
            self.drop.draw_mask(
                self.depth, self.global_batch, generator(self.seed, Stream.DROP, step)
            )
            for step in steps
        ]
        return torch.from_numpy(
            np.concatenate([mask[samples.start : samples.stop] for mask in masks])
        )

    def _indices(self, step: int, samples: range) -> np.ndarray:
        epoch, within = divmod(step, self.steps_per_epoch)
        loaded = self.mixing.with_partners(samples, self.global_batch)
        order = self._order(epoch)[within * self.global_batch :]
        return order[loaded.start : loaded.stop].copy()

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            rng, images = generator(self.seed, Stream.ORDER, epoch), len(self.split)
            order = rng.permutation(images)
            if self.sample_weights is not None:
                # Evenly spaced draws, so that each image comes within one of its expected count.
                reach = self.sample_weights[order].cumsum()
                marks = (np.arange(images) + rng.random()) * reach[-1] / images
                order = rng.permutation(order[reach.searchsorted(marks).clip(max=images - 1)])
            self._orders.clear()
            self._orders[epoch] = order
        return self._orders[epoch]

    @functools.cached_property
    def _orders(self) -> dict[int, np.ndarray]:
        return {}

    @functools.cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.augmentation, self.preprocessing)

    def _load(self, job: tuple[int, range, np.ndarray]) -> Loaded:
        step, samples, indices = job
        if self.shard.reads_images:
            batch, problems = self._augment(step, samples, indices)
            batch = self.mixing.apply(batch, samples, self.global_batch, self.seed, step)
        else:
            batch, problems = self._read(np.array(samples), None)
        if self.prepare:
            batch = self.prepare(batch, Position(self.seed, step, samples))
        return Loaded(batch, problems)

    def _augment(self, step: int, samples: range, indices: np.ndarray) -> Loaded:
        draws = Draws(self.seed, step, self.mixing.with_partners(samples, self.global_batch))
        augmenter, store = self._augmenter, self.split.store

        def augmented(place: int, row: int) -> Tensor:
            if isinstance(
                store, DatasetStore
            ):  # a user's Dataset may draw from the global generators
                seed_libraries(draws.seeds[place][0] + 1)
            return augmenter.one(self.preprocessing.open(store, row), draws, place)

        if isinstance(store, SyntheticStore):
            batch, problems = self._read(indices, None)
        elif (
            self.augmentation.crops
            or self.augmentation.recolours
            or isinstance(store, DatasetStore)
        ):
            batch, problems = self._read(indices, augmented)
            batch = batch._replace(images=augmenter.finish(batch.images, draws))
        else:
            batch, problems = self._read(indices, None)
            images = augmenter.flip_all(batch.images, draws)
            batch = batch._replace(images=augmenter.finish(images, draws))
        return Loaded(batch, problems)
