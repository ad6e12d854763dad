"""Finds the checkpoint to go on from, and notices when it belongs to another run."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterator, Mapping

from yacs.config import CfgNode

from swin.build.layout import Layout
from swin.config import flatten
from swin.errors import InputError, some_of
from swin.training.folder import Found, RunFolder
from swin.weights.checkpoint import read_resumable

log = logging.getLogger(__name__)

# Keys, or their beginnings. The training state means nothing under other values of these.
_FIXED = ("MODEL.TYPE", "MODEL.SWIN", "DATA.IMG_SIZE", "MODEL.FREEZE", "TRAIN.OPTIMIZER.NAME")
# These change at most the rounding, or are compared through what they lead to.
_FREE = (
    *("OUTPUT", "TAG", "PRINT_FREQ", "SAVE_FREQ", "PRECISION", "AMP_ENABLE", "IPU."),
    *(f"DATA.{key}" for key in ("DATASET", "DATA_PATH", "BATCH_SIZE", "NUM_WORKERS", "PIN_MEMORY")),
    *("DATA.ZIP_MODE", "DATA.MAX_UNREADABLE", "MODEL.DROP.TYPE", "TRAIN.OPTIMIZER.RTS"),
    *(f"MODEL.{key}" for key in ("NAME", "DEVICE", "KERNELS", "RESUME", "NUM_CLASSES")),
    *(f"TRAIN.{key}" for key in ("ACCUMULATION", "CHUNK", "USE_CHECKPOINT", "COMPILE", "SAVE_")),
    *(f"TRAIN.{key}" for key in ("DETERMINISTIC", "LOSS_SCALING", "AUTO_RESUME", "KEEP_", "MAX_")),
)


def find_checkpoint(cfg: CfgNode, folder: RunFolder) -> Found | None:
    if cfg.MODEL.RESUME:
        path = Path(cfg.MODEL.RESUME).expanduser()
        if not path.is_file():
            raise InputError(f"--resume is {path}, which is not a file. Give a run's last.pth.")
        return Found(path, read_resumable(path))
    if folder.checkpoints() and not cfg.TRAIN.AUTO_RESUME:
        raise InputError(
            f"{folder.path} holds a run already, and TRAIN.AUTO_RESUME is False. "
            f"Pass --resume {folder.last} to go on, or another --tag to start afresh."
        )
    return folder.newest()


def state_to_resume(
    cfg: CfgNode, about: Mapping[str, Any], layout: Layout, found: Found
) -> dict[str, Any]:
    """What the backend should load. Refuses a run that differs, unless `--resume` allows it."""
    stored, path, is_deliberate = found.checkpoint, found.path, bool(cfg.MODEL.RESUME)
    fixed, other = list(_fixed_changes(stored, about, layout)), list(_other_changes(stored, about))
    if fixed or (other and not is_deliberate):
        ways_out = [
            "restore the earlier settings",
            f"start from its weights under another --tag with --pretrained {path}"
            if fixed
            else f"go on under the new ones with --resume {path}",
            "start afresh under another --tag",
        ]
        listed = "".join(f"\n  - {change}" for change in fixed + other * (not is_deliberate))
        raise InputError(
            f"{path} belongs to a run that differs from this one:{listed}\n"
            f"You can {ways_out[0]}, {ways_out[1]}, or {ways_out[2]}."
        )
    for change in other:
        log.warning(f"Resuming although {change}.")
    state = {**stored["backend"], "model": stored["model"]}
    if _crosses_ipu(stored, about):
        del state["optimizer"]
    return state


def _fixed_changes(
    stored: Mapping[str, Any], about: Mapping[str, Any], layout: Layout
) -> Iterator[str]:
    yield from (change for key, change in _changed_keys(stored, about) if key.startswith(_FIXED))
    if stored["classes"] != about["classes"]:
        odd = sorted(set(stored["classes"]) ^ set(about["classes"]))
        yield f"the dataset's classes differ in {some_of(odd) if odd else 'their order'}"
    before, per_pass = stored["run"]["global_batch"], layout.micro_batch * layout.copies
    if before != layout.global_batch:
        if before % layout.copies:
            remedy = f"{layout.copies} copies cannot share it evenly"
        elif before % per_pass:
            sizes = range(layout.micro_batch, 0, -1)
            size = next(size for size in sizes if before // layout.copies % size == 0)
            steps = before // layout.copies // size
            remedy = f"--batch-size {size} --accumulation-steps {steps} would restore it"
        else:
            remedy = f"--accumulation-steps {before // per_pass} would restore it"
        yield f"the global batch was {before} and is now {layout.global_batch}; {remedy}"


def _other_changes(stored: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[str]:
    changes = _changed_keys(stored, about)
    yield from (change for key, change in changes if not key.startswith(_FIXED + _FREE))
    before, now = stored["run"], about["run"]
    if before["data"] != now["data"]:
        yield "the training data has other images or labels"
    if validates_on_other_images(stored, about):
        yield (
            "other images are held out now: some may have trained it, which inflates its score"
            if now["held_out"]
            else "the validation data has other images or labels"
        )
    if _crosses_ipu(stored, about):
        yield (
            f"it ran on the {before['device']}, and between the IPU and other devices only the "
            "weights carry over: the optimizer starts afresh"
        )


def validates_on_other_images(stored: Mapping[str, Any], about: Mapping[str, Any]) -> bool:
    return stored["run"]["validation"] != about["run"]["validation"]


def _changed_keys(stored: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    before, now = flatten(stored["config"]), flatten(about["config"])
    for key in before:
        if key in now and before[key] != now[key]:
            yield key, f"{key} was {before[key]!r} and is now {now[key]!r}"


def _crosses_ipu(stored: Mapping[str, Any], about: Mapping[str, Any]) -> bool:
    return (stored["run"]["device"] == "ipu") != (about["run"]["device"] == "ipu")
