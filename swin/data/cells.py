"""Holds raw labels as table cells (strings), and parses the numbers and lists in them.

Every data source converts its labels to strings, so a list from Parquet reads like one from a CSV.
"""

from __future__ import annotations

import json
import math
import re
from array import array
from typing import Any, Iterable

import numpy as np

NULLS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])

_MISSING = frozenset([*map(str.lower, NULLS), "none"])  # where a cell cannot be a name
_WORDS = {
    **dict.fromkeys(["false", "no", "n", "absent"], 0.0),
    **dict.fromkeys(["true", "yes", "y", "present"], 1.0),
}
_WHOLE_DECIMAL = re.compile(r"(\d+)(\.|[.,]00?)")  # as spreadsheets and NumPy may save the class 3
_EXPONENT = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0[0-6]")  # as numpy.savetxt does
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[-+−]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_BRACKETS = re.compile(r"(?:array\(|tensor\()?\[(.*)\](?:(?:, \w+=[^,]*)*\))?|[({](.*)[)}]", re.S)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_SCALAR = re.compile(rf"(?:np\.\w+|tensor)\(({_QUOTED}|[^()]*)\)|np\.(True|False)_")
_QUOTED_OR_WORD = re.compile(rf"{_QUOTED}|[^\s,]+")


class Column:
    """A table column of strings, stored as its distinct values and an integer code for each row."""

    def __init__(self, cells: Iterable[str] = (), title: str = "") -> None:
        self.title = title
        self._ids: dict[str, int] = {}
        self._codes = array("i")
        self.extend(cells)

    def __len__(self) -> int:
        return len(self._codes)

    def extend(self, cells: Iterable[str]) -> None:
        ids = self._ids
        self._codes.extend(ids.setdefault(cell, len(ids)) for cell in cells)

    @property
    def values(self) -> list[str]:
        """The distinct texts, in the order in which they first appear."""
        return list(self._ids)

    @property
    def codes(self) -> np.ndarray:
        """The index into `values` of each row's cell, as int32."""
        return np.frombuffer(self._codes, np.int32)

    def texts(self) -> np.ndarray:
        """Return an array of each row's string, of dtype object if any exceeds 64 characters."""
        is_short = max(map(len, self._ids), default=0) <= 64
        return np.array(self.values, str if is_short else object)[self.codes]

    def only(self, rows: np.ndarray) -> Column:
        return Column(map(self.values.__getitem__, self.codes[rows].data), self.title)

    def replaced(self, values: Iterable[str]) -> Column:
        """Return a copy in which each distinct string `self.values[i]` becomes `values[i]`."""
        column = Column(values, self.title)
        column._codes = array("i", column.codes[self.codes].tobytes())
        return column

    def first_row(self, value: str) -> int:
        return self._codes.index(self._ids[value])


def as_cell(value: Any) -> str:
    """Convert a value from JSON, Parquet or a Dataset to a table cell's text; lists become JSON."""
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, (list, tuple, set)):
        items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
        # What is nested cannot be a label, so only its brackets are kept.
        flat: list[Any] = [[] if isinstance(item, (list, tuple, dict)) else item for item in items]
        text = json.dumps(flat, ensure_ascii=False, default=str)
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{key!r}: ..." for key in value) + "}"
    elif isinstance(value, bytes):
        text = value.decode(errors="backslashreplace").strip()
    else:
        text = "" if value is None else str(value).strip()
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def whole(cell: str) -> str:
    """Return a table cell such as `3.0` or `3.000e+00` as `3`, and any other text unchanged."""
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    found = _WHOLE_DECIMAL.fullmatch(cell)
    return found.group(1) if found else cell


def is_index(cell: str) -> bool:
    """Return whether a table cell is a non-negative integer without leading zeros, unlike `007`."""
    return _INDEX.fullmatch(cell) is not None


def number(cell: str) -> float | None:
    """Parse a table cell as a float. Return NaN for a blank or `NA`, and None for other text."""
    if _NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".").replace("−", "-"))
    return math.nan if cell.lower() in _MISSING else None


def is_number(cell: str) -> bool:
    return number(cell) is not None


def is_fraction(cell: str) -> bool:
    value = number(cell)
    return value is not None and value % 1 > 0


def flag(cell: str) -> float | None:
    """Parse a table cell as a multi-label flag: return 1 (yes), 0 (no), -1, or NaN (blank).

    Words such as `true` and `absent` count as 1 and 0. The caller decides whether -1 means absent
    or uncertain. Return None for any other text.
    """
    value = _WORDS.get(cell.lower(), number(cell))
    return value if value is None or value in (1, 0, -1) or math.isnan(value) else None


def is_flag(cell: str) -> bool:
    return flag(cell) is not None


def is_nested(cell: str) -> bool:
    """Return whether a table cell's text is a printed dict, or a list of lists or dicts."""
    found = _BRACKETS.fullmatch(cell)
    if not found or cell.startswith("("):
        return False
    bare = re.sub(_QUOTED, "", found.group(found.lastindex or 0))
    return "[" in bare or "{" in bare or (cell.startswith("{") and ":" in bare)


def list_items(cell: str, separator: str = "") -> list[str] | None:
    """Return the items of a printed JSON, Python or NumPy list, or None if `cell` is not a list.

    Unquoted names are split at `separator` if the list contains it, and otherwise at commas.
    """
    found = _BRACKETS.fullmatch(cell)
    if not found:
        return [] if cell == "set()" else None
    inside = _SCALAR.sub(r"\1\2", found.group(found.lastindex or 0).strip())
    if cell.startswith("(") and inside and not re.search(", |,$", inside):
        return None  # such as an accountant's negative number
    words = _QUOTED_OR_WORD.findall(inside)
    if all(_is_quoted(word) or is_number(word) or is_flag(word) for word in set(words)):
        return [_unquoted(word) for word in words]
    if cell.startswith("("):  # such as the class `(other)`
        return None
    return split_items(inside, separator if separator and separator in inside else ",")


def split_items(cell: str, separator: str) -> list[str]:
    return [_unquoted(item.strip()) for item in cell.split(separator) if item.strip()]


def _is_quoted(word: str) -> bool:
    return len(word) > 1 and word[0] == word[-1] in "'\""


def _unquoted(word: str) -> str:
    if not _is_quoted(word):
        return word
    if "\\" not in word:
        return word[1:-1]
    try:
        return as_cell(json.loads(word))
    except ValueError:  # Python's quoting
        return re.sub(r"\\(['\"\\])", r"\1", word[1:-1])
