"""Checks that evaluation data shares no file or group with training, and is not augmented."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from dataclasses import replace
from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from swin.data.io.stores import DatasetStore
from swin.data.split import Split
from swin.errors import InputError, Unreadable, counted, some_of
from swin.utils.seeding import keeping_random_state, seed_libraries

_MARKED_IMAGES = 256
_MARKED_DECODED = 16  # of a split of files, by which a Dataset without files is recognized
_COMPARED_DECODED = 1024
_MAX_DECODED_PIXELS = 2**22
_READ_TWICE = 16
_FOLLOWED_FILES = 200_000  # in a larger split, only links to folders are followed


def check_files_apart(train: Split, val: Split) -> None:
    """Raise InputError if an image file is in both splits, by its path or through a symlink."""
    if not (train.store.names and val.store.names):
        return
    in_val = {path: index for index, path in _real_paths(val, range(len(val)))}
    suspects: Iterable[int] = range(len(train))
    if len(train) > _FOLLOWED_FILES:
        listed = (val.store.names[row] for row in val.store_rows)
        wanted = {path.rpartition("/")[2] for path in (*listed, *in_val)}
        is_named = (name.rpartition("/")[2] in wanted for name in train.store.names)
        rows = np.fromiter(is_named, bool, train.whole_size)
        suspects = np.flatnonzero(rows[train.store_rows]).data
    for index, path in _real_paths(train, suspects):
        if path in in_val:
            one, other = train.location(index), val.location(in_val[path])
            raise InputError(
                f"{one} is in both {train.source} and {val.source}"
                f"{'' if one == other else f' (as {other})'}, so accuracy would be measured on "
                "training images. Keep the splits apart, or remove the validation split to have "
                "one held out."
            )


def check_groups_apart(train: Split, val: Split) -> None:
    """Raise InputError if a group of images, such as a patient's, is in both data splits."""
    if train.groups is None or val.groups is None:
        return
    if train.groups.dtype.kind in "iu" and train.store is not val.store:
        return  # Each source numbers its groups for itself.
    if shared := sorted(set(train.groups.tolist()) & set(val.groups.tolist())):
        raise InputError(
            f"{train.source} and {val.source} share {counted(len(shared), 'group')} "
            f"({some_of(shared, 3)}), so the score would not hold for new groups. Keep each group "
            "in one split, or set DATA.GROUP_COLUMN none if groups may be shared."
        )


def check_repeatable(held: Split) -> None:
    """Raise InputError if a Dataset's held-out images differ between reads, as if augmented."""
    store = held.store
    if not (isinstance(store, DatasetStore) and len(held)):
        return
    with keeping_random_state():
        seed_libraries(0)
        for row in held.store_rows[np.linspace(0, len(held) - 1, _READ_TWICE, dtype=int)].tolist():
            first, second = (np.array(store.item(row)[0]).tobytes() for _ in range(2))
            if first != second:
                raise InputError(
                    f"{store.location(row)} differs between two reads, so the held-out images "
                    "would be augmented too. Pass the augmentation to `swin.train` as "
                    "`transform`, or give `val_data`."
                )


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
    """Return hashes of a sample of the training images, to detect them later in evaluation data.

    Each entry is [hash of the file's name, hash of its bytes], or ["", hash of the decoded pixels].
    """
    files = _files(split)
    by_file = _file_hashes(files, _spaced(files, _MARKED_IMAGES)) if files else {}
    by_pixels = _pixel_hashes(split, _MARKED_DECODED if files else _MARKED_IMAGES)
    return [*by_file.values(), *by_pixels.values()]


def check_unmarked(split: Split, run: Mapping[str, Any], model: str, remedy: str) -> None:
    """Raise InputError if an evaluation split has an image that a checkpoint was trained on.

    `run` is the checkpoint's metadata, with hashes of a sample of its training images. `model`
    names the checkpoint in the message, and `remedy` is the advice that ends the message.
    """
    marks = run.get("training_marks", [])
    names = {name for name, _ in marks}
    files = _files(split)
    if files and any(names):
        suspects = (index for index in range(len(split)) if _name_hash(files, index) in names)
        hashes = _file_hashes(files, suspects)
    else:  # One side has no files, so only pixels can be compared.
        hashes = _pixel_hashes(split, _COMPARED_DECODED) if "" in names else {}
    if trained := [index for index, mark in hashes.items() if mark in marks]:
        raise InputError(
            f"{split.source} holds images that trained {model}, such as "
            f"{(files or split).location(trained[0])}, and the checkpoint does not list them "
            f"all, so they cannot be left out. {remedy}"
        )


def _files(split: Split) -> Split | None:
    """Return the data split backed by its image files, or None if its images have no file names."""
    store = split.store.files or split.store
    return replace(split, store=store) if store.names else None


def _spaced(split: Split, count: int) -> range:
    return range(0, len(split), max(1, len(split) // count))


def _file_hashes(split: Split, indices: Iterable[int]) -> dict[int, list[str]]:
    """Return {index: [hash of name, hash of bytes]} for the readable image files at `indices`."""
    hashes = {}
    for index in indices:
        with contextlib.suppress(Unreadable):
            if content := split.store.read(split.row(index)):
                hashes[index] = [_name_hash(split, index), _digest(content)]
    return hashes


def _pixel_hashes(split: Split, count: int) -> dict[int, list[str]]:
    """Return {index: ["", hash of decoded pixels]} for about `count` evenly spaced images."""
    hashes = {}
    for index in _spaced(split, count) if split.store.decodes else ():
        with contextlib.suppress(Unreadable), keeping_random_state():
            seed_libraries(split.row(index))
            image = split.store.open(split.row(index), False, _MAX_DECODED_PIXELS)
            pixels = image.decode(3) if image.is_plain else image.stored()
            hashes[index] = ["", _digest(pixels.tobytes())]
    return hashes


def _name_hash(split: Split, index: int) -> str:
    return _digest(split.location(index).rpartition("/")[2].encode("utf-8", "backslashreplace"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
