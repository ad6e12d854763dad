"""Mirrors a run's config and metrics to MLflow or Weights & Biases, as one run across resumes."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
import uuid
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from swin.run.folder import RunFolder
from swin.utils import disk

log = logging.getLogger(__name__)

Curves = Mapping[str, float]  # such as train/loss -> its value at one step


class Tracking(NamedTuple):
    """Says where a run is tracked, and with what config."""

    trackers: Sequence[str] = ()
    project: str = ""
    name: str = ""
    config: Mapping[str, Any] = {}  # KEY.PATH -> value


class _MLflow:
    """A run in the store that MLFLOW_TRACKING_URI names, apart from any active run."""

    def __init__(self, tracking: Tracking, folder: RunFolder, run_id: str | None) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        if run_id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or tracking.project
            known = self._client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self._client.create_experiment(name)
            run_id = self._client.create_run(experiment, run_name=tracking.name).info.run_id
        self.run_id = run_id
        self._sent: set[tuple[str, int, float]] = set()

    def begin(self, config: Mapping[str, Any], earlier: Sequence[tuple[int, Curves]]) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client
        client.update_run(self.run_id, "RUNNING")
        stored = client.get_run(self.run_id).data
        texts = {key: str(value) for key, value in config.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in stored.params]
        # A parameter cannot change, so a resume's new value becomes a tag.
        tags = [
            RunTag(f"resumed.{key}", text)
            for key, text in texts.items()
            if stored.params.get(key, text) != text
        ]
        client.log_batch(self.run_id, params=params, tags=tags)
        for key in ("train/loss", "val/loss"):  # one of which every line has
            history = client.get_metric_history(self.run_id, key)
            self._sent.update((key, metric.step, metric.value) for metric in history)
        self._send(earlier)

    def add(self, step: int, curves: Curves) -> None:
        self._send([(step, curves)])

    def _send(self, lines: Sequence[tuple[int, Curves]]) -> None:
        """Send the lines that the store lacks. After a kill, a resumed run repeats some."""
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(key, value, now, step)
            for step, curves in lines
            if self._sent.isdisjoint((key, step, value) for key, value in curves.items())
            for key, value in curves.items()
        ]
        self._client.log_batch(self.run_id, metrics)

    def end(self, has_failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")


class _WandB:
    """A run of Weights & Biases, which its own WANDB_* variables configure."""

    def __init__(self, tracking: Tracking, folder: RunFolder, run_id: str | None) -> None:
        import wandb

        self._is_new = run_id is None
        self.run_id = run_id or uuid.uuid4().hex[:16]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or tracking.project,
            name=tracking.name,
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            settings=wandb.Settings(console="off"),  # which would wrap the progress bar's stream
        )

    def begin(self, config: Mapping[str, Any], earlier: Sequence[tuple[int, Curves]]) -> None:
        self._run.config.update(dict(config), allow_val_change=True)
        # Its own step may only grow, and ours goes back after a kill.
        self._run.define_metric("*", step_metric="step")
        if self._is_new:
            for step, curves in earlier:
                self.add(step, curves)

    def add(self, step: int, curves: Curves) -> None:
        self._run.log({"step": step, **curves})

    def end(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))


_TRACKERS: dict[str, Any] = {"mlflow": _MLflow, "wandb": _WandB}


class Trackers:
    """The open trackers of a run. One that fails is warned of, and left until the next resume."""

    def __init__(
        self, tracking: Tracking, folder: RunFolder, earlier: Sequence[tuple[int, Curves]]
    ) -> None:
        self._open: dict[str, Any] = {}
        self._ids = folder.path / "trackers.json"
        for name in dict.fromkeys(tracking.trackers):
            with self._trying(name):
                # A run that starts afresh in this folder is not the one that was tracked from it.
                ids = self._read_ids()
                run_id = ids.get(name) if folder.checkpoints() else None
                tracker = self._open[name] = _TRACKERS[name](tracking, folder, run_id)
                disk.write_text(self._ids, json.dumps({**ids, name: tracker.run_id}))
                tracker.begin(tracking.config, earlier)
                log.info(f"Tracking in {name}, as the run {tracker.run_id}.")

    def add(self, step: int, curves: Curves) -> None:
        for name, tracker in list(self._open.items()):
            with self._trying(name):
                tracker.add(step, curves)

    def close(self, has_failed: bool) -> None:
        for name in list(self._open):
            with self._trying(name):
                self._open.pop(name).end(has_failed)

    def _read_ids(self) -> dict[str, str]:
        return json.loads(self._ids.read_text()) if self._ids.exists() else {}

    @contextlib.contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker raises whatever its store or its network does
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            log.warning(
                f"The tracker {name} (TRACKERS) failed, so the run continues without it: {cause}. "
                "metrics.jsonl has every line."
            )
            if tracker := self._open.pop(name, None):
                with contextlib.suppress(Exception):
                    tracker.end(has_failed=True)
