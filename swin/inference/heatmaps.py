"""Shows which regions of an image drove its prediction.

A logit is the mean over the last map of the head applied to each token, so each token's part in it
is known exactly, without gradients (class activation mapping).
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from swin.data.transforms.preprocess import (
    Normalize,
    Preprocessing,
    as_image,
    as_tensor,
    as_viewable,
)
from swin.model import SwinTransformer
from swin.objectives.parts import Sample
from swin.utils.outputs import Outputs
from swin.utils.text import drawable

_ENDING, _KIND = ".heatmap.png", "heat map"
_SMALLEST_SIDE = 224
_HOT = torch.tensor([255.0, 60.0, 0.0]).reshape(3, 1, 1)


@torch.no_grad()
def class_activation_map(
    model: SwinTransformer, image: Tensor, chosen: int, is_relative: bool = True
) -> Tensor:
    """Return each last token's part in one output, less the mean of all outputs if relative."""
    tokens = model.norm(model.forward_features(image[None])[-1][0].permute(1, 2, 0))
    logits = model.head(tokens)
    return logits[..., chosen] - (logits.mean(-1) if is_relative else 0)


class Heatmaps:
    """Writes a PNG for each predicted image into one folder."""

    def __init__(
        self, folder: Path, outputs: Outputs, model: SwinTransformer, preprocessing: Preprocessing
    ) -> None:
        outputs.check(folder / f"any{_ENDING}", _KIND)
        self._folder = folder
        self._outputs = outputs
        self._model = model
        self._normalize = Normalize(preprocessing.mean, preprocessing.std)

    def write(self, sample: Sample, chosen: int, caption: str, is_relative: bool) -> None:
        """Write the image as the model saw it, beside a copy with the heat map in red."""
        pixels = sample.views[0]
        heat = class_activation_map(self._model, self._normalize(pixels), chosen, is_relative)
        heat = heat.clamp(min=0) if is_relative else heat
        if heat.max() > heat.min():  # where every region is in favour, their differences still show
            heat = heat - heat.min()
        heat = heat / heat.max().clamp(min=1e-12)
        zoom = max(1, _SMALLEST_SIDE // min(pixels.shape[1:]))
        size = zoom * pixels.shape[1], zoom * pixels.shape[2]
        shown = as_tensor(as_viewable(pixels).resize(size[::-1], Image.Resampling.NEAREST)).float()
        heat = F.interpolate(heat[None, None], size, mode="bilinear")[0]
        overlay = torch.lerp(shown.mean(0, keepdim=True).expand_as(shown), _HOT, 0.65 * heat)
        picture = as_image(torch.cat([shown, overlay], 2).round().byte())
        text = f"red: for {drawable(caption, 'the top prediction')}"
        ImageDraw.Draw(picture).text(
            (size[1] + 4, size[0] - 16), text, "white", stroke_width=1, stroke_fill="black"
        )
        path = self._folder / f"{_shortened(sample.name)}{_ENDING}"
        with self._outputs.open(path, _KIND) as file:
            picture.save(file, "PNG")


def _shortened(name: str) -> str:
    """Shorten a file name that would pass the limit of 255 bytes."""
    folder, last = os.path.split(name)
    if len(os.fsencode(last + _ENDING)) <= 255:
        return name
    return os.path.join(folder, f"{last[:50]}-{zlib.crc32(os.fsencode(last)):08x}")
