"""SimMIM (Xie et al., 2022): reconstruct the hidden cells of an image. It needs no labels."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.architecture.shape import ceil_div
from swin.data.batch import Batch, Position
from swin.data.transforms.normalize import Normalize
from swin.objectives.base import Objective, Records, Task
from swin.utils import compat
from swin.utils.seeding import Stream, uniforms

_PICTURED = 8
_EVALUATION_STEP = 2**32  # no run has it; every evaluation then hides the same cells


class SimMIM(Objective):
    """Targets are [samples, rows, columns] of patches, 1 where one is hidden."""

    targets = "none"
    needs_images = needs_targets = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.normalize = Normalize(task.mean, task.std)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        size, patch, cell, ratio, _ = self.task.masking
        down, across = (ceil_div(side, cell) for side in size)
        step = _EVALUATION_STEP if position.step is None else position.step
        draws = uniforms(position.seed, Stream.MASK, step, position.samples, down * across)
        hidden = draws.argsort(1) < math.ceil(ratio * down * across)
        cells = torch.from_numpy(hidden).float().reshape(-1, down, across)
        patches = [ceil_div(side, patch) for side in size]
        return batch._replace(targets=_enlarged(cells, cell // patch, patches).contiguous())

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        return images, batch.targets

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        return self._reconstruct(head, features, batch)[0]

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """The loss, and then the reconstruction in the model's input units."""
        assert batch is not None
        losses, pixels = self._reconstruct(head, features, batch)
        return torch.cat([losses[:, None], pixels.flatten(1)], 1)

    def _reconstruct(
        self, head: nn.Module, features: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        height, width = self.task.masking.size
        outputs = head(features)[..., :height, :width].float()
        with compat.without_autocast(outputs.device.type):
            target, hidden = self.normalize(batch.images), self._hidden_pixels(batch)
            pixels = outputs.detach()
            if self.task.masking.norm_box:
                mean, std = local_moments(target, self.task.masking.norm_box)
                target, pixels = (target - mean) / std, pixels * std + mean
            errors = ((outputs - target).abs() * hidden).sum((1, 2, 3))
            return errors / hidden.sum((1, 2, 3)) / target.shape[1], pixels

    def _hidden_pixels(self, batch: Batch) -> Tensor:
        return _enlarged(batch.targets, self.task.masking.patch, self.task.masking.size)[:, None]

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        return {"loss": outputs[:, 0].clone()}

    def visualize(self, outputs: Tensor, batch: Batch) -> Tensor:
        """For each image in turn: as it is, masked, and with its hidden cells reconstructed."""
        batch = batch.split(_PICTURED)[0]
        images, hidden = batch.images.float(), self._hidden_pixels(batch)
        mean, std = (
            torch.tensor(values).reshape(-1, 1, 1) for values in (self.task.mean, self.task.std)
        )
        drawn = 255 * (outputs[:_PICTURED, 1:].reshape(images.shape) * std + mean)
        views = [images, images.lerp(torch.tensor(128.0), hidden), images.lerp(drawn, hidden)]
        return torch.stack(views, 1).flatten(0, 1).round().clamp(0, 255).byte()


def local_moments(images: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Each pixel's mean and deviation over the real pixels of the box around it."""

    def box_sums(x: Tensor) -> Tensor:
        for kernel in ((side, 1), (1, side)):
            x = F.avg_pool2d(x, kernel, 1, (kernel[0] // 2, kernel[1] // 2)) * side
        return x

    count = box_sums(torch.ones_like(images[:1, :1]))
    mean = box_sums(images) / count
    variance = (box_sums(images**2) / count - mean**2) * count / (count - 1)
    return mean, (variance.clamp(min=0) + 1e-6).sqrt()


def _enlarged(mask: Tensor, factor: int, size: Any) -> Tensor:
    samples, down, across = mask.shape
    tiled = mask[:, :, None, :, None].expand(-1, -1, factor, -1, factor)
    return tiled.reshape(samples, down * factor, across * factor)[:, : size[0], : size[1]]
