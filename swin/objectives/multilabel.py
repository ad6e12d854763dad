"""The task of giving each image any number of tags."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin.data.batch import Batch
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.objectives import metrics
from swin.objectives.base import TemperatureScaled, fit_temperature
from swin.objectives.columns import ColumnObjective
from swin.objectives.parts import LOSS, Metric, Records, ReportSection, Task

_FOLDS = 5  # over which the thresholds are cross-fitted


class Multilabel(TemperatureScaled, ColumnObjective):
    """Trains by binary cross-entropy, and fits each tag's threshold on the validation images."""

    metrics = {
        "map": Metric("mAP", is_class_mean=True),
        "macro_f1": Metric("macro F1", is_class_mean=True),
        "auroc": Metric("AUROC", is_class_mean=True),
        "loss": LOSS,
    }
    targets = TargetKind.TAGS
    offers = ColumnObjective.offers | {"balancing", "probe", "resizing"}
    positive_weights: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.thresholds = [0.5] * len(task.classes)
        self.cross_fits = True
        self.register_buffer("positive_weights", torch.ones(len(task.classes)), persistent=False)

    def fit_targets(self, labels: np.ndarray) -> None:
        if self.task.balances_loss:
            negatives, positives = ((labels == value).sum(0).clip(min=1) for value in (0, 1))
            self.positive_weights = torch.from_numpy(negatives / positives).float()

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        """Return each image's class-balancing weight for a user-supplied loss: its tags' mean.

        `side` 0 uses each image's own tags, and 1 those of its mixup partner.
        """
        values = batch.targets["values"][:, side]
        return (1 + values * (self.positive_weights - 1)).mean(1)

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's sampling weight: 1 / the number of images with its rarest tag.

        `labels` is [images, tags]. Having no tag counts as one more tag.
        """
        has = np.column_stack([labels == 1, ~(labels == 1).any(1)])
        return (has / has.sum(0).clip(min=1)).max(1)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "thresholds": self.thresholds, "cross_fits": self.cross_fits}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore the temperature and the tags' decision thresholds from a checkpoint's `state`.

        If the stored temperature is not used, the thresholds are converted to give equal decisions.
        """
        super().load(state)
        if "thresholds" in state:
            self.thresholds = list(state["thresholds"])
            self.cross_fits = state.get("cross_fits", False)
        if (stored := state.get("temperature", 1.0)) != self.temperature:
            logits = torch.tensor(self.thresholds, dtype=torch.float64).logit() * stored
            self.thresholds = self.answers(logits).tolist()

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
        outputs = self.answers(logits)
        chosen = torch.from_numpy(outputs.numpy() >= self.thresholds)
        return {"loss": losses.mean(1), "targets": targets, "outputs": outputs, "chosen": chosen}

    def answers(self, outputs: Tensor) -> Tensor:
        return (outputs.double() / self.temperature).sigmoid()

    def outputs_for(self, answers: Tensor) -> Tensor:
        return (answers.logit(1e-15) * self.temperature).float()

    def average_with(self, others: Sequence[Multilabel]) -> None:
        named = [dict(zip(other.task.classes, other.thresholds)) for other in (self, *others)]
        self.thresholds = [float(np.mean([n[tag] for n in named])) for tag in self.task.classes]

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        probabilities = output.sigmoid()
        is_chosen = probabilities >= torch.tensor(self.thresholds)
        return {"probabilities": probabilities, "labels": is_chosen}

    def confidence(self, output: Tensor) -> float:
        probabilities = self.answers(output).numpy()
        return float(_confidences(probabilities, probabilities >= self.thresholds))

    def class_sizes(self, records: Records) -> np.ndarray:
        return (records["targets"] == 1).sum(0).numpy()

    def is_wrong(self, records: Records) -> np.ndarray:
        targets = records["targets"]
        return ((records["chosen"] != targets) & ~targets.isnan()).any(1).numpy()

    def describe_prediction(self, records: Records, row: int) -> str:
        return self.describe_label(records["chosen"][row].tolist())

    def report(self, records: Records, split: Split) -> ReportSection:
        section = super().report(records, split)
        confidences = _confidences(records["outputs"].numpy(), records["chosen"].numpy())
        plots = {
            "coverage": metrics.coverage(~self.is_wrong(records), confidences),
            "rankings": metrics.rankings(
                (self.task.classes[column], tags == 1, scores)
                for column, tags, scores in self.known_pairs(records)
            ),
        }
        return section._replace(values={**section.values, **plots})

    def calibrate(self, records: Records) -> None:
        """Fit each tag's threshold for the best F1 on the validation `records`, and update them.

        With TEST.CALIBRATE, a temperature for the logits is fitted first.
        """
        if self.task.calibrates:
            logits, tags = records["logits"].double(), records["targets"].double()
            self.temperature = fit_temperature(
                lambda temperature: _cross_entropy(logits / temperature, tags).sum()
            )
            records.update(self._records(records["logits"], records["targets"]))
        self.thresholds = self._fit_thresholds(records)
        records["chosen"] = torch.from_numpy(records["outputs"].numpy() >= self.thresholds)

    def _fit_thresholds(self, records: Records) -> list[float]:
        thresholds = [0.5] * len(self.task.classes)
        for column, targets, scores in self.known_pairs(records):
            if 0 < targets.sum() < len(targets):
                thresholds[column] = metrics.best_threshold(targets == 1, scores)
        return thresholds

    def cross_fit(self, records: Records) -> None:
        if not self.cross_fits:
            return
        groups, group = np.unique(records["split_group"].numpy(), return_inverse=True)
        folds = np.random.default_rng(0).permutation(len(groups))[group] % _FOLDS
        others = (self.select(records, np.flatnonzero(folds != fold)) for fold in range(_FOLDS))
        thresholds = np.array([self._fit_thresholds(part) for part in others])
        records["chosen"] = torch.from_numpy(records["outputs"].numpy() >= thresholds[folds])

    def column_scores(self, records: Records) -> dict[int, dict[str, float]]:
        by_column = {}
        has_positives = bool((records["targets"] == 1).any())
        decisions = self.known_pairs({**records, "outputs": records["chosen"]})
        for (column, targets, scores), (*_, chosen) in zip(self.known_pairs(records), decisions):
            if has_positives and not targets.any():  # Its precision and recall are undefined.
                continue
            by_column[column] = {
                "map": 100 * metrics.average_precision(targets == 1, scores),
                "macro_f1": 100 * metrics.f1(targets == 1, chosen == 1),
            }
            if 0 < targets.sum() < len(targets):
                by_column[column]["auroc"] = 100 * metrics.auroc(targets == 1, scores)
        return by_column

    def describe_label(self, label: Any) -> str:
        return " ".join(name for name, tag in zip(self.task.classes, label) if tag == 1) or "none"

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        """Return one image's `predictions` (its `top_k` tags) and `labels` (tags at threshold).

        `output` holds the image's logits. `labels` names each tag whose probability is at least
        that tag's decision threshold.
        """
        pairs = list(zip(self.task.classes, self.answers(output).tolist()))
        best = sorted(pairs, key=lambda pair: -pair[1])[:top_k]
        return {
            "labels": [name for (name, p), least in zip(pairs, self.thresholds) if p >= least],
            "predictions": [{"label": name, "probability": p} for name, p in best],
        }

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        probabilities = self.answers(output).numpy()
        return self._row(probabilities, probabilities >= self.thresholds)

    def out_of_fold_rows(self, records: Records, split: Split) -> Iterator[list[tuple[str, Any]]]:
        for index, *row in zip(*(records[n].numpy() for n in ("index", "outputs", "chosen"))):
            yield [("target", self.describe_label(split.labels[index])), *self._row(*row)]

    def _row(self, probabilities: np.ndarray, chosen: np.ndarray) -> list[tuple[str, Any]]:
        names = self.task.classes
        separator = "|" if any(" " in name for name in names) else " "
        labels = separator.join(name for name, is_chosen in zip(names, chosen) if is_chosen)
        return [("labels", labels), *zip(names, probabilities.tolist())]


def _confidences(probabilities: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return each image's confidence: the probability of its least certain yes/no tag decision.

    Both arrays have tags on the last axis. `chosen` is True where a tag is predicted present.
    """
    return np.where(chosen, probabilities, 1 - probabilities).min(-1)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the unreduced binary cross-entropy, which is 0 where a target is missing (NaN)."""
    known = (~targets.isnan()).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), known, reduction="none")
