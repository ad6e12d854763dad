"""Locks a run's folder, and saves, rotates and finds the checkpoints in it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import json
import logging
import os
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from swin.errors import DamagedFile, InputError, RunError
from swin.formats import checkpoint
from swin.formats.checkpoint import Checkpoint
from swin.utils import disk

log = logging.getLogger(__name__)

_STORED_SCORE = "best_top1"  # the checkpoint's key for the best score, whatever the metric


@dataclass
class Progress:
    """A training run's step counters, and the step, score and loss of its best evaluation."""

    step: int = 0  # updates so far, skipped ones included
    evaluated_step: int = 0
    best_step: int = 0  # 0 until there is a best evaluation
    best_score: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_loss: float = 0.0  # breaks ties; older checkpoints lack it, and 0 keeps their best

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Progress:
        """Read the progress that a checkpoint stores."""
        values = dict(checkpoint["progress"])
        return cls(best_score=values.pop(_STORED_SCORE), **values)

    def stored(self) -> dict[str, Any]:
        """Return these counters as the dict that a checkpoint holds under "progress"."""
        values = asdict(self)
        values[_STORED_SCORE] = values.pop("best_score")
        return values

    def take_best(self, other: Progress) -> None:
        """Copy the best step, score and loss from `other`."""
        self.best_step = other.best_step
        self.best_score = other.best_score
        self.best_loss = other.best_loss

    def is_beaten_by(self, score: float, loss: float, higher_is_better: bool) -> bool:
        """Return whether an evaluation is a new best. The lower loss breaks a tie."""
        if not self.best_step:
            return True
        if score == self.best_score:
            return loss < self.best_loss
        return score > self.best_score if higher_is_better else score < self.best_score


class ResumePoint(NamedTuple):
    """The checkpoint from which a run resumes."""

    path: Path
    checkpoint: Checkpoint
    damaged: tuple[Path, ...] = ()  # newer checkpoints that could not be read


class RunFolder:
    """The output folder of one training run, with the paths of its checkpoints and logs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "last.pth"
        self.best = path / "best.pth"
        self.best_state = checkpoint.state_beside(self.best)
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self._clock = path / "seconds.txt"
        self._counted_until = time.monotonic()
        self._earlier = path / "checkpoints"
        self._lock = path / ".lock"
        self._descriptor = -1  # of the lock file, while the folder is locked
        self._best_progress: dict[str, Any] | None = None  # as last written to `best_state`

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create and lock the folder for the block, and remove it afterwards if it stayed empty.

        The operating system releases the lock if the process dies.
        """
        made = [folder for folder in (self.path, *self.path.parents) if not os.path.exists(folder)]
        disk.make_folder(self.path)
        try:
            lock = self._lock.open("ab")
        except OSError as error:
            raise disk.write_failure(self.path, error) from None
        with lock:
            self._acquire_lock(lock.fileno())
            self._descriptor = lock.fileno()
            try:
                yield
            finally:
                with contextlib.suppress(OSError, RunError):
                    self.check_owned()
                    if os.listdir(self.path) == [self._lock.name]:
                        self._lock.unlink()
                        for folder in made:
                            folder.rmdir()

    def check_owned(self) -> None:
        """Raise RunError if the folder was removed or replaced since it was locked."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._lock.stat()):
                return
        raise RunError(
            f"{self.path} was removed or replaced during the run, and may be another job's now. "
            "Nothing more was written there."
        )

    def _acquire_lock(self, descriptor: int) -> None:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forks do not inherit it
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"Another job is training in {self.path}. Wait for it, or pass another --tag."
                ) from None
            log.warning(
                f"{self.path} cannot be locked ({error.strerror}); start only one job in it."
            )

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the valid records of `metrics.jsonl`, skipping any line that a kill truncated."""
        if not self.metrics.exists():
            return []
        records = []
        for line in self.metrics.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                if record["split"] in ("train", "val") and record["step"] >= 0:
                    records.append(record)
        return records

    def earlier(self) -> list[Path]:
        """Return the paths of the rotated checkpoints older than `last.pth`, newest first."""
        return sorted(self._earlier.glob("before-[0-9]*.pth"), reverse=True)

    def checkpoints(self) -> list[Path]:
        """Return the paths of all checkpoints, in the order in which a resume tries them."""
        paths = (self.last, *self.earlier(), self.best_state, self.best)
        return [path for path in paths if path.exists()]

    def newest(self) -> ResumePoint | None:
        """Return the newest valid checkpoint, or None if the folder has no checkpoint at all."""
        damaged: dict[Path, DamagedFile] = {}
        for path in self.checkpoints():
            try:
                content = checkpoint.read_resumable(path, is_ours=True)
            except DamagedFile as error:
                damaged[path] = error
                continue
            for damage in damaged.values():
                log.warning(f"{damage.reason}. Resuming from {path} instead.")
            return ResumePoint(path, content, tuple(damaged))
        if damaged:
            raise InputError(
                f"No checkpoint in {self.path} is valid: {next(iter(damaged.values())).reason}. "
                "Pass another copy as --resume, or start a new run with another --tag."
            )
        return None

    def tidy(self, damaged: tuple[Path, ...]) -> None:
        """Remove the partial files of interrupted saves, and rename the `damaged` checkpoints."""
        for partial in self.path.rglob(f".*{disk.PARTIAL}"):
            partial.unlink()
        for path in damaged:
            self._set_damaged_aside(path)
        if not self.checkpoints():
            self._clock.unlink(missing_ok=True)

    def check_space(self, checkpoint_bytes: int, keep: int) -> None:
        """Raise RunError unless the disk has room for all of the run's checkpoints.

        The run needs `keep` rotated checkpoints, `last.pth`, `best.pth`, `best.pth.state` and one
        temporary file, each counted as `checkpoint_bytes`.
        """
        needed = checkpoint_bytes * max(1, keep + 4 - len(self.checkpoints()))
        free = shutil.disk_usage(self.path).free
        if free < needed:
            raise RunError(
                f"{self.path} has {free / 1e6:,.0f} MB free, and its checkpoints need about "
                f"{needed / 1e6:,.0f} MB. Free some space, pass another --output, or lower "
                "TRAIN.KEEP_CHECKPOINTS."
            )

    def save_last(self, content: Checkpoint, keep: int) -> None:
        """Write `content` to `last.pth` atomically, and retain `keep` older checkpoints."""
        self.check_owned()
        earlier = self.earlier()
        if keep and self.last.exists() and not (earlier and earlier[0].samefile(self.last)):
            serial = int(earlier[0].stem.split("-")[1]) + 1 if earlier else 1
            disk.duplicate(self.last, self._earlier / f"before-{serial:08d}.pth")
        if content["progress"] == self._best_progress:
            disk.duplicate(self.best_state, self.last)
        else:
            checkpoint.write(content, self.last)
        for old in self.earlier()[keep:]:
            old.unlink()
        now = time.monotonic()
        disk.write_text(self._clock, f"{(self.seconds() or 0) + now - self._counted_until:.2f}\n")
        self._counted_until = now

    def seconds(self) -> float | None:
        """Return the run's wall time up to `last.pth`, over all resumes, or None if unknown."""
        try:
            return float(self._clock.read_text())
        except (OSError, ValueError):
            return None

    def save_best(self, content: Checkpoint) -> None:
        """Save the best checkpoint as `best.pth.state`, and without optimizer as `best.pth`."""
        self.check_owned()
        checkpoint.write(content, self.best_state)
        checkpoint.write({**content, "backend": {}}, self.best)
        self._best_progress = content["progress"]

    def write_config(self, text: str, ours: str | None) -> None:
        """Write `config.yaml`, first backing up a file that the user has edited or put there.

        `ours` is the text that an earlier attempt of this run wrote, which needs no backup.
        """
        if self.config.exists() and self.config.read_text("utf-8", "replace") not in (text, ours):
            kept = _unused_path(self.path, "config.earlier-{}.yaml")
            disk.copy(self.config, kept)
            log.info(f"Each run rewrites {self.config}; the one that was there is kept as {kept}.")
        disk.write_text(self.config, text)

    def take_over(self, resumed: ResumePoint) -> None:
        """Install the checkpoint given by `--resume` as this folder's `last.pth`.

        Any run that is already in the folder is first backed up to `replaced-N/`.
        """
        if self.last.exists() and self.last.samefile(resumed.path):
            return
        if present := self.checkpoints():
            backup = _unused_path(self.path, "replaced-{}")
            for path in filter(Path.exists, (self.config, self.metrics)):
                disk.copy(path, backup / path.name)
            for path in present:
                disk.duplicate(path, backup / path.relative_to(self.path))
            log.info(f"--resume replaces the run in {self.path}, which is kept in {backup}.")
        best = self._best_of(resumed)
        if best is None or best[0] != self.best:
            self.best.unlink(missing_ok=True)
            self.best_state.unlink(missing_ok=True)
            if best and best[1]["backend"]:
                self.save_best(best[1])
            elif best:
                checkpoint.write(best[1], self.best)
        checkpoint.write(resumed.checkpoint, self.last)
        for path in self.earlier():
            if not path.samefile(resumed.path):
                path.unlink()

    def read_best(self) -> Checkpoint | None:
        """Return the best checkpoint, or None if there is no valid one.

        A missing, damaged or stale `best.pth` is first restored from `best.pth.state`.
        """
        best = self._valid_or_set_aside(self.best)
        state = self._valid_or_set_aside(self.best_state)
        if state and not (best and best["step"] >= state["step"]):
            best = {**state, "backend": {}}
            checkpoint.write(best, self.best)
            log.info(f"{self.best} is restored from {self.best_state.name}.")
        return best

    def _valid_or_set_aside(self, path: Path) -> Checkpoint | None:
        try:
            return checkpoint.read(path, is_ours=True) if path.exists() else None
        except DamagedFile as error:
            log.warning(f"{error.reason}, so it is not used.")
            self._set_damaged_aside(path)
            return None

    def _set_damaged_aside(self, path: Path) -> None:
        aside = path.rename(_unused_path(self.path, f"{path.name}.damaged-{{}}"))
        log.info(f"The damaged {path.name} is kept as {aside}.")

    def set_best_aside(self) -> Path:
        """Rename the best checkpoint to `earlier-best-N.pth`, and return its new path."""
        kept = _unused_path(self.path, "earlier-best-{}.pth")
        if self.best_state.exists():
            self.best_state.rename(checkpoint.state_beside(kept))
        return self.best.rename(kept)

    def _best_of(self, resumed: ResumePoint) -> tuple[Path, Checkpoint] | None:
        """Return the path and content of the resumed run's best checkpoint, or None if lost."""
        progress = Progress.of(resumed.checkpoint)
        folder = resumed.path.parent
        wanted = progress.best_step, progress.best_score
        for path in (self.best, resumed.path, folder / "best.pth", folder.parent / "best.pth"):
            with contextlib.suppress(InputError):
                is_loaded = path == resumed.path
                other = resumed.checkpoint if is_loaded else checkpoint.read(path, is_ours=True)
                if progress.best_step and (other["step"], Progress.of(other).best_score) == wanted:
                    return path, other
        return None


def _unused_path(folder: Path, pattern: str) -> Path:
    paths = (folder / pattern.format(number) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
