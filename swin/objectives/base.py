"""The seam between a task and everything that runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from swin import compat
from swin.data.batch import Batch, Position
from swin.data.mixing import Mixing
from swin.errors import InputError

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> a value for each sample
Records = Dict[str, Tensor]  # each has a row for each image, so batches and ranks simply join


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = True
    form: str = "{:.2f}%"


LOSS = Metric("loss", higher_is_better=False, form="{:.4f}")


@dataclass(frozen=True)
class Task:
    """What an objective is built from."""

    classes: Sequence[str]  # the names of the head's outputs
    mixing: Mixing = Mixing()
    label_smoothing: float = 0.0
    loss: Loss | None = None  # the user's, in the place of the objective's own


class Objective(nn.Module):
    """`forward` and `infer` may be compiled for an IPU: fixed shapes, and no `.item()`."""

    metrics: Mapping[str, Metric] = {"loss": LOSS}  # `best.pth` follows the first
    targets = "class"  # what the data must give: one of `swin.data.split.TARGETS`

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.mixing = task.mixing

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        """As the loader would give it, to compile or warm up on."""
        return self.prepare(
            Batch.blank(samples, shape, branches, dtype), Position(0, 0, range(samples))
        )

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """In the loader, after mixing. On a pipeline's later stages the images have no pixels."""
        return batch

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        """float32 [samples]: each one's loss."""
        outputs = head(features).float()
        with compat.without_autocast(outputs.device.type):
            if self.task.loss is None:
                return self.loss(outputs, batch)
            own, other = (self._users_loss(outputs, batch.targets[:, side]) for side in (0, 1))
            return batch.lam * own + (1 - batch.lam) * other

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def infer(self, head: nn.Module, features: Tensor) -> Tensor:
        """[samples, any width]: what `accumulate` and `interpret` are given, on the host."""
        return head(features)

    def accumulate(self, outputs: Tensor, batch: Batch) -> Records:
        return {"loss": self.loss(outputs, batch)}

    def summarize(self, records: Records) -> dict[str, float]:
        """Of `metrics`, those that these images can give."""
        return {"loss": float(records["loss"].double().mean())}

    def interpret(self, output: Tensor, top_k: int) -> dict[str, Any]:
        """One image's line of `predict --json`."""
        return {"values": dict(zip(self.task.classes, output.tolist()))}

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
