"""Opens a weights file without running any code from it."""

from __future__ import annotations

import argparse
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from swin import compat
from swin.errors import DamagedFile, InputError

# Microsoft's and Graphcore's checkpoints hold a yacs config, and timm's its arguments.
_ALLOWED: list[Any] = [(OrderedDict, "yacs.config.CfgNode"), argparse.Namespace]
_REFUSED_NAME = re.compile(r"(?:GLOBAL|Unsupported class) (\S+)")


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if start.startswith(b"version https"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is for ONNX Runtime. Give the checkpoint that it came from.")
    if start.startswith(b"PK"):
        _verify_checksums(path)
    elif start[8:9] == b"{":
        return _read_safetensors(path)
    elif not start.startswith(b"\x80"):
        raise _damaged(path, "it does not begin like a .pth or .safetensors file")
    return _unpickle(path)


def _damaged(path: Path, reason: object) -> DamagedFile:
    return DamagedFile(f"{path} is damaged or cut short ({reason}). Use another copy.")


def _verify_checksums(path: Path) -> None:
    """torch writes a CRC-32 for every tensor, and never looks at it."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())
            failed = archive.testzip() if has_checksums else None
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged(path, error) from None
    if failed:
        raise _damaged(path, f"{failed} fails its checksum")


def _read_safetensors(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise _damaged(path, error) from None


def _unpickle(path: Path) -> Any:
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            if not compat.PICKLE_ALLOW_LIST:
                return torch.load(file, map_location="cpu", weights_only=True)
            with torch.serialization.safe_globals(_ALLOWED):
                return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        refused = _REFUSED_NAME.search(str(error))
        if not refused:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise _damaged(path, lines[0][:120]) from None
        newer = (
            "" if compat.PICKLE_ALLOW_LIST else ", or convert it with `swin export` on torch 2.6+"
        )
        raise InputError(
            f"{path} needs the class {refused.group(1)}, and opening it could run code. "
            f"Where you trust it, save its state dict alone with torch.save{newer}."
        ) from None
