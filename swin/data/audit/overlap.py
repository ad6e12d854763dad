"""Finds training images among those that are to be scored."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import logging
import os
from dataclasses import replace
from typing import Iterable, Iterator, Sequence

import numpy as np

from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.errors import InputError, counted, some_of
from swin.utils.seeding import keeping_random_state, seed_libraries

log = logging.getLogger(__name__)

_MARKED_IMAGES = 256
_MARKED_DECODED = 16  # of a split of files, by which a Dataset without files is recognized
_COMPARED_DECODED = 1024
_MAX_DECODED_PIXELS = 2**22
_COMPARED_PAIRS = 200
_FOLLOWED_FILES = 200_000  # in a larger split, only links to folders are followed


def check_apart(train: Split, val: Split) -> None:
    """Refuse a file that is in both splits, and warn of copies under the same name."""
    if not (train.store.names and val.store.names):
        warn_of_training_images(val, training_marks(train), "this run")
        return
    in_val = {path: index for index, path in _real_paths(val, range(len(val)))}
    by_name = {
        (val.store.names[val.row(index)].rpartition("/")[2], val.labels[index].tobytes()): index
        for index in range(len(val))
    }
    names = {name for name, _ in by_name}
    compared = 0
    copies = []
    suspects: Iterable[int] = range(len(train))
    if len(train) > _FOLLOWED_FILES:
        wanted = names | {path.rpartition("/")[2] for path in in_val}
        is_named = (name.rpartition("/")[2] in wanted for name in train.store.names)
        rows = np.fromiter(is_named, bool, train.whole_size)
        suspects = np.flatnonzero(rows if train.rows is None else rows[train.rows]).data
    for index, path in _real_paths(train, suspects):
        if path in in_val:
            one, other = train.location(index), val.location(in_val[path])
            raise InputError(
                f"{one} is in both {train.source} and {val.source}"
                f"{'' if one == other else f' (as {other})'}, so accuracy would be measured on "
                "training images. Keep the splits apart, or remove the validation split to have "
                "one held out."
            )
        name = path.rpartition("/")[2]
        twin = by_name.get((name, train.labels[index].tobytes())) if name in names else None
        if twin is not None and compared < _COMPARED_PAIRS:
            compared += 1
            with contextlib.suppress(Unreadable):
                if train.store.read(train.row(index)) == val.store.read(val.row(twin)):
                    copies.append(val.location(twin))
    if copies:
        log.warning(
            "These validation images are copies of training images, so accuracy will look "
            f"better than it is: {some_of(copies, 3)}."
        )
    if train.store is val.store and train.groups is not None and val.groups is not None:
        shared = len(np.intersect1d(train.groups, val.groups))
        if shared:
            log.warning(f"{counted(shared, 'group')} of DATA.GROUP_COLUMN are in both splits.")


def _real_paths(split: Split, indices: Iterable[int]) -> Iterator[tuple[int, str]]:
    real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)
    follows_files = len(split) <= _FOLLOWED_FILES
    for index in indices:
        path = split.location(index)
        if not split.store.has_paths or "\0" in path:
            yield index, path
        elif follows_files and os.path.islink(path):
            yield index, os.path.realpath(path)
        else:
            folder, _, name = path.rpartition("/")
            yield index, f"{real_folder(folder)}/{name}"


def training_marks(split: Split) -> list[list[str]]:
    """Return hashes of some images for a checkpoint: [name, content], or ["", pixels]."""
    files = _files(split)
    marks = (
        [mark for index in _spaced(files, _MARKED_IMAGES) for mark in _mark(files, index)]
        if files
        else []
    )
    indices = _spaced(split, _MARKED_DECODED if files else _MARKED_IMAGES)
    return marks + [["", pixels] for _, pixels in _pixel_hashes(split, indices)]


def warn_of_training_images(split: Split, marks: Sequence[Sequence[str]], model: str) -> None:
    """Warn if the split holds a marked image."""
    for index in itertools.islice(_marked(split, marks), 1):
        log.warning(
            f"{split.source} holds images that trained {model}, such as "
            f"{(_files(split) or split).location(index)}, so this is partly or wholly training "
            "accuracy."
        )


def _marked(split: Split, marks: Sequence[Sequence[str]]) -> Iterator[int]:
    """Read the files whose names match. Where either side has no files, compare some pixels."""
    names = {name for name, _ in marks if name}
    files = _files(split)
    if names and files:
        suspects = (index for index in range(len(split)) if _name(files, index) in names)
        return (index for index in suspects if any(mark in marks for mark in _mark(files, index)))
    marked = {pixels for name, pixels in marks if not name}
    found = _pixel_hashes(split, _spaced(split, _COMPARED_DECODED) if marked else ())
    return (index for index, pixels in found if pixels in marked)


def _files(split: Split) -> Split | None:
    """Return the split as named files, which a Dataset may list beside its items."""
    store = split.store.files or split.store
    return replace(split, store=store) if store.names else None


def _spaced(split: Split, count: int) -> range:
    return range(0, len(split), max(1, len(split) // count))


def _pixel_hashes(split: Split, indices: Iterable[int]) -> Iterator[tuple[int, str]]:
    for index in indices if split.store.decodes else ():
        try:
            with keeping_random_state():
                seed_libraries(split.row(index))
                image = split.store.open(split.row(index), False, _MAX_DECODED_PIXELS)
            pixels = image.decode(3).tobytes() if image.is_plain else image.stored().tobytes()
        except Unreadable:
            continue
        yield index, _digest(pixels)


def _mark(split: Split, index: int) -> Iterator[list[str]]:
    with contextlib.suppress(Unreadable):
        if content := split.store.read(split.row(index)):
            yield [_name(split, index), _digest(content)]


def _name(split: Split, index: int) -> str:
    return _digest(split.location(index).rpartition("/")[2].encode("utf-8", "backslashreplace"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
