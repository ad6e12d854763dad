"""Finds copies among images: files with the same bytes, and pictures resized or saved again.

Thumbnails propose pairs, and a comparison at a higher resolution decides each pair. That test is
strict, as distinct images on one background must not be merged.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import time
from dataclasses import replace
from typing import Iterator, NamedTuple, Sequence

import numpy as np
from PIL import Image

from swin.data.io.stores import Store
from swin.data.split import Split
from swin.errors import Unreadable
from swin.utils.console import open_bar
from swin.utils.seeding import keeping_random_state, seed_libraries

log = logging.getLogger(__name__)

MAX_DECODED_IMAGES = 100_000  # a larger set is compared by its bytes alone
_MAX_PIXELS = 2**26
_LOSSY_FORMATS = (b"\xff\xd8", b"RIFF")  # the first bytes of JPEG and WebP
_THUMBNAIL = 12  # pixels on each side
_SORTS = 12  # each is another chance for two similar thumbnails to be neighbours
_MIN_CORRELATION = 0.98  # of two thumbnails
_MAX_MISMATCHES = 3  # for each image, so that a set of look-alikes takes linear time
_MIN_COMPARED, _MAX_COMPARED = 16, 256  # pixels on each side
_MAX_DIFFERENCE = (14, 36, 36)  # at any pixel, in Y, Cb and Cr
_MAX_DETAIL_ERROR = 0.18  # relative to the picture's gradients
_QUIET_SECONDS = 2


class Copies(NamedTuple):
    """The duplicates among images, which are indexed as if their data splits were concatenated."""

    hashes: np.ndarray  # uint64: of each image's bytes; 0 if it is unreadable
    originals: np.ndarray  # the number of the first image of which each is a copy, or its own


@keeping_random_state()
def find_copies(*splits: Split, by_bytes: bool = False) -> Copies:
    """Return each image's hash, and the index of the first image that it duplicates (or its own).

    Resized and re-encoded duplicates count too, unless `by_bytes` is set or the data set is large.
    """
    starts = np.cumsum([0, *map(len, splits)])
    count = int(starts[-1])
    decodes = not by_bytes and count <= MAX_DECODED_IMAGES and splits[0].store.decodes

    def place(number: int) -> tuple[Store, int]:
        part = int(starts.searchsorted(number, "right")) - 1
        split = splits[part]
        return split.store.files or split.store, split.row(number - starts[part])

    hashes = np.zeros(count, np.uint64)
    thumbnails = np.zeros((count * decodes, _THUMBNAIL**2, 3), np.uint8)
    for number in _with_progress(count, "Looking for copies"):
        store, row = place(number)
        with contextlib.suppress(Unreadable):
            if content := store.read(row):
                hashes[number] = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
            if decodes:
                thumbnail = _resized(_decode(store, row, 4 * _THUMBNAIL), (_THUMBNAIL,) * 2)
                thumbnails[number] = thumbnail.reshape(-1, 3)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    originals = np.where(hashes == 0, np.arange(count), first[inverse])
    pairs = _similar_pairs(thumbnails, first) if decodes else []
    mismatches = np.zeros(count, np.uint8)
    for step in _with_progress(len(pairs), "Comparing similar images"):
        one, other = pair = pairs[step]
        is_known = _root(originals, one) == _root(originals, other)
        if is_known or mismatches[pair].max() >= _MAX_MISMATCHES:
            continue
        if _is_same_picture(place(one), place(other)):
            _merge(originals, one, other)
        else:
            mismatches[pair] += 1
    return Copies(hashes, _roots(originals))


def with_copies_grouped(split: Split, originals: np.ndarray) -> Split:
    """Return the data split with duplicates in one group, so that a hold-out keeps them together.

    `originals` has, for each image, the index of the first image that it duplicates, or its own.
    """
    _, first, inverse = np.unique(originals, return_index=True, return_inverse=True)
    if len(first) == len(split):
        return split
    if split.groups is None:
        return replace(split, groups=first[inverse])
    names, numbers = np.unique(split.groups, return_inverse=True)
    merged = np.arange(len(names))
    for index in np.flatnonzero(numbers != numbers[first[inverse]]):
        _merge(merged, numbers[index], numbers[first[inverse[index]]])
    return replace(split, groups=names[_roots(merged)[numbers]])


def _root(parents: np.ndarray, member: int) -> int:
    """Return the smallest element of the set that holds `member`, in a union-find forest."""
    while parents[member] != member:
        parents[member] = parents[parents[member]]
        member = parents[member]
    return member


def _merge(parents: np.ndarray, one: int, other: int) -> None:
    """Unite, in a union-find forest, the sets that hold the elements `one` and `other`."""
    smaller, larger = sorted((_root(parents, one), _root(parents, other)))
    parents[larger] = smaller


def _roots(parents: np.ndarray) -> np.ndarray:
    """Return, for every element of a union-find forest, the smallest element of its set."""
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return parents


def _decode(store: Store, row: int, side: int) -> Image.Image:
    """Decode image number `row` as RGB. A JPEG may be downscaled, but not below `side` pixels."""
    if store.may_be_random:
        seed_libraries(row)
    image = store.open(row, True, _MAX_PIXELS)
    if not image.is_plain:
        raise Unreadable("8-bit RGB may hide what tells it from another image")
    return image.decode(3, min(image.width, image.height) / side)


def _resized(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert("YCbCr"))


def _similar_pairs(thumbnails: np.ndarray, numbers: np.ndarray) -> Sequence[np.ndarray]:
    """Return pairs of image indices, among `numbers`, whose thumbnails nearly match, best first.

    Sorting by the signs of random projections makes neighbours of similar vectors.
    """
    vectors = thumbnails[numbers].astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    vectors = vectors.reshape(len(numbers), 3 * _THUMBNAIL**2)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    correlations: dict[tuple[int, int], float] = {}
    for planes in np.random.default_rng(0).standard_normal((_SORTS, vectors.shape[1], 64), "f"):
        order = np.packbits(vectors @ planes > 0, axis=1).view(">u8")[:, 0].argsort(kind="stable")
        ordered = vectors[order]
        with_next = np.einsum("ij,ij->i", ordered[:-1], ordered[1:])
        for at in np.flatnonzero(with_next > _MIN_CORRELATION):
            one, other = sorted(numbers[order[at : at + 2]])
            correlations[one, other] = with_next[at]
    return [np.array(pair) for pair in sorted(correlations, key=lambda pair: -correlations[pair])]


def _is_same_picture(*places: tuple[Store, int]) -> bool:
    """Return whether two images, each as (store, index), differ only by resizing or compression."""
    one, other = images = [_decode(store, row, 3 * _MAX_COMPARED) for store, row in places]
    is_lossy = any(store.read(row).startswith(_LOSSY_FORMATS) for store, row in places)
    if one.size == other.size and not is_lossy:
        return one.tobytes() == other.tobytes()
    # A third of the smaller image's size averages out most of a JPEG's artefacts.
    width, height = (np.minimum(one.size, other.size) // 3).clip(_MIN_COMPARED, _MAX_COMPARED)
    first, second = (_resized(image, (width, height)).astype(np.float32) for image in images)
    if (np.abs(first - second) > _MAX_DIFFERENCE).any():
        return False
    detail, error = (np.linalg.norm(np.gradient(x[..., 0])) for x in (first, first - second))
    return bool(error <= _MAX_DETAIL_ERROR * detail)


def _with_progress(count: int, title: str) -> Iterator[int]:
    """Yield 0 to `count` - 1, and show a progress bar if the loop takes over two seconds."""
    due = time.monotonic() + _QUIET_SECONDS
    done = 0
    while done < count and time.monotonic() < due:
        yield done
        done += 1
    if done == count:
        return
    log.info(f"{title}: {count:,} to check. DATA.COPIES keep skips this.")
    bar = open_bar(count)
    with contextlib.closing(bar) if bar else contextlib.nullcontext():
        for number in range(done, count):
            if bar and time.monotonic() > due:
                due = time.monotonic() + 0.2
                bar.update(title, number, f"{number:,} of {count:,}")
            yield number
