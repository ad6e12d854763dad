"""The base class of a task's head, and the description of the default linear head."""

from __future__ import annotations

import enum
from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.geometry import Cost, Geometry


class HeadInput(enum.Enum):
    """The features that a head takes. The last stage's map has passed the model's final norm."""

    POOLED = enum.auto()  # [batch, channels]
    MAP = enum.auto()  # [batch, height, width, channels]
    PYRAMID = enum.auto()  # a list of such maps, one for each stage


class HeadSpec:
    """The input, output shape and cost of the default head, which is an `nn.Linear`.

    `Head` inherits these members, and a subclass overrides those that differ.
    """

    takes = HeadInput.POOLED
    needs_mask_token = False  # a learned token that the stem puts in the place of hidden patches
    per_pixel = False  # its output is a map, which is resized to an image of any size
    classifiers: tuple[str, ...] = ()  # the submodules whose weight has a row for each class

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        return (arch.num_classes,)

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        dim = arch.stages[-1].dim
        used = arch.sampled_classes or arch.num_classes
        return Cost((dim + 1) * arch.num_classes, 2 * dim * used, dim + 2 * used)


class Head(nn.Module, HeadSpec):
    """The base class of a head that a task uses instead of the linear classifier.

    Set `takes` to choose the features that `forward` gets. By default they are pooled.

    Args:
        arch: The model's sizes. `arch.stages[-1].dim` is the width of the features.

    Example:
        >>> class ColourHead(Head):
        ...     def __init__(self, arch):
        ...         super().__init__(arch)
        ...         self.colour = nn.Linear(arch.stages[-1].dim, arch.in_chans)
        ...
        ...     def forward(self, features):
        ...         return self.colour(features)
    """

    title = "the head"  # its name in the log of which pretrained weights were loaded

    def __init__(self, arch: Geometry) -> None:
        super().__init__()

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        """Count the head's parameters, and estimate its FLOPs as one multiply-add for each."""
        with torch.random.fork_rng(devices=[]):
            parameters = sum(parameter.numel() for parameter in cls(arch).parameters())
        return Cost(parameters, 2 * parameters, arch.stages[-1].dim)


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [batch, channels, height, width] bilinearly."""
    if tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=False)
