"""Train, evaluate and convert Swin Transformers. Importing this does not import torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Sequence

if TYPE_CHECKING:
    from yacs.config import CfgNode

    from swin.model import SwinTransformer

__version__ = "0.1.0"
__all__ = ["build_model", "load_config", "load_model"]


def load_config(path: str | os.PathLike[str], opts: Sequence[Any] = ()) -> CfgNode:
    """A checked, frozen config from a file or a shipped name, with `KEY VALUE ...` on top."""
    from swin.config import load_config

    return load_config(path, opts)


def build_model(cfg: CfgNode) -> SwinTransformer:
    """The configured model, on the CPU, with random weights drawn from torch's generator."""
    from swin.build.models import build_model

    return build_model(cfg)


def load_model(
    checkpoint: str | os.PathLike[str], cfg: CfgNode | str | os.PathLike[str] | None = None
) -> SwinTransformer:
    """A trained model on the CPU, in eval mode. Only bare foreign weights need `cfg`."""
    from swin.build.trained import open_trained

    given = os.fspath(cfg) if isinstance(cfg, os.PathLike) else cfg
    return open_trained(os.fspath(checkpoint), given).model()
