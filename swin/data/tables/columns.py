"""Decides which columns of a table give the images, the splits, the groups and the labels."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from swin.data.cells import Column, flag, is_flag, is_number, whole
from swin.data.io import describe
from swin.data.io.filenames import ANY_SPLIT, PART, TEST, TRAIN, VAL, matches, tidy
from swin.data.io.stores import EncodedStore, Names
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import LEFT_OUT, TRAINS, VALIDATES
from swin.data.tables import IMAGE, LABEL, OTHER_LABEL, Rows, Table, plain
from swin.data.targets.raw import ClassNames, RawLabels
from swin.errors import InputError, Unlabelled, label_column_keys, opts, some_of

# These are patterns for titles as `plain` gives them.
FOLD = "k?fold(id)?"
SPLIT = "split|set|subset|partition|usage|datasets|phase|stage|traintest"
GROUP = (
    "(patient|subject|participant|slide|lesion|study|case|scene|video|group)(u?id|no|num|number)?"
    "|(person|specimen|animal|donor|wsi|exam|series|sequence)(u?id|no|num|number)"
)
_PRESENCE = "confidence|(is)?(present|positive)|presence|value"
_SPLIT_FLAGS = {  # a column's title -> what its 0 and 1 mean
    "is(val|valid|validation)": ("train", "val"),
    "istest": ("train", "test"),
    "is(train|training)": ("val", "train"),
}


class Columns:
    """Joins label tables that have the same columns, and works out what each column is for.

    Columns are referred to by index. Without a header, their names are "1", "2" and so on.
    """

    def __init__(self, tables: Sequence[Table], spec: DataSpec, is_id: Callable[[str], bool]):
        """Join `tables`. `is_id` says whether a cell without a file extension is an image id."""
        self.tables = tables
        self.table = tables[0]
        self.spec = spec
        self.source = describe([table.path for table in tables])
        self._parts = [Rows(table, is_id) for table in tables]
        self.first = first = self._parts[0]
        self.has_header = any(first.titles)
        self.titles = [title or str(number) for number, title in enumerate(first.titles, 1)]
        given = self.named("image_column", spec.image_column)
        self.image = self._image_column(first.image_columns) if given is None else given
        for part in self._parts:
            is_alike = sorted(part.titles) == sorted(first.titles)
            if not is_alike or part.table.class_names != self.table.class_names:
                raise InputError(
                    f"{part.table.path} has other columns or class names than {self.table.path}."
                )
            part.check(self._place(part, self.image))
        self.length = sum(map(len, self._parts))
        self._read: dict[int, Column] = {}

    def named(self, key: str, title: str) -> int | None:
        """Return the index of the column named `title`, the value of the DataSpec field `key`.

        Return None if the setting is unset or "none". A missing or ambiguous column raises
        InputError, unless the setting was inherited from other data, which also gives None.
        """
        if not title or (title == "none" and key in ("split_column", "group_column")):
            return None
        for form in (str, plain):
            fitting = [n for n, other in enumerate(self.titles) if form(other) == form(title)]
            if len(fitting) == 1:
                return fitting[0]
        if key in self.spec.inherited:
            return None
        raise InputError(
            f"DATA.{key.upper()} names {title!r}, but {self.source} has {len(fitting) or 'no'} "
            f"columns of that name. It has {some_of(self.titles, 20)}."
        )

    def titled(self, pattern: str) -> list[int]:
        titles = map(plain, self.titles)
        return [n for n, title in enumerate(titles) if title and matches(pattern, title)]

    def _image_column(self, candidates: Sequence[int]) -> int:
        usual = [n for n in self.titled(IMAGE) if n in candidates]
        if len(usual) == 1:
            return usual[0]
        if len(candidates) == 1 or self.first.has_file_names(candidates[0]):
            return candidates[0]
        titles = [self.titles[n] for n in usual or candidates]
        raise InputError(
            f"{self.source}: the images could be in {some_of(titles)}. Name the column with "
            "DATA.IMAGE_COLUMN."
        )

    def holds_images(self, column: int) -> bool:
        """Return whether a column holds images' bytes or file names, as opposed to ids."""
        return column in self.table.embedded or self.first.has_file_names(column)

    def _place(self, part: Rows, column: int) -> int:
        """Return the index in the table `part` of the first table's column number `column`."""
        titles = self.first.titles
        return column if part.titles == titles else part.titles.index(titles[column])

    def __getitem__(self, column: int) -> Column:
        if column not in self._read:
            parts = (part.cells(self._place(part, column)) for part in self._parts)
            self._read[column] = Column(itertools.chain.from_iterable(parts), self.titles[column])
        return self._read[column]

    def paths(self, column: int) -> Names:
        """Return a column's image paths, rebasing those of other tables on the first's folder."""
        names, start = Names(), self.table.path.path.parent
        for part in self._parts:
            folder, place = part.table.path / "..", self._place(part, column)
            paths: Iterable[str] = map(tidy, part.cells(place))
            if folder.path != start and folder.has_file(tidy(next(part.cells(place), ""))):
                paths = (os.path.relpath(folder.path / path, start) for path in paths)
            names.extend(paths)
        return names

    def release(self, *columns: int) -> None:
        """Free the table's pyarrow arrays for `columns`, to save memory.

        Each column is first copied into the cache that indexing reads, except the image names.
        """
        self._read.update({n: self[n] for n in columns if n != self.image})
        for part, column in itertools.product(self._parts, columns):
            part.table.arrays[self._place(part, column)] = pa.nulls(len(part.table))
        pa.default_memory_pool().release_unused()

    def position(self, index: int) -> str:
        """Return the file and line of image number `index` for messages, as `train.csv, line 7`."""
        for part in self._parts:
            if index < len(part):
                break
            index -= len(part)
        return part.position(index)

    def where_all(self, columns: Sequence[int], test: Callable[[str], bool]) -> list[int]:
        """Return those of the column indices `columns` in which every value passes `test`."""
        likely = [n for n in columns if all(map(test, self.first.head(n)[:1]))]
        return [n for n in likely if all(map(test, self[n].values))]

    def has_repeats(self, column: int) -> bool:
        return len(self[column].values) < len(self[column])

    @functools.cached_property
    def split(self) -> int | None:
        """The index of the column that assigns rows to training, validation or test, or None.

        It is DATA.SPLIT_COLUMN, a column of values like `train` and `val`, or a flag like
        `is_valid`.
        """
        given = self.named("split_column", self.spec.split_column)
        if given is not None or self.spec.split_column == "none":
            return given
        taken = {self.image, *self.table.embedded, *self.titled(f"{LABEL}|{OTHER_LABEL}")}
        free = range(len(self.titles)) if len(self.titles) > 2 else self.titled("split|is.*")
        free = [n for n in free if n not in taken and self.titles[n] not in self.spec.label_columns]
        flags = [n for n in self.titled("|".join(_SPLIT_FLAGS)) if n in free]
        # A column with a stray value counts by its title, and the value is refused later.
        titled = [n for n in self.titled(SPLIT) if n in free]
        titled = [n for n in titled if any(map(_is_split, self[n].values))]
        columns = self.where_all(flags, is_flag) + self.where_all(free, _is_split)
        return min(columns or titled, default=None)

    def roles(self, column: Column) -> np.ndarray:
        """Return TRAINS, VALIDATES or LEFT_OUT (test) for each row of the table's split column."""
        spec = self.spec
        values = [whole(value).lower() for value in column.values]
        wanted = whole(spec.val_value).lower()
        flags = list(map(flag, values))
        meanings = [m for key, m in _SPLIT_FLAGS.items() if matches(key, plain(column.title))]
        held = f"the column {column.title!r} of {self.source} holds {some_of(column.values, 10)}"
        if wanted and wanted in values:
            others = ("test" if matches(f".*{TEST}", value) else "train" for value in values)
            values = ["val" if value == wanted else role for value, role in zip(values, others)]
        elif wanted and "val_value" not in spec.inherited:
            raise InputError(f"DATA.VAL_VALUE is {spec.val_value!r}, but {held}.")
        elif meanings and set(flags) <= {0, 1}:
            values = [meanings[0][value == 1] for value in flags]
        elif not all(matches(f"{TRAIN}|{VAL}|dev|.*{TEST}", value) for value in values):
            likely = max(reversed(column.values), key=lambda v: (matches(VAL, v), bool(v)))
            keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", likely)
            raise InputError(f"Say which rows validate, such as with {keys}: {held}.")
        kinds = [[matches(pattern, v) for v in values] for pattern in (TRAIN, f"{VAL}|dev")]
        return np.select(kinds, [TRAINS, VALIDATES], LEFT_OUT).astype(np.int8)[column.codes]

    def fold_refusal(self) -> InputError | None:
        """Return an error to raise before a random validation split if a fold column is unused.

        The error asks which fold to validate on. Return None if the table has no such column.
        """
        spec, titled = self.spec, self.titled(f"{FOLD}|split|partition")
        if not titled or self.split is not None or spec.split_column or spec.group_column:
            return None
        column = self[titled[0]]
        keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", max(column.values))
        return InputError(
            f"{self.source} has the column {column.title!r}, with {some_of(column.values)}. "
            f"Say which rows validate, such as with {keys}. To ignore the column, pass "
            f"{opts('DATA.SPLIT_COLUMN', 'none')}."
        )

    def group_candidates(self, labels: Sequence[int] = ()) -> list[int]:
        """Return the indices of the columns that could group related images, as a patient id does.

        DATA.GROUP_COLUMN decides if it is set. Otherwise the label columns, `labels`, are excluded.
        """
        if self.spec.group_column:
            given = self.named("group_column", self.spec.group_column)
            return [] if given is None else [given]
        titled = [n for n in self.titled(GROUP) if n not in (self.image, self.split, *labels)]
        titled = [n for n in titled if len(self[n].values) > 1]
        return list(filter(self.has_repeats, titled)) or titled[:1]

    @functools.cached_property
    def _free(self) -> list[int]:
        group = self.named("group_column", self.spec.group_column)
        taken = {self.image, *self.table.embedded, self.split, group, *self.titled(FOLD)}
        return [n for n in range(len(self.titles)) if n not in taken]

    def _titled_among(self, columns: Iterable[int]) -> list[int]:
        """Return the column indices `columns` without unnamed columns and pandas' saved index."""
        pattern = r"(unnamed: \d+|#|__index_level_\d+__)?"
        return [n for n in columns if not matches(pattern, self.first.titles[n])]

    @functools.cached_property
    def empty(self) -> list[int]:
        """The indices of the possible label columns that have a header but only blank cells."""
        return self._titled_among(self.where_all(self._free, lambda cell: not cell))

    @functools.cached_property
    def filled(self) -> list[int]:
        """The indices of the possible label columns: those with values and no other role."""
        blank = self.where_all(self._free, lambda cell: not cell)
        filled = [n for n in self._free if n not in blank]
        return self._titled_among(filled) or filled

    def is_beyond_header(self, column: int) -> bool:
        """Return whether a column has values although the header ends before it."""
        is_beyond = self.has_header and column >= self.first.header_width
        return is_beyond and column in self._free and any(self[column].values)


def _is_split(cell: str) -> bool:
    return matches(f"{ANY_SPLIT}|dev", cell)


def label_columns(columns: Columns) -> list[int]:
    """Return the indices of the label columns, or none if the table only names images.

    They are those of DATA.LABEL_COLUMNS; or the one titled `label`; or all that remain, if that
    is one column or columns of 0 and 1; or the one with a title such as `class` or `target`.
    """
    if columns.table.holds_predictions:
        raise InputError(
            f"{columns.source} holds swin's own predictions, which are not labels. If you have "
            "checked them, remove the column `probability`."
        )
    expected = columns.spec.expected_columns
    is_lacking = columns.has_header and not columns.titled("|".join([LABEL, *map(plain, expected)]))
    if expected and is_lacking:
        raise Unlabelled(f"{columns.source} has no column {some_of(expected)}")
    if given := _given_labels(columns):
        return given
    if labels := _by_convention(columns):
        _check_no_more_labels(columns, labels)
    return labels


def _given_labels(columns: Columns) -> list[int]:
    """Return the column indices for DATA.LABEL_COLUMNS, or [] if unset, or inherited but absent."""
    given = [columns.named("label_columns", title) for title in columns.spec.label_columns]
    return [] if None in given else [n for n in given if n is not None]


def mask_column(columns: Columns) -> int | None:
    """Return the index of the table column that holds segmentation masks, or None.

    It comes from DATA.LABEL_COLUMNS, or else is the first column of images named like `mask`.
    """
    titled = columns.titled("(masks?|seg|segmentation|annotation|label|gt)(map|path|file|name)*|2")
    choices = _given_labels(columns) or [n for n in titled if columns.holds_images(n)]
    return next((n for n in choices if n != columns.image), None)


def _by_convention(columns: Columns) -> list[int]:
    """Infer the label columns' indices from names and values; raise InputError if ambiguous."""
    spec, others = columns.spec, columns.filled
    usual = [n for n in columns.titled(LABEL) if n in others + columns.empty]
    in_schema = [n for n, title in enumerate(columns.titles) if title in columns.table.class_names]
    alike = [n for n in dict.fromkeys(columns.titled(OTHER_LABEL) + in_schema) if n in others]
    if titled := list(dict.fromkeys(usual + alike)):
        # A checkpoint's classes show whether `label` is the right column.
        is_settled = len(usual) == 1 and spec.known_classes
        agree = (np.array_equal(columns[n].codes, columns[titled[0]].codes) for n in titled[1:])
        if not (is_settled or all(agree)):
            raise _choice_of_labels(columns, titled)
        return titled[:1]
    if columns.table.path.name == "val_annotations.txt" and not columns.has_header:  # Tiny ImageNet
        return others[:1]
    are_flags = spec.targets is not TargetKind.NUMBERS and _flags(columns, others, 1) == others
    has_blank_tags = spec.targets is TargetKind.TAGS and spec.blank_label in ("absent", "present")
    if others and are_flags and has_blank_tags:
        others = sorted(others + columns.empty)
    if len(others) > 1 and not are_flags:
        raise _choice_of_labels(columns, others)
    # Without titles, a column's position is its number, so none is left out.
    return others if columns.has_header or not others else list(range(others[0], others[-1] + 1))


def _choice_of_labels(columns: Columns, choices: Sequence[int]) -> InputError:
    """Build the error for a table in which any of the columns `choices` could hold the labels.

    It shows sample values and, for a multi-label task, the setting that reads the 0/1 columns as
    tags.
    """
    shown = "; ".join(
        f"{columns.titles[n]!r} ({some_of([cell[:30] for cell in columns[n].values], 3)})"
        for n in choices[:20]
    )
    flags = [columns.titles[n] for n in _flags(columns, choices)]
    offer = len(flags) > 1 and columns.spec.targets is TargetKind.TAGS
    return InputError(
        f"{columns.source}: {len(choices)} columns could hold the labels: {shown}. Name yours with "
        "DATA.LABEL_COLUMNS."
        + (f" For those of 0 and 1, pass {opts(*label_column_keys(flags))}." if offer else "")
    )


def _check_no_more_labels(columns: Columns, labels: Sequence[int]) -> None:
    """Raise InputError if columns besides the auto-detected `labels` may also affect the labels.

    Examples are more 0/1 tag columns, or a `Confidence` column whose 0 negates its row's label.
    """
    spec, titles = columns.spec, [columns.titles[n] for n in labels]
    alone = f"To read only {some_of(titles)}, pass {opts(*label_column_keys(titles))}."
    if columns.is_beyond_header(labels[-1] + 1):
        raise InputError(
            f"{columns.source} has rows with more cells than its header. Give each column a title, "
            f"and quote a label that contains {columns.table.separator!r}. {alone}"
        )
    flags = _flags(columns, columns.filled) if len(labels) == 1 else []
    if spec.targets is TargetKind.TAGS and len(flags) > 1 and labels[0] in flags:
        every = label_column_keys([columns.titles[n] for n in flags])
        raise InputError(
            f"{columns.source} has other columns of 0 and 1 beside {titles[0]!r}. If each is a "
            f"tag, pass {opts(*every)}. {alone}"
        )
    for n in flags:
        if n == labels[0] or spec.known_classes or set(map(flag, columns[n].values)) == {1}:
            continue
        if spec.targets is TargetKind.TAGS and _presence_column(columns, labels) is None:
            may_deny = columns.has_repeats(columns.image)
        else:
            may_deny = spec.targets is TargetKind.CLASS and n in columns.titled("confidence")
        if may_deny:
            keys = label_column_keys([titles[0], columns.titles[n]])
            raise InputError(
                f"{columns.source}: a {columns.titles[n]!r} of 0 may deny its row's label. If so, "
                f"remove those rows, or pass {opts('MODEL.TASK', 'multilabel', *keys)}. {alone}"
            )


def _flags(columns: Columns, choices: Sequence[int], strays: int = 0) -> list[int]:
    """Return those of the column indices `choices` that hold only flags: 0, 1, -1, yes, no, blank.

    Each column may also have up to `strays` distinct other values.
    """

    def are_flags(values: Sequence[str], allowed: int) -> bool:
        return sum(not is_flag(cell) for cell in set(values)) <= allowed

    likely = [n for n in choices if are_flags(columns.first.head(n), strays)]
    values = {n: columns[n].values for n in likely}
    return [n for n in likely if are_flags(values[n], min(strays, len(values[n]) - 1))]


def _presence_column(columns: Columns, labels: Sequence[int]) -> int | None:
    """Return the index of the column that says whether each table row's tag applies, or None.

    Open Images' `Confidence` is an example. It is recognized by its name, or as the second of the
    two label columns `labels` when images have several rows.
    """
    titled = columns.titled(_PRESENCE)
    if len(labels) == 2:
        is_pair = _flags(columns, labels, strays=1) == [labels[1]]
        is_long = is_pair and (labels[1] in titled or columns.has_repeats(columns.image))
        return labels[1] if is_long else None
    titled = [n for n in titled if n not in labels and n in columns.filled]
    if _given_labels(columns):
        titled = _flags(columns, titled)
    return titled[0] if titled and len(labels) == 1 and not _flags(columns, labels) else None


def raw_labels(
    columns: Columns, labels: list[int], store: EncodedStore, listed_names: ClassNames
) -> RawLabels:
    """Return the unparsed labels in the table columns `labels`, for the images in `store`.

    If `labels` is empty, the images' folders are the classes. `listed_names()` gives the class
    names for numeric labels, unless the table's Parquet schema has them.
    """
    table, targets = columns.table, columns.spec.targets
    if not labels:  # The images' folders are the classes, as in Food-101's `apple_pie/1005649`.
        folders = Column(name.rpartition("/")[0].rpartition("/")[2] for name in store.names)
        is_in_split = matches(ANY_SPLIT, os.path.basename(store.location(0).rsplit("/", 2)[0]))
        no_class = rf"|{PART}|{ANY_SPLIT}|images?[_-]?\d*" + ("" if is_in_split else r"|\d+")
        are_classes = len(folders.values) > 1 and targets is not TargetKind.NUMBERS
        if not are_classes or any(matches(no_class, name) for name in folders.values):
            raise Unlabelled(f"{columns.source} names images, but has no labels for them")
        return RawLabels(
            columns.source, store, [folders], are_names=True, position=columns.position
        )
    presence = _presence_column(columns, labels) if targets is TargetKind.TAGS else None
    read = [columns[n] for n in labels if n != presence]
    if len(read) > 1 or targets is TargetKind.NUMBERS:
        read = [
            _by_schema(column, table.class_names.get(column.title, []), targets) for column in read
        ]
    is_map = "_map" in table.path.name  # Microsoft's lists

    def class_names() -> Sequence[str]:
        names = listed_names()  # A file of 1, 2 and 3 lists the labels, and does not name them.
        return names if is_map or not all(map(str.isdecimal, names)) else []

    titles = [column.title for column in read]
    positional = len(read) > 1 and not (columns.has_header or columns.spec.label_columns)
    return RawLabels(
        columns.source,
        store,
        read,
        table.class_names[titles[0]].copy if titles[0] in table.class_names else class_names,
        keys=() if positional or len(set(titles)) < len(titles) else label_column_keys(titles),
        positional=positional,
        named_by_folder=is_map or not columns.has_header,
        point_may_group=table.separator == ";",
        presence=None if presence is None else columns[presence],
        position=columns.position,
    )


def _by_schema(column: Column, names: Sequence[str], targets: TargetKind) -> Column:
    """Return `column` with Hugging Face ClassLabel indices replaced by their `names`.

    The column is unchanged unless all names are numbers (for regression) or flags such as yes and
    no.
    """
    is_value = is_number if targets is TargetKind.NUMBERS else is_flag
    if not (names and all(map(is_value, names))):
        return column
    name_of = {"-1": "", **{str(index): name for index, name in enumerate(names)}}
    return column.replaced(name_of.get(value, value) for value in column.values)
