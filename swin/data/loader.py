"""Loads batches for training and evaluation. The step alone decides which images come next."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Generator, Iterable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from swin.data import workers
from swin.data.batch import Batch, Loaded, Position, Prepare, Problems
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, RunError, Unreadable
from swin.model.drop import DropSchedule
from swin.model.resolution import Curriculum
from swin.utils.seeding import Stream, generator, seed_libraries
from swin.utils.text import printable

log = logging.getLogger(__name__)

_SAMPLES_PER_JOB = 32
_MOST_PER_JOB = 1024  # so that the indices of a worker's jobs fit its pipe
_LARGEST_CACHE = 2**29  # bytes

_Job = Tuple[int, range, np.ndarray]  # a step, samples of its global batch, and images to load


class Shard(NamedTuple):
    """Says which part of each batch this process loads, and with how many workers."""

    dp_rank: int = 0
    dp_size: int = 1
    reads_images: bool = True  # a later pipeline stage gets samples of weight 0 without pixels
    workers: int = 0
    cpus: frozenset[int] = frozenset()  # where the workers may run; empty: wherever we do


class UnreadableImages:
    """Warns once about each unreadable image, and raises InputError when there are too many."""

    def __init__(self, split: Split, max_fraction: float) -> None:
        self.split = split
        self.max_fraction = max_fraction
        self.rows: set[int] = set()

    def note(self, problems: Problems) -> None:
        for index in sorted(problems):
            if (row := self.split.row(index)) in self.rows:  # A split may repeat an image.
                continue
            self.rows.add(row)
            log.warning(printable(f"Skipping {self.split.location(index)}: {problems[index]}."))
            if len(self.rows) > self.max_fraction * self.split.whole_size:
                raise InputError(
                    f"{len(self.rows):,} or more images in {self.split.source} are unreadable, "
                    f"but DATA.MAX_UNREADABLE allows {self.max_fraction:.1%} of "
                    f"{self.split.whole_size:,}. Fix or remove them, or raise that fraction."
                )


@dataclass
class _Reader:
    """The base of the training and evaluation loaders, which reads images into a batch."""

    split: Split
    preprocessing: Preprocessing
    shard: Shard

    @functools.cached_property
    def _cache(self) -> Tensor | None:
        """All resized images of a small in-memory grey data set as one tensor, or else None."""
        pixels = self.split.store.pixels
        # The cache holds one plane for all channels, and padding has a colour.
        if pixels is None or self.preprocessing.channels not in (1, 3) or self.preprocessing.pads:
            return None
        fits = len(pixels) * math.prod(self.preprocessing.size) <= _LARGEST_CACHE
        return self.preprocessing.load_all(pixels) if fits else None

    def _in_order(
        self, load: Callable[[Any], Loaded], jobs: Iterable[Any], samples: int, ahead: int = 0
    ) -> Generator[Loaded, None, None]:
        """Yield `load(job)` for each job in order, computed by any loader worker processes.

        A job loads at most `samples` images. The workers prefetch about `ahead` results.
        """
        job_bytes = 4 * samples * math.prod(self.preprocessing.shape)
        return workers.in_order(load, jobs, self.shard.workers, job_bytes, ahead, self.shard.cpus)

    def _read(self, indices: np.ndarray, load: Callable[[int, int], Tensor] | None) -> Loaded:
        """Return a batch of the data split's images at `indices`, and why any were unreadable.

        `load(position in the batch, index in the image store)` returns an image's pixels. If `load`
        is None, the evaluation transform is used. An unreadable image gets a loss weight of 0.
        """
        preprocessing = self.preprocessing
        channels = preprocessing.channels if self.shard.reads_images else 0
        batch = Batch.blank(len(indices), (channels, *preprocessing.size), 0, preprocessing.dtype)
        batch = batch.with_labels(self.split.labels[indices])
        if not self.shard.reads_images:
            return Loaded(batch, {})
        batch.weights.fill_(1)
        rows = indices if self.split.rows is None else self.split.rows[indices]
        if load is None and self._cache is not None:
            return Loaded(batch._replace(images=self._cache[torch.from_numpy(rows)]), {})
        read = load or (lambda sample, row: preprocessing.load(self.split.store, row))
        problems: Problems = {}
        for sample, row in enumerate(rows.tolist()):
            try:
                pixels = self._retry(functools.partial(read, sample, row))
                if preprocessing.whole == "keep":  # Then a batch is one image of any size.
                    batch = batch._replace(images=pixels[None])
                batch.images[sample] = pixels
            except Unreadable as reason:
                batch.weights[sample] = 0
                problems[int(indices[sample])] = str(reason)
        return Loaded(batch, problems)

    def _retry(self, read: Callable[[], Tensor]) -> Tensor:
        """Call `read`, retrying once on Unreadable. Raise RunError if the data has vanished."""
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
    """Yields this rank's part of a split once, in order and without augmentation."""

    prepare: Prepare | None = None

    @property
    def indices(self) -> range:
        """The indices of this rank's images, which may be empty if ranks outnumber images."""
        dp_rank, dp_size = self.shard.dp_rank, self.shard.dp_size
        images = len(self.split)
        return range(images * dp_rank // dp_size, images * (dp_rank + 1) // dp_size)

    def batch_size(self, limit: int) -> int:
        """Return how many images each batch holds, if the model takes at most `limit` at once."""
        return limit

    def batches(self, samples: int) -> Generator[Loaded, None, None]:
        indices = self.indices
        jobs = (indices[start : start + samples] for start in range(0, len(indices), samples))
        yield from self._in_order(self._load, jobs, samples)

    def _load(self, indices: range) -> Loaded:
        batch, problems = self._read(np.array(indices), None)
        if self.prepare:
            batch = self.prepare(batch, Position(0, None, indices))
        return Loaded(batch, problems)


@dataclass
class TrainingLoader(_Reader):
    """Yields this rank's slice of each step's global batch, with augmentation and mixup."""

    augmentation: Augmentation
    mixing: Mixing
    drop: DropSchedule
    depth: int
    global_batch: int
    seed: int
    prepare: Prepare | None = None
    sample_weights: np.ndarray | None = None  # how often to draw each image; None: once an epoch
    curriculum: Curriculum | None = None
    _resized: TrainingLoader | None = field(default=None, init=False)  # for the curriculum

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole global batches. The images left over differ between epochs."""
        return len(self.split) // self.global_batch

    def batches(self, steps: range, steps_per_batch: int = 1) -> Generator[Loaded, None, None]:
        """Yield this rank's samples of each step, joining `steps_per_batch` steps into one."""
        count = self.global_batch // self.shard.dp_size
        samples = range(self.shard.dp_rank * count, (self.shard.dp_rank + 1) * count)
        # Small images go in larger jobs, as their cost is in the calls.
        per_job = _SAMPLES_PER_JOB * max(1, 2**15 // math.prod(self.preprocessing.size))
        per_job = min(per_job, _MOST_PER_JOB)
        parts = [samples[start : start + per_job] for start in range(0, count, per_job)]
        jobs = self._jobs(steps, parts)
        per_batch = len(parts) * steps_per_batch
        with closing(self._in_order(self._load, jobs, len(parts[0]), per_batch)) as loaded:
            for first in steps[::steps_per_batch]:
                pieces = list(itertools.islice(loaded, per_batch))
                masks = [self._drop_mask(first + n, samples) for n in range(steps_per_batch)]
                batch = Batch.joined([piece.batch for piece in pieces])
                problems = {k: v for piece in pieces for k, v in piece.problems.items()}
                del pieces
                yield Loaded(batch._replace(keep=torch.cat(masks)), problems)

    def _drop_mask(self, step: int, samples: range) -> Tensor:
        rng = generator(self.seed, Stream.DROP, step)
        mask = self.drop.draw_mask(self.depth, self.global_batch, rng)
        return torch.from_numpy(mask[samples.start : samples.stop])

    def _jobs(self, steps: range, parts: Sequence[range]) -> Iterator[_Job]:
        for epoch, its_steps in itertools.groupby(steps, lambda step: step // self.steps_per_epoch):
            order = self._order(epoch)
            for step, part in itertools.product(its_steps, parts):
                start = step % self.steps_per_epoch * self.global_batch
                loaded = self.mixing.with_partners(part, self.global_batch)
                yield step, part, order[start + loaded.start : start + loaded.stop].copy()

    def _order(self, epoch: int) -> np.ndarray:
        """Return the indices of the images that an epoch draws, in order."""
        rng = generator(self.seed, Stream.ORDER, epoch)
        images = len(self.split)
        order = rng.permutation(images)
        if self.sample_weights is None:
            return order
        # Evenly spaced draws, so that each image comes within one of its expected count.
        reach = self.sample_weights[order].cumsum()
        points = (np.arange(images) + rng.random()) * reach[-1] / images
        return rng.permutation(order[reach.searchsorted(points).clip(max=images - 1)])

    @functools.cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.augmentation, self.preprocessing)

    def _resized_loader(self, curriculum: Curriculum, step: int) -> TrainingLoader:
        """Return a loader with the image size and RandAugment magnitude scheduled for `step`."""
        preprocessing = replace(self.preprocessing, size=curriculum.size(step))
        recipe = self.augmentation.ramped(curriculum.work(step) / curriculum.work(curriculum.steps))
        loader = self._resized
        if not loader or (loader.preprocessing, loader.augmentation) != (preprocessing, recipe):
            loader = self._resized = replace(
                self, preprocessing=preprocessing, augmentation=recipe, curriculum=None
            )
        return loader

    def _load(self, job: _Job) -> Loaded:
        step, samples, indices = job
        if self.curriculum:
            return self._resized_loader(self.curriculum, step)._load(job)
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
        store = self.split.store

        def augmented(sample: int, row: int) -> Tensor:
            if store.may_be_random:
                seed_libraries(draws.seeds[sample][0] + 1)
            return self._augmenter.one(self.preprocessing.open(store, row), draws, sample)

        if store.is_synthetic:
            return self._read(indices, None)
        one_by_one = self.augmentation.needs_each_image or store.may_be_random
        batch, problems = self._read(indices, augmented if one_by_one else None)
        images = batch.images if one_by_one else self._augmenter.flip_all(batch.images, draws)
        return Loaded(batch._replace(images=self._augmenter.finish(images, draws)), problems)
