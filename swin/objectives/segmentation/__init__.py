"""Semantic segmentation: the task of giving each pixel a class. Each of its parts has a file."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from swin.model.architecture import Architecture
from swin.objectives.base import IMAGE_AUGMENTATION_OFF
from swin.objectives.segmentation.evaluator import MaskEvaluator
from swin.objectives.segmentation.head import UperNet
from swin.objectives.segmentation.loss import PixelLoss


class Segmentation(MaskEvaluator, PixelLoss):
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

    @classmethod
    def check_settings(
        cls, settings: Mapping[str, Any], arch: Architecture
    ) -> Iterator[tuple[str, str]]:
        if settings["DATA.ZOOM"] != 1 and not settings["TEST.SLIDING_WINDOW"]:
            yield (
                "DATA.ZOOM",
                "is for segmentation with TEST.SLIDING_WINDOW; set that, or make it 1.",
            )
