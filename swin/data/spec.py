"""What the user has said about the data, and what reading it has left over."""

from __future__ import annotations

import contextlib
import logging
import shlex
from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

from swin.errors import InputError
from swin.utils.text import printable

log = logging.getLogger(__name__)

# Version 1 knew no split column and no table in a subfolder, and put `class` before `label`.
CONVENTIONS = 2


class Unlabelled(InputError):
    """Images without labels, which some tasks can use and a test split may be."""


@dataclass
class Findings:
    ignored: list[dict[str, Any]] = field(default_factory=list)
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not Unicode
    explained: set[str] = field(default_factory=set)  # images that a table sets aside, by stem
    tables: set[str] = field(default_factory=set)  # those that were read
    label_columns: list[str] = field(default_factory=list)  # of the last table with a header
    _warned: set[str] = field(default_factory=set)

    def ignore(self, what: object, why: str, files: int = 1) -> None:
        entry = {"what": str(what), "why": why, "files": files}
        if entry not in self.ignored:
            self.ignored.append(entry)

    def warn(self, message: str) -> None:
        """Once, though a table may be read for each split."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(printable(message))

    @contextlib.contextmanager
    def naming_encodings(self) -> Iterator[None]:
        """A file that is not there, or an unknown class, may come of a wrong encoding."""
        try:
            yield
        except InputError as error:
            if not self.encodings or "DATA.ENCODING" in str(error):
                raise
            raise InputError(
                f"{error} We read {self.encodings_used}; if that is wrong, set DATA.ENCODING."
            ) from None

    @property
    def encodings_used(self) -> str:
        return ", ".join(f"{name} as {code}" for name, code in self.encodings.items())


@dataclass(frozen=True)
class Description:
    """The DATA keys of the same names. Conventions settle what is empty."""

    targets: str = "class"
    train: str = ""
    val: str = ""
    image_dirs: Sequence[str] = ()
    image_column: str = ""
    label_columns: Sequence[str] = ()
    label_separator: str = ""
    split_column: str = ""
    val_value: str = ""
    group_column: str = ""
    encoding: str = ""
    known_classes: frozenset[str] = frozenset()  # a checkpoint's, which are classes beyond doubt
    inherited: frozenset[str] = frozenset()  # keys set for other data, which hold where they fit
    conventions: int = CONVENTIONS  # a run keeps those with which it began
    expected_columns: Sequence[str] = ()  # a test table without them has no labels
    findings: Findings = field(default_factory=Findings)


def opts(*words: object) -> str:
    """Keys and values, ready to paste."""
    return f"`--opts {shlex.join(map(str, words))}`"
