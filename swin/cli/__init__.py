"""The CLI's entry point, which runs a command and turns an error into a message and exit code."""

from __future__ import annotations

import contextlib
import errno
import gc
import getpass
import importlib.util
import multiprocessing
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn, Sequence

from swin.cli.arguments import parse
from swin.errors import OUT_OF_MEMORY, InputError, RunError, Stopped
from swin.utils import console

# These commands succeed even if the log cannot be printed.
_WRITE_FILES = ("train", "embed", "export")


def main(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    with console.logging_to_console() as handler:
        try:
            args = parse(arguments)
            writes_to_stdout = getattr(args, "out", None) in ("/dev/stdout", "/dev/fd/1")
            handler.all_to_stderr = args.json or args.command == "predict" or writes_to_stdout
            # torch would import torch_npu by itself, and fail without CANN. We import it on demand.
            os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
            from swin.cli import commands  # only now, as --help need not wait for torch

            if not gc.isenabled():  # `run` has paused it for those imports, which stay for good
                gc.freeze()
                gc.enable()
            for name in args.imports:
                _import(name)
            getattr(commands, "evaluate" if args.command == "eval" else args.command)(args)
            if handler.failure and args.command not in _WRITE_FILES and not handler.all_to_stderr:
                raise handler.failure
            return 0
        except SystemExit as stop:  # --help
            return int(stop.code or 0)
        except (Exception, KeyboardInterrupt) as error:
            return report(error)


def _import(name: str) -> None:
    """Import the .py file or module named by `--import`, which may register blocks or tasks."""
    path = Path(name).expanduser()
    is_file = name.endswith(".py")
    module = path.stem if is_file else name
    sys.path.append(str(path.parent.absolute()) if is_file else os.getcwd())
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None or (is_file and not path.is_file()):
        raise InputError(f"--import is {name}, which is neither a .py file nor a module here.")
    if is_file and not (spec.origin and path.resolve() == Path(spec.origin).resolve()):
        raise InputError(f"--import is {name}, but another module is called {module}. Rename it.")
    importlib.import_module(module)


def run(command: str | None = None) -> NoReturn:
    """Run the command line in `sys.argv` and exit the process. This is the program's entry point.

    `command` fixes the subcommand, for scripts such as train.py whose arguments do not name it.
    """
    gc.disable()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until training starts there is nothing to save
    try:
        getpass.getuser()
    except (KeyError, OSError):  # a uid without an account; torch names its caches after the user
        os.environ["USER"] = str(os.getuid())
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it is closed, and the next file would get its descriptor
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        code = main([command, *sys.argv[1:]] if command else sys.argv[1:])
    finally:
        for worker in multiprocessing.active_children():  # they ignore SIGTERM
            worker.kill()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and print a traceback
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    tell_launcher(code)
    gc.freeze()  # or Python's exit would spend a second on collecting torch's objects
    sys.exit(code)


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
    """Return advice to print if a lack of memory or file handles caused `error`, or else None."""
    while error:
        if isinstance(error, OSError) and error.errno in _LIMITS:
            return _LIMITS[error.errno]
        error = error.__context__
    return None


def tell_launcher(code: int) -> None:
    """Append this rank's exit code to the file named by $SWIN_EXIT_CODE_FILE, if that is set.

    A launch script needs the file because torchrun exits with 1 for any failure.
    """
    if path := os.environ.get("SWIN_EXIT_CODE_FILE"):
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(f"{code}\n")
