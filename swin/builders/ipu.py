"""Builds the settings for PopTorch."""

from __future__ import annotations

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from swin.config import flatten
from swin.engine.devices.capabilities import Precision
from swin.engine.ipu.options import IpuSettings
from swin.objectives.base import Objective
from swin.utils import host

log = logging.getLogger(__name__)

# Keys that only the host reads, or whose effect the cache's key has in another form. Any other key
# may be a constant of the program, so a key that is missing here costs a compilation and no more.
_HOST_KEYS = {
    "": "OUTPUT TAG SEED PRINT_FREQ SAVE_FREQ TRACKERS PRECISION AMP_ENABLE",
    "DATA.": """DATASET DATA_PATH TRAIN VAL IMAGE_DIRS IMAGE_COLUMN LABEL_COLUMNS LABEL_SEPARATOR
        SPLIT_COLUMN VAL_VALUE GROUP_COLUMN ENCODING INTERPOLATION VAL_SHARE EXIF_ROTATE
        REDUCED_DECODE MAX_PIXELS MAX_UNREADABLE ZIP_MODE NUM_WORKERS PIN_MEMORY
        SYNTHETIC_IMAGES RESIZE FOLDS FOLD""",
    "MODEL.": "NAME DEVICE PRETRAINED RESUME",
    "TRAIN.": """EPOCHS WARMUP_EPOCHS BASE_LR WARMUP_LR MIN_LR LR_REFERENCE_BATCH EMA_DECAY
        AUTO_RESUME SAVE_STEPS SAVE_MINUTES KEEP_CHECKPOINTS MAX_SKIPPED_STEPS MIN_STEPS EVAL_FREQ
        BEST_METRIC PATIENCE""",
    "TRAIN.LR_SCHEDULER.": "NAME WARMUP_PREFIX DECAY_EPOCHS DECAY_RATE MULTISTEPS GAMMA",
    "AUG.": """CROP_SCALE CROP_RATIO SHIFT HFLIP VFLIP ROTATE ROT90 AUTO_AUGMENT COLOR_JITTER REPROB
        REMODE RECOUNT""",
    "TEST.": "CALIBRATE CROP CROP_PCT CROP_SQUASH CROP_ROUNDING",
    "IPU.": "EXECUTABLE_CACHE VERSION",
}
NOT_COMPILED_IN = {start + name for start, names in _HOST_KEYS.items() for name in names.split()}


def ipu_settings(cfg: CfgNode, precision: Precision, objective: Objective) -> IpuSettings:
    ipu = cfg.IPU
    return IpuSettings(
        replicas=ipu.NUM_LOCALREPLICA,
        device_iterations=ipu.DEVICE_ITERATIONS,
        memory_proportion=ipu.AMP,
        stochastic_rounding=ipu.STOCHASTIC_ROUNDING,
        partials=precision.weights if ipu.PARTIALS == "auto" else ipu.PARTIALS,
        shard_optimizer=cfg.TRAIN.OPTIMIZER.RTS,
        recompute_midway=cfg.TRAIN.USE_CHECKPOINT,
        cache=_cache_folder(cfg, precision, objective),
        seed=cfg.SEED,
        version=ipu.VERSION,
    )


def _cache_folder(cfg: CfgNode, precision: Precision, objective: Objective) -> str:
    """Return a folder for this set of constants, as PopART's own hash leaves out their values."""
    root = cfg.IPU.EXECUTABLE_CACHE
    task = objective.task
    if not root:
        return ""
    modules = type(objective).__module__, task.arch.block.__module__
    if task.loss is not None or not all(module.startswith("swin.") for module in modules):
        log.info("IPU.EXECUTABLE_CACHE is not used, as the constants in your own code are unknown.")
        return ""
    constants = [
        {key: value for key, value in flatten(cfg).items() if key not in NOT_COMPILED_IN},
        precision,
        f"{type(objective).__module__}.{type(objective).__qualname__}",
        # The config gives the architecture, and --compile-only may not know the classes' names.
        {**vars(task), "arch": None, "classes": len(task.classes)},
        dict(objective.named_buffers()),
    ]
    digest = hashlib.sha256(json.dumps(constants, sort_keys=True, default=_in_full).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):  # a version can hide edits
        digest.update(source.read_bytes())
    folder = host.cache_folder() / "ipu" if root == "auto" else Path(root).expanduser()
    return str(folder / digest.hexdigest()[:16])


def _in_full(value: Any) -> Any:
    """Return a value for JSON. The repr of a tensor would leave out digits and elements."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", repr(value))
