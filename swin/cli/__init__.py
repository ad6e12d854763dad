"""The command line parses arguments and runs a command. Only it exits or prints an error."""

from __future__ import annotations

import getpass
import multiprocessing
import os
import signal
import sys
from typing import NoReturn, Sequence

from swin.cli import failures
from swin.cli.arguments import parse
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

            getattr(commands, "evaluate" if args.command == "eval" else args.command)(args)
            if handler.failure and args.command not in _WRITE_FILES and not handler.all_to_stderr:
                raise handler.failure
            return 0
        except SystemExit as stop:  # --help
            return int(stop.code or 0)
        except (Exception, KeyboardInterrupt) as error:
            return failures.report(error)


def run(command: str | None = None) -> NoReturn:
    """Run the command in `sys.argv` and exit. This is the entry point of the process."""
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
    failures.tell_launcher(code)
    sys.exit(code)
