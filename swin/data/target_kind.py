"""The kinds of target that a task can ask of the data."""

import enum


class TargetKind(str, enum.Enum):
    """What each image must come with. A member equals its text, which callers may pass instead."""

    CLASS = "class"  # one class index
    TAGS = "tags"  # 0, 1 or NaN (unknown) for each tag
    NUMBERS = "numbers"  # a number or NaN for each column
    MASK = "mask"  # a class for each pixel; the labels count each image's pixels by class
    NONE = "none"  # labels are not read
    OPTIONAL_CLASS = "class or none"  # a class index where the data has labels
