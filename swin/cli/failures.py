"""Turn an exception into one message and an exit code. A bug keeps its traceback."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
import time

from swin.errors import OUT_OF_MEMORY, InputError, RunError, Stopped
from swin.utils import console

_AGAIN = "The same command resumes from the last checkpoint."
_MEMORY = (
    "Out of memory. Lower --batch-size and raise --accumulation-steps to match, pass "
    "--use-checkpoint, or lower DATA.NUM_WORKERS. What was saved before is intact."
)
_FILES = "Too many files are open. Raise the limit with `ulimit -n`, or lower DATA.NUM_WORKERS."
_PROCESSES = (
    "The system refuses another process or thread. Raise the limit (`ulimit -u`, or Docker's "
    "--pids-limit), or lower DATA.NUM_WORKERS."
)
_LIMITS = {errno.ENOMEM: _MEMORY, errno.EMFILE: _FILES, errno.ENFILE: _FILES}
# This maps a pattern in torch's or Python's error to our message.
_KNOWN = {
    OUT_OF_MEMORY: _MEMORY,
    r"Connection (closed|reset) by (remote )?peer|gloo/transport|NCCL.*remote process": (
        f"Another rank has failed or was killed, so this one stops. {_AGAIN}"
    ),
    "can't start new thread": _PROCESSES,
    "Could not determine home directory|Can't determine home directory": (
        "A path begins with ~, and that home folder is unknown. Set HOME, or give the whole path."
    ),
}
_HEAD_START_SECONDS = 3


def report(error: BaseException) -> int:
    """Print the message for `error` and return the exit code. Re-raise an unexpected error."""
    if isinstance(error, Stopped):  # the run has already logged why it stopped
        return 128 + error.signal
    if isinstance(error, KeyboardInterrupt):
        with contextlib.suppress(OSError):
            console.write("Interrupted.", to_stderr=True)
        return 128 + signal.SIGINT
    if isinstance(error, BrokenPipeError):  # as with `swin predict ... | head`
        return 128 + signal.SIGPIPE
    message = _explain(error)
    if message is None:
        raise error
    if message == _MEMORY:
        message += getattr(error, "memory_advice", "")
    if os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ:
        # When all ranks fail alike, waiting lets the first one print before torchrun ends the
        # others.
        time.sleep(_HEAD_START_SECONDS)
    rank = "" if console.is_main_rank() else f" on rank {os.environ['RANK']}"
    with contextlib.suppress(OSError):
        console.write(f"error{rank}: {message}", to_stderr=True)
    return 2 if isinstance(error, InputError) else 1


def _explain(error: BaseException) -> str | None:
    if limit := _limit_behind(error):
        return limit
    if isinstance(error, (InputError, RunError)):
        return str(error)
    if type(error).__module__.startswith("poptorch"):
        return f"PopTorch failed: {error}"
    if isinstance(error, MemoryError):
        return _MEMORY
    if isinstance(error, RuntimeError):
        for pattern, message in _KNOWN.items():
            if re.search(pattern, str(error)):
                return message
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, BlockingIOError):  # from fork
        return _PROCESSES
    return None


def _limit_behind(error: BaseException | None) -> str | None:
    """Return the message for a memory or open-file limit in the error's chain, or None."""
    while error:
        if isinstance(error, OSError) and error.errno in _LIMITS:
            return _LIMITS[error.errno]
        error = error.__context__
    return None


def tell_launcher(code: int) -> None:
    """Append the exit code to SWIN_EXIT_CODE_FILE, as torchrun itself always exits with 1."""
    if path := os.environ.get("SWIN_EXIT_CODE_FILE"):
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(f"{code}\n")
