"""Finds a file, folder, URL or hub name, and opens its weights without running any code."""

from __future__ import annotations

import argparse
import functools
import hashlib
import http.client
import json
import os
import re
import socket
import sys
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from swin.errors import OUT_OF_MEMORY, DamagedFile, InputError, some_of
from swin.utils import compat, disk, host

_INDEX = ".index.json"  # it lists the shards of a model that was saved in several files
_UNSHARDED_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_FILES = tuple(name + ending for name in _UNSHARDED_FILES for ending in ("", _INDEX))
_SHARD = re.compile(r".+-\d{5}-of-\d{5}\.(safetensors|bin)")
_HUB_NAME = re.compile(r"(hf[-_]hub:)?(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
FILE_ENDINGS = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".tar", ".onnx")
_SILENT_SECONDS = 60  # a download that stalls for this long fails


class Located(NamedTuple):
    """A local weights file, and the content of the JSON files that came with it."""

    weights: Path
    config: dict[str, Any]  # a hub folder's config.json
    preprocessor: dict[str, Any]
    shards: tuple[Path, ...] = ()  # if there are any, `weights` is their index


def locate(typed: str) -> Located:
    """Return the local weights file and its JSON configs for a path, URL or hub name.

    `typed` is the name as the user gave it. Remote files are downloaded to a cache.
    """
    if re.match("https?://", typed):
        return Located(_download(typed), {}, {})
    path = Path(os.path.expanduser(typed))
    if typed and path.is_dir():
        return _from_folder(typed, functools.partial(_file_in, path))
    if path.is_file():
        if _SHARD.fullmatch(path.name):
            raise InputError(f"{typed} is one shard of a model. Give its folder, {path.parent}.")
        if path.name in _WEIGHT_FILES:
            return _with_companions(path, functools.partial(_file_in, path.parent))
        return Located(path, {}, {})
    for ending in ("rank0", "global"):  # Microsoft's commands name a Swin-MoE's files without it.
        if Path(f"{path}.{ending}").is_file():
            return Located(Path(f"{path}.{ending}"), {}, {})
    hub = _HUB_NAME.fullmatch(typed)
    if hub and not typed.endswith(FILE_ENDINGS):
        return _from_folder(typed, lambda name: _from_hub(hub["name"], hub["revision"], name))
    raise InputError(
        f"There are no weights at {typed!r}. Give a file, a saved folder, a URL, or a hub name "
        "such as timm/swin_tiny_patch4_window7_224.ms_in22k."
    )


def without_secrets(typed: str) -> str:
    """Strip the login, query and fragment from a URL. Text that is not a URL is returned as is."""
    url = re.match(r"(https?://)(?:[^/?#]*@)?([^?#]*)", typed)
    return url[1] + url[2] if url else typed


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _with_companions(weights: Path, get: Callable[[str], Path | None]) -> Located:
    """Return the weights file together with its JSON configs and, for an index file, its shards.

    `get(name)` returns the local path of a file in the same folder or hub repository, or None.
    """
    config = _read_json(get("config.json"))
    is_timms = "architecture" in config  # timm's config holds the preprocessing too
    preprocessor = {} if is_timms else _read_json(get("preprocessor_config.json"))
    shards = _shards(weights, get) if weights.name.endswith(_INDEX) else ()
    return Located(weights, config, preprocessor, shards)


def _shards(index: Path, get: Callable[[str], Path | None]) -> tuple[Path, ...]:
    weight_map = _read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(
            f"{index} must have a weight_map that names a file beside it for each tensor. "
            "Copy it again."
        )
    paths = {name: get(name) for name in sorted(set(names))}
    if missing := [name for name, path in paths.items() if path is None]:
        raise InputError(f"{index} lists shards that are missing: {some_of(missing)}. Copy them.")
    return tuple(filter(None, paths.values()))


def _from_folder(typed: str, get: Callable[[str], Path | None]) -> Located:
    weights = next(filter(None, map(get, _WEIGHT_FILES)), None)
    if weights:
        return _with_companions(weights, get)
    checkpoints = [str(path) for path in sorted(Path(typed).glob("*.pth"))]
    raise InputError(
        f"{typed} holds neither {' nor '.join(_UNSHARDED_FILES)}, whole or in shards."
        + (f" Name one of its checkpoints: {', '.join(checkpoints[:5])}." if checkpoints else "")
    )


def _from_hub(repository: str, revision: str | None, name: str) -> Path | None:
    """Download the file `name` from a Hugging Face hub repository, and return its cached path.

    Returns None if the repository lacks the file, or if the hub is unreachable and the file is a
    weights file with an alternative in the cache.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import (
        EntryNotFoundError,
        GatedRepoError,
        LocalEntryNotFoundError,
        RevisionNotFoundError,
    )

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except LocalEntryNotFoundError as error:  # we are offline, or the hub failed
        cached = functools.partial(try_to_load_from_cache, repository, revision=revision)
        is_known_absent = cached(name) is not None
        others = _WEIGHT_FILES if name in _WEIGHT_FILES else ()
        if is_known_absent or any(isinstance(cached(other), str) for other in others):
            return None
        raise _unreachable(repository, name, error.__cause__ or error) from None
    except EntryNotFoundError:
        return None
    except RevisionNotFoundError:
        raise InputError(
            f"{repository} has no revision {revision!r} on the Hugging Face hub. After the @, "
            "give a branch, a tag or a commit."
        ) from None
    except GatedRepoError:
        raise InputError(
            f"{repository} is gated on the Hugging Face hub. Accept its terms there, and set "
            "HF_TOKEN to a token of that account."
        ) from None
    except Exception as error:  # the type depends on the hub's HTTP library
        raise _unreachable(repository, name, error) from None


def _unreachable(repository: str, name: str, error: BaseException) -> InputError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0]
    cause = re.sub(r"(: None)?\.*$", "", cause)  # the client prints a missing reason as None
    return InputError(
        f"{repository} is not a file here, and its {name} could not be fetched from the Hugging "
        f"Face hub ({cause}). Check the name and the network, or give a "
        "downloaded folder."
    )


def _download(url: str) -> Path:
    target = host.cache_folder() / "weights" / hashlib.sha256(url.encode()).hexdigest()[:24]
    if not target.exists():
        disk.make_folder(target.parent, mode=0o700)  # The weights may be private.
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(before or _SILENT_SECONDS)  # torch's download takes no timeout
        try:
            torch.hub.download_url_to_file(url, str(target), progress=sys.stderr.isatty())
        except (OSError, ValueError, http.client.HTTPException) as error:
            shown = without_secrets(url)
            raise InputError(f"{shown} could not be downloaded: {error}.") from None
        finally:
            socket.setdefaulttimeout(before)
    return target


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON ({error}). Copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; found {type(content).__name__}.")
    return content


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
    """Load a .safetensors file, or a .pth file with `weights_only=True`.

    Below torch 2.6 even that can run code, so a pickle that swin did not write raises an
    InputError. `is_ours` skips that check, for a file in a training run's own folder.
    """
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if start.startswith(b"version https"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is for `eval` and `predict`. Give the checkpoint it came from.")
    if start.startswith(b"PK"):
        _verify_checksums(path)
    elif start[8:9] == b"{":
        return _read_safetensors(path)
    elif not start.startswith(b"\x80"):
        raise _damaged(path, "it does not begin like a .pth or .safetensors file")
    is_trusted = is_ours or os.environ.get("SWIN_TRUST_PICKLES") == "1"
    if not (compat.PICKLE_ALLOW_LIST or is_trusted or _has_our_layout(path, start)):
        raise InputError(
            f"{path} is another program's pickle, which below torch 2.6 can run code as it is "
            "opened (CVE-2025-32434). Use a .safetensors file, or set SWIN_TRUST_PICKLES=1 if you "
            "trust this one."
        )
    return _unpickle(path)


def _has_our_layout(path: Path, start: bytes) -> bool:
    """Return whether a file looks like a swin checkpoint, and is neither a tar nor TorchScript.

    Old torch ignores `weights_only` for those two kinds. `start` is the file's first bytes.
    """
    if not start.startswith(b"PK\x03\x04"):
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith(".pkl")]
        return len(pickles) == 1 and b"format_version" in archive.read(pickles[0])


def _damaged(path: Path, reason: object) -> DamagedFile:
    return DamagedFile(f"{path} is damaged or cut short ({reason})", "Use another copy.")


def _verify_checksums(path: Path) -> None:
    """Raise DamagedFile if a .pth zip archive fails its CRC-32s, which torch.load never checks."""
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
    """Raise BadZipFile for a corrupt zip header that `zipfile` ignores but torch.load misreads."""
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
