"""Text files as editors and spreadsheets save them, and names made safe to show."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import TextIO

from swin.errors import InputError

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if start[1:2] == b"\0" or start[:1] == b"\0":
            return "utf-16-le" if start[0] else "utf-16-be"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for block in iter(lambda: file.read(2**20), b""):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with or without a mark, or else Windows-1252; any line ending."""
    try:
        return path.open(encoding=_encoding_of(path), errors="replace")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def printable(text: str) -> str:
    """Spells out control characters, with which a file's name could steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def spreadsheet_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
