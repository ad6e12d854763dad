"""Wraps a Swin so that it returns its feature maps, for use in a larger model."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, nn

from swin.errors import InputError
from swin.model.transformer import SwinTransformer


class Backbone(nn.Module):
    """Wraps a Swin to return NCHW feature maps of its stages, like timm's `features_only`.

    `out_indices` selects the stages, or all if None. The layers that those stages do not need are
    removed from `model`, so every parameter gets a gradient.
    """

    def __init__(self, model: SwinTransformer, out_indices: Sequence[int] | None = None) -> None:
        from timm.models import FeatureInfo

        super().__init__()
        arch = model.arch
        stages = range(len(arch.depths))
        try:
            self.out_indices = tuple(
                stages[n] for n in (stages if out_indices is None else out_indices)
            )
            last = max(self.out_indices)
        except (IndexError, TypeError, ValueError):
            raise InputError(
                f"out_indices is {out_indices!r}; it must list stages from 0 to {stages[-1]}."
            ) from None
        described = [
            {
                "num_chs": arch.stages[n].dim,
                "reduction": arch.stride(n),
                "module": f"model.layers.{n}",
            }
            for n in stages
        ]
        self.feature_info = FeatureInfo(described, self.out_indices)
        self.transform = getattr(model, "transform", None)
        parts: Any = model
        del parts.layers[last + 1 :]
        parts.layers[last].downsample = parts.mask_token = None
        parts.norm = parts.head = nn.Identity()
        self.model = model
        self.train(model.training)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model.forward_features(images)
        return [maps[index] for index in self.out_indices]
