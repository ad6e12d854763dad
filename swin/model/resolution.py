"""Progressive resizing: the image size of each update, and a model that runs at that size."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Iterator, Sequence

import torch
from torch import Tensor

from swin.model.architecture import Architecture
from swin.model.attention import WindowAttention
from swin.model.geometry import Size, StageShape, ceil_div
from swin.model.transformer import SwinTransformer
from swin.model.windows import Windows
from swin.utils import host


def at_size(arch: Architecture, size: Sequence[int]) -> Architecture:
    """Return `arch` for images of `size`, with its attention window scaled in proportion."""
    height, width = size
    if (height, width) == arch.img_size:
        return arch
    window = _window(arch) * height // arch.img_size[0]
    return replace(arch, img_size=(height, width), window_size=window)


def fitting_sizes(arch: Architecture) -> list[Size]:
    """Return the image sizes that progressive resizing can use, from the smallest to the full size.

    A smaller size qualifies if the attention window, shrunk in proportion, tiles every stage's
    feature map without padding.
    """
    full_window = _window(arch)
    stride = arch.stride(len(arch.depths) - 1)
    sizes = []
    for window in range(1, full_window):
        if any(side * window % (full_window * stride) for side in arch.img_size):
            continue
        height, width = (side * window // full_window for side in arch.img_size)
        if all(stage.padded == stage.size for stage in at_size(arch, (height, width)).stages):
            sizes.append((height, width))
    return [*sizes, arch.img_size]


def _window(arch: Architecture) -> int:
    return max(arch.stages[0].window)


@dataclass(frozen=True)
class Curriculum:
    """A schedule of growing image sizes, each of which gets an equal share of a run's updates."""

    sizes: Sequence[Size]
    flops: Sequence[int]  # of one image's forward pass at each size
    steps: int

    @classmethod
    def of(cls, arch: Architecture, sizes: Sequence[Size], steps: int) -> Curriculum:
        flops = [sum(unit.flops for unit in at_size(arch, size).units) for size in sizes]
        return cls(sizes, flops, steps)

    def size(self, step: int) -> Size:
        """Return the image size of the update with the zero-based index `step`."""
        return self.sizes[min(step, self.steps - 1) * len(self.sizes) // self.steps]

    def work(self, steps: int) -> float:
        """Return the FLOPs of the first `steps` updates, in units of one full-size update."""
        shares = len(self.sizes)
        starts = [min(steps, ceil_div(share * self.steps, shares)) for share in range(shares)]
        counts = [stop - start for start, stop in zip(starts, [*starts[1:], steps])]
        return sum(count * flops for count, flops in zip(counts, self.flops)) / self.flops[-1]


class SmallerWindows:
    """Smaller attention windows, for training a model at a reduced image size.

    They use the middle of each position bias table, so the parameters stay the same.
    """

    def __init__(self, model: SwinTransformer, size: Size) -> None:
        self._tables = [
            (layer, *_tables_for(layer, shape))
            for stage, shape in zip(model.layers, at_size(model.arch, size).stages)
            for layer in stage.modules()
            if isinstance(layer, WindowAttention)
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the model use the smaller attention windows until the context ends.

        Run backward inside the context too, as checkpointing repeats the forward pass there.
        """
        with contextlib.ExitStack() as stack:
            for layer, windows, index in self._tables:
                stack.enter_context(host.setting(layer, "windows", windows))
                stack.enter_context(host.setting(layer, "relative_position_index", index))
            yield


def _tables_for(layer: WindowAttention, shape: StageShape) -> tuple[Windows, Tensor]:
    index = layer.relative_position_index
    height, width = shape.window
    # A small window's tokens lie as far apart as those in a corner of the full window.
    tokens = torch.arange(len(index), device=index.device).reshape(layer.windows.window)
    corner = tokens[:height, :width].flatten()
    windows = Windows(shape.size, shape.window, layer.windows.shifted, layer.windows.always_shift)
    return windows.to(index.device), index[corner][:, corner]
