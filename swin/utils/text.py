"""Read text files in common encodings, and escape names so that they are safe to display."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import Any, Iterable, TextIO

from ftfy import guess_bytes

from swin.errors import InputError

_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(
    content: bytes, name: object, encoding: str = "", remedy: str = "Save it as UTF-8."
) -> tuple[str, str]:
    """Decode a file's bytes, and return the text and the encoding that was used.

    An empty `encoding` means UTF-16 if there is a byte order mark, else UTF-8, else Windows-1252.
    On failure, InputError gives the file's `name` and the advice `remedy`.
    """
    try:
        text, encoding = (content.decode(encoding), encoding) if encoding else guess_bytes(content)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not text in {encoding or 'utf-16'}. {remedy}")
    return text.lstrip("\ufeff"), encoding.replace("sloppy-", "")


def open_text(path: Path) -> TextIO:
    try:
        return io.StringIO(decode(path.read_bytes(), path)[0], newline=None)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def printable(text: str) -> str:
    """Escape control characters, with which a file's name could send commands to a terminal."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def drawable(caption: str, otherwise: str) -> str:
    """Return a caption in ASCII for Pillow's font, or `otherwise` if it has no ASCII form."""
    letters = unicodedata.normalize("NFKD", caption.translate(_PLAIN_PUNCTUATION))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return plain if plain.isascii() else otherwise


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
