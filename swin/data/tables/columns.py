"""Which row of a table is its header, and what each column means."""

from __future__ import annotations

import re
from typing import Callable, Sequence

from swin.data.io.filenames import ANY_SPLIT, has_image_name, matches
from swin.data.spec import Description, Unlabelled, opts
from swin.data.tables.text import LOOK_AHEAD, Table
from swin.data.targets import is_flag, is_number
from swin.errors import InputError, some_of

_IMAGE = "(image|img|file|photo|picture)?s?(id|idcode|name|path|filename)?"
_LABEL = "labels?"
_OTHER_LABEL = "class|classname|labelname|category|target|classes|tags|targets"
_SPLIT = "split|set|subset|partition|usage|dataset|datasets|phase|stage|traintest"
IS_VALIDATION = "is(val|valid|validation|test)"
IS_TRAINING = "is(train|training)"
FOLD = "k?fold(id)?"
GROUP = "(patient|subject|lesion|study|case|scene|video|group)(id)?"


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


class Columns:
    """Without a header, columns are called 1, 2, 3 and so on."""

    def __init__(
        self,
        table: Table,
        said: Description,
        is_image: Sequence[Callable[[str], bool]],
        embedded: Sequence[str] = (),
    ) -> None:
        """`is_image` are the tests of a cell, from the cheapest; `embedded` columns hold images."""
        self.table, self.said, self.place = table, said, table.place
        self.start, self.has_header = 0, True
        if embedded:
            self.titles, self.rows = list(table.titles or ()), table.head
            candidates = [self.titles.index(title) for title in embedded]
        else:
            candidates = self._find_header(is_image)
        given = self.named("image_column", said.image_column)
        self.image = self._image_column(candidates) if given is None else given
        self._images = {*candidates, self.image} if embedded else {self.image}
        self.group = self.named("group_column", said.group_column)
        self.split = self.named("split_column", said.split_column)
        if self.split is None and said.conventions > 1:
            self.split = self._split_column()

    def _find_header(self, tests: Sequence[Callable[[str], bool]]) -> list[int]:
        """Returns the columns that name images."""
        head = [[] if _is_comment(row) else row for row in self.table.head]
        for is_image in tests:
            found = [{n for n, cell in enumerate(row) if cell and is_image(cell)} for row in head]
            if any(found):
                break
        else:
            raise InputError(
                f"{self.place}: none of its first {LOOK_AHEAD} lines names an image that is there. "
                "A row should read like `photos/1.jpg,cat`. If it gives ids, name their folders "
                "with DATA.IMAGE_DIRS."
            )
        self.start = next(number for number, columns in enumerate(found) if columns)
        width = len(head[self.start])
        titles = self.table.titles
        if titles is None:
            titles = self._header(width)
        else:
            self.start = 0
        self.has_header = bool(titles)
        titles = [*titles, *[""] * (width - len(titles))]
        self.rows = [
            row + [""] * (len(titles) - len(row)) for row in head[self.start :] if any(row)
        ]
        self._unnamed = {
            n for n, title in enumerate(titles) if matches(r"(unnamed: \d+|#)?", title)
        }
        self.titles = [title or str(number) for number, title in enumerate(titles, 1)]
        distinct = [
            len({row[n] for row, columns in zip(head, found) if n in columns})
            for n in range(len(titles))
        ]
        if is_image is tests[0]:
            return [n for n, count in enumerate(distinct) if count]
        return [n for n, count in enumerate(distinct) if count == max(distinct)]

    def _header(self, width: int) -> list[str]:
        """Titles and comments may come before it, and rows whose images are missing after it."""
        above = [
            (number, row)
            for number, row in enumerate(self.table.head[: self.start])
            if sum(map(bool, row)) >= min(2, width)
        ]
        known = f"{_IMAGE}|{_LABEL}|{_OTHER_LABEL}"
        for number, row in reversed(above):
            if any(plain(cell) and matches(known, plain(cell)) for cell in row):
                if not has_image_name(self.table.head[self.start][0]):
                    self.start = number + 1
                return row
        return next((row for _, row in reversed(above) if not _is_comment(row)), [])

    def named(self, key: str, title: str) -> int | None:
        if not title:
            return None
        for form in (str, plain):
            found = [n for n, own in enumerate(self.titles) if form(own) == form(title)]
            if len(found) == 1:
                return found[0]
        if key in self.said.inherited:
            return None
        raise InputError(
            f"DATA.{key.upper()} names {title!r}, but {self.place} has {len(found) or 'no'} "
            f"columns of that name. It has {some_of(self.titles, 20)}."
        )

    def titled(self, pattern: str) -> list[int]:
        titles = map(plain, self.titles)
        return [n for n, title in enumerate(titles) if title and matches(pattern, title)]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def _image_column(self, candidates: Sequence[int]) -> int:
        usual = [n for n in self.titled(_IMAGE) if n in candidates]
        if len(candidates) == 1 or len(usual) == 1:
            return (usual or candidates)[0]
        if any(map(has_image_name, self.cells(candidates[0]))):
            return candidates[0]
        titles = [self.titles[n] for n in usual or candidates]
        raise InputError(
            f"{self.place}: the images could be in {some_of(titles)}. Name the column, such as "
            f"with {opts('DATA.IMAGE_COLUMN', titles[0])}."
        )

    def _split_column(self) -> int | None:
        labels = self.titled(f"{_LABEL}|{_OTHER_LABEL}")
        for n, title in enumerate(self.titles):
            if len(self.titles) < 3 and n not in self.titled("split"):
                continue
            if n in labels or title in self.said.label_columns or not self.rows:
                continue
            if matches(f"{IS_VALIDATION}|{IS_TRAINING}", plain(title)):
                if all(map(is_flag, self.cells(n))):
                    return n
            elif all(matches(f"{ANY_SPLIT}|dev", cell) for cell in self.cells(n)):
                return n
        return None

    def unused_sides(self) -> list[str]:
        """Titles of the columns that look as if they should decide the validation split."""
        if self.split is not None or self.group is not None:
            return []
        found = [n for n in self.titled(f"{_SPLIT}|{FOLD}") if plain(self.titles[n]) != "dataset"]
        found += [n for n in self.titled(GROUP) if len(set(self.cells(n))) < len(self.rows)]
        return [self.titles[n] for n in found if n != self.image]

    def others(self) -> list[int]:
        """The columns that could hold labels."""
        taken = {*self._images, self.split, self.group, *self.titled(FOLD)}
        found = [n for n in range(len(self.titles)) if n not in taken and any(self.cells(n))]
        if self.has_header and self.table.titles is None:  # pandas saves its index without a title
            return [n for n in found if n not in self._unnamed] or found
        return found

    @property
    def are_predictions(self) -> bool:
        return self.titles[:1] == ["path"] and {"label", "probability"} <= set(self.titles)

    def labels(self) -> list[int]:
        said = self.said
        if said.targets == "none":
            return []
        if self.are_predictions:
            raise InputError(
                f"{self.place} holds swin's own predictions, which are not labels. If you have "
                "checked them, remove the column `probability`."
            )
        expected = {plain(title) for title in said.expected_columns}
        if expected and self.has_header and not self.titled("|".join([_LABEL, *expected])):
            raise Unlabelled(f"{self.place} has no column {some_of(said.expected_columns)}.")
        given = [self.named("label_columns", title) for title in said.label_columns]
        if given and None not in given:
            return [n for n in given if n is not None]
        others = self.others()
        usual = [n for n in self.titled(_LABEL) if n not in self._images]
        alike = [n for n in self.titled(_OTHER_LABEL) if n in others]
        alike += [n for n in others if self.titles[n] in self.table.class_names and n not in usual]
        if not self.titled("x"):  # or else it is a box's or a point's
            alike += [n for n in self.titled("y") if n in others]
        alike = list(dict.fromkeys(alike))
        if said.conventions == 1:
            usual = self.titled("class")[:1] or usual or alike[:1]
        if len(usual) == 1:
            if rivals := [self.titles[n] for n in alike if not self._agree(n, usual[0])]:
                said.findings.warn(
                    f"{self.place}: the labels are in {self.titles[usual[0]]!r}, and "
                    f"{some_of(rivals)} is ignored. DATA.LABEL_COLUMNS chooses."
                )
            return usual
        if not others:
            raise Unlabelled(f"{self.place} names images, but has no labels for them.")
        if self.place.name == "val_annotations.txt" and not self.has_header:  # Tiny ImageNet
            return others[:1]
        are_flags = self.has_header and all(map(self._holds_flags, others))
        if len(others) == 1 or (
            are_flags and said.targets != "numbers" and not self._has_label_among(alike)
        ):
            return others
        if alike and not usual and all(self._agree(n, alike[0]) for n in alike):
            return alike[:1]
        columns = usual or alike or others
        raise InputError(
            f"{self.place}: {len(columns)} columns could hold the labels: "
            f"{some_of((self.titles[n] for n in columns), 20)}. Choose, such as with "
            f"{opts('DATA.LABEL_COLUMNS', ','.join(self.likely_labels(columns)))}."
        )

    def _holds_flags(self, column: int) -> bool:
        """A stray cell is refused later, by name."""
        cells = self.cells(column)
        return sum(not is_flag(cell) for cell in cells) <= min(1, len(cells) // 10)

    def _has_label_among(self, alike: Sequence[int]) -> bool:
        """`target` beside `is_smoker` is a class of 0 or 1, not a column of a one-hot row."""
        return any(plain(self.titles[n]) != "y" for n in alike)

    def _agree(self, one: int, other: int) -> bool:
        cells = self.cells(one), self.cells(other)
        return len(set(zip(*cells))) == len(set(cells[0])) == len(set(cells[1]))

    def likely_labels(self, columns: Sequence[int]) -> list[str]:
        """For a message to suggest."""

        def repeats(n: int) -> bool:
            return 1 < len(set(self.cells(n))) < len(self.rows)

        titled = self.titled(f"{_OTHER_LABEL}|dx|diagnosis|species|breed")
        flags = [n for n in columns if self._holds_flags(n)]
        numbers = [n for n in columns if all(map(is_number, self.cells(n)))]
        likely = [min(columns, key=lambda n: (n not in titled, not repeats(n), n in numbers))]
        if self.said.targets == "numbers":
            likely = numbers or likely
        elif len(flags) > 1:
            likely = flags
        return [self.titles[n] for n in likely]


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#" and not has_image_name(row[0])
