"""The task of giving each pixel a class."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.data.masks import IGNORED
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.paired import colours_of, overlaid, shrunk
from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.errors import InputError
from swin.model.geometry import Size
from swin.model.heads import resized
from swin.model.upernet import UperNet
from swin.objectives.base import (
    LOSS,
    TEMPLATES,
    Metric,
    Objective,
    Pictures,
    Piece,
    Records,
    ReportSection,
    Task,
)
from swin.utils import compat

_AUXILIARY_WEIGHT = 0.4
_THUMBNAIL = (128, 128)  # of each image's truth and prediction, which the report shows
_PICTURE = (512, 512)
_WORST = 12


class Segmentation(Objective):
    """Trains by cross-entropy on pixels. Targets are [samples, height, width] of classes."""

    metrics = {
        "miou": Metric("mIoU"),
        "dice": Metric("Dice"),
        "pixel_accuracy": Metric("pixel accuracy"),
        "loss": LOSS,
    }
    targets = TargetKind.MASK
    head = UperNet
    works_with = ("TRAIN.BALANCE",)
    averages = True

    class_weights: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.register_buffer("class_weights", torch.ones(len(task.classes)), persistent=False)

    def fit_targets(self, labels: np.ndarray) -> None:
        if self.task.balances_loss:
            self.class_weights.copy_(torch.from_numpy(_rarity(labels)))

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        return labels @ _rarity(labels) / labels.sum(1).clip(min=1)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Give a blank or synthetic image, which has a class but no mask, that class all over."""
        if batch.targets.dim() == 3:
            return batch
        masks = batch.targets[:, :1, None].expand(-1, *batch.images.shape[2:])
        return batch._replace(targets=masks.short().contiguous())

    def forward(self, head: nn.Module, features: Any, batch: Batch) -> Tensor:
        outputs = head(features, with_auxiliary=True)
        masks = batch.targets.long()
        with compat.without_autocast(masks.device.type):
            # With channels last, as the head gives them, both the resize and the softmax are slow.
            logits = (resized(x.float().contiguous(), masks.shape[1:]) for x in outputs)
            main, *auxiliary = (self._losses(own, masks) for own in logits)
        return main + _AUXILIARY_WEIGHT * sum(auxiliary)

    def _losses(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Average over all pixels, ignored or not, so that every pixel has one weight."""
        if self.task.loss is not None:
            return self.checked_losses(self.task.loss(logits, masks), len(logits))
        options = {"reduction": "none", "label_smoothing": self.task.label_smoothing}
        weights = self.class_weights if self.task.balances_loss else None
        return F.cross_entropy(logits, masks, weights, **options).mean((1, 2))  # type: ignore[arg-type]

    def infer(self, head: nn.Module, features: Any, batch: Batch | None = None) -> Tensor:
        assert batch is not None
        return resized(head(features).float().contiguous(), batch.images.shape[2:])

    def assemble(self, pieces: Iterable[Piece], size: Size) -> Tensor:
        mask = torch.empty(
            size, dtype=torch.uint8 if len(self.task.classes) <= 256 else torch.int16
        )
        for rows, columns, logits in pieces:
            mask[rows, columns] = logits.max(0).indices
        return mask

    def accumulate_pieces(self, pieces: Iterable[Piece], batch: Batch) -> tuple[Records, Pictures]:
        """Count one image. `confusions` has rows of (true class, predicted class, pixels)."""
        truth = batch.targets[0]
        classes = len(self.task.classes)
        matrix = torch.zeros(classes * classes, dtype=torch.int64)
        predicted = torch.empty_like(truth)
        loss = 0.0
        for rows, columns, logits in pieces:
            own = truth[rows, columns].long()
            predicted[rows, columns] = best = logits.max(0).indices
            matrix += torch.bincount((own * classes + best)[own != IGNORED], minlength=len(matrix))
            loss += float(F.cross_entropy(logits[None], own[None], reduction="sum"))
        cells = matrix.nonzero()[:, 0]
        records = {
            "loss_sum": torch.tensor([loss], dtype=torch.float64),
            "confusions": torch.stack([cells // classes, cells % classes, matrix[cells]], 1),
            "image_scores": torch.tensor([list(_scores(matrix.reshape(classes, -1)).values())]),
            "size": torch.tensor([truth.shape]),
            "thumbnails": torch.stack([shrunk(x, _THUMBNAIL) for x in (truth, predicted)])[None],
        }
        image = as_viewable(batch.images[0])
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
        return {**_scores(matrix), "loss": float(records["loss_sum"].sum() / matrix.sum())}

    def details(self, records: Records) -> dict[str, Any]:
        """Return the scores of each class that is in a mask or was predicted."""
        named = zip(self.task.classes, _iou(self._matrix(records)).tolist())
        iou = {name: value for name, value in named if not np.isnan(value)}
        dice = {name: 200 * value / (100 + value) for name, value in iou.items()}
        return {"iou": iou, "dice_by_class": dice}

    def drawn(self, batch: Batch) -> Tensor:
        pairs = zip(batch.images[:32].cpu(), batch.targets[:32].cpu())
        return torch.stack([overlaid(pixels, mask) for pixels, mask in pairs])

    def report(self, records: Records, split: Split) -> ReportSection:
        indices, scores = records["index"].tolist(), records["image_scores"].tolist()
        rows = [(split.location(i), *(f"{s:.2f}" for s in own)) for i, own in zip(indices, scores)]
        white = torch.full((3, *_THUMBNAIL), 255, dtype=torch.uint8)
        worst = [
            {
                "index": indices[row],
                "miou": scores[row][0],
                "size": records["size"][row].tolist(),
                "masks": [overlaid(white, mask, 1) for mask in records["thumbnails"][row]],
            }
            for row in records["image_scores"][:, 0].argsort()[:_WORST].tolist()
        ]
        values = {
            **self.details(records),
            "names": self.task.classes,
            "colours": colours_of(len(self.task.classes)).tolist(),
            "matrix": self._matrix(records).tolist(),
            "worst": worst,
        }
        header = ("path", "miou", "dice", "pixel_accuracy")
        return ReportSection(TEMPLATES / "segmentation.html", values, [header, *rows])

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        return {"mask": output.numpy()}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        """Return each class's share of the mask's pixels."""
        counts = torch.bincount(output.flatten(), minlength=len(self.task.classes))
        return list(zip(self.task.classes, (counts.double() / output.numel()).tolist()))

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def outputs_for(self, answers: Tensor) -> Tensor:
        return answers.clamp(min=1e-30).log()


def _rarity(pixels: np.ndarray) -> np.ndarray:
    """Weigh each class by the inverse root of its share. The mean pixel's weight is 1."""
    shares = pixels.sum(0, dtype=np.float64) / pixels.sum(dtype=np.float64)
    weights = np.where(shares > 0, shares.clip(min=1e-6) ** -0.5, 0)
    return weights / (weights @ shares)


def _iou(matrix: Tensor) -> Tensor:
    """Return each class's percentage, which is NaN if it is neither true nor predicted anywhere."""
    hits = matrix.diagonal().double()
    return 100 * hits / (matrix.sum(0) + matrix.sum(1) - hits)


def _scores(matrix: Tensor) -> dict[str, float]:
    iou = _iou(matrix)
    return {
        "miou": float(iou.nanmean()),
        "dice": float((200 * iou / (100 + iou)).nanmean()),
        "pixel_accuracy": float(100 * matrix.trace().double() / matrix.sum()),
    }
