"""The segmentation loss: cross-entropy and Dice, for UperNet's main and auxiliary heads."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.masks import IGNORED
from swin.errors import InputError
from swin.model.heads import resized
from swin.objectives.base import Objective, sample_losses
from swin.objectives.parts import Task
from swin.objectives.segmentation.targets import rarity
from swin.utils import compat

_AUXILIARY_WEIGHT = 0.4


class PixelLoss(Objective):
    """Resizes the head's logits to the masks, and compares the two pixel by pixel."""

    class_weights: Tensor
    has_dice: Any  # see `MaskTargets`

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if task.loss is not None and task.balances_loss:
            raise InputError(
                "TRAIN.BALANCE loss weighs each pixel, but `loss` gives one value for each image. "
                "Leave one of them out."
            )
        self.register_buffer("class_weights", torch.ones(len(task.classes)), persistent=False)

    def fit_targets(self, labels: np.ndarray) -> None:
        if self.task.balances_loss:
            self.class_weights.copy_(torch.from_numpy(rarity(labels)))

    def forward(self, head: nn.Module, features: Any, batch: Batch) -> Tensor:
        outputs = head(features, with_auxiliary=True)
        masks = batch.targets["masks"].long()
        with compat.without_autocast(masks.device.type):
            # With channels last, as the head gives them, both the resize and the softmax are slow.
            logits = (resized(x.float().contiguous(), masks.shape[1:]) for x in outputs)
            main, *auxiliary = (self._losses(each, masks) for each in logits)
        return main + _AUXILIARY_WEIGHT * sum(auxiliary)

    def _losses(self, logits: Tensor, masks: Tensor) -> Tensor:
        if self.task.loss is not None:
            is_ignored = masks == IGNORED
            targets = masks.masked_fill(
                is_ignored, getattr(self.task.loss, "ignore_index", IGNORED)
            )
            # A mean over no pixels is NaN.
            return sample_losses(self.task.loss, logits, targets).masked_fill(
                is_ignored.flatten(1).all(1), 0
            )
        options = {"reduction": "none", "label_smoothing": self.task.label_smoothing}
        weights = self.class_weights if self.task.balances_loss else None
        losses = F.cross_entropy(logits, masks, weights, **options)  # type: ignore[arg-type]
        if not self.has_dice:  # The paper averages over all pixels, ignored or not.
            return losses.mean((1, 2))
        labelled = (masks != IGNORED).sum((1, 2)).clamp(min=1)
        return losses.sum((1, 2)) / labelled + _dice_losses(logits.softmax(1), masks)

    def infer(self, head: nn.Module, features: Any, batch: Batch | None = None) -> Tensor:
        assert batch is not None
        return resized(head(features).float().contiguous(), batch.images.shape[2:])


def _dice_losses(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Return 1 - each image's mean soft Dice, over its classes other than the first."""
    classes = torch.arange(1, probabilities.shape[1], device=masks.device)
    truth = masks[:, None] == classes[:, None, None]
    predicted = probabilities[:, 1:] * (masks != IGNORED)[:, None]
    sizes = truth.sum((2, 3))
    dice = 2 * (predicted * truth).sum((2, 3)) / (predicted.sum((2, 3)) + sizes).clamp(min=1)
    is_present = sizes > 0
    return ((1 - dice) * is_present).sum(1) / is_present.sum(1).clamp(min=1)
