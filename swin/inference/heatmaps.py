"""Draws heat maps of the regions of an image that drove its prediction (class activation maps).

A logit is the mean of the head's output over the tokens of the last feature map, so each token's
contribution is known exactly, without gradients.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from swin.config import needs
from swin.data.spec import TargetKind
from swin.data.transforms.preprocess import Normalize, as_image, as_tensor, as_viewable
from swin.inference.predictor import Predictor
from swin.model import SwinTransformer
from swin.objectives.drawing import write_on
from swin.objectives.parts import Sample, Writer
from swin.utils.outputs import Outputs
from swin.utils.text import drawable

_ENDING, _KIND = ".heatmap.png", "heat map"
_SMALLEST_SIDE = 224
_HOT = torch.tensor([255.0, 60.0, 0.0]).reshape(3, 1, 1)


@torch.no_grad()
def class_activation_map(
    model: SwinTransformer, image: Tensor, chosen: int, is_relative: bool = True
) -> Tensor:
    """Return a [height, width] grid of each final-stage token's contribution to the logit `chosen`.

    With `is_relative`, the token's mean contribution to all logits is subtracted.
    """
    tokens = model.norm(model.forward_features(image[None])[-1][0].permute(1, 2, 0))
    logits = model.head(tokens)
    return logits[..., chosen] - (logits.mean(-1) if is_relative else 0)


def heatmap_writer(predictor: Predictor, folder: Path, outputs: Outputs) -> Writer:
    """Return a function of (sample, model output) that saves a heat map PNG and returns its path.

    The PNGs go into `folder`, through `outputs`, which guards against overwriting other files.
    """
    predictor.check_alone("Heat maps")
    predictor.check_offers(needs.HEATMAPS)
    model = predictor.trained.model()
    normalize = Normalize(predictor.preprocessing.mean, predictor.preprocessing.std)
    outputs.check(folder / f"any{_ENDING}", _KIND)

    def write(sample: Sample, output: Tensor) -> str:
        objective, pixels = predictor.objective, sample.views[0]
        chosen = objective.top_output(output)
        is_relative = objective.targets == TargetKind.CLASS
        heat = class_activation_map(model, normalize(pixels), chosen, is_relative)
        ranked = objective.postprocess(output, 1).get("predictions")
        label = ranked[0]["label"] if ranked else objective.task.classes[chosen]
        path = folder / f"{_shortened(sample.name)}{_ENDING}"
        with outputs.open(path, _KIND) as file:
            _picture(pixels, heat.clamp(min=0) if is_relative else heat, label).save(file, "PNG")
        return str(path)

    return write


def _picture(pixels: Tensor, heat: Tensor, label: str) -> Image.Image:
    """Return the image as the model saw it, beside a copy with the heat map in red."""
    if heat.max() > heat.min():  # Where every region is in favour, their differences still show.
        heat = heat - heat.min()
    heat = heat / heat.max().clamp(min=1e-12)
    zoom = max(1, _SMALLEST_SIDE // min(pixels.shape[1:]))
    height, width = zoom * pixels.shape[1], zoom * pixels.shape[2]
    shown = as_tensor(as_viewable(pixels).resize((width, height), Image.Resampling.NEAREST)).float()
    heat = F.interpolate(heat[None, None], (height, width), mode="bilinear")[0]
    overlay = torch.lerp(shown.mean(0, keepdim=True).expand_as(shown), _HOT, 0.65 * heat)
    picture = as_image(torch.cat([shown, overlay], 2).round().byte())
    write_on(picture, (width + 4, height - 16), f"red: for {drawable(label, 'the top prediction')}")
    return picture


def _shortened(name: str) -> str:
    """Return `name`, cut and given a hash if its heat map's file name would exceed 255 bytes."""
    folder, last = os.path.split(name)
    if len(os.fsencode(last + _ENDING)) <= 255:
        return name
    return os.path.join(folder, f"{last[:50]}-{zlib.crc32(os.fsencode(last)):08x}")
