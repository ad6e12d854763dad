"""UperNet's head (Xiao et al., 2018), with Hugging Face's module names and NCHW feature maps."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.geometry import Cost, Geometry, ceil_div
from swin.model.heads import Head, HeadInput, resized
from swin.model.replaceable import LayerNorm

POOL_BINS = (1, 2, 3, 6)
AUXILIARY_STAGE = 2


class ConvUnit(nn.Module):
    """A convolution, a norm that takes no statistics of its input, and a ReLU.

    The norm standardizes each filter (Brock et al., 2021), or is a published BatchNorm whose frozen
    statistics have gone into `gain` and `bias`. Either way, the two fold into one convolution.
    """

    def __init__(self, inputs: int, outputs: int, side: int, arch: Geometry) -> None:
        super().__init__()
        self.standardizes = arch.head_norm == "weight"
        deviation = math.sqrt(2 / (inputs * side * side))
        self.weight = nn.Parameter(deviation * torch.randn(outputs, inputs, side, side))
        self.gain = nn.Parameter(torch.ones(outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def filters(self) -> Tensor:
        """Return the convolution's weight after the norm, but before the gain."""
        if not self.standardizes:
            return self.weight
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return centred * (centred.square().sum((1, 2, 3), keepdim=True) / 2 + 1e-8).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.filters() * self.gain[:, None, None, None]
        return F.conv2d(x, weight, self.bias, padding=weight.shape[-1] // 2).relu()


class DecodeHead(nn.Module):
    """UperNet's decoder: pyramid pooling of the last feature map, an FPN and a classifier."""

    def __init__(self, arch: Geometry) -> None:
        super().__init__()
        width = arch.head_channels
        *finer, last = (stage.dim for stage in arch.stages)
        self.psp_modules = nn.ModuleList(ConvUnit(last, width, 1, arch) for _ in POOL_BINS)
        self.bottleneck = ConvUnit(last + len(POOL_BINS) * width, width, 3, arch)
        self.lateral_convs = nn.ModuleList(ConvUnit(dim, width, 1, arch) for dim in finer)
        self.fpn_convs = nn.ModuleList(ConvUnit(width, width, 3, arch) for _ in finer)
        self.fpn_bottleneck = ConvUnit(len(arch.stages) * width, width, 3, arch)
        self.classifier = _classifier(width, arch)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer, last = maps
        pooled = (unit(_pooled(last, bins)) for unit, bins in zip(self.psp_modules, POOL_BINS))
        x = self.bottleneck(torch.cat([last, *(resized(p, last.shape[2:]) for p in pooled)], 1))
        levels = [x]
        for fine, lateral, smooth in reversed([*zip(finer, self.lateral_convs, self.fpn_convs)]):
            x = lateral(fine) + resized(x, fine.shape[2:])
            levels.insert(0, smooth(x))
        joined = torch.cat([resized(level, x.shape[2:]) for level in levels], 1)
        return self.classifier(self.fpn_bottleneck(joined))


class UperNet(Head):
    """A segmentation head: gives [batch, classes, H, W] logits at the first stage's resolution."""

    takes = HeadInput.PYRAMID
    per_pixel = True
    classifiers = ("decode_head.classifier", "auxiliary_head.classifier")
    title = "UperNet"

    def __init__(self, arch: Geometry) -> None:
        super().__init__(arch)
        # The model's own final norm serves the last stage.
        self.norms = nn.ModuleList(LayerNorm(stage.dim) for stage in arch.stages[:-1])
        self.decode_head = DecodeHead(arch)
        self.stage = min(AUXILIARY_STAGE, len(arch.stages) - 1)
        width = arch.auxiliary_channels
        width = ceil_div(arch.head_channels, 2) if width is None else width
        inputs = arch.stages[self.stage].dim
        self.auxiliary_head = _auxiliary_head(inputs, width, arch) if width else None

    def forward(
        self, maps: Sequence[Tensor], with_auxiliary: bool = False
    ) -> Tensor | list[Tensor]:
        """Return segmentation logits, given the channels-last feature map of each stage.

        With `with_auxiliary`, return a list: the main logits, then the auxiliary head's, if any.
        """
        normed = [*(norm(x) for norm, x in zip(self.norms, maps)), maps[-1]]
        normed = [x.permute(0, 3, 1, 2) for x in normed]
        outputs = [self.decode_head(normed)]
        if with_auxiliary and self.auxiliary_head is not None:
            outputs.append(self.auxiliary_head(normed[self.stage]))
        return outputs if with_auxiliary else outputs[0]

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        return (arch.num_classes, *arch.stages[0].size)

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        """Estimate the head's parameters, FLOPs and activations for one image."""
        width, stages = arch.head_channels, arch.stages
        first, last = stages[0], stages[-1]
        inputs = sum(stage.tokens * (stage.dim + 9 * width) for stage in stages[:-1])
        inputs += 9 * last.tokens * (last.dim + len(POOL_BINS) * width)
        inputs += first.tokens * (9 * len(stages) * width + arch.num_classes)
        logits = 4 * arch.num_classes * math.prod(arch.img_size)  # of both heads, and their softmax
        activations = (len(stages) + 5) * first.tokens * width + logits
        return Cost(super().cost(arch).parameters, 2 * inputs * width, activations)


def _auxiliary_head(inputs: int, width: int, arch: Geometry) -> nn.Module:
    """Build a pixel classifier on a middle stage's feature map, for an auxiliary training loss."""
    convs = nn.Sequential(ConvUnit(inputs, width, 3, arch))
    return nn.Sequential(OrderedDict(convs=convs, classifier=_classifier(width, arch)))


def _classifier(inputs: int, arch: Geometry) -> nn.Module:
    layer = nn.Conv2d(inputs, arch.num_classes, 1)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.01)
    return layer


def _pooled(x: Tensor, bins: int) -> Tensor:
    """Adaptively average-pool an NCHW tensor to `bins` x `bins`, using matmuls.

    ONNX lacks adaptive pooling, and CUDA's kernel for it is not deterministic.
    """

    def averaging(side: int) -> Tensor:
        # The matrix is computed on the device, as a copy from the host would wait for it.
        at = torch.arange(side, device=x.device)
        n = torch.arange(bins, device=x.device)[:, None]
        overlaps = (((at + 1) * bins > n * side) & (at * bins < (n + 1) * side)).to(x.dtype)
        return overlaps / overlaps.sum(1, keepdim=True)

    return averaging(int(x.shape[2])) @ x @ averaging(int(x.shape[3])).T
