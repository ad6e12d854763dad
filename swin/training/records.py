"""`metrics.jsonl` and TensorBoard. The first is the record; the second is drawn from it."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import time
from typing import IO, Any, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from swin import disk
from swin.data.preprocess import as_viewable
from swin.training.folder import RunFolder
from swin.training.progress import Progress

_NOT_CURVES = ("split", "step", "epoch", "images")
_GRID_COLUMNS, _GRID_IMAGES = 8, 32


class Records:
    """Opening them drops what was logged after `progress`, as those steps will be taken again."""

    def __init__(self, folder: RunFolder, progress: Progress) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder, self._event = folder, event_pb2.Event
        kept = list(self._read_up_to(progress))
        disk.write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        disk.make_folder(folder.tensorboard)
        with self._writing():
            for old in folder.tensorboard.glob("events.out.tfevents.*"):
                old.unlink()
            self._metrics: IO[bytes] = folder.metrics.open("ab")
            name = f"events.out.tfevents.{int(time.time())}.swin.{os.getpid()}"
            self._events: IO[bytes] = (folder.tensorboard / name).open("wb")
            self._writer = RecordWriter(self._events)
            self._write(self._event(wall_time=time.time(), file_version="brain.Event:2"))
            for record in kept:
                self._draw(record)

    def _read_up_to(self, progress: Progress) -> Iterator[dict[str, Any]]:
        limits = {"train": progress.step, "val": progress.evaluated_step}
        if self._folder.metrics.exists():
            for line in self._folder.metrics.read_bytes().splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a line cut by a kill
                    record = json.loads(line)
                    if record["step"] <= limits[record["split"]]:
                        yield record

    def add(self, record: Mapping[str, Any]) -> None:
        """JSON has no NaN, so a value that is not finite becomes null."""
        record = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        with self._writing():
            self._metrics.write(json.dumps(record).encode() + b"\n")
            self._metrics.flush()
            self._draw(record)

    def add_images(self, step: int, images: Tensor) -> None:
        """A grid of uint8 images, as the model is about to see them."""
        images = images[:_GRID_IMAGES].cpu()
        columns = min(_GRID_COLUMNS, len(images))
        tiles = F.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns), value=255)
        grid = as_viewable(torch.cat([torch.cat(list(row), 2) for row in tiles.split(columns)], 1))
        grid.thumbnail((1024, 1024))
        encoded = io.BytesIO()
        grid.save(encoded, "PNG")
        event = self._event(wall_time=time.time(), step=step)
        image = event.summary.value.add(tag="train/augmented").image
        image.width, image.height = grid.size
        image.encoded_image_string = encoded.getvalue()
        with self._writing():
            self._write(event)

    def sync(self) -> None:
        """Before a checkpoint, which must never be ahead of the record."""
        with self._writing():
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        for file in (self._metrics, self._events):
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()

    def _draw(self, record: Mapping[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=record["step"])
        for key, value in record.items():
            if key not in _NOT_CURVES and isinstance(value, (int, float)):
                event.summary.value.add(tag=f"{record['split']}/{key}", simple_value=value)
        self._write(event)

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())
        self._events.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk.write_failure(self._folder.metrics, error) from None
