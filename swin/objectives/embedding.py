"""The objective with which a backend gives embeddings, for `embed` and for probes."""

from __future__ import annotations

from torch import Tensor, nn

from swin.data.batch import Batch
from swin.objectives.base import Objective, Records, Task


class Embedding(Objective):
    """Gives the head's input in the place of its output. It cannot train."""

    def __init__(self) -> None:
        super().__init__(Task(classes=()))

    def infer(self, head: nn.Module, features: Tensor, batch: Batch | None = None) -> Tensor:
        return features

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        return {"features": outputs}

    def summarize(self, records: Records) -> dict[str, float]:
        return {}
