"""Averages the answers for flipped views of an image, and those of several models."""

from __future__ import annotations

from typing import Sequence, Tuple

import torch
from torch import Tensor

from swin.engine.base import Infer
from swin.objectives.base import Objective

Flips = Sequence[Tuple[int, ...]]  # for each further view, the dimensions of a batch to reverse


def flips_of(horizontal: bool, vertical: bool) -> Flips:
    """Return every way in which those flips combine, but for leaving the image as it is."""
    views = {(3,): horizontal, (2,): vertical, (2, 3): horizontal and vertical}
    return [dimensions for dimensions, is_used in views.items() if is_used]


def over_flips(infer: Infer, objective: Objective, flips: Flips) -> Infer:
    """Return an `infer` whose outputs give the mean answer for the images and their flips."""
    if not flips:
        return infer

    def averaged(images: Tensor) -> Tensor:
        views = [images, *(images.flip(dimensions) for dimensions in flips)]
        answers = [objective.answers(infer(view)) for view in views]
        if objective.head.per_pixel:
            answers[1:] = [own.flip(dimensions) for own, dimensions in zip(answers[1:], flips)]
        return objective.outputs_for(torch.stack(answers).mean(0))

    return averaged


class Ensemble:
    """Combines several models' outputs into ones that the first model's objective can read."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self.objective, *others = objectives
        self._others = []
        for other in others:
            column_of = {name: column for column, name in enumerate(other.task.classes)}
            columns = torch.tensor([column_of[name] for name in self.objective.task.classes])
            self._others.append((other, columns))
        if others:
            self.objective.average_with(others)

    def mean(self, outputs: Sequence[Tensor]) -> Tensor:
        """Given each model's outputs for the same images, return those of their mean answer."""
        if not self._others:
            return outputs[0]
        total = self.objective.answers(outputs[0])
        for (objective, columns), output in zip(self._others, outputs[1:]):
            total = total + objective.answers(output)[..., columns]
        return self.objective.outputs_for(total / len(outputs))
