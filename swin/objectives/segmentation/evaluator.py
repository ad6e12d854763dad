"""Scores predicted masks by IoU, Dice and pixel accuracy, from a confusion matrix of pixels."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin.data.batch import Batch
from swin.data.images.decode import LazyImage
from swin.data.masks import IGNORED
from swin.data.split import Split
from swin.data.transforms.preprocess import as_image, as_tensor, as_viewable
from swin.engine.base import Infer
from swin.errors import InputError
from swin.objectives.drawing import mask_colours, overlaid, shrunk
from swin.objectives.parts import LOSS, Evaluator, Metric, Pictures, Records, ReportSection
from swin.objectives.segmentation.predictor import MaskPredictor
from swin.objectives.segmentation.targets import MaskTargets
from swin.objectives.segmentation.windows import MaskView, logit_strips

_THUMBNAIL = (128, 128)  # of each image's truth and prediction, which the report shows
_PICTURE = (512, 512)
_WORST = 12
_IMAGE_SCORES = ("miou", "dice", "pixel_accuracy")


class MaskEvaluator(MaskTargets, MaskPredictor, Evaluator):
    """Scores predicted segmentation masks against the true masks, at the true masks' resolution."""

    metrics = {
        "miou": Metric("mIoU"),
        "dice": Metric("Dice"),
        "foreground_dice": Metric("foreground Dice"),
        "pixel_accuracy": Metric("pixel accuracy"),
        "loss": LOSS,
    }
    unscored_records = ("thumbnails",)
    ragged_records = {"confusions": "confusion_rows", "thumbnails": "thumbnail_bytes"}

    def evaluation_cost(self, split: Split) -> int:
        crops = self.epoch_of(split)
        return len(split) if crops is split else 2 * len(crops)  # as the windows overlap

    def evaluate_batch(
        self, infer: Infer, batch: Batch, images: int, batch_size: int, draws: bool
    ) -> tuple[Records, Pictures | None]:
        """Segment a batch of one image, and return (its results, visualizations or None).

        The result `confusions` is a sparse confusion matrix: [N, (true class, predicted, pixels)].
        Visualizations are made only if `draws` is set.
        """
        if not batch.weights[0]:
            return {}, None
        truth = batch.targets["masks"][0]
        view: Any = batch.images
        if isinstance(view, Tensor):  # a synthetic image
            view = MaskView(self.task.preprocessing, LazyImage(as_image(view[0])))
        classes = len(self.task.classes)
        matrix = torch.zeros(classes * classes, dtype=torch.int64)
        predicted = torch.empty_like(truth)
        loss = 0.0
        for rows, logits in logit_strips(infer, view, self.task.settings["TEST.BLEND"], batch_size):
            wanted = truth[rows].long()
            predicted[rows] = best = logits.max(0).indices
            pairs = (wanted * classes + best)[wanted != IGNORED]
            matrix += torch.bincount(pairs, minlength=len(matrix))
            loss += float(F.cross_entropy(logits[None], wanted[None], reduction="sum"))
        cells = matrix.nonzero()[:, 0]
        thumbnails = torch.stack([shrunk(mask, _THUMBNAIL) for mask in (truth, predicted)])
        packed = bytearray(zlib.compress(thumbnails.numpy().tobytes()))
        records = {
            "loss_sum": torch.tensor([loss], dtype=torch.float64),
            "confusions": torch.stack([cells // classes, cells % classes, matrix[cells]], 1),
            "confusion_rows": torch.tensor([len(cells)]),
            "image_scores": torch.tensor([list(_scores(matrix.reshape(classes, -1)).values())]),
            "size": torch.tensor([truth.shape]),
            "thumbnails": torch.frombuffer(packed, dtype=torch.uint8),
            "thumbnail_bytes": torch.tensor([len(packed)]),
        }
        if not draws:
            return records, None
        image = as_viewable(view.overview())
        image.thumbnail(_PICTURE)
        pixels = as_tensor(image)
        views = torch.stack([pixels, overlaid(pixels, truth), overlaid(pixels, predicted)])
        return records, Pictures("segmented", views, ("image", "truth", "prediction"))

    def _matrix(self, records: Records) -> Tensor:
        truth, predicted, pixels = records["confusions"].T
        matrix = pixels.new_zeros(len(self.task.classes), len(self.task.classes))
        return matrix.index_put_((truth, predicted), pixels, accumulate=True)

    def summarize(self, records: Records) -> dict[str, float]:
        matrix = self._matrix(records)
        if not matrix.any():
            raise InputError("Every pixel of the scored masks is ignored. Check DATA.SEG.IGNORE.")
        # Finding nothing in masks that show only the background must not be a perfect score.
        scores = _scores(matrix, fewest_classes=min(2, len(matrix)))
        scores["foreground_dice"] = _scores(matrix, fewest_classes=1, first=1)["dice"]
        return {**scores, "loss": float(records["loss_sum"].sum() / matrix.sum())}

    def class_sizes(self, records: Records) -> np.ndarray:
        return self._matrix(records).sum(1).numpy()

    def details(self, records: Records) -> dict[str, Any]:
        """Return the IoU and Dice, in percent, of each class in a true or a predicted mask."""
        named = zip(self.task.classes, _iou(self._matrix(records)).tolist())
        iou = {name: value for name, value in named if not np.isnan(value)}
        dice = {name: 200 * value / (100 + value) for name, value in iou.items()}
        return {"iou": iou, "dice_by_class": dice}

    def report(self, records: Records, split: Split) -> ReportSection:
        indices, scores = records["index"].tolist(), records["image_scores"].tolist()
        rows = [(split.location(i), *(f"{s:.2f}" for s in row)) for i, row in zip(indices, scores)]
        white = torch.full((3, *_THUMBNAIL), 255, dtype=torch.uint8)

        def thumbnails(row: int) -> Tensor:
            packed = self.select(records, np.array([row]))["thumbnails"].numpy().tobytes()
            masks = torch.frombuffer(bytearray(zlib.decompress(packed)), dtype=torch.int16)
            return masks.reshape(2, *_THUMBNAIL)

        worst = [
            {
                "index": indices[row],
                "miou": scores[row][0],
                "size": records["size"][row].tolist(),
                "masks": [overlaid(white, mask, 1) for mask in thumbnails(row)],
            }
            for row in records["image_scores"][:, 0].argsort()[:_WORST].tolist()
            if scores[row][0] < 100
        ]
        values = {
            **self.details(records),
            "names": self.task.classes,
            "colours": mask_colours(len(self.task.classes)).tolist(),
            "matrix": self._matrix(records).tolist(),
            "worst": worst,
        }
        header = ("path", *_IMAGE_SCORES)
        return ReportSection(Path(__file__).parent / "report.html", values, [header, *rows])

    def out_of_fold_rows(self, records: Records, split: Split) -> Iterator[list[tuple[str, Any]]]:
        for scores in records["image_scores"].tolist():
            yield [(name, f"{score:.2f}") for name, score in zip(_IMAGE_SCORES, scores)]


def _iou(matrix: Tensor) -> Tensor:
    """Return each class's IoU in percent from a confusion matrix; NaN if the class never occurs."""
    hits = matrix.diagonal().double()
    return 100 * hits / (matrix.sum(0) + matrix.sum(1) - hits)


def _scores(matrix: Tensor, fewest_classes: int = 0, first: int = 0) -> dict[str, float]:
    """Return mean IoU, mean Dice and pixel accuracy, in percent, from a confusion matrix.

    The means cover the classes from index `first` that are true or predicted anywhere. If those are
    fewer than `fewest_classes`, the missing classes count as scores of 0.
    """
    iou = _iou(matrix)[first:]
    classes = (~iou.isnan()).sum().clamp(min=fewest_classes)
    return {
        "miou": float(iou.nansum() / classes),
        "dice": float((200 * iou / (100 + iou)).nansum() / classes),
        "pixel_accuracy": float(100 * matrix.trace().double() / matrix.sum()),
    }
