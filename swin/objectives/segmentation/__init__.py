"""The task of giving each pixel a class, with its loss: cross-entropy and Dice."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.masks import IGNORED
from swin.errors import InputError
from swin.model.architecture import Architecture
from swin.model.heads import resized
from swin.objectives.base import IMAGE_AUGMENTATION_OFF, Objective, sample_losses
from swin.objectives.parts import Settings, Task
from swin.objectives.segmentation.evaluator import MaskEvaluator
from swin.objectives.segmentation.head import UperNet
from swin.objectives.segmentation.targets import rarity
from swin.utils import compat

_AUXILIARY_WEIGHT = 0.4


class Segmentation(MaskEvaluator, Objective):
    """Trains UperNet by a loss on pixels, and scores and predicts masks of any size."""

    head = UperNet
    config_keys = (
        *("TEST.SLIDING_WINDOW", "TEST.BLEND", "TEST.MASK_FILES", "DATA.ZOOM"),
        *("MODEL.SEG.LOSS", "DATA.SEG.CLASSES", "DATA.SEG.IGNORE"),
    )
    defaults = {**IMAGE_AUGMENTATION_OFF, "MODEL.ALWAYS_SHIFT": True, "MODEL.LABEL_SMOOTHING": 0.0}
    offers = frozenset({"dense_output", "zooming", "balancing"})
    # Each image takes its own number of passes, and sharded ranks must make every pass together.
    needs = ("unsharded_model",)
    class_weights: Tensor

    @classmethod
    def check_settings(cls, settings: Settings, arch: Architecture) -> Iterator[tuple[str, str]]:
        if settings["DATA.ZOOM"] != 1 and not settings["TEST.SLIDING_WINDOW"]:
            problem = "is for segmentation with TEST.SLIDING_WINDOW; set that, or make it 1."
            yield "DATA.ZOOM", problem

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
            ignore_index = getattr(self.task.loss, "ignore_index", IGNORED)
            targets = masks.masked_fill(is_ignored, ignore_index)
            losses = sample_losses(self.task.loss, logits, targets)
            return losses.masked_fill(is_ignored.flatten(1).all(1), 0)  # A mean of nothing is NaN.
        weights = self.class_weights if self.task.balances_loss else None
        losses = F.cross_entropy(
            logits, masks, weights, reduction="none", label_smoothing=self.task.label_smoothing
        )
        if not self.has_dice:  # The paper averages over all pixels, ignored or not.
            return losses.mean((1, 2))
        labelled = (masks != IGNORED).sum((1, 2)).clamp(min=1)
        return losses.sum((1, 2)) / labelled + _dice_losses(logits.softmax(1), masks)

    def infer(self, head: nn.Module, features: Any, batch: Batch | None = None) -> Tensor:
        assert batch is not None
        return resized(head(features).float().contiguous(), batch.images.shape[2:])


def _dice_losses(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Return each image's soft Dice loss, averaged over the classes in its mask except class 0."""
    classes = torch.arange(1, probabilities.shape[1], device=masks.device)
    truth = masks[:, None] == classes[:, None, None]
    predicted = probabilities[:, 1:] * (masks != IGNORED)[:, None]
    sizes = truth.sum((2, 3))
    dice = 2 * (predicted * truth).sum((2, 3)) / (predicted.sum((2, 3)) + sizes).clamp(min=1)
    is_present = sizes > 0
    return ((1 - dice) * is_present).sum(1) / is_present.sum(1).clamp(min=1)
