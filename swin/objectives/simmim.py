"""SimMIM pre-training: reconstructs masked image patches, without labels (Xie et al., 2022)."""

from __future__ import annotations

import math
from typing import Any, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.preprocess import Normalize
from swin.model import Head, HeadInput
from swin.model.geometry import Cost, Geometry, ceil_div
from swin.objectives.base import TEMPLATES, Objective
from swin.objectives.parts import Pictures, Records, ReportSection, Settings, Task
from swin.utils import compat
from swin.utils.seeding import Stream, uniforms

_PICTURED = 8
_EVALUATION_STEP = 2**32  # no run has it; every evaluation then hides the same cells


class PixelDecoder(Head):
    """SimMIM's head, which decodes each token of the last feature map to the pixels it covers."""

    takes = HeadInput.MAP
    needs_mask_token = True
    title = "the mask token and the decoder"

    def __init__(self, arch: Geometry) -> None:
        super().__init__(arch)
        self.stride = arch.stride(len(arch.depths) - 1)
        self.proj = nn.Conv2d(arch.stages[-1].dim, arch.in_chans * self.stride**2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.proj(x.permute(0, 3, 1, 2)).contiguous(), self.stride)

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        stride = arch.stride(len(arch.depths) - 1)
        return (arch.in_chans, *(side * stride for side in arch.stages[-1].size))

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        last = arch.stages[-1]
        values = math.prod(cls.output_shape(arch))
        parameters = (last.dim + 1) * values // last.tokens
        return Cost(parameters, 2 * last.dim * values, last.tokens * last.dim + 2 * values)


class SimMIM(Objective):
    """Masked image modelling with an L1 loss on the masked pixels.

    The batch target `hidden` is 1 for each masked patch, and 0 for each visible patch.
    """

    targets = TargetKind.NONE
    head = PixelDecoder
    needs_images = needs_targets = True
    config_keys = (
        "DATA.MASK_PATCH_SIZE",
        "DATA.MASK_RATIO",
        "MODEL.SIMMIM.NORM_TARGET.ENABLE",
        "MODEL.SIMMIM.NORM_TARGET.PATCH_SIZE",
    )
    defaults = {  # which give Microsoft's input pipeline
        "DATA.INTERPOLATION": "bilinear",
        "AUG.CROP_SCALE": [0.67, 1.0],
        "AUG.AUTO_AUGMENT": "none",
        **dict.fromkeys(("AUG.COLOR_JITTER", "AUG.REPROB", "AUG.MIXUP", "AUG.CUTMIX"), 0.0),
    }

    @classmethod
    def check_settings(cls, settings: Settings, arch: Geometry) -> Iterator[tuple[str, str]]:
        if (cell := settings["DATA.MASK_PATCH_SIZE"]) % arch.patch_size:
            problem = f"is {cell}; it must be a multiple of a patch, {arch.patch_size}."
            yield "DATA.MASK_PATCH_SIZE", problem

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.normalize = Normalize(task.preprocessing.mean, task.preprocessing.std)
        self.cell, self.ratio, self.normalizes_target, self.box = task.settings.values()

    def prepare(self, batch: Batch, position: Position) -> Batch:
        size, patch = self.task.arch.img_size, self.task.arch.patch_size
        down, across = (ceil_div(side, self.cell) for side in size)
        step = _EVALUATION_STEP if position.step is None else position.step
        draws = uniforms(position.seed, Stream.MASK, step, position.samples, down * across)
        hidden = draws.argsort(1) < math.ceil(self.ratio * down * across)
        cells = torch.from_numpy(hidden).float().reshape(-1, down, across)
        patches = [ceil_div(side, patch) for side in size]
        hidden_patches = _enlarged(cells, self.cell // patch, patches).contiguous()
        return batch._replace(targets={"hidden": hidden_patches})

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        return images, batch.targets["hidden"]

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        return self._reconstruct(head, features, batch)[0]

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """Return [images, 1 + C*H*W]: each image's loss, then its normalized reconstruction."""
        assert batch is not None
        losses, pixels = self._reconstruct(head, features, batch)
        return torch.cat([losses[:, None], pixels.flatten(1)], 1)

    def _reconstruct(
        self, head: nn.Module, features: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        height, width = self.task.arch.img_size
        outputs = head(features)[..., :height, :width].float()
        with compat.without_autocast(outputs.device.type):
            target = self.normalize(batch.images)
            hidden = self._hidden_pixels(batch)
            pixels = outputs.detach()
            if self.normalizes_target:
                mean, std = local_moments(target, self.box)
                target = (target - mean) / std
                pixels = pixels * std + mean
            errors = ((outputs - target).abs() * hidden).sum((1, 2, 3))
            return errors / hidden.sum((1, 2, 3)) / target.shape[1], pixels

    def _hidden_pixels(self, batch: Batch) -> Tensor:
        arch = self.task.arch
        return _enlarged(batch.targets["hidden"], arch.patch_size, arch.img_size)[:, None]

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        return {"loss": outputs[:, 0].clone()}

    def visualize(self, outputs: Tensor, batch: Batch) -> Pictures:
        batch = batch.split(_PICTURED)[0]
        images = batch.images.float()
        hidden = self._hidden_pixels(batch)
        mean = torch.tensor(self.task.preprocessing.mean).reshape(-1, 1, 1)
        std = torch.tensor(self.task.preprocessing.std).reshape(-1, 1, 1)
        drawn = 255 * (outputs[:_PICTURED, 1:].reshape(images.shape) * std + mean)
        views = [images, images.lerp(torch.tensor(128.0), hidden), images.lerp(drawn, hidden)]
        pixels = torch.stack(views, 1).flatten(0, 1).round().clamp(0, 255).byte()
        return Pictures("reconstructed", pixels, ("original", "masked", "reconstructed"))

    def report(self, records: Records, split: Split) -> ReportSection:
        return super().report(records, split)._replace(template=TEMPLATES / "simmim.html")


def local_moments(images: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation over the `side` x `side` square around each pixel.

    At the image's border, only the pixels inside the image count.
    """

    def box_sums(x: Tensor) -> Tensor:
        for kernel in ((side, 1), (1, side)):
            x = F.avg_pool2d(x, kernel, 1, (kernel[0] // 2, kernel[1] // 2)) * side
        return x

    count = box_sums(torch.ones_like(images[:1, :1]))
    mean = box_sums(images) / count
    variance = (box_sums(images**2) / count - mean**2) * count / (count - 1)
    return mean, (variance.clamp(min=0) + 1e-6).sqrt()


def _enlarged(mask: Tensor, factor: int, size: Any) -> Tensor:
    """Upsample a [samples, height, width] mask `factor` times by repetition; crop it to `size`."""
    samples, down, across = mask.shape
    tiled = mask[:, :, None, :, None].expand(-1, -1, factor, -1, factor)
    return tiled.reshape(samples, down * factor, across * factor)[:, : size[0], : size[1]]
