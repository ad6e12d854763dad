"""Shows which regions of an image drove its prediction.

A logit is the mean over the last map of the head applied to each token, so each token's part in it
is known exactly, without gradients (class activation mapping).
"""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from swin import disk
from swin.data.normalize import Normalize
from swin.data.preprocess import Preprocessing, as_image, as_tensor, as_viewable
from swin.inference.prediction import Sample
from swin.model import SwinTransformer

_SMALLEST_SIDE = 224
_HOT = torch.tensor([255.0, 60.0, 0.0]).reshape(3, 1, 1)


@torch.no_grad()
def class_activation_map(model: SwinTransformer, image: Tensor, chosen: int) -> Tensor:
    """[height, width] of the last map. Its mean is the class's logit less the mean logit."""
    tokens = model.norm(model.forward_features(image[None])[-1][0].permute(1, 2, 0))
    logits = model.head(tokens)
    return logits[..., chosen] - logits.mean(-1)


class Heatmaps:
    def __init__(self, folder: Path, model: SwinTransformer, preprocessing: Preprocessing) -> None:
        disk.make_folder(folder)
        self._folder, self._model = folder, model
        self._normalize = Normalize(preprocessing.mean, preprocessing.std)

    def write(self, sample: Sample, chosen: int) -> None:
        """The image as the model saw it, and beside it the same with its map in red."""
        pixels = sample.pixels
        heat = class_activation_map(self._model, self._normalize(pixels), chosen).clamp(min=0)
        if heat.max() > heat.min():  # where every region is in favour, their differences still show
            heat = heat - heat.min()
        heat = heat / heat.max().clamp(min=1e-12)
        zoom = max(1, _SMALLEST_SIDE // min(pixels.shape[1:]))
        size = zoom * pixels.shape[1], zoom * pixels.shape[2]
        shown = as_tensor(as_viewable(pixels).resize(size[::-1], Image.Resampling.NEAREST)).float()
        heat = F.interpolate(heat[None, None], size, mode="bilinear")[0]
        overlay = torch.lerp(shown.mean(0, keepdim=True).expand_as(shown), _HOT, 0.65 * heat)
        with disk.replacing(self._folder / f"{sample.name}.heatmap.png") as file:
            as_image(torch.cat([shown, overlay], 2).round().byte()).save(file, "PNG")
