"""Query the host's cores, instruction sets and cache folder, and change process-wide settings."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import platform
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any, ContextManager, Iterator

# These are `mallopt` parameters, from glibc's malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# Fast bins are off, as small free blocks would stop large ones from coalescing.
_KEEP_FREED = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0}
# glibc's settings cannot be read back. Its dynamic thresholds reach these once tensors are freed.
_GLIBC_DEFAULTS = {
    _M_MMAP_MAX: 2**16,
    _M_MMAP_THRESHOLD: 2**25,
    _M_TRIM_THRESHOLD: 2**26,
    _M_MXFAST: 128,
}
_RETURN_FREED = {**_GLIBC_DEFAULTS, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**22}
_malloc_stack = [_GLIBC_DEFAULTS]
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def cpus() -> frozenset[int]:
    """Return the ids of the CPUs that this thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cores() -> int:
    """Return how many CPUs this thread may run on."""
    return len(cpus())


@functools.lru_cache(maxsize=None)
def cpu_features() -> frozenset[str]:
    """Return the CPU's feature flags from /proc/cpuinfo, or an empty set outside Linux."""
    try:
        with open("/proc/cpuinfo") as lines:
            line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    features = line.partition(":")[2].split()
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # torch's switch to turn AVX-512 off
        newer = ("avx512", "amx", "avx_vnni")
        features = [name for name in features if not name.startswith(newer)]
    return frozenset(features)


def has_native_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & cpu_features())


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # "~" stays unexpanded when the user has no home folder.
    return scratch_folder() if cache.startswith("~") else Path(cache, "swin")


@functools.lru_cache(maxsize=None)
def scratch_folder() -> Path:
    """Return a temporary folder that is private to this process and removed when it exits."""
    folder = tempfile.mkdtemp(prefix="swin-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of `owner` for the duration of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def default_environment(**values: str) -> Iterator[None]:
    """Set environment variables for the duration of the block, except those already set."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def keeping_freed_memory() -> ContextManager[None]:
    """Stop glibc from unmapping freed tensors, whose pages the next step would fault back in."""
    return _malloc_options(_KEEP_FREED)


def returning_freed_memory() -> ContextManager[None]:
    """Make glibc unmap freed tensors at once, within the block.

    Otherwise the parameters that sharded training gathers and frees would fragment the heap.
    """
    return _malloc_options(_RETURN_FREED)


@contextlib.contextmanager
def _malloc_options(options: dict[int, int]) -> Iterator[None]:
    _malloc_stack.append(options)
    _tune_malloc(options)
    try:
        yield
    finally:
        _malloc_stack.remove(options)
        _tune_malloc(_malloc_stack[-1])


def _tune_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option in options.items():
            ctypes.CDLL(None).mallopt(*option)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def die_with_parent() -> None:
    """Kill this process when its parent dies, so that no orphan holds a device or a run folder."""
    if platform.system() == "Linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
