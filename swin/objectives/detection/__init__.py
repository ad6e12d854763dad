"""The task of giving each object a class and a box, by FCOS (Tian et al., 2019)."""

from __future__ import annotations

from typing import Iterator

from torch import Tensor

from swin.data.batch import Batch
from swin.model.architecture import Architecture
from swin.objectives.base import IMAGE_AUGMENTATION_OFF, Objective
from swin.objectives.detection.evaluator import BoxEvaluator
from swin.objectives.detection.head import Fcos, fcos_losses
from swin.objectives.parts import Settings


class Detection(BoxEvaluator, Objective):
    """Trains FCOS on a feature pyramid, and scores and predicts boxes in the images' own pixels."""

    head = Fcos
    config_keys = ("DATA.RESIZE", "AUG.ROTATE")
    defaults = {**IMAGE_AUGMENTATION_OFF, "MODEL.ALWAYS_SHIFT": True, "MODEL.LABEL_SMOOTHING": 0.0}
    offers = frozenset({"objects", "zooming"})

    @classmethod
    def all_offers(cls) -> set[str]:
        """Return the task's capabilities, minus `targets`, as a custom loss cannot take boxes."""
        return super().all_offers() - {"targets"}

    @classmethod
    def check_settings(cls, settings: Settings, arch: Architecture) -> Iterator[tuple[str, str]]:
        if settings["DATA.RESIZE"] == "crop":
            yield "DATA.RESIZE", "is crop, which would hide objects; use pad or squash."
        if settings["AUG.ROTATE"]:
            yield "AUG.ROTATE", "would turn the boxes; for detection, use 0 or AUG.ROT90."

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return fcos_losses(outputs, batch.targets)
