"""FCOS's head on a feature pyramid, the assignment of objects to its locations, and its loss."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.geometry import Cost, Geometry, ceil_div
from swin.model.heads import Head, HeadInput
from swin.model.replaceable import LayerNorm

BACKGROUND, UNSURE = -1, -2  # the classes of locations without an object; the second has no loss

_LEVELS = 3  # the last stages, whose strides in a Swin-T are 8, 16 and 32
_TOWER = 2  # convolutions before the classes, and before the boxes
_PRIOR = 0.01  # the probability with which every class starts
_RADIUS = 1.5  # strides from an object's centre, within which a location learns that object
_REACH = 8  # strides, beyond which an object's far side belongs to the next level
_ALPHA, _GAMMA = 0.25, 2  # of the focal loss


def _levels(arch: Geometry) -> range:
    return range(len(arch.stages))[-_LEVELS:]


def locations(sizes: Sequence[Sequence[int]], strides: Sequence[int]) -> Tensor:
    """Return [locations, (x, y, stride)]: the centre, in input pixels, of each feature map cell.

    `sizes` and `strides` give the (height, width) and the stride of each feature pyramid level.
    """
    rows = []
    for (height, width), stride in zip(sizes, strides):
        cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        rows.append(torch.cat([cells + 0.5, torch.ones(len(cells), 1)], 1) * stride)
    return torch.cat(rows)


def locations_of(arch: Geometry) -> Tensor:
    """Return [locations, (x, y, stride)]: the input points at which FCOS predicts, for `arch`."""
    levels = _levels(arch)
    return locations([arch.stages[n].size for n in levels], [arch.stride(n) for n in levels])


def _tower(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(_TOWER):
        norm = nn.GroupNorm(math.gcd(width // 4, 32), width)
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), norm, nn.ReLU()]
    return nn.Sequential(*layers)


class Fcos(Head):
    """The FCOS detection head, whose output is [batch, feature map locations, 5 + classes].

    Each location has a box (x0, y0, x1, y1 in input pixels), a centreness logit and class logits.
    """

    takes = HeadInput.PYRAMID
    classifiers = ("classifier",)
    title = "FCOS"

    def __init__(self, arch: Geometry) -> None:
        super().__init__(arch)
        width = 4 * ceil_div(min(arch.embed_dim, 128), 4)
        dims = [arch.stages[n].dim for n in _levels(arch)]
        self.strides = [arch.stride(n) for n in _levels(arch)]
        # The model's own final norm serves the last stage.
        self.norms = nn.ModuleList(LayerNorm(dim) for dim in dims[:-1])
        self.laterals = nn.ModuleList(nn.Linear(dim, width) for dim in dims)
        self.smooths = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in dims)
        self.class_tower, self.box_tower = _tower(width), _tower(width)
        self.classifier = nn.Conv2d(width, arch.num_classes, 3, padding=1)
        self.regressor = nn.Conv2d(width, 5, 3, padding=1)
        prior = math.log(_PRIOR / (1 - _PRIOR))
        for layer, bias in ((self.classifier, prior), (self.regressor, 0.0)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)  # type: ignore[arg-type]

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer, last = maps[-_LEVELS:]
        normed = [*(norm(x) for norm, x in zip(self.norms, finer)), last]
        outputs: list[Tensor] = []
        merged = None
        for x, lateral, smooth in reversed([*zip(normed, self.laterals, self.smooths)]):
            x = lateral(x).permute(0, 3, 1, 2)
            merged = x if merged is None else x + F.interpolate(merged, x.shape[2:])
            x = smooth(merged)
            parts = self.regressor(self.box_tower(x)), self.classifier(self.class_tower(x))
            outputs.insert(0, torch.cat(parts, 1).flatten(2).transpose(1, 2))
        raw = torch.cat(outputs, 1).float()
        points = locations([x.shape[1:3] for x in normed], self.strides)
        points = points.to(raw.device, non_blocking=True)
        distances = 2 * points[:, 2:] * raw[..., :4].clamp(max=8).exp()
        centres = points[:, :2]
        corners = centres - distances[..., :2], centres + distances[..., 2:]
        return torch.cat([*corners, raw[..., 4:]], 2)

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        return sum(arch.stages[n].tokens for n in _levels(arch)), 5 + arch.num_classes

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        count, outputs = cls.output_shape(arch)
        width = min(arch.embed_dim, 128)
        convolutions = 1 + 2 * _TOWER
        flops = 18 * count * width * (convolutions * width + outputs)
        activations = count * (3 * convolutions * width + outputs)
        return Cost(super().cost(arch).parameters, flops, activations)


def assigned(points: Tensor, boxes: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """Return FCOS's targets `classes`, `boxes` and `centreness` for each (x, y, stride) point.

    A point gets the smallest nearby box whose size suits its pyramid level. A point with no box has
    the class BACKGROUND, or UNSURE (no loss) if it is inside a box of the class UNSURE.
    """
    # A last, empty object stands for the background.
    boxes = torch.cat([boxes, torch.tensor([[-2.0, -2, -1, -1]])])
    classes = torch.cat([classes, torch.tensor([BACKGROUND])])
    centres, strides = points[:, None, :2], points[:, None, 2]
    # [locations, objects, 4]: the distances to each box's sides
    sides = torch.cat([centres - boxes[:, :2], boxes[:, 2:] - centres], 2)
    offsets = (centres - (boxes[:, :2] + boxes[:, 2:]) / 2).abs().amax(2)
    is_inside, farthest = sides.amin(2) > 0, sides.amax(2)
    suits = (farthest <= _REACH * strides) | (strides == strides.max())
    suits &= (farthest > _REACH * strides / 2) | (strides == strides.min())
    learns = is_inside & suits & (offsets < _RADIUS * strides)
    # An object that is too thin to hold a location takes the nearest.
    learns[offsets.argmin(0), torch.arange(len(boxes))] |= ~learns.any(0)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    smallest, chosen = torch.where(learns & (classes >= 0), areas, math.inf).min(1)
    is_unsure = (is_inside & (classes == UNSURE)).any(1)
    unassigned = torch.where(is_unsure, UNSURE, BACKGROUND)
    own = sides[torch.arange(len(points)), chosen].clamp(min=0.5).reshape(-1, 2, 2)
    return {
        "classes": torch.where(smallest.isfinite(), classes[chosen], unassigned),
        "boxes": boxes[chosen],
        "centreness": (own.amin(1) / own.amax(1)).prod(1).sqrt() * smallest.isfinite(),
    }


def fcos_losses(outputs: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
    """Return each image's sum of focal, GIoU and centreness losses, normalized within the image."""
    classes, centreness = targets["classes"], targets["centreness"]
    boxes, centre_logits, logits = outputs[..., :4], outputs[..., 4], outputs[..., 5:]
    is_object = classes >= 0
    truth = (classes[..., None] == torch.arange(logits.shape[2], device=logits.device)).float()
    errors = (logits.sigmoid() - truth).abs()
    focal = F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * errors**_GAMMA
    focal = (focal * torch.where(truth > 0, _ALPHA, 1 - _ALPHA)).sum(2) * (classes != UNSURE)
    centring = F.binary_cross_entropy_with_logits(centre_logits, centreness, reduction="none")
    placing = ((1 - _giou(boxes, targets["boxes"])) * centreness).sum(1)
    scoring = (focal + centring * is_object).sum(1) / is_object.sum(1).clamp(min=1)
    return scoring + placing / centreness.sum(1).clamp(min=1e-6)


def _giou(one: Tensor, other: Tensor) -> Tensor:
    def area(first: Tensor, last: Tensor) -> Tensor:
        extent = (last - first).clamp(min=0)
        return extent[..., 0] * extent[..., 1]

    low, high = one.minimum(other), one.maximum(other)
    shared, hull = area(high[..., :2], low[..., 2:]), area(low[..., :2], high[..., 2:])
    union = area(one[..., :2], one[..., 2:]) + area(other[..., :2], other[..., 2:]) - shared
    return shared / union - (hull - union) / hull
