"""Runs a model on a user's images one batch at a time, so that memory use stays constant."""

from __future__ import annotations

import functools
import io
import itertools
import logging
import os
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Sequence

from torch import Tensor

from swin.data.images.decode import LazyImage
from swin.data.io.stores import read_file
from swin.data.sources.folders import images_under
from swin.data.transforms.preprocess import Preprocessing
from swin.engine.base import Infer
from swin.errors import InputError, RunError, Unreadable
from swin.objectives.base import Objective
from swin.objectives.parts import Sample
from swin.utils.text import printable

log = logging.getLogger(__name__)

DIVERGED = "Its training diverged, or PRECISION is too low for it; try an earlier checkpoint."
_BYTES = (bytes, bytearray, memoryview)

Skipped = Dict[int, str]  # an unreadable image's index among all images -> its path


def as_list(images: Any) -> list[Any]:
    """Return one image or many as a list, with each open file replaced by its bytes."""
    is_one = isinstance(images, (str, *_BYTES)) or hasattr(images, "read")
    if is_one or not hasattr(images, "__iter__") or getattr(images, "ndim", None) in (2, 3):
        images = [images]
    return [_content(image) if hasattr(image, "read") else image for image in images]


def _content(file: Any) -> bytes:
    name = getattr(file, "name", "An open file")
    try:
        content = file.read(0) if isinstance(file, io.TextIOBase) else file.read()
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None
    if not isinstance(content, bytes):
        raise InputError(f"{name} gives text. Open it with 'rb'.")
    return content


def read_samples(
    images: Sequence[Any],
    preprocessings: Sequence[Preprocessing],
    view: Callable[[Preprocessing, LazyImage], Any],
    skipped: Skipped | None = None,
    leave_out: Sequence[Path] = (),
) -> Iterator[Sample]:
    """Yield a Sample for each image among files, folders, bytes, PIL images or arrays.

    `view` makes a model's input from the image, once for each of the models' `preprocessings`.
    Folders in `leave_out` are not searched. An unreadable image is recorded in `skipped`, or raises
    an InputError if that is None.
    """
    inputs = [os.fspath(image) if isinstance(image, os.PathLike) else image for image in images]
    for path in inputs:
        if isinstance(path, str) and not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    for index, (image, name) in enumerate(_walk(inputs, leave_out)):
        path = image if isinstance(image, str) else None
        try:
            unique = dict.fromkeys(preprocessings)
            read = {each: view(each, _opened(image, each, name)) for each in unique}
            yield Sample(path, name, [read[each] for each in preprocessings])
        except Unreadable as reason:
            if skipped is None:
                raise InputError(f"{path or name} cannot be read: {reason}.") from None
            log.warning(printable(f"Skipping {path or name}: {reason}."))
            skipped[index] = path or name


def _opened(source: Any, preprocessing: Preprocessing, name: str) -> LazyImage:
    if isinstance(source, str):
        if scene := LazyImage.of_scene(source):
            return scene
        source = read_file(source)
    if isinstance(source, _BYTES):
        return LazyImage.open(bytes(source), preprocessing.exif_rotate, preprocessing.max_pixels)
    return LazyImage.of(source, preprocessing.exif_rotate, name)


def _walk(inputs: Sequence[Any], leave_out: Sequence[Path]) -> Iterator[tuple[Any, str]]:
    """Yield (image or file path, unique name) for each input, expanding folders into their images.

    Images inside the folders `leave_out` are skipped.
    """
    outputs = {folder.resolve() for folder in leave_out}
    taken: set[str] = set()
    for index, top in enumerate(inputs):
        if not isinstance(top, str):
            yield top, f"images[{index}]"
            continue
        stem = os.path.basename(os.path.abspath(top))
        while stem in taken:
            stem = f"{index + 1}-{stem}"
        taken.add(stem)
        if not os.path.isdir(top):
            yield top, stem
            continue
        folder = Path(top).resolve()
        for path in images_under(top):
            inside = os.path.relpath(path, top)
            if outputs.isdisjoint((folder / inside).parents):
                yield path, inside if len(inputs) == 1 else os.path.join(stem, inside)


def predict_each(
    objectives: Sequence[Objective],
    infers: Sequence[Infer],
    samples: Iterator[Sample],
    batch_size: int,
) -> Iterator[tuple[Sample, list[Any]]]:
    """Run each model on `samples` in batches, and yield (sample, a list of each model's output).

    `objectives` and `infers` hold each model's task logic and its forward function.
    """
    count = min(objectives[0].images_at_once, batch_size)
    while batch := list(itertools.islice(samples, count)):
        inputs = zip(*(sample.views for sample in batch))
        by_model = [
            objective.predict(functools.partial(_checked, infer, batch), images, batch_size)
            for objective, infer, images in zip(objectives, infers, inputs)
        ]
        for sample, *outputs in zip(batch, *by_model):
            yield sample, outputs


def _checked(infer: Infer, batch: Sequence[Sample], images: Tensor) -> Tensor:
    """Return `infer(images)`, or raise a RunError naming the sample that gave inf or NaN."""
    outputs = infer(images)
    is_finite = outputs.flatten(1).isfinite().all(1)
    if not is_finite.all():
        # Several rows may be windows of a single image.
        sample = batch[min(int(is_finite.byte().argmin()), len(batch) - 1)]
        raise RunError(
            f"The model's output for {sample.path or sample.name} is not finite. {DIVERGED}"
        )
    return outputs
