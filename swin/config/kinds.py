"""The parsers that convert and check the values of config keys.

A `Kind` takes a value as the user wrote it and returns it parsed. For a bad value it raises
ValueError, whose text completes the sentence "it must be ...".
"""

from __future__ import annotations

import codecs
import contextlib
import json
import math
import re
from typing import Any, Callable

Kind = Callable[[Any], Any]

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_LARGEST = 1e30  # leaves room for a few factors below float32's limit
_NOTHING = ("", "~", "none", "null")


def _word(value: Any) -> str:
    return str(value).strip().strip("'\"").lower()


def text(value: Any) -> str:
    if isinstance(value, (list, tuple, dict)) or "\0" in str(value):
        raise ValueError("text")
    return "" if value is None else str(value)


def word(value: Any) -> str:
    """Parse text, lowercased and without surrounding quotes."""
    return _word(text(value))


def folder_name(value: Any) -> str:
    name = text(value).strip()
    if not name or name.startswith("/") or ".." in name.split("/") or name == ".":
        raise ValueError("a name for a folder, such as run1")
    return name


def flag(value: Any) -> bool:
    if _word(value) not in _TRUE + _FALSE:
        raise ValueError("True or False")
    return _word(value) in _TRUE


def number(
    low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False
) -> Kind:
    """Return a parser for a config value that must be a number from `low` to `high`.

    With `above`, the number may not equal `low`. With `below`, it may not equal `high`.
    """
    expected = f"a number {'above' if above else 'of at least'} {low:g}"
    if high < math.inf:
        expected += f" and {'below' if below else 'at most'} {high:g}"

    def parse(value: Any) -> float:
        try:
            parsed = float(_word(value))
        except ValueError:
            hint = ", with a point for decimals and no commas" if "," in str(value) else ""
            raise ValueError(expected + hint) from None
        at_open_end = (above and parsed == low) or (below and parsed == high)
        if not (math.isfinite(parsed) and low <= parsed <= high) or at_open_end:
            raise ValueError(expected)
        if abs(parsed) > _LARGEST:
            raise ValueError(f"{expected}, and at most {_LARGEST:g}")
        if above and 0 < parsed < 1 / _LARGEST:  # float32 could round it to 0
            raise ValueError(f"{expected}, and at least {1 / _LARGEST:g}")
        return parsed

    return parse


def integer(low: int = 0, high: int = 2**31 - 1) -> Kind:
    def parse(value: Any) -> int:
        try:
            parsed = number(low, high)(value)
        except ValueError:
            parsed = 0.5
        # "1.000" is a thousand in much of the world.
        if parsed != int(parsed) or re.fullmatch(r"\d+\.000", _word(value)):
            raise ValueError(f"a whole number from {low:,} to {high:,}, in plain digits")
        return int(parsed)

    return parse


def odd(value: Any) -> int:
    if integer(3, 1023)(value) % 2 == 0:
        raise ValueError("an odd number")
    return integer()(value)


def one_of(*choices: str, **aliases: str) -> Kind:
    spellings = {**{choice.lower(): choice for choice in choices}, **aliases}

    def parse(value: Any) -> str:
        if _word(value) not in spellings:
            raise ValueError("one of " + ", ".join(choices))
        return spellings[_word(value)]

    return parse


def optional(kind: Kind, empty: Any = None) -> Kind:
    """Return a parser that maps blank text, `none` or `null` to `empty`, and else calls `kind`."""
    return lambda value: empty if _word(value) in _NOTHING else kind(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [item for item in re.split(r"[\s,]+", str(value).strip().strip("[]()")) if item]


def list_of(kind: Kind, length: int | None = None) -> Kind:
    def parse(value: Any) -> list[Any]:
        items = [] if _word(value) in _NOTHING else _items(value)
        if length not in (None, len(items)):
            raise ValueError(f"a list of {length} values")
        try:
            return [kind(item) for item in items]
        except ValueError as error:
            raise ValueError(f"a list in which each entry is {error}") from None

    return parse


def interval(kind: Kind) -> Kind:
    """Return a parser for a pair `[low, high]` with low <= high. `kind` parses each number."""

    def parse(value: Any) -> list[float]:
        low, high = list_of(kind, 2)(value)
        if low > high:
            raise ValueError("two numbers, the smaller first")
        return [low, high]

    return parse


def value_range(value: Any) -> list[float]:
    """Parse `[low, high]`, in which low must be smaller and may be negative."""
    try:
        low, high = list_of(number(-math.inf), 2)(value)
    except ValueError:
        low = high = 0
    if low >= high:
        raise ValueError("[low, high], such as [0, 4095]")
    return [low, high]


def names(value: Any) -> list[str]:
    """Parse a list of names, or text with commas between them. A name may contain spaces."""
    if isinstance(value, (list, tuple)):
        return [text(item) for item in value]
    with contextlib.suppress(ValueError, RecursionError):
        if text(value).startswith('["'):  # JSON, in which a name may contain a comma
            return names(json.loads(value))
    items = (item.strip().strip("'\"") for item in text(value).strip().strip("[]").split(","))
    return [item for item in items if item]


def encoding(value: Any) -> str:
    try:
        "a".encode(word(value) or "utf-8")  # a codec such as base64 is not for text
        return word(value) and codecs.lookup(word(value)).name
    except (LookupError, UnicodeError):
        raise ValueError("an encoding's name, such as utf-8, cp1252 or gbk") from None


def size(value: Any) -> int | list[int]:
    """Parse an image size to one number for a square, or else to `[height, width]`."""
    items = _items(re.sub("[xX×]", ",", value) if isinstance(value, str) else value)
    try:
        height, width = list_of(integer(1, 16384), 2)(items * 2 if len(items) == 1 else items)
    except ValueError:
        raise ValueError("a size from 1 to 16,384, as 224 or [height, width]") from None
    return height if height == width else [height, width]


def block_selection(value: Any) -> str:
    """Normalize a choice of transformer blocks to text: a slice ("::2") or indices ("0,4,5")."""
    is_list = isinstance(value, (list, tuple))
    return ",".join(map(str, value)) if is_list else text(value).strip("[]")


def blocks_by_stage(value: Any) -> list[list[int]]:
    """Parse one list of transformer block indices per model stage. `[-1]` means no blocks."""
    text = re.sub(r"""[\s'"]""", "", str(value)).replace("(", "[").replace(")", "]")
    text = text.replace(",]", "]")  # Python writes a tuple of one item as (1,)
    indices = r"\[((?:-1|\d{1,3})(?:,\d{1,3})*)?\]"
    if not re.fullmatch(rf"\[{indices}(,{indices})*\]", text):
        raise ValueError("a list of blocks for each stage, such as [[-1], [-1], [1, 3, 5], [1]]")
    return [list_of(integer(-1))(inner) or [-1] for inner in re.findall(indices, text)]


def split(value: Any) -> str | list[int]:
    """Parse a pipeline split: `auto`, or a list of the number of blocks on each device.

    Negative numbers pass here, and are rejected by a later check.
    """
    return "auto" if _word(value) == "auto" else list_of(integer(-(2**31)))(value)


def shard_size(value: Any) -> str | int:
    """Parse the number of ranks to shard the model over: `all`, a count, or 0 for no sharding."""
    try:
        return "all" if _word(value) == "all" else integer()(value)
    except ValueError:
        raise ValueError("all, a number of ranks, or 0 for no sharding") from None


def precision(value: Any) -> list[str]:
    """Parse dtype names to `[compute dtype, parameter dtype]`. The second defaults to `float`."""
    dtype = one_of(
        "float", "bfloat16", "half", "int16",
        float32="float", fp32="float", bf16="bfloat16", float16="half", fp16="half",
    )  # fmt: skip
    pair = list_of(dtype)(value)
    if len(pair) > 2:
        raise ValueError("[compute, weights], such as [bfloat16, float]")
    return [*pair, "float"] if len(pair) == 1 else pair


def policy(value: Any) -> str:
    """Parse the name of a timm augmentation policy, or `none`."""
    name = "none" if _word(value) in _NOTHING + _FALSE else _word(value)
    option = r"(m|mmax|n|inc)\d+|(mstd|p)\d+(\.\d+)?|t(3a|3aw|weights)"
    if not re.fullmatch(rf"none|rand(-({option}))*|(v0r?|originalr?|3a)(-mstd\d+(\.\d+)?)?", name):
        raise ValueError("none, or a timm policy such as rand-m9-mstd0.5-inc1, v0 or original")
    # timm draws weighted operations without replacement.
    most = 3 if "-t3aw" in name else 13 if "-tweights" in name else 100
    if any(int(count) > most for count in re.findall(r"-n(\d+)", name)):
        raise ValueError(f"a policy with at most {most} operations for each image (n{most})")
    return name
