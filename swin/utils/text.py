"""Read text files in common encodings, and escape names so that they are safe to display."""

from __future__ import annotations

import contextlib
import io
import re
from pathlib import Path
from typing import IO, Iterator, TextIO

import charset_normalizer

from swin.errors import InputError

# These are in order of preference. A few class names are too little text to choose among all code
# pages: `niño` would come back as `nińo`.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 2**20
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UndecodableText(InputError):
    """A file is not text in the encoding that was given or detected."""


def _detect_encoding(file: IO[bytes]) -> str:
    # Extend the sample four bytes at a time until they are ASCII, so that no character is cut.
    sample = bytearray(file.read(_SAMPLE_BYTES))
    while not (word := file.read(4)).isascii():
        sample += word
    sample += word
    file.seek(0)
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS)
    names = [match.encoding for match in matches if "\0" not in str(match)]
    return next((name for name in _ENCODINGS if name in names), "")


@contextlib.contextmanager
def decoded(file: IO[bytes], name: object, encoding: str, remedy: str) -> Iterator[TextIO]:
    """Yield `file` as text with universal newlines, detecting the encoding if it is empty.

    An undecodable byte raises UndecodableText, which names `name` and ends with `remedy`.
    """
    encoding = encoding or _detect_encoding(file)
    if not encoding:
        raise UndecodableText(f"{name} is not text in Unicode or Windows-1252. {remedy}")
    try:
        yield io.TextIOWrapper(file, "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding)
    except UnicodeError:
        raise UndecodableText(f"{name} is not text in the encoding {encoding}. {remedy}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file, decoded(file, path, "", "Save it as UTF-8.") as text:
            yield text
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def printable(text: str) -> str:
    """Escape control characters, with which a file's name could send commands to a terminal."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def spreadsheet_cell(text: str) -> str:
    """Escape text for a CSV cell, so that a spreadsheet does not run it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
