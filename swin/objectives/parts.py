"""The parts of a task that run on the host: its targets, its evaluator and its predictor.

The defaults suit a task with one output vector for each image. `Objective` joins these three parts
with the head and the loss.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
    Tuple,
)

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Batch, Position
from swin.data.images.decode import LazyImage
from swin.data.loader import EvaluationLoader, TrainingLoader
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Augmenter, Draws
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import Preprocessing
from swin.engine.base import Infer
from swin.errors import InputError
from swin.model.architecture import Architecture
from swin.utils.outputs import Outputs

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> a value for each sample
Records = Dict[str, Tensor]  # each has a row for each image, so batches and ranks concatenate
Flips = Sequence[Tuple[int, ...]]  # for each flipped view, the dimensions of a batch to reverse
Settings = Mapping[str, Any]  # the values of an objective's `config_keys`
Writer = Callable[["Sample", Any], str]  # writes an image's output, and returns the file's path


class Sample(NamedTuple):
    """One input image of `swin predict`: its path, a unique name, and its preprocessed forms."""

    path: str | None  # None for an image in memory
    name: str  # a relative path that is unique among the command's images
    views: Sequence[Any]  # as each model of an ensemble is to see it


class Metric(NamedTuple):
    """Describes how a score is shown, compared and given a confidence interval."""

    title: str
    higher_is_better: bool = True
    form: str = "{:.2f}%"  # one that ends in % marks a percentage, from 0 to 100
    is_class_mean: bool = False  # a rare class weighs as much in it as a common one
    highest: float = math.inf

    def show(self, value: float, interval: Sequence[float] | None = None) -> str:
        """Format a score, followed by its confidence interval if it has one."""
        bounds = ", ".join(self.form.format(bound).rstrip("%") for bound in interval or ())
        return self.form.format(value) + (f" [{bounds}]" if bounds else "")


LOSS = Metric("loss", higher_is_better=False, form="{:.4f}")


class Pictures(NamedTuple):
    """Visualizations of a few evaluated images, such as truth and prediction, for display."""

    name: str
    images: Tensor  # uint8 [images * views, channels, height, width]
    captions: Sequence[str]  # one for each view


class ReportSection(NamedTuple):
    """A task's part of `eval --report`: an HTML template, its values, and the CSV file's rows."""

    # Jinja source, or its file. Beside `values`, it may use `split`, `pictures`, `picture(tensor)`,
    # and `thumbnail(index)` and `labelled(index)` for an image of the split.
    template: str | Path
    values: Mapping[str, Any]
    rows: Iterable[Iterable[Any]]  # of predictions.csv, the header first


@dataclass(frozen=True)
class Task:
    """The settings from which an objective is built."""

    classes: Sequence[str]  # the names of the head's outputs
    mixing: Mixing = Mixing()
    label_smoothing: float = 0.0
    loss: Loss | None = None  # the user's, which replaces the task's loss
    balances_loss: bool = False
    preprocessing: Preprocessing = Preprocessing((224, 224), 3, (0.0,) * 3, (1.0,) * 3)
    arch: Architecture = Architecture()
    settings: Settings = field(default_factory=dict)
    calibrates: bool = False  # with a temperature, if the task gives probabilities


class Targets:
    """The part of a task that turns a dataset's labels into the targets that the loss needs."""

    task: Task
    targets = TargetKind.CLASS  # what the data must give for each image
    training_loader = TrainingLoader
    evaluation_loader = EvaluationLoader

    @classmethod
    def adapt_preprocessing(cls, preprocessing: Preprocessing, settings: Settings) -> Preprocessing:
        """Return `preprocessing`, which suits a classifier, adjusted for this task's `settings`."""
        return preprocessing

    def fit_targets(self, labels: np.ndarray) -> None:
        """Compute any statistics of the training labels. It is called before the first update."""

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's relative chance of being drawn by `TRAIN.BALANCE sampler`."""
        return np.ones(len(labels))

    def epoch_of(self, split: Split) -> Split:
        """Return the training dataset `split` as one epoch draws it, which may repeat images."""
        return split

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Return the batch with the targets that the loss needs. It runs after mixup and CutMix.

        `position` gives the seed, step and sample indices, for random targets. In pipeline
        parallelism, the batch's images are empty on all stages but the first.
        """
        return batch

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        """Return a dummy batch shaped like the loader's, to compile or warm up the model on.

        `shape` is one image's shape, and `branches` the number of stochastic-depth mask entries for
        each sample.
        """
        batch = Batch.blank(samples, shape, branches, dtype)
        return self.prepare(batch, Position(0, 0, range(samples)))

    def batch_of(self, labels: np.ndarray) -> Batch:
        """Return an evaluation batch with the targets for `labels`, and with empty images."""
        batch = Batch.blank(len(labels), (0, 0, 0)).with_labels(labels)
        return self.prepare(batch, Position(0, None, range(len(labels))))

    def is_labelled(self, labels: np.ndarray) -> np.ndarray:
        """Return an [images, outputs] mask of where `labels` has a regression target or a class.

        For regression it is True where the label is not NaN, and otherwise where it is above 0.
        """
        return ~np.isnan(labels) if self.targets == TargetKind.NUMBERS else labels > 0

    def describe_label(self, label: Any) -> str:
        """Format one image's label as text: its class name, or its comma-separated values."""
        if np.ndim(label) == 0:
            return self.task.classes[label]
        return ", ".join(f"{value:g}" for value in label)

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        """Return the fields that this task adds to `swin data --json`."""
        return {}

    def describe_crops(self, augmentation: Augmentation, epoch: Split) -> str:
        """Return a phrase on how training crops images, for the run's summary, or "" for none."""
        least, most = augmentation.crop_scale
        return f"training takes random crops of {least:.0%} to {most:.0%}" if least < 1 else ""

    def class_colours(self) -> dict[str, list[int]]:
        """Return {class name: RGB colour} for drawing masks or boxes; empty for other tasks."""
        return {}

    def preview(
        self, split: Split, index: int, augmentation: Augmentation, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """Return image `index` of the dataset `split` twice: as evaluated, and as augmented.

        `draws` supplies the augmentation's random numbers. A corrupt image raises Unreadable.
        """
        preprocessing = self.task.preprocessing
        plain = preprocessing.load(split.store, split.row(index))
        if split.store.is_synthetic:
            return plain, plain
        augmenter = Augmenter(augmentation, preprocessing)
        augmented = augmenter.one(preprocessing.open(split.store, split.row(index)), draws, 0)
        return plain, augmenter.finish(augmented[None], draws)[0]

    def drawn(self, batch: Batch) -> Tensor:
        """Return a training batch's images for TensorBoard, with any masks or boxes drawn on."""
        return batch.images


class Predictor:
    """The part of a task that turns the model's outputs into predictions, and averages them."""

    task: Task
    images_at_once = 32  # the most that `predict` decodes before it runs the model
    class_axis = -1  # of a batch of `answers`
    averages = False  # it has `answers` and `outputs_for`, for ensembles and --tta
    has_confidence = False  # it has `confidence`, for --min-confidence

    # The options of the current call to `predict`
    top_k = 5  # the most classes that `postprocess` will be asked for
    min_confidence = 0.0
    keeps_probabilities = False  # `postprocess` is to give those of each pixel

    @staticmethod
    def view(preprocessing: Preprocessing, photo: LazyImage) -> Any:
        """Preprocess one image into an input of `predict`, by default a tensor of its pixels.

        A corrupt image raises Unreadable.
        """
        return preprocessing.pixels(photo)

    def predict(self, infer: Infer, views: Sequence[Any], batch_size: int) -> Iterable[Any]:
        """Run the model (`infer`) on preprocessed images (`views`), and return an output each."""
        return infer(torch.stack(list(views)))

    def postprocess(self, output: Any, top_k: int) -> dict[str, Any]:
        """Convert the model's output for one image to the result dict that the user receives."""
        return {"values": dict(zip(self.task.classes, output.tolist()))}

    def as_row(self, output: Any) -> list[tuple[str, Any]]:
        """Return one image's row of the `predict --wide` table, as (header, value) pairs."""
        return list(self.postprocess(output, 1)["values"].items())

    def csv_rows(self, name: str | None, result: Mapping[str, Any]) -> list[Any]:
        """Return the header and the rows for the image `name` in the file of `predict --csv`.

        `result` comes from `postprocess`. An empty list tells the caller to use `as_row` instead.
        """
        if "predictions" not in result:
            return []
        rows: list[Any] = [
            (name, rank, best["label"], f"{best['probability']:.6f}")
            for rank, best in enumerate(result["predictions"], 1)
        ]
        return [("path", "rank", "label", "probability"), *(rows or [(name, "", "", "")])]

    def as_json(
        self, result: dict[str, Any], output: Any, files: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the dict that `predict --json` prints for one image; by default `result` itself.

        `files` maps a command-line flag, such as `masks`, to the file written for this image.
        """
        return result

    def describe_result(self, result: Mapping[str, Any]) -> list[str]:
        """Return the lines that `swin predict` prints for one image, given its `as_json` dict."""
        if "values" in result:
            return [f"{value:10.5g}  {name}" for name, value in result["values"].items()]
        lines = [f"{best['probability']:7.2%}  {best['label']}" for best in result["predictions"]]
        if lines and "labels" in result:
            lines.append(f"labels: {', '.join(result['labels']) or 'none'}")
        return lines or ["no answer: its confidence is below --min-confidence"]

    def file_writer(self, flag: str, path: Path, outputs: Outputs) -> ContextManager[Writer]:
        """Return a context manager that yields a function to save each prediction under `path`.

        `flag` names the `predict` option that asked for the files, such as `masks` or `boxes`.
        `outputs` checks and opens the command's output files.
        """
        raise NotImplementedError

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        """Postprocess one image's head output into an end-to-end ONNX export's named outputs.

        `source` and `zoomed` are the image's (height, width) before and after resizing. Any output
        scaling is already in the head. This default raises InputError, as a task must override it.
        """
        raise InputError("--end-to-end needs a task that overrides `reported`. Leave it out.")

    def confidence(self, output: Any) -> float:
        """Return the probability that the model gives to its prediction for one image."""
        raise NotImplementedError

    def abstains(self, output: Any) -> bool:
        """Return whether an image gets no prediction, as it is below `min_confidence`."""
        return self.min_confidence > 0 and self.confidence(output) < self.min_confidence

    def top_output(self, output: Tensor) -> int:
        """Return the index of the class or other output that a saliency heat map should explain."""
        return int(output.argmax())

    def answers(self, outputs: Tensor) -> Tensor:
        """Convert raw model outputs to values that can be averaged, such as probabilities."""
        raise NotImplementedError

    def outputs_for(self, answers: Tensor) -> Tensor:
        """Convert averaged predictions, such as probabilities, back to float32 model outputs."""
        raise NotImplementedError

    def average_with(self, others: Sequence[Any]) -> None:
        """Average any decision thresholds, in place, with those of an ensemble's other models."""

    def unflipped(self, answers: Tensor, dimensions: tuple[int, ...]) -> Tensor:
        """Undo a test-time flip along `dimensions` in the predictions, if they are spatial."""
        return answers

    def over_flips(self, infer: Infer, flips: Flips) -> Infer:
        """Wrap the model call `infer` to average its predictions over images and their flips.

        This is test-time augmentation. Each entry of `flips` lists the batch dimensions to reverse.
        """
        if not flips:
            return infer

        def averaged(images: Tensor) -> Tensor:
            views = [self.answers(infer(images))]
            for dimensions in flips:
                flipped = self.answers(infer(images.flip(dimensions)))
                views.append(self.unflipped(flipped, dimensions))
            return self.outputs_for(torch.stack(views).mean(0))

        return averaged


class Evaluator(Targets, Predictor):
    """The part of a task that compares outputs with targets, for scores and for the report."""

    metrics: Mapping[str, Metric] = {"loss": LOSS}  # `best.pth` follows the first
    needs_targets = False  # the model's `infer` reads the targets too
    unscored_records: Sequence[str] = ("model_output",)  # large ones that `summarize` never reads
    # Records with any number of rows for each image, each with the record that counts those rows
    ragged_records: Mapping[str, str] = {}

    def evaluate_batch(
        self, infer: Infer, batch: Batch, images: int, batch_size: int, draws: bool
    ) -> tuple[Records, Pictures | None]:
        """Run the model (`infer`) on a batch, and return (per-image results, visualizations).

        Samples of weight 0 are left out. `images` is the size of the whole dataset, and
        `batch_size` the most that `infer` takes at once. Visualizations are None unless `draws` is
        set and the task has any.
        """
        # Sharded ranks call the model together, so it runs even if no sample counts.
        outputs = infer(batch.images, batch.targets) if self.needs_targets else infer(batch.images)
        counts = batch.weights > 0
        if not counts.any():
            return {}, None
        if not counts.all():
            outputs = outputs[counts]
            batch = batch.take(counts)
        pictures = self.visualize(outputs, batch) if draws else None
        return {**self.accumulate(outputs, batch, images), "model_output": outputs}, pictures

    def evaluation_cost(self, split: Split) -> int:
        """Return about how many images or crops the model must process to evaluate a dataset."""
        return len(split)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        """Return the named per-image tensors of a batch from which metrics are later computed.

        `images` is the number of images in the whole evaluation dataset.
        """
        raise NotImplementedError

    def calibrate(self, records: Records) -> None:
        """Fit any decision thresholds or temperature on the per-image validation results.

        `records` is updated in place to match. Training calls this before `summarize`.
        """

    def summarize(self, records: Records) -> dict[str, float]:
        """Return {metric name: value}, computed from the per-image evaluation results `records`."""
        return {"loss": float(records["loss"].double().mean())}

    def cross_fit(self, records: Records) -> None:
        """Redo the decisions in `records`, in place, with cross-validated decision thresholds.

        This avoids optimistic scores when the thresholds were fitted on the images being scored. A
        task without thresholds does nothing.
        """

    def class_sizes(self, records: Records) -> np.ndarray:
        """Return each class's support: its number of ground-truth images, pixels or objects.

        `records` holds the results of each evaluated image. Regression returns an empty array.
        """
        return np.zeros(0)

    def select(self, records: Records, rows: np.ndarray) -> Records:
        """Return the per-image results `records` of the images at indices `rows` (may repeat)."""
        selected = {}
        for name, tensor in records.items():
            counts = self.ragged_records.get(name)
            chosen = rows_of_runs(records[counts].numpy(), rows) if counts else rows
            selected[name] = tensor[torch.from_numpy(chosen)]
        return selected

    def details(self, records: Records) -> dict[str, Any]:
        """Return what `eval --json` prints beside the metrics, such as scores by class."""
        return {}

    def visualize(self, outputs: Tensor, batch: Batch) -> Pictures | None:
        """Return pictures of an evaluated batch and its outputs, or None if the task has none."""
        return None

    def report(self, records: Records, split: Split) -> ReportSection:
        """Return the task's part of the evaluation report, from the per-image results `records`.

        `records["index"]` holds each image's index in the evaluated dataset, `split`.
        """
        losses = [records["loss"].tolist()] if "loss" in records else []
        rows = zip(map(split.location, records["index"].tolist()), *losses)
        return ReportSection("", {}, [("path", "loss") if losses else ("path",), *rows])

    def out_of_fold_rows(self, records: Records, split: Split) -> Iterator[list[tuple[str, Any]]]:
        """Yield each image's (header, value) pairs for a cross-validation's predictions.csv."""
        for index, output in zip(records["index"].tolist(), records["model_output"]):
            yield [("target", self.describe_label(split.labels[index])), *self.as_row(output)]


def rows_of_runs(lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the element indices of the `chosen` segments of an array cut into given `lengths`.

    For example, lengths [2, 3, 1] and chosen [2, 0] give [5, 0, 1].
    """
    shifts = lengths.cumsum()[chosen] - lengths[chosen].cumsum()
    return np.arange(lengths[chosen].sum()) + shifts.repeat(lengths[chosen])
