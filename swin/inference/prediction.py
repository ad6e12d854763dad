"""Predictions for image files, a batch at a time, so that memory stays flat."""

from __future__ import annotations

import itertools
import logging
import os
from pathlib import Path
from typing import Generator, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from swin.backends.base import Backend
from swin.data.decode import Photo
from swin.data.folders import images_under
from swin.data.preprocess import Preprocessing, as_tensor
from swin.data.stores import Unreadable, read_file
from swin.errors import InputError

log = logging.getLogger(__name__)

_LARGEST_BATCH = 32


class ImageFile(NamedTuple):
    path: str
    name: str  # a relative path that no other image of the command has


class Prediction(NamedTuple):
    file: ImageFile
    pixels: Tensor  # as the model saw them
    classes: list[int]  # the likeliest first
    probabilities: list[float]


def image_files(typed: Sequence[str], leave_out: Path | None = None) -> Iterator[ImageFile]:
    for path in typed:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    return _walk(typed, os.path.join(os.path.abspath(leave_out), "") if leave_out else None)


def _walk(typed: Sequence[str], leave_out: str | None) -> Iterator[ImageFile]:
    taken: set[str] = set()
    for number, top in enumerate(typed, 1):
        stem = os.path.basename(os.path.abspath(top))
        stem = f"{number}-{stem}" if stem in taken else stem
        taken.add(stem)
        if not os.path.isdir(top):
            yield ImageFile(top, stem)
            continue
        for path in images_under(top):
            if not (leave_out and os.path.abspath(path).startswith(leave_out)):
                inside = os.path.relpath(path, top)
                yield ImageFile(path, inside if len(typed) == 1 else os.path.join(stem, inside))


def predict(
    backend: Backend, preprocessing: Preprocessing, files: Iterable[ImageFile], top_k: int
) -> Generator[Prediction, None, None]:
    """An unreadable image is named in a warning and left out."""
    readable, rows = _decoded(files, preprocessing), min(_LARGEST_BATCH, backend.evaluation_rows)
    with backend.predicting() as predictor:
        while batch := list(itertools.islice(readable, rows)):
            probabilities = predictor(torch.stack([pixels for _, pixels in batch])).softmax(1)
            best = probabilities.topk(min(top_k, probabilities.shape[1]))
            for (file, pixels), classes, values in zip(batch, best.indices, best.values):
                yield Prediction(file, pixels, classes.tolist(), values.tolist())


def _decoded(
    files: Iterable[ImageFile], preprocessing: Preprocessing
) -> Iterator[tuple[ImageFile, Tensor]]:
    for file in files:
        try:
            photo = Photo.open(
                read_file(file.path), preprocessing.exif_rotate, preprocessing.max_pixels
            )
            yield file, as_tensor(preprocessing.fit(photo.decode(preprocessing.channels)))
        except Unreadable as reason:
            log.warning(f"Skipping {file.path}: {reason}.")
