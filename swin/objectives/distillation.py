"""Knowledge distillation from a frozen teacher's logits (Hinton et al., 2015)."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.preprocess import Normalize
from swin.objectives.base import Objective
from swin.objectives.parts import Records
from swin.utils import compat

_UNCHANGED = (
    "metrics targets mixing needs_host fit_targets sample_weights state load update_hook blank "
    "adopt_rows prepare model_input summarize visualize class_sizes"
)


class Teacher(nn.Module):
    """A frozen teacher for distillation, which resizes and normalizes the student's input images.

    Its logits are in the student's class order: `rows[i]` is its output for student class i.
    """

    rows: Tensor

    def __init__(
        self,
        model: nn.Module,
        shape: Sequence[int],
        mean: Sequence[float],
        std: Sequence[float],
        rows: Sequence[int],
    ) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.shape = tuple(shape)
        self.normalize = Normalize(mean, std)
        self.register_buffer("rows", torch.tensor(rows), persistent=False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        images = images.float()
        channels, *size = self.shape
        if images.shape[1] != channels:  # one of them is grey
            images = images.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        if list(images.shape[2:]) != size:
            with compat.without_autocast(images.device.type):
                images = F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 255)
        return self.model(self.normalize(images)).float().index_select(1, self.rows)


class Distillation(Objective):
    """Wraps a task's objective, and blends its loss with the KL divergence from a teacher model."""

    needs_images = True

    def __init__(
        self,
        inner: Objective,
        teacher: Teacher,
        weight: float,
        temperature: float,
        scores_labels: bool,
    ) -> None:
        super().__init__(inner.task)
        self.inner = inner
        self.teacher = teacher
        self.weight = weight
        self.temperature = temperature
        self.needs_targets = not scores_labels  # the teacher's answers then stand for the labels
        for name in _UNCHANGED.split():
            setattr(self, name, getattr(inner, name))

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        outputs = head(features).float()
        taught = self.teacher(batch.images)
        with compat.without_autocast(outputs.device.type):
            ours = (outputs / self.temperature).log_softmax(1)
            theirs = (taught / self.temperature).log_softmax(1)
            divergence = (theirs.exp() * (theirs - ours)).sum(1) * self.temperature**2
        if self.weight == 1:
            return divergence
        return torch.lerp(self.inner(nn.Identity(), outputs, batch), divergence, self.weight)

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        outputs = self.inner.infer(head, features, batch)
        if not self.needs_targets or batch is None:
            return outputs
        answers = self.teacher(batch.images).argmax(1, keepdim=True)
        return torch.cat([outputs.float(), answers.float()], 1)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        if self.needs_targets:
            batch = batch._replace(targets={"labels": outputs[:, -1:].long()})
            outputs = outputs[:, :-1]
        return self.inner.accumulate(outputs, batch, images)

    def calibrate(self, records: Records) -> None:
        if not self.needs_targets:  # a teacher's answers say nothing of how often one is right
            self.inner.calibrate(records)
