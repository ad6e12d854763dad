"""What planning must know about the head that a task brings."""

from __future__ import annotations

import enum

from swin.architecture.geometry import Geometry
from swin.architecture.units import Cost

# The config keys, or their beginnings, that only a task with a per-pixel head reads
PER_PIXEL_KEYS = ("MODEL.SEG.", "DATA.ZOOM", "AUG.ZOOM", "TEST.SLIDING_WINDOW")


class HeadInput(enum.Enum):
    """The features that a head takes. The last stage's map has passed the model's final norm."""

    POOLED = enum.auto()  # [batch, channels]
    MAP = enum.auto()  # [batch, height, width, channels]
    PYRAMID = enum.auto()  # a list of such maps, one for each stage


class HeadSpec:
    """Describes the linear head without torch. Every `swin.model.Head` inherits these members."""

    takes = HeadInput.POOLED
    needs_mask_token = False  # a learned token that the stem puts in the place of hidden patches
    per_pixel = False  # its output is a map, which is resized to an image of any size
    classifiers: tuple[str, ...] = ()  # of a task's own head: the layers with a row for each class

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        return (arch.num_classes,)

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        dim = arch.stages[-1].dim
        used = arch.sampled_classes or arch.num_classes
        return Cost((dim + 1) * arch.num_classes, 2 * dim * used, dim + 2 * used)
