"""Scores detections by COCO's average precision, as pycocotools computes it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Batch
from swin.data.split import Split
from swin.data.targets.objects import CROWD, ORDINARY
from swin.data.transforms.placement import Placement
from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.engine.base import Infer
from swin.errors import InputError, Unreadable
from swin.objectives.detection.head import fcos_losses
from swin.objectives.detection.predictor import CONFIDENT, BoxPredictor
from swin.objectives.detection.targets import BoxTargets
from swin.objectives.drawing import outlined
from swin.objectives.parts import LOSS, Evaluator, Metric, Pictures, Records, ReportSection

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
HIT, MISS, IGNORED_MATCH = 1, 0, -1  # what a detection is at one threshold

_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100  # detections that COCO scores in one image
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_PICTURED, _WORST, _PICTURE_SIDE = 4, 8, 480


def outcomes(detections: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Match one image's detections, sorted by descending score, to its true boxes as COCO does.

    Return [detections, IoU thresholds] of HIT, MISS (a false positive) or IGNORED_MATCH (it matches
    only a crowd region or an object marked difficult).
    """
    result = np.full((len(detections), len(IOU_THRESHOLDS)), MISS)
    first = np.maximum(detections[:, None, :2], truth[:, :2])
    shared = (np.minimum(detections[:, None, 2:4], truth[:, 2:4]) - first).clip(min=0).prod(2)
    areas, true_areas = ((rows[:, 2:4] - rows[:, :2]).prod(1) for rows in (detections, truth))
    unions = areas[:, None] + np.where(truth[:, 4] == CROWD, 0, true_areas - shared)
    overlaps = shared / unions * (detections[:, None, 4] == truth[:, 5])
    counts = truth[:, 4] == ORDINARY
    is_free = np.tile(counts, (len(IOU_THRESHOLDS), 1))
    for row in np.flatnonzero((overlaps >= IOU_THRESHOLDS[0]).any(1)):
        fits = overlaps[row] >= IOU_THRESHOLDS[:, None]
        is_hit = (fits & is_free).any(1)
        is_free[is_hit, (overlaps[row] * is_free).argmax(1)[is_hit]] = False
        result[row] = np.select([is_hit, (fits & ~counts).any(1)], [HIT, IGNORED_MATCH], MISS)
    return result


def average_precisions(scores: np.ndarray, outcomes: np.ndarray, objects: int) -> np.ndarray:
    """Return one class's average precision, in percent, at each IoU threshold.

    `scores` and `outcomes` (HIT, MISS or ignored, at each threshold) cover the class's detections
    in all images. `objects` is the class's number of ground-truth boxes.
    """
    ranked = outcomes[np.argsort(-scores, kind="stable")]
    result = []
    for hits, misses in zip((ranked == HIT).cumsum(0).T, (ranked == MISS).cumsum(0).T):
        precision = np.maximum.accumulate((hits / (hits + misses).clip(min=1))[::-1])[::-1]
        result.append(np.append(precision, 0)[np.searchsorted(hits / objects, _RECALLS)].mean())
    return 100 * np.array(result)


class BoxEvaluator(BoxTargets, BoxPredictor, Evaluator):
    """Scores a detector by COCO's mAP, matching detected to true boxes in original image pixels."""

    metrics = {"map": Metric("mAP"), "map50": Metric("AP50"), "loss": LOSS}
    ragged_records = {"detections": "detection_rows", "outcomes": "detection_rows"}

    def evaluate_batch(
        self, infer: Infer, batch: Batch, images: int, batch_size: int, draws: bool
    ) -> tuple[Records, Pictures | None]:
        is_read = batch.weights > 0
        outputs, batch = infer(batch.images)[is_read], batch.take(is_read)
        if not is_read.any():
            return {}, None
        detected, matched, counts, views = [], [], [], []
        for n, (output, padded) in enumerate(zip(outputs, batch.targets["truth"].numpy())):
            source, zoomed = map(tuple, batch.targets["sizes"][n].tolist())
            placement = Placement(source, zoomed, self.task.preprocessing.size)
            rows = self.detections(output, placement)
            is_earlier = (rows[:, None, 4] == rows[:, 4]).tril(-1)
            detected.append(rows[is_earlier.sum(1) < _MOST_OF_A_CLASS])
            truth = padded[padded[:, 5] >= 0]
            matched.append(outcomes(detected[-1].double().numpy(), truth))
            classes = truth[truth[:, 4] == ORDINARY, 5].astype(int)
            counts.append(np.bincount(classes, minlength=len(self.task.classes)))
            if draws and n < _PICTURED:
                views += _truth_and_prediction(batch.images[n], zoomed, source, truth, rows)
        records = {
            "detections": torch.cat(detected),
            "outcomes": torch.from_numpy(np.concatenate(matched)).to(torch.int8),
            "detection_rows": torch.tensor(list(map(len, detected))),
            "objects": torch.from_numpy(np.stack(counts)).int(),
        }
        if self.task.preprocessing.whole != "keep":
            records["loss"] = fcos_losses(outputs, batch.targets)
        if not draws:
            return records, None
        return records, Pictures("detected", torch.stack(views), ("truth", "prediction"))

    def class_sizes(self, records: Records) -> np.ndarray:
        return records["objects"].sum(0).numpy()

    def _by_class(self, records: Records) -> dict[str, np.ndarray]:
        """Return {class name: AP at each IoU threshold}, for the classes with a scored true box."""
        classes, scores = records["detections"][:, 4:].numpy().T
        matched = records["outcomes"].numpy()
        by_class = {}
        for index, objects in enumerate(self.class_sizes(records)):
            if objects:
                rows = classes == index
                name = self.task.classes[index]
                by_class[name] = average_precisions(scores[rows], matched[rows], objects)
        return by_class

    def summarize(self, records: Records) -> dict[str, float]:
        if not (by_class := self._by_class(records)):
            raise InputError("No scored image has an object, so there is no average precision.")
        precisions = np.mean(list(by_class.values()), axis=0)
        loss = super().summarize(records) if "loss" in records else {}
        return {"map": float(precisions.mean()), "map50": float(precisions[0]), **loss}

    def details(self, records: Records) -> dict[str, Any]:
        return {"ap": {name: float(each.mean()) for name, each in self._by_class(records).items()}}

    def _mistakes(self, records: Records) -> np.ndarray:
        """Return [images, 3] counts: true objects, missed objects and false positives.

        Only confident detections count, and they are matched at an IoU of 0.5.
        """
        images = torch.repeat_interleave(records["detection_rows"]).numpy()
        is_confident = records["detections"][:, 5].numpy() >= CONFIDENT
        objects = records["objects"].sum(1).numpy()
        matched = records["outcomes"][:, 0].numpy()
        hits = np.bincount(images[is_confident & (matched == HIT)], minlength=len(objects))
        false = np.bincount(images[is_confident & (matched == MISS)], minlength=len(objects))
        return np.column_stack([objects, objects - hits, false])

    def out_of_fold_rows(self, records: Records, split: Split) -> Iterator[list[tuple[str, Any]]]:
        for counts in self._mistakes(records).tolist():
            yield list(zip(("objects", "missed", "false"), counts))

    def report(self, records: Records, split: Split) -> ReportSection:
        indices = records["index"].tolist()
        by_image = records["detections"].split(records["detection_rows"].tolist())
        scores, matched = records["detections"][:, 5].numpy(), records["outcomes"][:, 0].numpy()
        sizes = dict(zip(self.task.classes, self.class_sizes(records).tolist()))
        levels = []
        for least in _CONFIDENCES:
            hits, false = ((matched[scores >= least] == outcome).sum() for outcome in (HIT, MISS))
            precision = hits / (hits + false) if hits + false else None
            levels.append((least, precision, hits / sum(sizes.values())))
        mistakes = self._mistakes(records)
        errors = mistakes[:, 1:].sum(1)
        worst = []
        for row in np.argsort(-errors, kind="stable")[:_WORST]:
            if errors[row] and split.objects:
                pictures = self._pictures_of(split, indices[row], by_image[row])
                worst.append((indices[row], *mistakes[row, 1:], pictures))
        rows = self.csv_rows("", {"detections": []})[:1]
        for index, detections in zip(indices, by_image):
            rows += self.csv_rows(split.location(index), self.postprocess(detections, 0))[1:]
        values = {
            "by_class": self._by_class(records),
            "sizes": sizes,
            "colours": self.class_colours(),
            "levels": levels,
            "worst": worst,
            "confident": CONFIDENT,
        }
        return ReportSection(Path(__file__).parent / "report.html", values, rows)

    def _pictures_of(self, split: Split, index: int, detections: Tensor) -> list[Tensor]:
        preprocessing, row = self.task.preprocessing, split.row(index)
        try:
            photo = preprocessing.open(split.store, row)
            image = as_viewable(as_tensor(preprocessing.decode(photo)))
        except Unreadable:  # removed since it was evaluated
            return []
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        sizes = (image.height, image.width), (photo.height, photo.width)
        return _truth_and_prediction(as_tensor(image), *sizes, split.objects[row], detections)


def _truth_and_prediction(
    pixels: Tensor, zoomed: Sequence[int], source: Sequence[int], truth: np.ndarray, rows: Tensor
) -> list[Tensor]:
    """Return two copies of an image: with its true boxes, and with its confident detections.

    `rows` holds the detections. Boxes are scaled from the original (height, width), `source`, to
    the size that the image has in `pixels`, `zoomed`.
    """
    scale = torch.tensor([*np.divide(zoomed, source)[::-1]] * 2 + [1])
    pair = torch.from_numpy(truth[:, [0, 1, 2, 3, 5]]), rows[rows[:, 5] >= CONFIDENT, :5]
    return [outlined(pixels, objects * scale) for objects in pair]
