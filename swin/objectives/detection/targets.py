"""Loads each image together with its boxes, and augments the two alike."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Loaded, Position
from swin.data.images.decode import LazyImage
from swin.data.loader import EvaluationLoader, TrainingLoader
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.targets.objects import CROWD
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.placement import Placement
from swin.data.transforms.preprocess import Preprocessing
from swin.objectives.detection.head import BACKGROUND, UNSURE, assigned, locations_of
from swin.objectives.drawing import DRAWN, box_colour, outlined
from swin.objectives.parts import Settings, Targets

_LEAST_SEEN = 0.3  # An object of which a crop shows less is neither an object nor background.


def placed(preprocessing: Preprocessing, photo: LazyImage) -> tuple[Tensor, Placement]:
    """Fit an uncropped image to the model's input, and return (pixels, its resize geometry)."""
    size = photo.height, photo.width
    if preprocessing.whole == "keep":
        return preprocessing.pixels(photo), Placement(size, size, size)
    placement = Placement(size, preprocessing.whole_size(*size), preprocessing.size)
    plain = Augmenter(Augmentation(), preprocessing)
    return placement.image(preprocessing.decode(photo), plain), placement


def _in_input(objects: np.ndarray, placement: Placement) -> Tensor:
    """Map an image's true boxes into the model's input, as [N, (x0, y0, x1, y1, class)].

    Boxes outside the crop are dropped. Crowds and mostly hidden boxes get the ignored class UNSURE.
    """
    boxes, shares = placement.boxes(objects[:, :4])
    classes = np.where((objects[:, 4] == CROWD) | (shares < _LEAST_SEEN), UNSURE, objects[:, 5])
    return torch.from_numpy(np.column_stack([boxes, classes])[shares > 0]).float()


def _augmented(
    split: Split, row: int, augmenter: Augmenter, draws: Draws, sample: int
) -> tuple[Tensor, Tensor]:
    """Return a random training crop of image `row` of the dataset's storage, and the crop's boxes.

    `sample` is the image's index in the batch's random numbers, `draws`. A corrupt image raises
    Unreadable.
    """
    photo = augmenter.preprocessing.open(split.store, row)
    placement = Placement.drawn(augmenter, (photo.height, photo.width), draws, sample).moved()
    pixels = placement.image(augmenter.preprocessing.decode(photo), augmenter)
    return pixels, _in_input(split.objects[row], placement)


def _padded(objects: Sequence[Tensor]) -> Tensor:
    """Stack the images' box lists into one tensor, padding the shorter with BACKGROUND (-1)."""
    return nn.utils.rnn.pad_sequence(list(objects), batch_first=True, padding_value=BACKGROUND)


class BoxTrainingLoader(TrainingLoader):
    """Yields batches of augmented crops for detection, with their boxes and classes as targets."""

    def _augment(self, step: int, samples: range, indices: np.ndarray) -> Loaded:
        if not self.split.objects:  # sample or synthetic images, whose boxes `prepare` makes up
            return super()._augment(step, samples, indices)
        draws = Draws(self.seed, step, samples)
        objects = [torch.zeros(0, 5)] * len(indices)

        def augmented(sample: int, row: int) -> Tensor:
            pixels, objects[sample] = _augmented(self.split, row, self._augmenter, draws, sample)
            return pixels

        batch, problems = self._read(indices, augmented)
        return Loaded(batch._replace(targets={"objects": _padded(objects)}), problems)


class BoxEvaluationLoader(EvaluationLoader):
    """Yields batches of uncropped images for evaluating a detector.

    The target `truth` holds boxes in the original images' pixels, and `sizes` holds each image's
    (height, width) before and after resizing.
    """

    def _load(self, indices: range) -> Loaded:
        if not self.split.objects:
            return super()._load(indices)
        objects = [torch.zeros(0, 5)] * len(indices)
        sizes = torch.ones(len(indices), 2, 2, dtype=torch.int64)

        def whole(sample: int, row: int) -> Tensor:
            photo = self.preprocessing.open(self.split.store, row)
            pixels, placement = placed(self.preprocessing, photo)
            objects[sample] = _in_input(self.split.objects[row], placement)
            sizes[sample] = torch.tensor([placement.source, placement.zoomed])
            return pixels

        batch, problems = self._read(np.array(indices), whole)
        truth = _padded([torch.from_numpy(self.split.objects[self.split.row(n)]) for n in indices])
        targets = {"objects": _padded(objects), "truth": truth, "sizes": sizes}
        batch = batch._replace(targets=targets)
        assert self.prepare
        return Loaded(self.prepare(batch, Position(0, None, indices)), problems)


class BoxTargets(Targets):
    """Builds FCOS's training targets, by assigning true boxes to feature map locations.

    For detection, a dataset's `labels` hold each image's number of objects of each class.
    """

    targets = TargetKind.OBJECTS
    training_loader = BoxTrainingLoader
    evaluation_loader = BoxEvaluationLoader

    @classmethod
    def adapt_preprocessing(cls, preprocessing: Preprocessing, settings: Settings) -> Preprocessing:
        whole = settings["DATA.RESIZE"] or "pad"
        return replace(preprocessing, crop_pct=None, pads=False, whole=whole)

    @functools.cached_property
    def _locations(self) -> Tensor:
        return locations_of(self.task.arch)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Return the batch with its boxes turned into fixed-shape, per-location FCOS targets."""
        targets = dict(batch.targets)
        if "objects" not in targets:  # A blank or synthetic image is one object of its class.
            size = torch.tensor(self.task.arch.img_size)
            labels = targets.pop("labels").reshape(len(batch.images), -1)[:, :1].float()
            box = torch.cat([0 * size, size.flip(0)]).expand(len(labels), 4)
            targets["objects"] = torch.cat([box, labels], 1)[:, None]
            if position.step is None:
                targets["truth"] = torch.cat([box, 0 * labels, labels], 1)[:, None].double()
                targets["sizes"] = size.expand(len(labels), 2, 2).clone()
        objects = targets.pop("objects")
        by_image = [assigned(self._locations, rows[:, :4], rows[:, 4].long()) for rows in objects]
        for name in by_image[0]:
            targets[name] = torch.stack([image[name] for image in by_image])
        return batch._replace(targets=targets)

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        counts = {
            name: dict(zip(self.task.classes, split.labels.sum(0).astype(int).tolist()))
            for name, split in splits.items()
            if split.objects
        }
        return {"objects": counts}

    def describe_crops(self, augmentation: Augmentation, epoch: Split) -> str:
        return "training zooms that by {:g} to {:g}x".format(*augmentation.zoom)

    def class_colours(self) -> dict[str, list[int]]:
        return {name: list(box_colour(index)) for index, name in enumerate(self.task.classes)}

    def preview(
        self, split: Split, index: int, augmentation: Augmentation, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        if not split.objects:
            return super().preview(split, index, augmentation, draws)
        preprocessing, row = self.task.preprocessing, split.row(index)
        pixels, placement = placed(preprocessing, preprocessing.open(split.store, row))
        whole = pixels, _in_input(split.objects[row], placement)
        crop = _augmented(split, row, Augmenter(augmentation, preprocessing), draws, 0)
        return outlined(*whole), outlined(*crop)

    def drawn(self, batch: Batch) -> Tensor:
        """Return a batch's first images for TensorBoard, with their assigned target boxes drawn."""
        batch = batch.take(slice(DRAWN)).map(Tensor.cpu)
        rows = torch.cat([batch.targets["boxes"], batch.targets["classes"][..., None]], 2)
        learned = (image[image[:, 4] >= 0].unique(dim=0) for image in rows)
        return torch.stack([outlined(*pair) for pair in zip(batch.images, learned)])
