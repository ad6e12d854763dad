"""Reads the training, validation and test splits under a data path.

Every task lists its images in the same `_Index`, so split lists, split columns, grouping (as by
patient) and the report of unread files work alike for all kinds of label.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import dataclass, replace
from typing import Any, Hashable, Mapping, Sequence, cast

import numpy as np

from swin.data import cells, layouts
from swin.data.cells import Column
from swin.data.io import entries
from swin.data.io.filenames import TABLE, TEST, TRAIN, VAL, has_image_name, matches
from swin.data.io.stores import EncodedStore
from swin.data.layouts import masks
from swin.data.layouts.root import DataRoot, Source
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import LEFT_OUT, TRAINS, VALIDATES, Split, unlabelled_split
from swin.data.tables.columns import Columns, label_columns, mask_column, raw_labels
from swin.data.targets import RawLabels, make_split
from swin.data.targets.masks import RawMasks, mask_split
from swin.errors import InputError, Unlabelled, Unreadable, counted, opts, some_of

_PATHS = ("images", "tables", "lists")  # the fields of a Source that hold paths
_NAMES = {TRAIN: "train", VAL: "val", TEST: "test", "": "all"}  # in checkpoints and messages
_SPLITS = {name: split for split, name in _NAMES.items()}
_LIKE_LABELS = rf"(?!readme|licen|_?class|labelmap).*({TABLE}|\.xlsx?|\.ods|\.json)"
_MAX_LISTED = 200_000  # images; beyond that, folders are not searched for unread ones


@dataclass(frozen=True)
class _Index:
    """The images of one data source, with their raw labels, masks, table columns and splits."""

    source: str  # for messages
    store: EncodedStore
    raw: RawLabels | None = None
    masks: EncodedStore | None = None
    columns: Columns | None = None
    labels: Sequence[int] = ()  # the columns that give the targets
    rows: np.ndarray | None = None  # each image's row in `columns`; None: its own number
    roles: np.ndarray | None = None

    def cells(self, column: int) -> Column:
        assert self.columns
        return self.columns[column] if self.rows is None else self.columns[column].only(self.rows)

    def texts(self, title: str) -> np.ndarray:
        """Return each image's value, as text, in the table column whose header is `title`."""
        titles = self.columns.titles if self.columns else []
        if title not in titles:
            raise InputError(f"{self.source} has no column {title!r}, only {some_of(titles, 20)}.")
        if self.columns and titles.index(title) == self.columns.image:
            return np.array(list(self.store.names), object)
        return self.cells(titles.index(title)).texts()

    def only(self, is_kept: np.ndarray) -> _Index:
        if is_kept.all():
            return self
        kept = np.flatnonzero(is_kept)
        store = self.store.only(kept.tolist())
        return replace(
            self,
            store=store,
            raw=self.raw and self.raw.only(kept, store),
            masks=self.masks and self.masks.only(kept.tolist()),
            rows=kept if self.rows is None else self.rows[kept],
            roles=None if self.roles is None else self.roles[kept],
        )


class Reader:
    """Finds and reads the training, validation and test splits under a data path.

    `stored` is what `record()` returned for the same path earlier; it replaces layout detection.
    """

    def __init__(self, root: DataRoot, stored: Mapping[str, Any] | None = None) -> None:
        self.root = root
        self.sources: dict[str, Source | None] = {}  # by split; the empty one is all the data
        self.groups = ""  # what keeps training images together, for the summary
        self.has_test_rows = False
        self.has_label_columns = False  # a table or the JSON in shards has given labels
        self.fold_refusal: InputError | None = None  # to raise if images are to be held out
        self._surveys: dict[Any, tuple[_Index, RawMasks]] = {}
        with contextlib.suppress(IndexError):  # Files have gone, so the rest is detected afresh.
            self.sources = {
                _SPLITS[name]: self._restored(each) for name, each in (stored or {}).items()
            }

    def _restored(self, fields: Mapping[str, Any] | None) -> Source | None:
        if fields is None:
            return None
        paths = {key: [self.root.top.glob(name)[0] for name in fields[key]] for key in _PATHS}
        return Source(**{**fields, **paths, "split": _SPLITS[fields["split"]]})

    def record(self) -> dict[str, Any]:
        """Return the files and table columns of each data split, as plain values to save.

        Paths are relative to the data path. Pass the result to a new Reader as `stored`.
        """

        def plain_values(source: Source) -> dict[str, Any]:
            paths = {key: list(map(self.root.relative, getattr(source, key))) for key in _PATHS}
            return {**vars(source), **paths, "split": _NAMES[source.split]}

        return {_NAMES[split]: each and plain_values(each) for split, each in self.sources.items()}

    def source(self, split: str) -> Source | None:
        if split not in self.sources:
            self.sources[split] = layouts.detect(self.root, split)
        return self.sources[split]

    @property
    def training_split(self) -> str:
        return TRAIN if self.source(TRAIN) else ""

    def describe(self, split: str) -> str:
        """Return a phrase for the user that names the files and columns read for a data split."""
        source = self.sources[split]
        assert source
        paths = some_of(
            map(self.root.relative, source.tables or source.images or [self.root.top]), 3
        )
        parts = [f"{'the rows of' if source.tables else 'the images in'} {paths}"]
        if split and not (source.tables or source.images or source.lists):
            parts.append(f"whose folder or annotation file says {_NAMES[split]}")
        parts += [f"with the list {self.root.relative(path)!r}" for path in source.lists]
        for key in ("image_column", "label_columns", "split_column"):
            if (titles := source.columns.get(key, "none")) != "none":
                parts.append(f"{key.replace('_', ' ')} {some_of(np.ravel(titles).tolist())}")
        return ", ".join(parts)

    def read(self, split: str, **changes: Any) -> Split:
        """Return the images and labels of a data split, which `source(split)` must have found.

        `changes` override fields of the DataSpec (the data settings) for this call.
        """
        source = self.source(split)
        assert source
        spec = self._spec_for(source, split, replace(self.root.spec, **changes))
        if spec.targets is TargetKind.MASK:
            index, typed = self._with_masks(source, spec)
        elif spec.targets is TargetKind.OBJECTS:
            index = self._annotated(source, spec)
            typed = masks.objects_of(self.root, index.store, index.source, spec.masks)
        else:
            index, typed = _with_labels(self._index(source, spec), spec)
        self.has_label_columns |= bool(source.tables or (index.raw and index.raw.keys))
        if not typed.sampled_files():
            raise InputError(f"{typed.source} holds no image that can be read.")
        group, groups = self._groups(index, spec, is_training=split in ("", TRAIN))
        self.sources[split] = replace(source, columns=_chosen_columns(index, group))
        if index.columns and spec.follows_lists and split in ("", TRAIN):
            self.fold_refusal = index.columns.fold_refusal()
        column = replace(index, raw=None).texts if index.columns else None
        is_divided = index.roles is not None and index.roles.min() < index.roles.max()
        return replace(
            typed, groups=groups, column=column, roles=index.roles if is_divided else None
        )

    def _spec_for(self, source: Source, split: str, spec: DataSpec) -> DataSpec:
        """Return `spec` with unset column settings filled from earlier reads of `source`.

        Validation and test data also inherit the group column of the training data.
        """
        if split in (VAL, TEST):  # It is grouped as the training split is, if it has that column.
            trained = self.sources.get(TRAIN) or self.sources.get("")
            group = trained.columns.get("group_column", "none") if trained else "none"
            group = spec.group_column if group in ("", "none") else group
            spec = replace(spec, group_column=group, inherited=spec.inherited | {"group_column"})
        return replace(spec, **{k: v for k, v in source.columns.items() if not getattr(spec, k)})

    def _index(self, source: Source, spec: DataSpec) -> _Index:
        """Return an index of the images in `source`, with their raw labels and splits.

        Images that a table marks as test data are left out, unless they are to be evaluated.
        """
        root = self.root
        if source.tables:
            index = _from_tables(root, source, spec)
        elif spec.targets.is_spatial:
            name = f"{root.top} ({_NAMES[source.split]})" if source.split else root.top
            index = _Index(str(name), masks.images_of(root, source))
        else:
            listing = root.listing(source.images)
            raw = None if spec.targets is TargetKind.NONE else listing.raw_labels(root.class_names)
            store = cast(EncodedStore, raw.store) if raw else listing.store
            index = _Index(listing.source, store, raw)
        if source.lists:
            index = _joined(root, index, source, spec)
        columns = index.columns
        # A list beside a folder of validation images groups them, and does not divide them.
        if not columns or columns.split is None or (source.lists and source.split in (VAL, TEST)):
            return index
        roles = columns.roles(index.cells(columns.split))
        is_test = roles == LEFT_OUT
        if spec.scores_test_rows or (spec.test_validates and not (roles == VALIDATES).any()):
            values = {cell for n in index.labels for cell in index.cells(n).texts()[is_test]}
            has_labels = not index.labels or not values <= {*cells.NULLS, "-1", "[]"}
            roles = np.where(is_test, VALIDATES if has_labels else LEFT_OUT, TRAINS)
        index, is_kept = replace(index, roles=roles), roles != LEFT_OUT
        if source.split == TEST or is_kept.all():
            return index
        if not is_kept.any():
            raise Unlabelled(f"{index.source} has only test rows", "Pass `--split test`.")
        self.has_test_rows = True
        root.diagnostics.ignore(index.source, "rows kept for a test", int(is_test.sum()))
        return index.only(is_kept)

    def _with_masks(self, source: Source, spec: DataSpec) -> tuple[_Index, Split]:
        index, raw = self._surveyed(source, spec)

        def together() -> list[RawMasks]:
            others = filter(None, (self.source(s) for s in (TRAIN, VAL) if s != source.split))
            lenient = replace(spec.leniently(), scores_test_rows=False)
            return [raw, *(self._surveyed(other, lenient)[1] for other in others)]

        return index, mask_split(raw, spec.masks, together)

    def _annotated(self, source: Source, spec: DataSpec) -> _Index:
        """Return an index of the images in `source`, for segmentation or detection.

        If the data has no training split, validation and listed test images are removed from the
        rest.
        """
        index = self._index(source, spec)
        if source.split or source.tables:
            return index
        test = self.source(TEST) if spec.follows_lists else None
        for other in filter(None, [self.source(VAL), test if test and test.lists else None]):
            taken = set(self._index(other, replace(spec, scores_test_rows=False)).store.names)
            index = index.only(np.array([name not in taken for name in index.store.names], bool))
        return index

    def _surveyed(self, source: Source, spec: DataSpec) -> tuple[_Index, RawMasks]:
        """Return the image index of `source`, and its masks with their pixel values counted.

        The result is cached, so the masks are scanned only once.
        """
        key = source.split, spec.scores_test_rows
        if key not in self._surveys:
            index = self._annotated(source, spec)
            raw = masks.masks_of(self.root, index.store, index.masks, index.source, spec.masks)
            self._surveys[key] = index, raw.surveyed(len(index.store.names), spec.masks)
        return self._surveys[key]

    def _groups(
        self, index: _Index, spec: DataSpec, is_training: bool
    ) -> tuple[str, np.ndarray | None]:
        """Return the name of the column that groups images (as by patient), and their group ids.

        The name is "" if folders are the groups. Without groups, the ids are None.
        """
        column = _group_column(index, spec, is_training)
        if column is not None:
            texts = column.replaced(map(cells.whole, column.values)).texts()
            title, what = column.title, f"the column {column.title!r}"
        elif spec.targets.is_spatial and not (spec.group_column or index.masks):
            texts = np.array(masks.folders_as_groups(self.root, index.store))
            title, what = "", "their folders"
            count = len(set(texts) - {""})
            if not count or (is_training and count in (1, len(texts))):
                return "", None
        else:
            return "none", None
        if len(blank := np.flatnonzero(np.isin(texts, np.array(list(cells.NULLS))))):
            texts = texts.astype(object)  # An image of no known group is a group by itself.
            texts[blank] = [self.root.name_of(index.store, row) for row in blank.tolist()]
            texts = texts.astype(str)
            what += f", which is empty for {counted(len(blank), 'image')}"
        if is_training:
            self.groups = f"{len(set(texts.tolist())):,} by {what} (DATA.GROUP_COLUMN)"
        return title, texts

    def account(self, splits: Sequence[Split]) -> None:
        """Record a diagnostic for files and folders in the data path that `splits` do not use."""
        root, sources = self.root, list(filter(None, self.sources.values()))
        if root.file:
            return
        is_small = sum(len(split.store.names) for split in splits) <= _MAX_LISTED
        taken = {str(path) for source in sources for key in _PATHS for path in getattr(source, key)}
        for split in splits:
            rows = range(0, len(split.store.names), 1 if is_small else 1000)
            taken.update(os.path.normpath(split.store.location(row)) for row in rows)
            taken.update(map(split.masks.location, rows) if split.masks else ())
        taken.update(masks.annotation_files(root))
        start = f"{root.top}/"
        tops = {path[len(start) :].partition("/")[0] for path in taken if path.startswith(start)}
        tables = root.top.files(_LIKE_LABELS)
        for path in [*tables[:20], *(root.top.folders() if is_small else root.top.folders(TEST))]:
            if path.name not in tops and (path in tables or next(path.image_names(), None)):
                root.diagnostics.ignore(path, "neither the training nor the validation split", 0)
        if is_small and any(source.tables or source.lists for source in sources):
            folders = sorted({os.path.dirname(path) for path in taken if has_image_name(path)})
            images = (e.path for folder in filter(os.path.isdir, folders) for e in entries(folder))
            if unread := [path for path in images if has_image_name(path) and path not in taken]:
                root.diagnostics.ignore(some_of(unread, 3), "in no row that is read", len(unread))


def _with_labels(index: _Index, spec: DataSpec) -> tuple[_Index, Split]:
    """Parse class, multi-label or regression labels, and return the index and the Split.

    Table rows that name the same image may be merged, and the returned index then has only the
    first.
    """
    count = len(index.store.names)
    if index.raw is None:
        return index, unlabelled_split(index.source, index.store, count)
    first_rows = _first_rows(index, index.raw, spec) if index.raw.position else None
    split = make_split(replace(index.raw, first_rows=first_rows), spec)
    if split.rows is None:
        return index, split
    index = index.only(np.isin(np.arange(count), split.rows))
    return index, replace(split, store=index.store, rows=None)


def _from_tables(root: DataRoot, source: Source, spec: DataSpec) -> _Index:
    columns, lookup = root.open_tables(source, spec)
    for path in source.tables:  # Their text is about to be released.
        root.cache.pop(str(path), None)
    has_labels = spec.targets not in (TargetKind.NONE, TargetKind.MASK)
    labels = label_columns(columns) if has_labels else []
    columns.release(*labels)  # before the names are copied, which lowers the peak memory
    store = lookup.images_in(columns, columns.image)
    index = _Index(columns.source, store, columns=columns)
    if spec.targets is TargetKind.MASK:
        column = mask_column(columns)
        if column is None:
            raise InputError(f"{columns.source} has no column of masks. Set DATA.LABEL_COLUMNS.")
        mask_store = lookup.images_in(columns, column)
        if store.has_paths and mask_store.location(0) == store.location(0):
            raise InputError(f"{columns.source} gives {store.location(0)} as its own mask.")
        index = replace(index, masks=mask_store, labels=[column])
    elif has_labels:
        raw = raw_labels(columns, labels, store, root.class_names)
        index = replace(index, raw=raw, labels=labels)
    columns.release(columns.image)
    if source.is_part:
        start = f"{source.images[0]}/"
        locations = map(store.location, range(len(store.names)))
        index = index.only(np.array([location.startswith(start) for location in locations]))
    return index


def _joined(root: DataRoot, index: _Index, source: Source, spec: DataSpec) -> _Index:
    """Return `index` with each image linked to its row in the tables of `source.lists`.

    Those tables select, split or group images. An image without a row is dropped if the table is
    named after the data split, and raises InputError otherwise.
    """
    spec = replace(spec, label_columns=())
    columns = root.columns(source.lists, spec, index.store)
    names = columns.paths(columns.image)
    rows = root.rows_of(index.store, names)
    selects = source.split and spec.targets.is_spatial and columns.split is None
    if selects and not columns.group_candidates():
        if missing := sorted(set(names) - {names[row] for row in rows[rows >= 0]}):
            raise InputError(
                f"{columns.source} lists images that are not there, or are there twice: "
                f"{some_of(missing, 3)}."
            )
    elif (rows < 0).any() and not matches(f".*({source.split or '$^'}).*", source.lists[0].name):
        raise InputError(
            f"{columns.source} divides or groups the images, but has no row for "
            f"{counted(int((rows < 0).sum()), 'image')}, such as "
            f"{index.store.location(int(rows.argmin()))}. Add them, or ignore the table with "
            f"{opts('DATA.SPLIT_COLUMN', 'none', 'DATA.GROUP_COLUMN', 'none')}."
        )
    return replace(index, columns=columns, rows=rows).only(rows >= 0)


def _group_column(index: _Index, spec: DataSpec, is_training: bool) -> Column | None:
    """Return each image's group id (such as a patient) as a Column, or None if there is none.

    If several table columns could be the group, raise InputError for training data, else return
    None.
    """
    columns = index.columns
    candidates = [index.cells(n) for n in columns.group_candidates(index.labels)] if columns else []
    if index.raw and spec.targets is TargetKind.CLASS and not spec.group_column:
        # Where each subject is a class, to hold out a subject would be to hold out a class.
        classes = index.raw.columns[0].codes
        candidates = [each for each in candidates if not np.array_equal(each.codes, classes)]
    if len(candidates) > 1 and is_training:
        broadest = min(candidates, key=lambda column: len(column.values)).title
        raise InputError(
            f"{index.source}: {some_of(column.title for column in candidates)} could each keep "
            "related images in one split. For the one with the largest groups, pass "
            f"{opts('DATA.GROUP_COLUMN', broadest)}; `none` is for images that are unrelated."
        )
    return candidates[0] if len(candidates) == 1 else None


def _first_rows(index: _Index, raw: RawLabels, spec: DataSpec) -> np.ndarray | None:
    """Return, for each entry of `index`, the first entry with the same image and data split.

    Return None if no image is listed twice.
    """
    store = index.store
    is_embedded = index.columns is not None and index.columns.image in index.columns.table.embedded
    if is_embedded:  # Its names need not be unique, and its bytes are slow to compare.
        is_name = [v[:1] != "[" and not cells.is_flag(v) for v in raw.columns[0].values]
        if spec.targets is not TargetKind.TAGS or not (raw.presence or any(is_name)):
            return None
    hashes = np.sort(np.fromiter(map(hash, store.names), np.int64, len(store.names)))
    repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    if not repeated:
        return None
    first_rows = np.arange(len(hashes))
    seen: dict[Hashable, int] = {}
    for row, name in enumerate(store.names):
        if hash(name) in repeated:
            with contextlib.suppress(Unreadable):
                content = hashlib.sha256(store.read(row)).digest() if is_embedded else None
                role = None if index.roles is None else index.roles[row]
                first_rows[row] = seen.setdefault((name, role, content), row)
    return first_rows if (first_rows != np.arange(len(hashes))).any() else None


def _chosen_columns(index: _Index, group: str) -> dict[str, Any]:
    """Return DataSpec settings that name the table columns used, so a later read uses the same.

    `group` names the column that groups the images. It is "none" or empty if no column does.
    """
    columns = index.columns
    if not columns or not columns.has_header or len(set(columns.titles)) < len(columns.titles):
        return {"group_column": group}
    chosen = {
        "image_column": columns.titles[columns.image],
        "label_columns": [columns.titles[n] for n in index.labels],
        "split_column": "none" if columns.split is None else columns.titles[columns.split],
        "val_value": columns.spec.val_value,
        "group_column": group,
    }
    return {key: value for key, value in chosen.items() if value}
