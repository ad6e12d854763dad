"""The seam between a task and everything that runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.data.transforms.mixing import Mixing
from swin.errors import InputError
from swin.utils import compat

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> a value for each sample
Records = Dict[str, Tensor]  # each has a row for each image, so batches and ranks simply join


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = True
    form: str = "{:.2f}%"


LOSS = Metric("loss", higher_is_better=False, form="{:.4f}")


class Masking(NamedTuple):
    size: tuple[int, int] = (224, 224)  # of the image
    patch: int = 4
    cell: int = 32
    ratio: float = 0.6
    norm_box: int = 0  # side of the surroundings in which a target is normalised; 0: it is not


@dataclass(frozen=True)
class Task:
    """What an objective is built from."""

    classes: Sequence[str]  # the names of the head's outputs
    mixing: Mixing = Mixing()
    label_smoothing: float = 0.0
    loss: Loss | None = None  # the user's, in the place of the objective's own
    balances_loss: bool = False
    mean: Sequence[float] = (0.0,)  # of the model's input
    std: Sequence[float] = (1.0,)
    masking: Masking = Masking()


class Objective(nn.Module):
    """`forward` and `infer` may be compiled for an IPU: fixed shapes, and no `.item()`."""

    metrics: Mapping[str, Metric] = {"loss": LOSS}  # `best.pth` follows the first
    targets = "class"  # what the data must give: one of `swin.data.split.TARGETS`

    needs_images = False  # at the head, which may be on another rank than the stem
    needs_targets = False  # in `infer`
    top_k = 5  # the most classes that `interpret` will be asked for

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.mixing = task.mixing

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        """As the loader would give it, to compile or warm up on."""
        return self.prepare(
            Batch.blank(samples, shape, branches, dtype), Position(0, 0, range(samples))
        )

    def study(self, labels: np.ndarray) -> None:
        """Takes what it needs to know from all training labels, before the first update."""

    def sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """How often `TRAIN.BALANCE sampler` is to draw each image, in any unit."""
        return np.ones(len(labels))

    def state(self) -> dict[str, Any]:
        """What it has found out, as plain values for the checkpoint."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Takes what `state` gave, or nothing."""

    def fold_into(self, head: nn.Module) -> None:
        """Makes a head that leaves swin give the user's units by itself."""

    def model_input(self, images: Tensor, batch: Batch) -> Any:
        """What the stem is given, from the normalised images."""
        return images

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """In the loader, after mixing. On a pipeline's later stages the images have no pixels."""
        return batch

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        """float32 [samples]: each one's loss."""
        outputs = head(features).float()
        with compat.without_autocast(outputs.device.type):
            if self.task.loss is None:
                return self.loss(outputs, batch)
            own, other = (
                self._users_loss(outputs, self.plain_targets(batch, side)) for side in (0, 1)
            )
            return batch.lam * own + (1 - batch.lam) * other

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def plain_targets(self, batch: Batch, side: int) -> Tensor:
        """For a user's loss: each sample's own (side 0), or its partner's."""
        return batch.targets[:, side]

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        """[samples, any width]: what `accumulate` and `interpret` are given, on the host."""
        return head(features)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        """`images` is the size of the whole evaluation."""
        return {"loss": self.loss(outputs, batch)}

    def calibrate(self, records: Records) -> None:
        """During training only, before `summarize`: chooses what is chosen on validation."""

    def visualize(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Pictures of an evaluated batch, for TensorBoard and the report."""
        return None

    def summarize(self, records: Records) -> dict[str, float]:
        """Of `metrics`, those that these images can give."""
        return {"loss": float(records["loss"].double().mean())}

    def interpret(self, output: Tensor, top_k: int) -> dict[str, Any]:
        """One image's line of `predict --json`."""
        return {"values": dict(zip(self.task.classes, output.tolist()))}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        """One image's columns in `predict --wide`."""
        return list(self.interpret(output, 1)["values"].items())

    def top_output(self, output: Tensor) -> int:
        """The one that a heat map explains."""
        return int(output.argmax())

    def _users_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        assert self.task.loss is not None
        losses = self.task.loss(outputs, targets)
        if not isinstance(losses, Tensor) or losses.shape != outputs.shape[:1]:
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise InputError(
                f"`loss` returned {found} for {len(outputs)} samples; it must return one value "
                'for each, as with reduction="none".'
            )
        return losses
