"""Defines a split of labelled images, its hold-out, and how it is matched to a class list."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import logging
import unicodedata
from dataclasses import dataclass, replace
from typing import Callable, Sequence

import numpy as np

from swin.data.errors import Unreadable
from swin.data.io.stores import Store
from swin.data.masks import Masks
from swin.errors import InputError, some_of
from swin.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

_SAMPLED_FILES = 32

TRAINS, VALIDATES, LEFT_OUT = range(3)  # what a table's split column says of a row


def class_name(text: str) -> str:
    """Normalize a class's name, as macOS stores accents apart from their letters."""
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


def look_alikes(classes: Sequence[str]) -> list[str]:
    """Return the names that differ only in letter case, width, spacing or a final full stop."""
    groups: dict[str, list[str]] = {}
    for name in classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())
        groups.setdefault(plain, []).append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


@dataclass(frozen=True)
class Split:
    """Some or all of a store's images, with their targets and the names of the outputs."""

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
    # Given a column's title, returns its text for each of the store's rows, or raises InputError.
    column: Callable[[str], np.ndarray] | None = None  # None: the source is not a table

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def whole_size(self) -> int:
        """The number of images in its source, counting both parts of a hold-out."""
        return len(self.store.names) or len(self)

    def row(self, index: int) -> int:
        """Return the store's row for the image at `index` in this split."""
        return int(index if self.rows is None else self.rows[index])

    def location(self, index: int) -> str:
        return self.store.location(self.row(index))

    def sampled_files(self) -> list[bytes]:
        """Return hashes of a few evenly spaced images, leaving out the unreadable ones."""
        found = []
        for index in range(0, len(self), max(1, len(self) // _SAMPLED_FILES)):
            with contextlib.suppress(Unreadable):
                found.append(hashlib.sha256(self.store.read(self.row(index))).digest())
        return found

    def fingerprint(self) -> str:
        """Hash the names, the labels and a sample of the content, but not the data's path."""
        digest = hashlib.sha256(np.ascontiguousarray(self.labels, self._stored_type).data)
        if self.reordered:
            digest.update(b"reordered")
        if self.groups is not None:
            digest.update(self.group_numbers().astype("<i4").tobytes())
        digest.update(self.store.names.buffer)
        digest.update(b"".join(self.sampled_files()))
        return digest.hexdigest()[:16]

    @property
    def _stored_type(self) -> str:
        return "<i4" if self.labels.ndim == 1 else "<f4"

    @property
    def _strata(self) -> np.ndarray:
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self), np.int32)

    def part(self, indices: np.ndarray, note: str = "") -> Split:
        return replace(
            self,
            source=self.source + note,
            labels=self.labels[indices],
            rows=indices if self.rows is None else self.rows[indices],
            groups=None if self.groups is None else self.groups[indices],
            roles=None if self.roles is None else self.roles[indices],
        )

    def in_standard_order(self) -> Split:
        """Sort by class and then by name, so that a run does not depend on the data's packing."""
        if not self.store.names:
            return self
        order = np.argsort(self._strata, kind="stable")
        for block in np.split(order, np.cumsum(np.bincount(self._strata))[:-1]):
            if len(block) > 1 and self.rows is None:
                block[:] = self.store.names.in_folder_order(block)
            elif len(block) > 1 and self.rows is not None:  # which ascend, as the source has them
                rows = self.store.names.in_folder_order(self.rows[block])
                block[:] = np.searchsorted(self.rows, rows)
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
        """Relabel the split for `classes`, by name. Numbers without a known name are indices."""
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
        return replace(self, labels=labels, classes=list(classes), nameless=False, masks=masks)

    def _indices_in(self, classes: Sequence[str], used: list[int], whose: str) -> list[int]:
        index_of = {name: index for index, name in enumerate(distinct_names(classes))}
        own = distinct_names(self.classes)
        names = [own[label] for label in used]
        unknown = [name for name in names if name not in index_of]
        if not unknown:
            twins = {f"{name} #2" for name in names if not self.numbered} & index_of.keys()
            if twins := twins - set(own):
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

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split]:
        """Divide the split, holding out `fraction` of each class: at least one, and never all."""
        if not fraction:
            return self, self.part(np.arange(0), " (none held out)")
        if self.groups is None:
            is_held = _held(self._strata, fraction, seed)
        else:
            groups = self.group_numbers()
            strata = self._strata[np.unique(groups, return_index=True)[1]]
            is_held = _held(strata, fraction, seed)[groups]
        if not is_held.any():
            unit = "images" if self.groups is None else "groups"
            raise InputError(
                f"{self.source} has no validation split, and no class with two {unit} "
                "from which to hold one out. Add images, or a val/ folder."
            )
        kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        return self.part(kept), self.part(held, " (held out)")

    def group_numbers(self) -> np.ndarray:
        """Number the groups in the order in which they first appear."""
        assert self.groups is not None
        _, first, inverse = np.unique(self.groups, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[inverse]


def _held(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    order = generator(seed, Stream.HOLD_OUT).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    counts = np.bincount(strata)
    held = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
    rank_in_class = np.arange(len(strata)) - np.repeat(np.cumsum(counts) - counts, counts)
    is_held = np.empty(len(strata), bool)
    is_held[order] = rank_in_class < np.repeat(held, counts)
    return is_held


def named_split(source: str, store: Store, names: Sequence[str], codes: np.ndarray) -> Split:
    """Return a split with sorted classes, as in torchvision. `codes` are indices into `names`."""
    names = [class_name(name) for name in names]
    classes = sorted(set(names))
    index_of = {name: index for index, name in enumerate(classes)}
    table = np.array([index_of[name] for name in names], np.int32)
    return Split(source, store, table[codes], classes)


def unlabelled_split(source: str, store: Store, images: int) -> Split:
    return Split(source, store, np.zeros(images, np.int32), [])
