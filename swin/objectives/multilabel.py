"""The task of giving each image any number of tags."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin.data.batch import Batch
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.objectives import analysis, metrics
from swin.objectives.base import Metric, Records, ReportSection, Task
from swin.objectives.columns import ColumnObjective
from swin.objectives.parts import LOSS
from swin.objectives.temperature import TemperatureScaled, fit_temperature


class Multilabel(TemperatureScaled, ColumnObjective):
    """Trains by binary cross-entropy, and fits each tag's threshold on the validation images."""

    metrics = {
        "map": Metric("mAP"),
        "macro_f1": Metric("macro F1"),
        "auroc": Metric("AUROC"),
        "loss": LOSS,
    }
    targets = TargetKind.TAGS
    offers = ColumnObjective.offers | {"balancing", "probe", "resizing"}
    positive_weights: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.thresholds = [0.5] * len(task.classes)
        self.register_buffer("positive_weights", torch.ones(len(task.classes)), persistent=False)

    def fit_targets(self, labels: np.ndarray) -> None:
        if self.task.balances_loss:
            negatives, positives = ((labels == value).sum(0).clip(min=1) for value in (0, 1))
            self.positive_weights = torch.from_numpy(negatives / positives).float()

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        """Return the mean weight of an image's tags, as a user's loss has no term for each."""
        values = batch.targets["values"][:, side]
        return (1 + values * (self.positive_weights - 1)).mean(1)

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Weigh each image by its rarest tag, where having no tag counts as a tag."""
        has = np.column_stack([labels == 1, ~(labels == 1).any(1)])
        return (has / has.sum(0).clip(min=1)).max(1)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "thresholds": self.thresholds}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        self.thresholds = list(state.get("thresholds", self.thresholds))

    def elementwise_loss(self, outputs: Tensor, values: Tensor) -> Tensor:
        smoothing = self.task.label_smoothing
        soft = values * (1 - smoothing) + smoothing / 2
        # PopTorch computes `logsigmoid` as the log of the sigmoid, which overflows.
        losses = soft * F.softplus(-outputs) + (1 - soft) * F.softplus(outputs)
        return losses * (1 + values * (self.positive_weights - 1))

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        records = self._records(outputs, self.plain_targets(batch, 0))
        return {**records, "logits": outputs} if self.task.calibrates else records

    def _records(self, logits: Tensor, targets: Tensor) -> Records:
        losses = _cross_entropy(logits / self.temperature, targets)
        return {"loss": losses.mean(1), "targets": targets, "outputs": self.answers(logits)}

    def answers(self, outputs: Tensor) -> Tensor:
        return (outputs.double() / self.temperature).sigmoid()

    def outputs_for(self, answers: Tensor) -> Tensor:
        return (answers.logit(1e-15) * self.temperature).float()

    def average_with(self, others: Sequence[Multilabel]) -> None:
        named = [dict(zip(other.task.classes, other.thresholds)) for other in (self, *others)]
        self.thresholds = [float(np.mean([n[tag] for n in named])) for tag in self.task.classes]

    def confidence(self, output: Tensor) -> float:
        return float(self._confidences(self.answers(output).numpy()))

    def _confidences(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of each image's least certain decision, for or against a tag."""
        return np.where(probabilities >= self.thresholds, probabilities, 1 - probabilities).min(-1)

    def report(self, records: Records, split: Split) -> ReportSection:
        section = super().report(records, split)
        targets, probabilities = records["targets"].numpy(), records["outputs"].numpy()
        is_right = ((probabilities >= self.thresholds) == targets) | np.isnan(targets)
        plots = {
            "coverage": analysis.coverage(is_right.all(1), self._confidences(probabilities)),
            "rankings": analysis.rankings(
                (self.task.classes[column], tags == 1, scores)
                for column, tags, scores in self.known_pairs(records)
            ),
        }
        return section._replace(values={**section.values, **plots})

    def calibrate(self, records: Records) -> None:
        if self.task.calibrates:
            logits, tags = records["logits"].double(), records["targets"].double()
            self.temperature = fit_temperature(
                lambda temperature: _cross_entropy(logits / temperature, tags).sum()
            )
            records.update(self._records(records["logits"], records["targets"]))
        self.thresholds = [0.5] * len(self.thresholds)
        for column, targets, scores in self.known_pairs(records):
            if 0 < targets.sum() < len(targets):
                self.thresholds[column] = metrics.best_threshold(targets == 1, scores)

    def column_scores(self, records: Records) -> dict[int, dict[str, float]]:
        by_column = {}
        has_positives = bool((records["targets"] == 1).any())
        for column, targets, scores in self.known_pairs(records):
            if has_positives and not targets.any():  # Its precision and recall are undefined.
                continue
            by_column[column] = {
                "map": 100 * metrics.average_precision(targets == 1, scores),
                "macro_f1": 100 * metrics.f1(targets == 1, scores >= self.thresholds[column]),
            }
            if 0 < targets.sum() < len(targets):
                by_column[column]["auroc"] = 100 * metrics.auroc(targets == 1, scores)
        return by_column

    def describe_label(self, label: Any) -> str:
        return " ".join(name for name, tag in zip(self.task.classes, label) if tag == 1) or "none"

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        """Return the most probable tags, and as `labels` all that reach their thresholds."""
        pairs = list(zip(self.task.classes, self.answers(output).tolist()))
        best = sorted(pairs, key=lambda pair: -pair[1])[:top_k]
        return {
            "labels": [name for (name, p), least in zip(pairs, self.thresholds) if p >= least],
            "predictions": [{"label": name, "probability": p} for name, p in best],
        }

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        separator = "|" if any(" " in name for name in self.task.classes) else " "
        labels = separator.join(self.postprocess(output, 1)["labels"])
        return [("labels", labels), *zip(self.task.classes, self.answers(output).tolist())]


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each tag's loss, which is 0 where its target is NaN."""
    known = (~targets.isnan()).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), known, reduction="none")
