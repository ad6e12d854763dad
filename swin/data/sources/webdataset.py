"""Reads WebDataset's labels, which lie beside their images in `.cls` and `.json` members."""

from __future__ import annotations

import json
import posixpath
from typing import Any, Dict, Sequence

from swin.data.cells import Column, as_cell, is_flag
from swin.data.io.filenames import matches
from swin.data.io.paths import DataPath
from swin.data.io.stores import Store
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.tables.columns import LABEL, OTHER_LABEL, plain
from swin.data.targets import RawLabels
from swin.data.targets.raw import ClassNames
from swin.errors import InputError, label_column_keys, opts, some_of

Record = Dict[str, str]  # a sample's fields, as cells

_MAX_LABEL_BYTES = 2**20
_MAX_FIELDS = 1000  # whose names are kept for a message


class ShardLabels:
    """Collects the fields that could be labels, for each image of some shards."""

    def __init__(self, spec: DataSpec, diagnostics: Diagnostics) -> None:
        self.spec = spec
        self.diagnostics = diagnostics
        self._columns: dict[str, Column] = {}
        self._rows = 0
        self._first_bare: int | None = None  # the first row without a record
        self._fits: dict[str, bool] = {}  # whether each field's values are all flags

    def records(
        self, shard: DataPath, images: Sequence[str], members: Sequence[str], has_classes: bool
    ) -> dict[str, Record | None]:
        """Map each sample's image to its record. The map is empty if the shard has no labels.

        Where folders give classes (`has_classes`), only `label` and `cls` overrule them.
        """
        by_stem: dict[str, Record] = {}
        for kind in (".json", ".cls"):
            for name in members:
                if name.endswith(kind):
                    record = self._record(shard / name, has_classes)
                    by_stem.setdefault(name[: -len(kind)], {}).update(record)
        if not any(by_stem.values()):
            return {}
        stems = [name.rpartition(".")[0] for name in images]
        if all(by_stem.get(stem) for stem in stems) and len(set(stems)) == len(stems):
            return {name: by_stem[stem] for name, stem in zip(images, stems)}
        by_key = _by_sample(shard, by_stem)
        if not any(by_key.get(_key(name)) for name in images):
            return {}
        if len(set(map(_key, images))) < len(images):
            images = self._inputs(shard, images)
        return {name: by_key.get(_key(name)) for name in images}

    def _record(self, member: DataPath, has_classes: bool) -> Record:
        fields = _fields(member)
        if fields.get("label") is None and fields.get("cls") is not None:
            fields["label"] = fields["cls"]
        reads_others = not (has_classes and self.spec.targets is TargetKind.CLASS)
        record = {}
        for title, value in fields.items():
            cell = as_cell(value)
            if title in self._fits or len(self._fits) < _MAX_FIELDS:
                self._fits[title] = self._fits.get(title, True) and is_flag(cell)
            is_wanted = title == "label" or title in self.spec.label_columns
            if cell and (is_wanted or (reads_others and _is_like_label(title))):
                record[title] = cell
        return record

    def _inputs(self, shard: DataPath, images: Sequence[str]) -> list[str]:
        """Choose one image of each sample that has several, such as a photo and its mask."""
        fields = [name[len(_key(name)) + 1 :] for name in images]
        kinds = sorted(set(fields))
        usual = [kind for kind in kinds if matches(r"((input|image|img|rgb)\.)?\w+", kind)]
        chosen = [self.spec.image_column] if self.spec.image_column else usual
        if len(chosen) != 1 or chosen[0] not in kinds:
            raise InputError(
                f"{shard}: a sample has several images: {some_of(kinds)}. Name the one to read, "
                f"such as {opts('DATA.IMAGE_COLUMN', (usual or kinds)[0])}."
            )
        kept = [name for name, kind in zip(images, fields) if kind == chosen[0]]
        others = len(images) - len(kept)
        self.diagnostics.ignore(shard, f"images other than {chosen[0]}", others)
        return kept

    def extend(self, records: Sequence[Record | None]) -> None:
        """Add a row for each image. A field may first appear in any of them."""
        if self._first_bare is None and None in records:
            self._first_bare = self._rows + records.index(None)
        for title in dict.fromkeys(title for record in records for title in record or ()):
            if title not in self._columns:
                self._columns[title] = Column([""] * self._rows, title)
        for title, column in self._columns.items():
            column.extend(record.get(title, "") if record else "" for record in records)
        self._rows += len(records)

    def raw_labels(self, source: str, store: Store, class_names: ClassNames) -> RawLabels | None:
        """Return the chosen fields, or None if the samples state no labels."""
        titles = self.chosen(source)
        if not titles:
            return None
        if self._first_bare is not None:
            raise InputError(
                f"{store.location(self._first_bare)} has no label. It needs a .cls or .json member "
                "beside it, as others have."
            )
        columns = [self._columns.get(t) or Column([""] * self._rows, t) for t in titles]
        keys = label_column_keys(titles)
        return RawLabels(source, store, columns, class_names, keys, named_by_folder=True)

    def chosen(self, source: str) -> Sequence[str]:
        given = self.spec.label_columns
        absent = [title for title in given if title not in self._fits.keys() | self._columns.keys()]
        if given and not absent:
            return given
        if absent and self._fits and "label_columns" not in self.spec.inherited:
            raise InputError(
                f"DATA.LABEL_COLUMNS names {absent[0]!r}, but the samples of {source} have no such "
                f"field. They have {some_of(self._fits, 20)}."
            )
        titles = (
            ["label"] if "label" in self._columns else list(filter(_is_like_label, self._columns))
        )
        if len(titles) > 1:
            raise InputError(
                f"{source}: {len(titles)} fields could hold the labels: {some_of(titles)}. Name "
                "yours with DATA.LABEL_COLUMNS."
            )
        if others := [name for name in self._fits if _is_like_label(name) and name not in titles]:
            self.diagnostics.ignore(f"{source}: {some_of(others)}", "not DATA.LABEL_COLUMNS", 0)
        return titles

    def remedy(self) -> str:
        """Say how to take labels from the samples' JSON, if they have any."""
        if not self._fits:
            return ""
        flags = [title for title, fits in self._fits.items() if fits]
        has_tags = flags and self.spec.targets is TargetKind.TAGS
        offer = f" For those of 0 and 1, pass {opts(*label_column_keys(flags))}." * bool(has_tags)
        return (
            f"Its samples have the fields {some_of(self._fits, 20)}. Name those with the labels "
            f"in DATA.LABEL_COLUMNS.{offer}"
        )


def _is_like_label(title: str) -> bool:
    return matches(f"{LABEL}|{OTHER_LABEL}", plain(title))


def _key(name: str) -> str:
    """Return a member's sample, which is its name up to the first dot."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, file.partition(".")[0])


def _by_sample(shard: DataPath, by_stem: dict[str, Record]) -> dict[str, Record]:
    by_key: dict[str, Record] = {}
    for stem, record in by_stem.items():
        merged = by_key.setdefault(_key(stem), {})
        if any(merged.setdefault(title, cell) != cell for title, cell in record.items()):
            raise InputError(
                f"{shard}: the sample {_key(stem)!r} has two labels. A sample is all members "
                "whose names agree up to the first dot; give each one image and one label."
            )
    return by_key


def _fields(member: DataPath) -> dict[str, Any]:
    """Return a member's fields. A `.cls` is the field `cls`, and JSON that is no object `json`."""
    with member.open() as file:
        content = file.read(_MAX_LABEL_BYTES)
    if len(content) == _MAX_LABEL_BYTES:
        return {}
    try:
        if member.name.endswith(".cls"):
            return {"cls": content.decode("utf-8-sig")}
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{member} is not a label in UTF-8 ({error}).") from None
    return value if isinstance(value, dict) else {"json": value}
