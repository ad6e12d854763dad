"""Labelled images, and how their labels are matched to the one class list."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import unicodedata
from array import array
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from swin.data.stores import Encoded, Store, Unreadable
from swin.errors import InputError, some_of
from swin.seeding import Stream, generator

log = logging.getLogger(__name__)

_SAMPLED_FILES = 32

TARGETS = ("class", "tags", "numbers", "none", "class or none")


def class_name(text: str) -> str:
    """macOS stores accents apart from their letters; everyone else composes them."""
    return unicodedata.normalize("NFC", text.strip())


def look_alikes(classes: Sequence[str]) -> list[str]:
    """Names that differ only in letter case, width, spacing or a final full stop."""
    groups: dict[str, list[str]] = {}
    for name in classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        groups.setdefault(plain, []).append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


@dataclass(frozen=True)
class Split:
    source: str  # for messages
    store: Store
    labels: np.ndarray  # int32 [images]: places in `classes`
    classes: list[str]
    numbered: bool = False  # the source gave numbers, so the order of `classes` is its own
    rows: np.ndarray | None = None  # the store's rows that belong to this split; None: all

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def whole_size(self) -> int:
        """The images in its source, counting both sides of a hold-out."""
        return len(self.store.names) if isinstance(self.store, Encoded) else len(self)

    def row(self, index: int) -> int:
        return int(index if self.rows is None else self.rows[index])

    def location(self, index: int) -> str:
        return self.store.location(self.row(index))

    def sampled_files(self) -> list[bytes]:
        """The content of a few images from start to end, leaving out the unreadable."""
        found = []
        for index in range(0, len(self), max(1, len(self) // _SAMPLED_FILES)):
            with contextlib.suppress(Unreadable):
                found.append(hashlib.sha256(self.store.read(self.row(index))).digest())
        return found

    def fingerprint(self) -> str:
        """Follows the names, the labels and a sample of the content, but not the place on disk."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        if isinstance(self.store, Encoded):
            digest.update(self.store.names.buffer)
        digest.update(b"".join(self.sampled_files()))
        return digest.hexdigest()[:16]

    def matched_to(self, classes: Sequence[str], whose: str) -> Split:
        """Matches by name. Numbers that come with no known name are places in `classes`."""
        place = {name: index for index, name in enumerate(classes)}
        used = np.flatnonzero(np.bincount(self.labels))
        unknown = [self.classes[label] for label in used if self.classes[label] not in place]
        table = np.array([place.get(name, -1) for name in self.classes], np.int32)
        nameless = all(self.classes[label] == str(label) for label in used)
        if self.numbered and nameless and len(unknown) == len(used) and used[-1] < len(classes):
            log.info(f"{self.source} numbers its classes: 0 is {classes[0]!r}, and so on in order.")
            table = np.arange(len(self.classes), dtype=np.int32)
        elif unknown:
            raise InputError(
                f"{self.source} has classes that {whose} lacks: {some_of(unknown)}. "
                f"Classes are matched by name, and {whose} has {some_of(classes)}. "
                "Rename or remove the others."
            )
        return replace(self, labels=table[self.labels], classes=list(classes))

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split]:
        """A fraction of each class, but at least one image from any class that has two."""
        order = generator(seed, Stream.HOLD_OUT).permutation(len(self))
        order = order[np.argsort(self.labels[order], kind="stable")]
        counts = np.bincount(self.labels)
        held = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
        rank_in_class = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_held = rank_in_class < np.repeat(held, counts)
        if not is_held.any():
            raise InputError(
                f"{self.source} has no validation split, and no class with two images "
                "from which to hold one out. Add images, or a val/ folder."
            )
        return self._part(order[~is_held], ""), self._part(order[is_held], " (held out)")

    def _part(self, rows: np.ndarray, note: str) -> Split:
        rows = np.sort(rows)
        return replace(self, source=self.source + note, labels=self.labels[rows], rows=rows)


class NamedLabels:
    """Collects one class name per image."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._labels = array("i")

    def append(self, name: str) -> None:
        self._labels.append(self._ids.setdefault(name, len(self._ids)))

    def split(self, source: str, store: Store) -> Split:
        """Classes are sorted, as torchvision sorts them."""
        names = [class_name(name) for name in self._ids]
        classes = sorted(set(names))
        place = {name: index for index, name in enumerate(classes)}
        table = np.array([place[name] for name in names], np.int32)
        return Split(source, store, table[np.frombuffer(self._labels, np.int32)], classes)


class NumberedLabels:
    """Collects one class number per image, from a format that numbers its classes."""

    LIMIT = 10_000_000

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._given = list(names)
        self._labels = array("i")
        self._folders: dict[int, str] = {}
        self._folders_agree = True

    def append(self, number: object, path: str, where: str) -> None:
        limit = len(self._given) or self.LIMIT
        if not (str(number).isdecimal() and int(str(number)) < limit):
            raise InputError(
                f"{where}: the class of {path!r} is {number!r}; "
                f"it must be a number from 0 to {limit - 1:,}."
            )
        label = int(str(number))
        self._labels.append(label)
        folder = path.rpartition("/")[0].rpartition("/")[2]
        if not folder or self._folders.setdefault(label, folder) != folder:
            self._folders_agree = False

    def split(self, source: str, store: Store) -> Split:
        """Where each number has a folder of its own, the folder names the class."""
        labels = np.frombuffer(self._labels, np.int32)
        distinct = len(set(self._folders.values()))
        named = self._folders if self._folders_agree and distinct == len(self._folders) > 1 else {}
        count = int(labels.max(initial=-1)) + 1
        classes = self._given or [class_name(named.get(n, str(n))) for n in range(count)]
        return Split(source, store, labels, classes, numbered=True)
