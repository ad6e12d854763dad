"""The failures that end a command with one message instead of a traceback."""

from typing import Iterable


class InputError(ValueError):
    """A config, flag, file or device that cannot work. The command exits with 2."""


class RunError(RuntimeError):
    """A run that began and could not finish. The command exits with 1."""


class DeviceMissing(InputError):
    """The configured device, or the software that it needs, is absent."""


class DamagedFile(InputError):
    """A weights file is cut short or fails its checksum."""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """`'a', 'b' and 7 more`, for messages that must stay short."""
    listed = list(names)
    shown = ", ".join(repr(name) for name in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit:,} more"
