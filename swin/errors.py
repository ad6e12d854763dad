"""The exceptions that end a command with one message, and helpers that word such messages."""

from __future__ import annotations

import json
import shlex
from typing import Iterable, Sequence

# This pattern matches the out-of-memory messages of torch and the operating system.
OUT_OF_MEMORY = r"out of memory|(can't|Cannot) allocate memory|not enough memory|bad_alloc"


class InputError(ValueError):
    """A config, flag, file or device that the user gave is unusable. The exit status is 2."""


class RunError(RuntimeError):
    """A run started and could not finish. The command exits with 1."""


class DeviceMissing(InputError):
    """The configured device, or the software that it needs, is absent."""

    def __init__(self, device: str, reason: str, remedy: str) -> None:
        super().__init__(f"MODEL.DEVICE is {device}, but {reason}. {remedy}, or pass --device cpu.")
        self.reason = reason


class DamagedFile(InputError):
    """A weights file is truncated, incomplete or fails its checksum.

    `reason` is the message without its `remedy`, for a caller that recovers by itself.
    """

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}" if remedy else reason)
        self.reason = reason


class StopTraining(Exception):
    """A callback raises this to make training save a checkpoint and return early."""


class Stopped(KeyboardInterrupt):
    """A signal, such as SIGTERM, ended training after a checkpoint had been saved."""

    def __init__(self, signal: int) -> None:
        super().__init__("The run has saved. The same call resumes it.")
        self.signal = signal


def raise_all(problems: Sequence[str]) -> None:
    """Raise one InputError that lists all of a config's problems, if it has any."""
    if len(problems) > 1:
        raise InputError("\n  - ".join([f"The config has {len(problems)} problems:", *problems]))
    if problems:
        raise InputError(problems[0])


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """Format the first few names for a message, as in `'a', 'b' and 7 more`."""
    listed = list(names)
    shown = ", ".join(repr(name) for name in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit:,} more"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, as in `1 image` or `2,000 images`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


class Unreadable(Exception):
    """One image cannot be read; loaders give it a loss weight of 0. The message says why."""


class Unlabelled(InputError):
    """Images have no labels, which is normal for a test split and for some tasks."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}".rstrip())
        self.reason = reason


def label_column_keys(titles: Sequence[str]) -> list[str]:
    """Return ["DATA.LABEL_COLUMNS", value], the config override that selects these columns."""
    are_plain = not any(set(title) & set(",[]()'\"") for title in titles)
    listed = ",".join(titles) if are_plain else json.dumps(list(titles), ensure_ascii=False)
    return ["DATA.LABEL_COLUMNS", listed]


def opts(*words: object) -> str:
    """Format alternating config keys and values as an `--opts` argument for an error message."""
    return f"`--opts {shlex.join(map(str, words))}`"
