"""Defines the settings for reading a data set, and the diagnostics collected while reading it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Any, Sequence

_COLUMN_KEYS = {"image_column", "label_columns", "split_column", "val_value", "group_column"}


class TargetKind(str, enum.Enum):
    """The kind of label that a task needs. Callers may pass a member's string value instead."""

    CLASS = "class"  # one class index
    TAGS = "tags"  # 0, 1 or NaN (unknown) for each tag
    NUMBERS = "numbers"  # a number or NaN for each column
    MASK = "mask"  # a class for each pixel; the labels count each image's pixels by class
    OBJECTS = "objects"  # a class and a place for each object; the labels count them by class
    NONE = "none"  # labels are not read
    OPTIONAL_CLASS = "class or none"  # a class index where the data has labels

    @property
    def is_spatial(self) -> bool:
        """Whether the labels are segmentation masks or detection objects, and not image-level."""
        return self in (TargetKind.MASK, TargetKind.OBJECTS)


@dataclass(frozen=True)
class MaskSpec:
    """Settings for reading segmentation masks and object annotations, mostly from DATA.SEG."""

    pattern: str = ""
    classes: Sequence[str] = ()
    ignore: Sequence[str] = ()
    reduces_zero: bool = False
    exif_rotate: bool | None = None  # None: DATA.EXIF_ROTATE has its default
    max_pixels: int = 100_000_000
    run_order: str = ""
    inherited: bool = False  # set for other data, so this data's own conventions come first

    @property
    def rotates(self) -> bool:
        return self.exif_rotate is not False


@dataclass(frozen=True)
class DataSpec:
    """Settings for reading a data set, mostly from the config's DATA. Empty means auto-detect."""

    targets: TargetKind = TargetKind.CLASS
    labels_optional: bool = False  # images without labels are read too
    train: str = ""
    val: str = ""
    image_dirs: Sequence[str] = ()
    image_column: str = ""
    label_columns: Sequence[str] = ()
    label_separator: str = ""
    blank_label: str = ""
    uncertain_label: str = ""
    split_column: str = ""
    val_value: str = ""
    group_column: str = ""
    encoding: str = ""
    annotations: str = ""
    known_classes: frozenset[str] = frozenset()  # a checkpoint's, which are classes beyond doubt
    inherited: frozenset[str] = frozenset()  # fields set for other data, which hold where they fit
    expected_columns: Sequence[str] = ()  # a test table without them has no labels
    scores_test_rows: bool = False  # a table's test rows take the place of its validation rows
    follows_lists: bool = True  # tables that label nothing may still divide and group the images
    test_validates: bool = False  # a labelled test split stands in for a missing validation split
    max_unreadable: float = 0.05
    masks: MaskSpec = MaskSpec()

    def leniently(self) -> DataSpec:
        """Return a copy under which a table may lack the configured columns without an error."""
        return replace(self, inherited=self.inherited | _COLUMN_KEYS)

    @property
    def needs_labels(self) -> bool:
        return not self.labels_optional and self.targets is not TargetKind.NONE


@dataclass
class Diagnostics:
    """Collects the ignored files and non-Unicode text encodings of a data set, to report them."""

    ignored: list[dict[str, Any]] = field(default_factory=list)
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not Unicode

    def ignore(self, what: object, why: str, files: int = 1) -> None:
        entry = {"what": str(what), "why": why, "files": files}
        if entry not in self.ignored:
            self.ignored.append(entry)

    def note_encoding(self, file: object, encoding: str) -> None:
        if not encoding.startswith("utf"):
            self.encodings[str(file)] = encoding
