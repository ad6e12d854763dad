"""Read text files in common encodings, and escape names so that they are safe to display."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, TextIO

import ftfy

from swin.errors import InputError

_SAMPLE_BYTES = 2**24
# ftfy names lenient codecs of its own. Python's refuse the bytes that those would let through.
_CODECS = {"utf-8-variants": "utf-8", "sloppy-windows-1252": "cp1252"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UndecodableText(InputError):
    """A file is not text in the encoding that was given or detected."""


def _sample(file: IO[bytes]) -> bytes:
    """Return the start of a file, up to four ASCII bytes, so that no character is cut."""
    sample = bytearray(file.read(_SAMPLE_BYTES))
    while not (word := file.read(4)).isascii():
        sample += word
    file.seek(0)
    return bytes(sample + word)


@contextlib.contextmanager
def decoded(file: IO[bytes], name: object, encoding: str, remedy: str) -> Iterator[TextIO]:
    """Yield `file` as text with universal newlines, or raise UndecodableText with `remedy`.

    Without an `encoding`, it is UTF-16 by its mark, or else valid UTF-8, or else Windows-1252.
    """
    try:
        if not encoding:
            text, encoding = ftfy.guess_bytes(_sample(file))
            encoding = _CODECS.get(encoding, encoding)
            if "\0" in text:
                raise UnicodeError
        yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeError:
        raise UndecodableText(f"{name} is not text in {encoding or 'utf-16'}. {remedy}") from None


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


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Format rows as CSV, in which no text can act as a spreadsheet's formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()
