"""Defines Split, a set of labelled images such as the training set, and matches its classes."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import logging
import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import numpy as np

from swin.data.io.stores import Store
from swin.data.masks import Masks
from swin.errors import InputError, Unreadable, some_of

log = logging.getLogger(__name__)

_SAMPLED_FILES = 32

TRAINS, VALIDATES, LEFT_OUT = range(3)  # what a table's split column says of a row


def class_name(text: str) -> str:
    """Strip a class name and normalize it to NFC, as macOS stores accents apart from letters."""
    # Under LC_ALL=C, the bytes of a folder's name may arrive undecoded.
    text = text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", text.strip())


def distinct_names(names: Sequence[str]) -> list[str]:
    """Normalize names, and number the repeats, so that ImageNet has `crane` and `crane #2`."""
    counts: collections.Counter[str] = collections.Counter()
    distinct = []
    for name in map(class_name, names):
        counts[name] += 1
        distinct.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
    return distinct


@dataclass(frozen=True)
class Split:
    """A data split, such as the training set: images in `store`, their targets and class names."""

    source: str  # for messages
    store: Store
    labels: np.ndarray  # int32 [images]: indices into `classes`; or float32 [images, classes]
    classes: list[str]
    numbered: bool = False  # the source gave numbers, so the order of `classes` is its own
    rows: np.ndarray | None = None  # the store's rows that belong to this split; None: all
    groups: np.ndarray | None = None  # [images]: a hold-out keeps equal values together
    roles: np.ndarray | None = None  # [images]: TRAINS or VALIDATES, from a split column
    unnamed: float = np.nan  # the target for a column that is not in `classes`; 0 for listed tags
    nameless: bool = False  # `classes` are the source's own numbers, ascending, for want of names
    reordered: bool = False  # its images are no longer in the source's order
    masks: Masks | None = None  # by the store's rows
    objects: Sequence[np.ndarray] = ()  # likewise; see `swin.data.targets.objects`
    # Given a column's title, returns its text for each of the store's rows, or raises InputError.
    column: Callable[[str], np.ndarray] | None = None  # None: the source is not a table
    left_out: Sequence[tuple[str, str]] = ()  # (training image, its copy that this split lost)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_counts(self) -> bool:
        """Whether the labels count each image's pixels or objects by class."""
        return bool(self.masks or self.objects)

    @property
    def whole_size(self) -> int:
        """The number of images in the underlying data source, including any outside this split."""
        return len(self.store.names) or len(self)

    @property
    def store_rows(self) -> np.ndarray:
        """The index in the underlying image store of each image of this split."""
        return np.arange(len(self)) if self.rows is None else self.rows

    def row(self, index: int) -> int:
        """Convert an image's index in this split to its index in the underlying image store."""
        return int(index if self.rows is None else self.rows[index])

    def location(self, index: int) -> str:
        return self.store.location(self.row(index))

    def sampled_files(self) -> list[bytes]:
        """Return hashes of a few evenly spaced images, leaving out the unreadable ones."""
        hashes = []
        for index in range(0, len(self), max(1, len(self) // _SAMPLED_FILES)):
            with contextlib.suppress(Unreadable):
                hashes.append(hashlib.sha256(self.store.read(self.row(index))).digest())
        return hashes

    def fingerprint(self) -> str:
        """Return a hash of the image names, labels and sampled files, whatever the data's path."""
        dtype = "<i4" if self.labels.ndim == 1 else "<f4"
        digest = hashlib.sha256(np.ascontiguousarray(self.labels, dtype).data)
        if self.reordered:
            digest.update(b"reordered")
        if self.groups is not None:
            digest.update(self.group_numbers().astype("<i4").tobytes())
        for objects in self.objects:
            digest.update(objects[:, :4].tobytes())
        digest.update(self.store.names.buffer)
        digest.update(b"".join(self.sampled_files()))
        return digest.hexdigest()[:16]

    @property
    def strata(self) -> np.ndarray:
        """The label to stratify each image by: its class, or 0 for all if not single-label."""
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self), np.int32)

    def part(self, indices: np.ndarray, note: str = "") -> Split:
        """Return the subset at `indices`, with `note` appended to the split's name in messages."""
        return replace(
            self,
            source=self.source + note,
            labels=self.labels[indices],
            rows=indices if self.rows is None else self.rows[indices],
            groups=None if self.groups is None else self.groups[indices],
            roles=None if self.roles is None else self.roles[indices],
        )

    def in_standard_order(self) -> Split:
        """Return the split sorted by class and file name, so that any storage format runs alike."""
        if not self.store.names:
            return self
        order = np.argsort(self.strata, kind="stable")
        rows = self.store_rows
        index_of = np.empty(self.whole_size, np.int64)
        index_of[rows] = np.arange(len(self))
        for block in np.split(order, np.cumsum(np.bincount(self.strata))[:-1]):
            if len(block) > 1:
                block[:] = index_of[self.store.names.in_folder_order(rows[block])]
        if (order[1:] > order[:-1]).all():
            return self
        return replace(self.part(order), reordered=True)

    def without_labels(self) -> Split:
        return replace(
            self, labels=np.zeros(len(self), np.int32), classes=[], numbered=False, nameless=False
        )

    def one_hot(self) -> Split:
        is_set = self.labels[:, None] == np.arange(len(self.classes))
        return replace(self, labels=is_set.astype(np.float32), unnamed=0)

    def matched_to(self, classes: Sequence[str], whose: str) -> Split:
        """Return the split with its labels re-indexed to the list `classes`, matching by name.

        A class that `classes` lacks raises InputError, in which `whose` names the owner of the
        list, such as "the checkpoint".
        """
        if not (self.classes and classes) or self.classes == list(classes):
            return self
        if self.labels.ndim == 1:
            used = np.flatnonzero(np.bincount(self.labels))
        else:
            used = np.flatnonzero((self.labels != self.unnamed).any(axis=0))
        table = np.zeros(len(self.classes), np.int32)
        table[used] = self._indices_in(classes, used.tolist(), whose)
        if self.labels.ndim == 1:
            labels = table[self.labels]
        else:
            labels = np.full((len(self), len(classes)), self.unnamed, np.float32)
            labels[np.isnan(self.labels).all(axis=1)] = np.nan
            labels[:, table[used]] = self.labels[:, used]
        masks = self.masks and self.masks.relabelled(table)
        objects = [np.column_stack([o[:, :5], table[o[:, 5].astype(int)]]) for o in self.objects]
        relabelled: dict[str, Any] = {"masks": masks, "objects": objects}
        return replace(self, labels=labels, classes=list(classes), nameless=False, **relabelled)

    def _indices_in(self, classes: Sequence[str], used: list[int], whose: str) -> list[int]:
        """Return the index in `classes` of each of this split's class indices in `used`.

        Classes match by name, or else numeric labels count as indices. Failing that, InputError is
        raised, in which `whose` names the owner of `classes`, such as "the checkpoint".
        """
        index_of = {name: index for index, name in enumerate(distinct_names(classes))}
        present = distinct_names(self.classes)
        names = [present[label] for label in used]
        unknown = [name for name in names if name not in index_of]
        if not unknown:
            twins = {f"{name} #2" for name in names} & (index_of.keys() - set(present))
            if twins and not self.numbered:
                raise InputError(
                    f"{self.source} has the class {min(twins)[:-3]!r}, of which {whose} has two. "
                    f"Call the second {min(twins)!r}, or number the classes."
                )
            return [index_of[name] for name in names]
        if self.numbered and unknown == names:
            numbers = list(map(int, names)) if self.nameless else used
            if all(str(number) in index_of for number in numbers):
                return [index_of[str(number)] for number in numbers]
            if names == list(map(str, numbers)) and numbers[-1] < len(classes):
                first = classes[0]
                log.info(f"{self.source} numbers its classes: 0 is {first!r}, and so on in order.")
                return numbers
        raise InputError(
            f"{self.source} has classes that {whose} lacks: {some_of(unknown)}. Classes are "
            f"matched by name, and {whose} has {some_of(classes)}. Rename or remove the others."
        )

    def group_numbers(self) -> np.ndarray:
        """Return each image's group (such as its patient) as an index, by first appearance.

        If the split has no groups, each image is a group of its own.
        """
        if self.groups is None:
            return np.arange(len(self))
        _, first, inverse = np.unique(self.groups, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[inverse]


def unlabelled_split(source: str, store: Store, images: int) -> Split:
    return Split(source, store, np.zeros(images, np.int32), [])
