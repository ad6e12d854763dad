"""Open a weights file safely, allowing only tensors and plain values in it."""

from __future__ import annotations

import argparse
import logging
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swin.errors import OUT_OF_MEMORY, DamagedFile, InputError
from swin.utils import compat

log = logging.getLogger(__name__)

# Microsoft's and Graphcore's checkpoints hold a yacs config, timm's hold an argparse namespace,
# and many hold a score as a NumPy scalar.
_ALLOWED: list[Any] = [(OrderedDict, "yacs.config.CfgNode"), argparse.Namespace, np.dtype]
_ALLOWED += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
_ALLOWED += [
    (np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")
]
_DIRECTORY = 0x10  # the directory bit of a zip member's attributes
_REFUSED_NAME = re.compile(r"(?:GLOBAL|Unsupported class) (\S+)")


def read_file(path: Path, is_ours: bool = False) -> Any:
    """Load a .pth or .safetensors file. `is_ours` marks a trusted file that this run wrote."""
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
    if not (compat.PICKLE_ALLOW_LIST or is_ours):
        log.warning(
            f"Below torch 2.6, a crafted file can run code as it is opened (CVE-2025-32434), and "
            f"{path} is not safetensors. Open only files that you trust."
        )
    return _unpickle(path)


def _damaged(path: Path, reason: object) -> DamagedFile:
    return DamagedFile(f"{path} is damaged or cut short ({reason})", "Use another copy.")


def _verify_checksums(path: Path) -> None:
    """Verify the CRC-32 that torch writes for every tensor but never checks."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                _check_entry(member)
            has_checksums = any(member.CRC for member in archive.infolist())
            failed = archive.testzip() if has_checksums else None
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged(path, error) from None
    if failed:
        raise _damaged(path, f"{failed} fails its checksum")


def _check_entry(member: zipfile.ZipInfo) -> None:
    """Reject damage to a zip entry that Python's reader ignores and torch's would act on."""
    if member.file_size and member.external_attr & _DIRECTORY:  # its tensor would stay unfilled
        raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
    if member.compress_type == zipfile.ZIP_STORED and member.file_size != member.compress_size:
        raise zipfile.BadZipFile(f"{member.filename} has two lengths")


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
        if re.search(OUT_OF_MEMORY, str(error)):
            raise MemoryError from None
        refused = _REFUSED_NAME.search(str(error))
        if not refused:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise _damaged(path, lines[0][:120]) from None
        tip = "" if compat.PICKLE_ALLOW_LIST else ", or convert it with `swin export` on torch 2.6+"
        raise InputError(
            f"{path} needs the class {refused.group(1)}, and opening it could run code. "
            f"Where you trust it, save its state dict alone with torch.save{tip}."
        ) from None
