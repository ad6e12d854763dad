"""Turns FCOS's outputs into detections, and writes them as pictures or as COCO's results."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
from pathlib import Path
from typing import Any, ContextManager, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from swin.data.images.decode import LazyImage
from swin.data.layouts.annotations import coco_ids
from swin.data.transforms.placement import Placement
from swin.data.transforms.preprocess import Preprocessing, as_image, as_tensor
from swin.engine.base import Infer
from swin.errors import some_of
from swin.objectives.detection.targets import placed
from swin.objectives.drawing import outlined
from swin.objectives.parts import Predictor, Sample, Writer
from swin.utils.outputs import Outputs
from swin.utils.text import drawable

log = logging.getLogger(__name__)

_LEAST_SCORE = 0.05
_CANDIDATES = 1000  # the best pairs of a location and a class, among which NMS chooses
_NMS_IOU = 0.6
_MOST_DETECTIONS = 300
CONFIDENT = 0.4  # the least score that is drawn or printed, unless --min-confidence is given


class BoxView(NamedTuple):
    """One image prepared for detection: the input tensor, its resize geometry and the original."""

    pixels: Tensor
    placement: Placement
    photo: LazyImage


class BoxPredictor(Predictor):
    """Predicts each image's detections as [N, (x0, y0, x1, y1, class, score)], best score first.

    The coordinates are in the pixels of the original image.
    """

    images_at_once = 8
    has_confidence = True

    @staticmethod
    def view(preprocessing: Preprocessing, photo: LazyImage) -> BoxView:
        return BoxView(*placed(preprocessing, photo), photo)

    def predict(self, infer: Infer, views: Sequence[BoxView], batch_size: int) -> Iterable[Tensor]:
        for output, view in zip(infer(torch.stack([view.pixels for view in views])), views):
            rows = self.detections(output, view.placement)
            yield rows[rows[:, 5] >= self.min_confidence]

    def detections(self, outputs: Tensor, placement: Placement) -> Tensor:
        """Decode one image's head outputs to [N, (x0, y0, x1, y1, class, score)], after NMS.

        `placement` says how the image was resized, so that boxes are in the original's pixels.
        """
        if self.task.preprocessing.whole == "keep":  # An ONNX graph has done all this.
            return outputs
        sizes = torch.tensor([placement.source, placement.zoomed]).float()
        return self.reported(outputs, *sizes)["detections"]

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        """Return {"detections": [N, (x0, y0, x1, y1, class, score)]} for an image, after NMS.

        Boxes are scaled from the resized (height, width), `zoomed`, to the original size, `source`.
        """
        from torchvision.ops import nms

        classes = output.shape[1] - 5
        scores = (output[:, 5:].sigmoid() * output[:, 4:5].sigmoid()).sqrt().flatten()
        scores, places = scores.topk(min(_CANDIDATES, len(scores)))
        labels = (places % classes).float()[:, None]
        limits = source.flip(0).repeat(2)
        boxes = output[places // classes, :4] * limits / zoomed.flip(0).repeat(2)
        boxes = boxes.clamp(min=0).minimum(limits)
        scores = scores * (boxes[:, 0] < boxes[:, 2]) * (boxes[:, 1] < boxes[:, 3])
        # Each class is moved to a place of its own, so that it suppresses no other.
        kept = nms(boxes / limits + 2 * labels, scores, _NMS_IOU)
        rows = torch.cat([boxes, labels, scores[:, None]], 1)[kept]
        is_kept = rows[:, 5] > _LEAST_SCORE
        return {"detections": rows[is_kept & (is_kept.long().cumsum(0) <= _MOST_DETECTIONS)]}

    def abstains(self, output: Tensor) -> bool:
        """Return False: `min_confidence` filters single boxes, and never withholds an image."""
        return False

    @property
    def _shown_score(self) -> float:
        return self.min_confidence or CONFIDENT

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        detections = [
            {"label": self.task.classes[int(index)], "score": score, "box": box}
            for *box, index, score in output.tolist()
        ]
        return {"detections": detections}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        """Return (class name, number of confident detections in the image) for every class."""
        labels = output[output[:, 5] >= self._shown_score, 4].tolist()
        return [(name, labels.count(index)) for index, name in enumerate(self.task.classes)]

    def csv_rows(self, name: str | None, result: Mapping[str, Any]) -> list[Any]:
        rows: list[Any] = [
            (name, each["label"], round(each["score"], 6), *(round(at, 2) for at in each["box"]))
            for each in result["detections"]
        ]
        return [("path", "label", "score", "x0", "y0", "x1", "y1"), *(rows or [(name, *[""] * 6)])]

    def describe_result(self, result: Mapping[str, Any]) -> list[str]:
        shown = [each for each in result["detections"] if each["score"] >= self._shown_score]
        lines = [f"{e['score']:7.2%}  {e['label']}  {list(map(round, e['box']))}" for e in shown]
        if weak := len(result["detections"]) - len(shown):
            lines.append(f"{weak} more below {self._shown_score:.0%}, which --json and --csv list")
        return lines or ["no objects"]

    def file_writer(self, flag: str, path: Path, outputs: Outputs) -> ContextManager[Writer]:
        return (self._pictures if flag == "boxes" else self._coco_results)(flag, path, outputs)

    @contextlib.contextmanager
    def _pictures(self, flag: str, folder: Path, outputs: Outputs) -> Iterator[Writer]:
        def write(sample: Sample, output: Tensor) -> str:
            shown = output[output[:, 5] >= self._shown_score]
            names = (drawable(self.task.classes[int(n)], f"class {n:g}") for n in shown[:, 4])
            captions = [f"{name} {score:.0%}" for name, score in zip(names, shown[:, 5].tolist())]
            pixels = as_tensor(self.task.preprocessing.decode(sample.views[0].photo))
            path = folder / f"{sample.name}.boxes.jpg"
            with outputs.open(path, flag) as file:
                as_image(outlined(pixels, shown, captions)).save(file, "JPEG", quality=90)
            return str(path)

        outputs.check(folder / ".jpg", flag)
        yield write

    @contextlib.contextmanager
    def _coco_results(self, flag: str, path: Path, outputs: Outputs) -> Iterator[Writer]:
        """Yield a function that collects detections, and save them as COCO results JSON on exit.

        Image and category ids come from a COCO annotation file that lists the image. Without one,
        the image id is the file's stem, and classes are numbered from 1.
        """
        results = []
        without_id: set[str] = set()
        numbered = {name: number for number, name in enumerate(self.task.classes, 1)}
        ids_in = functools.lru_cache(maxsize=None)(coco_ids)

        def write(sample: Sample, output: Tensor) -> str:
            file = Path(sample.path or sample.name).absolute()
            unlisted = int(file.stem) if file.stem.isdecimal() else file.stem, numbered
            image_id, categories = ids_in(file.parent).get(file.name, unlisted)
            for *corners, index, score in output.tolist():
                if (label := self.task.classes[int(index)]) in categories:
                    box = [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]]
                    ids = {"image_id": image_id, "category_id": categories[label]}
                    results.append({**ids, "bbox": box, "score": score})
                else:
                    without_id.add(label)
            return str(path)

        outputs.check(path, flag)
        yield write
        outputs.write_text(path, flag, json.dumps(results))
        if without_id:
            log.info(f"{path} leaves out {some_of(sorted(without_id))}, which the COCO file lacks.")
