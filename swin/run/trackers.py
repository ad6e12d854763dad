"""Copies a run's config and metrics to MLflow or Weights & Biases, as one run across resumes."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import queue
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence, Tuple
from urllib.parse import urlsplit

from swin.config import nest
from swin.run.folder import RunFolder
from swin.utils import disk
from swin.utils.text import printable

log = logging.getLogger(__name__)

Line = Tuple[int, Mapping[str, float]]  # a step, and its values by names such as train/loss

_PATIENCE_SECONDS = 30  # how long a run waits for a tracker, at its start and after its last save
_IDS_LOCK = threading.Lock()  # Every tracker's thread writes trackers.json.


class Tracking(NamedTuple):
    """The trackers of a run, and the names and config that they get."""

    trackers: Sequence[str] = ()
    project: str = ""
    name: str = ""
    config: Mapping[str, Any] = {}  # KEY.PATH -> value


class _MLflow:
    """A run in the store that MLFLOW_TRACKING_URI names, apart from any active run."""

    def __init__(self, tracking: Tracking, folder: RunFolder, run_id: str | None) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        self._tracking = tracking
        self._lines: list[Line] = []
        self._open(run_id)

    def _open(self, run_id: str | None) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client
        if run_id is None:
            run_id = client.create_run(self._experiment(), run_name=self._tracking.name).info.run_id
        self.run_id = run_id
        stored = client.get_run(run_id)
        self._was_finished = stored.info.status == "FINISHED"
        client.update_run(run_id, "RUNNING")
        params = stored.data.params
        texts = {key: str(value) for key, value in self._tracking.config.items()}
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
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or self._tracking.project
        known = self._client.get_experiment_by_name(name)
        return known.experiment_id if known else self._client.create_experiment(name)

    def send(self, lines: Sequence[Line]) -> None:
        """Send the lines that the store lacks. After a kill, a resumed run repeats some."""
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

    def __init__(self, tracking: Tracking, folder: RunFolder, run_id: str | None) -> None:
        import wandb

        self.run_id = run_id or uuid.uuid4().hex[:16]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or tracking.project,
            name=tracking.name,
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            # The console's capture would wrap the progress bar, and the metadata has local paths.
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True),
        )
        self._run.config.update(nest(tracking.config), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # A step can have two lines.

    def send(self, lines: Sequence[Line]) -> None:
        for step, values in lines:
            self._run.log({"step": step, **values})

    def end(self, status: str) -> None:
        if status == "KILLED":
            self._run.mark_preempting()
        self._run.finish(int(status != "FINISHED"))


class Tracker:
    """Feeds one tracker from a thread, so that a slow or failing server never holds up training.

    `earlier` has the lines that the run keeps from before a resume, and `went_back` says that it
    has dropped later ones. A tracker that fails gets nothing more until the next resume.
    """

    def __init__(
        self, name: str, tracking: Tracking, folder: RunFolder, earlier: list[Line], went_back: bool
    ) -> None:
        self._name = name
        self._ids = folder.path / "trackers.json"
        self._noted_id = ""
        self._pending: queue.SimpleQueue[Line | str] = queue.SimpleQueue()  # lines, then a status
        self._opened = threading.Event()
        config = {key: _without_paths(value) for key, value in tracking.config.items()}
        arguments = (tracking._replace(config=config), folder, earlier, went_back)
        self._thread = threading.Thread(target=self._feed, args=arguments, daemon=True)
        # A loader worker that is forked during another thread's import could wait for it forever.
        with contextlib.suppress(Exception):  # The thread meets the same error, and reports it.
            importlib.import_module(name)
        self._thread.start()
        self._opened.wait(_PATIENCE_SECONDS)

    def add(self, line: Line) -> None:
        self._pending.put(line)

    def close(self, status: str) -> None:
        """Send the remaining lines, and end the tracked run as FINISHED, KILLED or FAILED."""
        self._pending.put(status)
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._warn(f"it did not answer within {_PATIENCE_SECONDS} s")

    def _feed(
        self, tracking: Tracking, folder: RunFolder, lines: list[Line], went_back: bool
    ) -> None:
        client: _MLflow | _WandB | None = None
        try:
            # A run that starts afresh in this folder is not the one that was tracked from it.
            run_id = self._read_ids().get(self._name) if folder.checkpoints() else None
            if self._name == "mlflow":
                client = _MLflow(tracking, folder, run_id)
            else:  # wandb's history cannot be read offline, nor can a point be deleted from it.
                client = _WandB(tracking, folder, None if went_back else run_id)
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


def _without_paths(value: Any) -> Any:
    """Return a config's value with any URL or local path cut down to its last name."""
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        value = Path(urlsplit(value).path).name
    elif value.startswith(("/", "~", ".")) or os.path.exists(value.partition("/")[0]):
        value = Path(value).name or value
    return printable(value)
