"""Train, evaluate and convert Swin Transformers. Importing this does not import torch."""

from swin.api import (
    autocast,
    build_model,
    check,
    cross_validate,
    evaluate,
    export,
    inspect_data,
    load_config,
    load_model,
    load_predictor,
    plan,
    register_block,
    save,
    train,
)
from swin.errors import InputError, RunError, StopTraining
from swin.version import __version__

__all__ = [
    "InputError",
    "RunError",
    "StopTraining",
    "__version__",
    "autocast",
    "build_model",
    "check",
    "cross_validate",
    "evaluate",
    "export",
    "inspect_data",
    "load_config",
    "load_model",
    "load_predictor",
    "plan",
    "register_block",
    "save",
    "train",
]
