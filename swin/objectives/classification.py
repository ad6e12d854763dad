"""The task of giving each image one class."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin.data import imagenet
from swin.data.batch import Batch
from swin.data.split import Split
from swin.objectives import metrics
from swin.objectives.base import TEMPLATES, TemperatureScaled, fit_temperature
from swin.objectives.parts import LOSS, Metric, Records, ReportSection, Task

log = logging.getLogger(__name__)

_MOST_PROBABILITIES = 50_000_000  # images x classes that are kept for AUROC: ImageNet's
_MOST_CLASSES = 50_000  # for AUROC; one model with more is evaluated in chunks, without it


class Classification(TemperatureScaled):
    """Trains by cross-entropy, with label smoothing, mixup and optional class weights."""

    offers = TemperatureScaled.offers | {"class_logits", "balancing", "probe", "resizing"}
    metrics = {
        "top1": Metric("top-1"),
        "top5": Metric("top-5"),
        "balanced_accuracy": Metric("balanced", is_class_mean=True),
        "macro_f1": Metric("macro F1", is_class_mean=True),
        "auroc": Metric("AUROC", is_class_mean=True),
        "loss": LOSS,
    }
    widest_row = 1000  # the most classes whose probabilities `as_row` lists
    class_weights: Tensor | None

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.register_buffer("class_weights", None, persistent=False)

    def fit_targets(self, labels: np.ndarray) -> None:
        if self.task.balances_loss:
            self.class_weights = torch.from_numpy(self._balanced_weights(labels)).float()

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        return self._balanced_weights(labels)[labels]

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        assert self.class_weights is not None
        return self.class_weights[batch.targets["labels"][:, side]]

    def _balanced_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return inverse-frequency class weights, scaled so that their mean over images is 1."""
        counts = np.bincount(labels, minlength=len(self.task.classes))
        return len(labels) / np.count_nonzero(counts) / counts.clip(min=1)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        log_probabilities = outputs.log_softmax(-1)
        mean = log_probabilities.mean(-1) if self.task.label_smoothing else None
        chosen = log_probabilities.gather(1, batch.targets["labels"])
        return self._cross_entropy(chosen, mean, batch)

    def _cross_entropy(self, chosen: Tensor, mean: Tensor | None, batch: Batch) -> Tensor:
        """Return each sample's cross-entropy, with mixup, label smoothing and any class weights.

        `chosen` is [samples, 2]: the log-probabilities of a sample's label and its mixup partner's.
        `mean` is the mean log-probability over all classes, or None without label smoothing.
        """
        first, partner = batch.lam, 1 - batch.lam
        smoothing = self.task.label_smoothing
        if self.class_weights is not None:
            weights = self.class_weights[batch.targets["labels"]]
            first, partner = first * weights[:, 0], partner * weights[:, 1]
            mean = None if mean is None else mean * (first + partner)
        likelihood = first * chosen[:, 0] + partner * chosen[:, 1]
        return -likelihood if mean is None else -((1 - smoothing) * likelihood + smoothing * mean)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        classes = outputs.shape[1]
        keeps_all = classes <= _MOST_CLASSES and images * classes <= _MOST_PROBABILITIES
        records = self._records(outputs, batch.targets["labels"][:, 0], keeps_all)
        return {**records, "logits": outputs} if keeps_all and self.task.calibrates else records

    def _records(self, logits: Tensor, labels: Tensor, keeps_all: bool) -> Records:
        outputs = logits / self.temperature
        best_five = outputs.topk(min(5, outputs.shape[1])).indices
        records = {
            "label": labels,
            "predicted": outputs.argmax(1),
            "confidence": outputs.softmax(1).amax(1),
            "loss": -outputs.log_softmax(1).gather(1, labels[:, None])[:, 0],
            "among_five": (best_five == labels[:, None]).any(1),
        }
        if keeps_all:
            records["probabilities"] = outputs.double().softmax(1)
        return records

    def calibrate(self, records: Records) -> None:
        """Fit the softmax temperature on the validation `records`, and update them in place.

        Nothing is fitted unless TEST.CALIBRATE is set and the records hold the logits.
        """
        if "logits" in records:
            logits, labels = records["logits"].double(), records["label"]
            self.temperature = fit_temperature(
                lambda temperature: F.cross_entropy(logits / temperature, labels, reduction="sum")
            )
            records.update(self._records(records["logits"], labels, keeps_all=True))
        elif self.task.calibrates:
            log.info("TEST.CALIBRATE fits no temperature, as there are too many logits to keep.")

    def summarize(self, records: Records) -> dict[str, float]:
        labels, predicted = records["label"].numpy(), records["predicted"].numpy()
        hits = {"top1": labels == predicted}
        if len(self.task.classes) > 5:
            hits["top5"] = hits["top1"] | records["among_five"].numpy()
        scores = super().summarize(records)
        scores.update({name: 100 * int(hit.sum()) / len(labels) for name, hit in hits.items()})
        scores["balanced_accuracy"] = 100 * metrics.balanced_accuracy(labels, predicted)
        scores["macro_f1"] = 100 * metrics.macro_f1(labels, predicted)
        present = np.unique(labels)
        if "probabilities" in records and len(present) > 1:  # each class against the rest
            columns = records["probabilities"].numpy().T
            areas = [metrics.auroc(labels == n, columns[n]) for n in present]
            scores["auroc"] = 100 * float(np.mean(areas))
        return scores

    def class_sizes(self, records: Records) -> np.ndarray:
        return np.bincount(records["label"].numpy(), minlength=len(self.task.classes))

    def out_of_fold_rows(self, records: Records, split: Split) -> Iterator[list[tuple[str, Any]]]:
        """Yield each image's (header, value) pairs for a cross-validation's predictions.csv.

        The true class has the header `label`, and the predicted class `prediction`.
        """
        for (_, label), (_, predicted), *rest in super().out_of_fold_rows(records, split):
            yield [("label", label), ("prediction", predicted), *rest]

    def report(self, records: Records, split: Split) -> ReportSection:
        fields = [records[name].numpy() for name in ("index", "label", "predicted", "confidence")]
        outcomes = metrics.Outcomes(*fields)
        classes = self.task.classes
        # An ImageNet class is described by a list of synonyms, of which the first will do.
        names = [a if a == b else a.split(",")[0] for a, b in zip(self._names, classes)]
        rows: list[Any] = [("path", "label", "prediction", "probability", "correct")]
        for index, label, predicted, confidence in zip(*fields):
            answer = classes[predicted], f"{confidence:.6f}", int(label == predicted)
            rows.append((split.location(index), classes[label], *answer))
        values = {
            "outcomes": outcomes,
            "classes": outcomes.per_class(),
            "names": names,
            "temperature": self.temperature,
            "coverage": metrics.coverage(outcomes.correct, outcomes.confidence),
            "rankings": [],
        }
        if len(classes) == 2 and "probabilities" in records:
            columns = enumerate(records["probabilities"].numpy().T)
            values["rankings"] = metrics.rankings(
                (names[label], outcomes.labels == label, scores) for label, scores in columns
            )
        return ReportSection(TEMPLATES / "classification.html", values, rows)

    def topk(self, output: Tensor, count: int) -> list[tuple[int, float]]:
        """Return the most probable classes' indices, each with its probability."""
        best = (output / self.temperature).softmax(0).topk(min(count, len(output)))
        return list(zip(best.indices.tolist(), best.values.tolist()))

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        best = self.topk(output, top_k)
        return {"predictions": [{"label": self._names[n], "probability": p} for n, p in best]}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        classes = self.task.classes
        best, probability = self.topk(output, 1)[0]
        if len(classes) > self.widest_row:
            return [("label", classes[best]), ("probability", probability)]
        every = sorted(self.topk(output, len(classes)))
        return [("label", classes[best]), *((classes[n], p) for n, p in every)]

    def answers(self, outputs: Tensor) -> Tensor:
        return (outputs.double() / self.temperature).softmax(-1)

    def outputs_for(self, answers: Tensor) -> Tensor:
        return (answers.clamp(min=1e-300).log() * self.temperature).float()

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        return {"probabilities": output.softmax(0)}

    def confidence(self, output: Tensor) -> float:
        return self.topk(output, 1)[0][1]

    def top_output(self, output: Tensor) -> int:
        return self.topk(output, 1)[0][0]

    @cached_property
    def _names(self) -> list[str]:
        return imagenet.readable(self.task.classes)
