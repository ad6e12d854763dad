"""The base class of a task, through which the engine trains, scores and reports it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.mixing import Mixing
from swin.engine.optim.optimizers import OptimizerRecipe
from swin.errors import InputError
from swin.model.architecture import Architecture, HeadSpec
from swin.model.geometry import Size
from swin.objectives.hooks import UpdateHook
from swin.utils import compat

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> a value for each sample
Records = Dict[str, Tensor]  # each has a row for each image, so batches and ranks simply join
Rows = Mapping[int, int]  # of a head: the index here -> the index in other weights

TEMPLATES = Path(__file__).parent / "templates"


class Metric(NamedTuple):
    """Says how a score is shown and compared."""

    title: str
    higher_is_better: bool = True
    form: str = "{:.2f}%"


LOSS = Metric("loss", higher_is_better=False, form="{:.4f}")


class Pictures(NamedTuple):
    """Views of some evaluated images, for TensorBoard and the report."""

    name: str
    images: Tensor  # uint8 [images * views, channels, height, width]
    captions: Sequence[str]  # one for each view


class Piece(NamedTuple):
    """The outputs for a rectangle of one image, from a head that has some at each pixel."""

    rows: slice
    columns: slice
    outputs: Tensor  # [classes, height, width]


class ReportSection(NamedTuple):
    """A task's part of `eval --report`."""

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
    loss: Loss | None = None  # the user's, in the place of the objective's own
    balances_loss: bool = False
    mean: Sequence[float] = (0.0,)  # of the model's input
    std: Sequence[float] = (1.0,)
    arch: Architecture = Architecture()
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the objective's `config_keys`
    calibrates: bool = False  # with a temperature, if the task gives probabilities


class Objective(nn.Module):
    """A task: its head, targets, loss, metrics, predictions and report section.

    `forward` and `infer` may be compiled for an IPU, so they keep shapes fixed and avoid `.item()`.
    """

    metrics: Mapping[str, Metric] = {"loss": LOSS}  # `best.pth` follows the first
    targets = TargetKind.CLASS  # what the data must give
    head: type[HeadSpec] = HeadSpec  # the linear head, or a subclass of `swin.model.Head`
    config_keys: Sequence[str] = ()  # those whose values it finds in `task.settings`
    works_with: Sequence[str] = ()  # config keys of features that only some tasks support

    # A backend or layout that cannot meet a need refuses the task.
    needs_images = False  # in the loss, which may be on another rank than the stem
    needs_targets = False  # in `infer`
    needs_host = False  # in every update, for `update_hook`

    averages = False  # it has `answers` and `outputs_for`, for ensembles and flipped views
    has_confidence = False  # it has `confidence`, for --min-confidence

    top_k = 5  # the most classes that `postprocess` will be asked for

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.mixing = task.mixing

    @classmethod
    def has_own_model_input(cls) -> bool:
        return cls.model_input is not Objective.model_input

    def fit_targets(self, labels: np.ndarray) -> None:
        """Compute any statistics of the training labels. It is called before the first update."""

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return how often `TRAIN.BALANCE sampler` is to draw each image, in any unit."""
        return np.ones(len(labels))

    def state(self) -> dict[str, Any]:
        """Return what the objective has fitted, as plain values for the checkpoint."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned. The mapping may be empty."""

    def update_hook(self, head: Any, recipe: OptimizerRecipe, keeps_ema: bool) -> UpdateHook:
        """Return the hook on each update. `head` is None on a rank that does not hold it."""
        return UpdateHook()

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        """Return an empty batch shaped like the loader's, to compile or warm up on."""
        batch = Batch.blank(samples, shape, branches, dtype)
        return self.prepare(batch, Position(0, 0, range(samples)))

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Make the targets that the loss needs. The loader calls this after mixing.

        On a pipeline's later stages, the images have no pixels.
        """
        return batch

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        """Return the stem's input: the normalized images, or those and a mask of patches."""
        return images

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        """Apply the head, and return each sample's training loss as float32 [samples]."""
        outputs = head(features).float()
        with compat.without_autocast(outputs.device.type):
            if self.task.loss is None:
                return self.loss(outputs, batch)
            own = self._users_loss(outputs, batch, 0)
            partner = self._users_loss(outputs, batch, 1)
            return batch.lam * own + (1 - batch.lam) * partner

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return each sample's loss, given the head's outputs."""
        raise NotImplementedError

    def plain_targets(self, batch: Batch, side: int) -> Tensor:
        """Return targets for a user's loss: each sample's own (0) or its mixup partner's (1)."""
        return batch.targets[:, side]

    def loss_weights(self, batch: Batch, side: int) -> Tensor:
        """Return what `TRAIN.BALANCE loss` multiplies each value of a user's loss by."""
        raise NotImplementedError

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """Return the outputs for `accumulate` and `postprocess`, as [samples, any width]."""
        return head(features)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        """Return what to keep of an evaluated batch. `images` is the size of the whole split."""
        return {"loss": self.loss(outputs, batch)}

    def accumulate_pieces(self, pieces: Iterable[Piece], batch: Batch) -> tuple[Records, Pictures]:
        """Stand in for `accumulate` and `visualize` on one image, if the head is `per_pixel`."""
        raise NotImplementedError

    def assemble(self, pieces: Iterable[Piece], size: Size) -> Tensor:
        """Return one image's output for `postprocess`, if the head is `per_pixel`."""
        raise NotImplementedError

    def calibrate(self, records: Records) -> None:
        """Fit thresholds or a temperature on validation records, and bring the records up to date.

        Training calls this before `summarize`.
        """

    def summarize(self, records: Records) -> dict[str, float]:
        """Return the value of each of `metrics` that these records can give."""
        return {"loss": float(records["loss"].double().mean())}

    def details(self, records: Records) -> dict[str, Any]:
        """Return what `eval --json` prints beside the metrics, such as scores by class."""
        return {}

    def drawn(self, batch: Batch) -> Tensor:
        """Return a training batch's images as TensorBoard is to show them."""
        return batch.images

    def visualize(self, outputs: Tensor, batch: Batch) -> Pictures | None:
        """Draw the first evaluated batch, if the task has something to show."""
        return None

    def report(self, records: Records, split: Split) -> ReportSection:
        """Return the task's section of the report. `records["index"]` points into the split."""
        rows = zip(map(split.location, records["index"].tolist()), records["loss"].tolist())
        return ReportSection("", {}, [("path", "loss"), *rows])

    def describe_label(self, label: Any) -> str:
        """Return one image's entry in a split's labels as text."""
        if np.ndim(label) == 0:
            return self.task.classes[label]
        return ", ".join(f"{value:g}" for value in label)

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        """Turn one image's output into its line of `predict --json`."""
        return {"values": dict(zip(self.task.classes, output.tolist()))}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        """Turn one image's output into its columns in `predict --wide`."""
        return list(self.postprocess(output, 1)["values"].items())

    def answers(self, outputs: Tensor) -> Tensor:
        """Turn outputs into what an ensemble averages, with a column for each of the classes."""
        raise NotImplementedError

    def outputs_for(self, answers: Tensor) -> Tensor:
        """Return the float32 outputs that give those `answers`."""
        raise NotImplementedError

    def average_with(self, others: Sequence[Any]) -> None:
        """Take the mean of what this and an ensemble's other objectives fitted for deciding."""

    def confidence(self, output: Tensor) -> float:
        """Return the probability that the model gives to its own answer for one image."""
        raise NotImplementedError

    def top_output(self, output: Tensor) -> int:
        """Return the index of the head's output that a heat map is to explain."""
        return int(output.argmax())

    def fold_into(self, head: nn.Module) -> None:
        """Change the head to give outputs in the user's units, and `state` to suit that head."""

    def adopt_rows(self, head: Any, rows: Rows, state: Mapping[str, Any]) -> None:
        """Convert the head's `rows`, which come from weights whose objective had that `state`."""

    def _users_loss(self, outputs: Tensor, batch: Batch, side: int) -> Tensor:
        assert self.task.loss is not None
        losses = self.task.loss(outputs, self.plain_targets(batch, side))
        losses = self.checked_losses(losses, len(outputs))
        return losses * self.loss_weights(batch, side) if self.task.balances_loss else losses

    @staticmethod
    def checked_losses(losses: Any, samples: int) -> Tensor:
        """Return what the user's loss gave, or refuse it unless it has a value for each sample."""
        if not isinstance(losses, Tensor) or losses.shape != (samples,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise InputError(
                f"`loss` returned {found} for {samples} samples; it must return one value "
                'for each, as with reduction="none".'
            )
        return losses
