"""Writes train.log and metrics.jsonl, and copies the metrics to TensorBoard and trackers."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, Mapping, TextIO

import torch.nn.functional as F
from torch import Tensor

from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.run.folder import Progress, RunFolder
from swin.run.trackers import Line, Tracker, Tracking
from swin.utils import disk
from swin.utils.text import printable, printable_lines


class LogFile(logging.Handler):
    """A log handler that buffers until `open`, so that a refused command writes no file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("%(asctime)s %(prefix)s%(message)s", "%Y-%m-%d %H:%M:%S")
        )
        self._held: list[str] = []
        self._file: TextIO | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[LogFile]:
        """Attach this handler to the `swin` logger for the block, and log an error that ends it."""
        logger = logging.getLogger("swin")
        logger.addHandler(self)
        try:
            yield self
        except Exception as error:
            self.emit(logging.makeLogRecord({"msg": f"Failed: {error}"}))
            raise
        finally:
            logger.removeHandler(self)
            with contextlib.suppress(OSError):
                if self._file:
                    self._file.close()

    def open(self, path: Path) -> None:
        try:
            self._file = path.open("a", encoding="utf-8")
        except OSError as error:
            raise disk.write_failure(path, error) from None

    def emit(self, record: logging.LogRecord) -> None:
        record.prefix = "warning: " if record.levelno == logging.WARNING else ""
        self._held.append(printable_lines(self.format(record)) + "\n")
        if self._file:
            with contextlib.suppress(OSError):  # the next save reports a full disk
                self._file.writelines(self._held)
                self._file.flush()
            self._held.clear()


_NOT_CURVES = ("split", "step", "epoch", "images")
_GRID_IMAGES = 32
_FLUSH_SECONDS = 10


class Recorder:
    """The writer of a run's metrics.

    Opening it drops what was logged after `progress`, as a resumed run repeats those steps.
    """

    is_interrupted = False  # The loop sets this if a signal stopped the run before its end.

    def __init__(
        self, folder: RunFolder, progress: Progress, tracking: Tracking, scores: Iterable[str]
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        self._folder = folder
        limits = {"train": progress.step, "val": progress.evaluated_step}
        lines = folder.read_metrics()
        kept = [line for line in lines if line["step"] <= limits[line["split"]]]
        disk.write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        with self._writing():
            for old in folder.tensorboard.glob("events.out.tfevents.*"):
                old.unlink()
            self._metrics: IO[bytes] = folder.metrics.open("ab")
            self._board = SummaryWriter(str(folder.tensorboard), flush_secs=_FLUSH_SECONDS)
            # `add_hparams` would make a run of its own, and log a value for each of the scores.
            values = {key: _as_scalar(value) for key, value in tracking.config.items()}
            writer: Any = self._board.file_writer
            for summary in hparams(values, {f"val/{name}": 0 for name in scores}):
                writer.add_summary(summary)
            for record in kept:
                self._draw(record)
        earlier: list[Line] = [(record["step"], _curves(record)) for record in kept]
        self._trackers = [
            Tracker(name, tracking, folder, earlier, went_back=len(kept) < len(lines))
            for name in dict.fromkeys(tracking.trackers)
        ]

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
        for tracker in self._trackers:
            tracker.add((record["step"], _curves(line)))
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

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        status = "FAILED" if error else "KILLED" if self.is_interrupted else "FINISHED"
        for tracker in self._trackers:
            tracker.close(status)
        for file in (self._metrics, self._board):
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()

    def _draw(self, record: Mapping[str, Any]) -> None:
        for name, value in _curves(record).items():
            self._board.add_scalar(name, value, record["step"])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk.write_failure(self._folder.metrics, error) from None


def _curves(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{record['split']}/{key}": value
        for key, value in record.items()
        if key not in _NOT_CURVES and isinstance(value, (int, float))
    }


def _as_scalar(value: Any) -> Any:
    """Return a config value in a form that TensorBoard can store: a number, or valid UTF-8."""
    return value if isinstance(value, (int, float)) else printable(str(value))
