"""Train, evaluate and convert Swin Transformers. Importing this does not import torch."""

from swin import deprecated
from swin.api import (
    build_model,
    evaluate,
    export,
    inspect_data,
    load_config,
    load_model,
    load_predictor,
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
    "evaluate",
    "export",
    "inspect_data",
    "load_config",
    "load_model",
    "load_predictor",
    "train",
]

deprecated.install()
