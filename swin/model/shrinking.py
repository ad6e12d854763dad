"""Lets a model train on smaller images with smaller windows, and keep its parameters."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor

from swin.architecture.curriculum import at_size
from swin.architecture.geometry import Size, StageShape
from swin.model.attention import WindowAttention
from swin.model.transformer import SwinTransformer
from swin.model.windows import Windows
from swin.utils import host


class SmallerWindows:
    """The windows for one smaller image size. They read the middle of each position table."""

    def __init__(self, model: SwinTransformer, size: Size) -> None:
        self._tables = [
            (layer, *_tables_for(layer, shape))
            for stage, shape in zip(model.layers, at_size(model.arch, size).stages)
            for layer in stage.modules()
            if isinstance(layer, WindowAttention)
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Give the model these windows. Backward belongs inside too, as it may recompute."""
        with contextlib.ExitStack() as stack:
            for layer, windows, index in self._tables:
                stack.enter_context(host.setting(layer, "windows", windows))
                stack.enter_context(host.setting(layer, "relative_position_index", index))
            yield


def _tables_for(layer: WindowAttention, shape: StageShape) -> tuple[Windows, Tensor]:
    index = layer.relative_position_index
    height, width = shape.window
    # A small window's tokens lie as far apart as those in a corner of the whole one.
    tokens = torch.arange(len(index), device=index.device).reshape(layer.windows.window)
    corner = tokens[:height, :width].flatten()
    windows = Windows(shape.size, shape.window, layer.windows.shifted, layer.windows.always_shift)
    return windows.to(index.device), index[corner][:, corner]
