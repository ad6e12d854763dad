"""Classification that also learns from a frozen teacher (Hinton et al., 2015)."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.normalize import Normalize
from swin.objectives.base import Records, Task
from swin.objectives.classification import Classification
from swin.utils import compat


class Teacher(nn.Module):
    """The student's pixels -> logits for the student's classes."""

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
        self.model, self.shape = model.eval().requires_grad_(False), tuple(shape)
        self.normalize = Normalize(mean, std)
        self.register_buffer("rows", torch.tensor(rows), persistent=False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        images, (channels, *size) = images.float(), self.shape
        if images.shape[1] != channels:  # one of them is grey
            images = images.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        if list(images.shape[2:]) != size:
            with compat.without_autocast(images.device.type):
                images = F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 255)
        return self.model(self.normalize(images)).float().index_select(1, self.rows)


class Distillation(Classification):
    needs_images = True

    def __init__(
        self, task: Task, teacher: Teacher, weight: float, temperature: float, has_val_labels: bool
    ) -> None:
        super().__init__(task)
        self.teacher, self.weight, self.temperature = teacher, weight, temperature
        self.needs_targets = not has_val_labels  # the teacher's answers then stand for them

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        outputs, taught = head(features).float(), self.teacher(batch.images)
        with compat.without_autocast(outputs.device.type):
            ours, theirs = (
                (logits / self.temperature).log_softmax(1) for logits in (outputs, taught)
            )
            divergence = (theirs.exp() * (theirs - ours)).sum(1) * self.temperature**2
        if self.weight == 1:
            return divergence
        return torch.lerp(super().forward(nn.Identity(), outputs, batch), divergence, self.weight)

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        if not self.needs_targets or batch is None:
            return head(features)
        answers = self.teacher(batch.images).argmax(1, keepdim=True)
        return torch.cat([head(features).float(), answers.float()], 1)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        if self.needs_targets:
            outputs, batch = outputs[:, :-1], batch._replace(targets=outputs[:, -1:].long())
        return super().accumulate(outputs, batch, images)
