"""Train, evaluate and convert Swin Transformers. Importing this does not import torch."""

from swin import deprecated
from swin.api import (
    build_model,
    check,
    evaluate,
    export,
    inspect_data,
    load_config,
    load_model,
    load_predictor,
    plan,
    train,
)
from swin.errors import InputError, RunError, StopTraining
from swin.version import __version__

__all__ = [
    "InputError",
    "RunError",
    "StopTraining",
    "__version__",
    "build_model",
    "check",
    "evaluate",
    "export",
    "inspect_data",
    "load_config",
    "load_model",
    "load_predictor",
    "plan",
    "train",
]

deprecated.install()
