"""Write a run's metrics to `metrics.jsonl`, and mirror them to TensorBoard."""

from __future__ import annotations

import contextlib
import json
import math
import os
from typing import IO, Any, Iterator, Mapping

import torch.nn.functional as F
from torch import Tensor

from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.training.folder import RunFolder
from swin.training.progress import Progress
from swin.utils import disk

_NOT_CURVES = ("split", "step", "epoch", "images")
_GRID_IMAGES = 32
_FLUSH_SECONDS = 10


class Records:
    """The writer of a run's metrics.

    Opening it drops what was logged after `progress`, as a resumed run repeats those steps.
    """

    def __init__(self, folder: RunFolder, progress: Progress) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        limits = {"train": progress.step, "val": progress.evaluated_step}
        kept = [line for line in folder.read_metrics() if line["step"] <= limits[line["split"]]]
        disk.write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        with self._writing():
            for old in folder.tensorboard.glob("events.out.tfevents.*"):
                old.unlink()
            self._metrics: IO[bytes] = folder.metrics.open("ab")
            self._board = SummaryWriter(str(folder.tensorboard), flush_secs=_FLUSH_SECONDS)
            for record in kept:
                self._draw(record)

    def add(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Append a record and return it as written, with None for values that are not finite."""
        line = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        with self._writing():
            self._metrics.write(json.dumps(line).encode() + b"\n")
            self._metrics.flush()
            self._draw(line)
        return line

    def add_images(
        self, step: int, images: Tensor, tag: str = "train/augmented", columns: int = 8
    ) -> None:
        """Log the first images of a batch to TensorBoard as one grid."""
        from torchvision.utils import make_grid

        framed = F.pad(images[:_GRID_IMAGES].cpu(), (1, 1, 1, 1), value=255)
        grid = as_viewable(make_grid(framed, columns, padding=0, pad_value=255))
        grid.thumbnail((1024, 1024))
        with self._writing():
            self._board.add_image(tag, as_tensor(grid), step)

    def sync(self) -> None:
        """Flush the metrics to disk. Call this before saving, so that no checkpoint is ahead."""
        with self._writing():
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        for file in (self._metrics, self._board):
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()

    def _draw(self, record: Mapping[str, Any]) -> None:
        for key, value in record.items():
            if key not in _NOT_CURVES and isinstance(value, (int, float)):
                self._board.add_scalar(f"{record['split']}/{key}", value, record["step"])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk.write_failure(self._folder.metrics, error) from None
