"""Recognises a model's training images in other data, from marks of a few of them."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from typing import Iterator, Sequence

from swin.data.split import Split
from swin.data.stores import Encoded, Unreadable

log = logging.getLogger(__name__)

_MARKED_IMAGES = 256


def training_marks(split: Split) -> list[list[str]]:
    """For each sampled image, hashes of its file's name and of its content."""
    if not isinstance(split.store, Encoded):
        return []
    indices = range(0, len(split), max(1, len(split) // _MARKED_IMAGES))
    return [mark for index in indices for mark in _mark(split, index)]


def warn_of_training_images(split: Split, marks: Sequence[Sequence[str]], model: str) -> None:
    """Reads only the files whose names match."""
    names = {name for name, _ in marks}
    for index in range(len(split) if marks and isinstance(split.store, Encoded) else 0):
        if _name(split, index) in names and any(mark in marks for mark in _mark(split, index)):
            log.warning(
                f"{split.source} holds images that trained {model}, such as "
                f"{split.location(index)}, so this is partly or wholly training accuracy."
            )
            return


def _mark(split: Split, index: int) -> Iterator[list[str]]:
    with contextlib.suppress(Unreadable):
        if content := split.store.read(split.row(index)):
            yield [_name(split, index), _digest(content)]


def _name(split: Split, index: int) -> str:
    return _digest(split.location(index).rpartition("/")[2].encode("utf-8", "backslashreplace"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
