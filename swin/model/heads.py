"""The base of a head that a task brings in the place of the linear one."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.architecture import Cost, HeadSpec
from swin.model.geometry import Geometry


class Head(nn.Module, HeadSpec):
    """A task's own head. A subclass is built from the architecture, and `takes` names its input."""

    title = "the head"  # for the line that says which pretrained weights were kept

    def __init__(self, arch: Geometry) -> None:
        super().__init__()

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        """Count the parameters, and estimate the rest as if each were used once for each input."""
        with torch.random.fork_rng(devices=[]):
            parameters = sum(parameter.numel() for parameter in cls(arch).parameters())
        return Cost(parameters, 2 * parameters, arch.stages[-1].dim)


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [batch, channels, height, width] bilinearly."""
    if tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=False)
