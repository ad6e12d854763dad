"""Writes train.log and metrics.jsonl, and copies the metrics to TensorBoard and trackers."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import math
import os
import queue
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence, TextIO, Tuple
from urllib.parse import urlsplit

import torch.nn.functional as F
from torch import Tensor

from swin.config import flatten
from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.run.folder import Progress, RunFolder
from swin.run.resolve.plan import RunPlan
from swin.utils import disk
from swin.utils.text import printable, printable_lines

log = logging.getLogger(__name__)

Line = Tuple[int, Mapping[str, float]]  # a step, and its values by names such as train/loss

_NOT_CURVES = ("split", "step", "epoch", "images")
_GRID_IMAGES = 32
_FLUSH_SECONDS = 10
_PATIENCE_SECONDS = 30  # how long a run waits for a tracker, at its start and after its last save
_IDS_LOCK = threading.Lock()  # Every tracker's thread writes trackers.json.


class LogFile(logging.Handler):
    """A handler for train.log that buffers until `open`, so that invalid input creates no file."""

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


class Recorder:
    """Writes a run's metrics to metrics.jsonl, TensorBoard and any experiment trackers.

    Creating it discards metrics logged after `progress.step`, as a resumed run repeats those steps.
    """

    is_interrupted = False  # The loop sets this if a signal stopped the run before its end.

    def __init__(self, plan: RunPlan, folder: RunFolder, progress: Progress) -> None:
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
            self._metrics = folder.metrics.open("ab")
            self._board = SummaryWriter(str(folder.tensorboard), flush_secs=_FLUSH_SECONDS)
            # `add_hparams` would make a run of its own, and log a value for each of the scores.
            config = flatten(plan.metadata["config"])
            values = {key: _as_scalar(value) for key, value in config.items()}
            writer: Any = self._board.file_writer
            for summary in hparams(values, {f"val/{name}": 0 for name in plan.objective.metrics}):
                writer.add_summary(summary)
            for record in kept:
                self._draw(record)
        earlier: list[Line] = [(record["step"], _curves(record)) for record in kept]
        self._trackers = [
            _Tracker(name, plan, folder, earlier, went_back=len(kept) < len(lines))
            for name in dict.fromkeys(plan.setup.cfg.trackers)
        ]

    def add(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Log one step's metrics, and return the dict as written, with None for NaN and inf."""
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
        """Flush metrics.jsonl to disk, so that a checkpoint saved next is not ahead of it."""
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


class _Tracker:
    """Sends metrics to MLflow or W&B from a thread, so that a slow server never blocks training.

    `earlier` holds the metrics from before a resume, and `went_back` says that the resume discarded
    later metrics. A tracker that fails gets nothing more until the next resume.
    """

    def __init__(
        self, name: str, plan: RunPlan, folder: RunFolder, earlier: list[Line], went_back: bool
    ) -> None:
        self._name = name
        self._ids = folder.path / "trackers.json"
        self._noted_id = ""
        self._pending: queue.SimpleQueue[Line | str] = queue.SimpleQueue()  # lines, then a status
        self._opened = threading.Event()
        arguments = (plan, folder, earlier, went_back)
        self._thread = threading.Thread(target=self._feed, args=arguments, daemon=True)
        # A loader worker that is forked during another thread's import could wait for it forever.
        with contextlib.suppress(Exception):  # The thread meets the same error, and reports it.
            importlib.import_module(name)
        self._thread.start()
        self._opened.wait(_PATIENCE_SECONDS)

    def add(self, line: Line) -> None:
        self._pending.put(line)

    def close(self, status: str) -> None:
        """Send the pending metrics, and end the tracked run as FINISHED, KILLED or FAILED."""
        self._pending.put(status)
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._warn(f"it did not answer within {_PATIENCE_SECONDS} s")

    def _feed(self, plan: RunPlan, folder: RunFolder, lines: list[Line], went_back: bool) -> None:
        client: _MLflow | _WandB | None = None
        try:
            # A run that starts afresh in this folder is not the one that was tracked from it.
            run_id = self._read_ids().get(self._name) if folder.checkpoints() else None
            if self._name == "mlflow":
                client = _MLflow(plan, run_id)
            else:  # wandb's history cannot be read offline, nor can a point be deleted from it.
                client = _WandB(plan, folder, None if went_back else run_id)
                lines = [] if client.run_id == run_id else lines
            self._note_id(client.run_id)
            client.send(lines)
            self._opened.set()
            while True:
                items = [self._pending.get() for _ in range(max(1, self._pending.qsize()))]
                client.send([item for item in items if not isinstance(item, str)])
                self._note_id(client.run_id)
                if isinstance(items[-1], str):
                    return client.end(items[-1])
        except Exception as error:  # A tracker raises whatever its store or its network does.
            self._warn(" ".join(str(error).split()).rstrip(".") or type(error).__name__)
            self._opened.set()
            if client:
                with contextlib.suppress(Exception):
                    client.end("FAILED")

    def _note_id(self, run_id: str) -> None:
        if run_id != self._noted_id:
            self._noted_id = run_id
            with _IDS_LOCK:
                disk.write_text(self._ids, json.dumps({**self._read_ids(), self._name: run_id}))
            log.info(f"Tracking in {self._name}, as the run {run_id}.")

    def _read_ids(self) -> dict[str, str]:
        return json.loads(self._ids.read_text()) if self._ids.exists() else {}

    def _warn(self, cause: str) -> None:
        log.warning(
            f"The tracker {self._name} (TRACKERS) failed, so it lacks the latest lines: {cause}. "
            "metrics.jsonl has every line."
        )


class _MLflow:
    """Logs to an MLflow run at MLFLOW_TRACKING_URI, independently of the user's active run."""

    def __init__(self, plan: RunPlan, run_id: str | None) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        self._cfg = plan.setup.cfg
        self._config = _without_paths(plan.metadata["config"])
        self._lines: list[Line] = []
        self._open(run_id)

    def _open(self, run_id: str | None) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client
        if run_id is None:
            run_id = client.create_run(self._experiment(), run_name=self._cfg.tag).info.run_id
        self.run_id = run_id
        stored = client.get_run(run_id)
        self._was_finished = stored.info.status == "FINISHED"
        client.update_run(run_id, "RUNNING")
        params = stored.data.params
        texts = {key: str(value) for key, value in flatten(self._config).items()}
        added = [Param(key, text) for key, text in texts.items() if key not in params]
        # A parameter cannot change, so a resume's new value becomes a tag.
        changed = [key for key, text in texts.items() if params.get(key, text) != text]
        tags = [RunTag(f"resumed.{key}", texts[key]) for key in changed]
        client.log_batch(run_id, params=added, tags=tags)
        self._stored = {
            (key, metric.step): metric.value
            for key in ("train/loss", "val/loss")
            for metric in client.get_metric_history(run_id, key)
        }

    def _experiment(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or self._cfg.model.name
        known = self._client.get_experiment_by_name(name)
        return known.experiment_id if known else self._client.create_experiment(name)

    def send(self, lines: Sequence[Line]) -> None:
        """Log the (step, metrics) pairs that MLflow lacks, as a resumed run may repeat steps.

        If a repeated step has another loss than before, the whole history goes to a new MLflow run.
        """
        from mlflow.entities import Metric

        self._lines += lines
        points = [(key, step, value) for step, values in lines for key, value in values.items()]
        if any(self._stored.get((key, step), value) != value for key, step, value in points):
            # MLflow cannot delete a point, so a history that differs becomes another run.
            self.end("FINISHED" if self._was_finished else "KILLED")
            self._open(None)
            lines = self._lines
        now = int(1000 * time.time())
        metrics = [
            Metric(key, value, now, step)
            for step, values in lines
            if not any((key, step) in self._stored for key in values)
            for key, value in values.items()
        ]
        self._client.log_batch(self.run_id, metrics)

    def end(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)


class _WandB:
    """A run of Weights & Biases, which the WANDB_* variables configure."""

    def __init__(self, plan: RunPlan, folder: RunFolder, run_id: str | None) -> None:
        import wandb

        self.run_id = run_id or uuid.uuid4().hex[:16]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or plan.setup.cfg.model.name,
            name=plan.setup.cfg.tag,
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            # The console's capture would wrap the progress bar, and the metadata has local paths.
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True),
        )
        self._run.config.update(_without_paths(plan.metadata["config"]), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # A step can have two lines.

    def send(self, lines: Sequence[Line]) -> None:
        for step, values in lines:
            self._run.log({"step": step, **values})

    def end(self, status: str) -> None:
        if status == "KILLED":
            self._run.mark_preempting()
        self._run.finish(int(status != "FINISHED"))


def _without_paths(value: Any) -> Any:
    """Return a config or config value with each URL or local path reduced to its base name."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        value = Path(urlsplit(value).path).name
    elif value.startswith(("/", "~", ".")) or os.path.exists(value.partition("/")[0]):
        value = Path(value).name or value
    return printable(value)
