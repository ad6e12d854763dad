"""Lists the images in folders and archives, with the labels that they have there.

An image's label is its folder, or in a WebDataset shard the `.cls` or `.json` member beside it.
"""

from __future__ import annotations

import collections
import json
import os
import posixpath
from pathlib import Path
from typing import Any, Dict, Iterator, Sequence

import numpy as np

from swin.data.cells import Column, as_cell, is_flag, is_number
from swin.data.io import DataPath, describe, files_under
from swin.data.io.filenames import ANY_SPLIT, TRAIN, UNREAD_FORMAT, is_note, matches, mentions, stem
from swin.data.io.stores import ArchiveStore, EncodedStore, Files
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import class_name
from swin.data.tables import LABEL, OTHER_LABEL, plain
from swin.data.targets.raw import ClassNames, RawLabels
from swin.errors import InputError, Unlabelled, label_column_keys, opts, some_of

Record = Dict[str, str]  # the fields of a WebDataset sample, as cells

_SHARD = rf"(?!class|label)(.*[-_.]|shard|part|data|images)\d+|\d{{3,}}|{mentions(ANY_SPLIT)}"
_CONVERT = "Unpack archives, and convert volumes and other images to PNG or TIFF."
_MAX_LABEL_BYTES = 2**20
_MAX_FIELDS = 1000  # whose names are kept for a message


def images_under(folder: str) -> Iterator[str]:
    """Yield the paths of the images in a folder on disk, at any depth."""
    return (os.path.join(folder, name) for name in DataPath(Path(folder)).image_names())


class Listing:
    """Lists the images of some folders or archives, and the folder in which each lies."""

    def __init__(self, paths: Sequence[DataPath], spec: DataSpec, diagnostics: Diagnostics) -> None:
        self.paths = paths
        self.source = describe(paths)
        self.spec = spec
        self.diagnostics = diagnostics
        self._folders = Column()  # of each image
        self._shards = _ShardLabels(spec, diagnostics)
        self._others: list[tuple[str, str]] = []  # the folder and name of each other file
        self._links: dict[int, str] = {}  # row -> the file that it is a link to
        self.store = self._list()
        self._check_others()
        has_targets = spec.targets is not TargetKind.NONE
        self.label_fields = self._shards.label_fields(self.source) if has_targets else []
        # An image's class is its outermost folder, below any that enclose all the classes.
        parts = [folder.split("/") if folder else [] for folder in self._folders.values]
        self._depth = depth = _enclosing_depth(parts, spec)
        self.labels = self._folders.replaced(p[depth] if len(p) > depth else "" for p in parts)
        self._check_formats()

    def _list(self) -> EncodedStore:
        """Return the images in `self.paths`, and record each one's folder as a possible class."""
        paths = self.paths
        are_packed = {bool(path.archive or path.is_archive) for path in paths}
        if len(are_packed) > 1:
            raise InputError(f"{some_of(map(str, paths))} mix folders and archives. Unpack them.")
        files, members = Files(Path(os.path.commonpath([p.path for p in paths]))), ArchiveStore()
        are_classes = len(paths) > 1 and all(p.is_folder and not p.folders() for p in paths)
        is_below_class = len({path.name for path in paths}) == 1  # as in `*/images`
        for path in paths:
            label = (path.path.parent if is_below_class else path).name if are_classes else ""
            if not any(are_packed):
                self._add_folder(files, path, label)
            elif path.is_archive and len(paths) > 1:
                copy = path / "."  # which frees the archive's index before the next is read
                label = "" if matches(_SHARD, path.stem) else path.stem
                self._add_members(members, copy.opened, label)
            else:
                self._add_members(members, path.opened, label)
        return members if any(are_packed) else files

    def _add_folder(self, store: Files, top: DataPath, label: str) -> None:
        """Add the images under `top` to `store`. A non-empty `label` is the class of them all."""
        from_root, from_top = (len(os.path.join(path, "")) for path in (store.root, top.path))
        for entry in files_under(str(top)):
            name = entry.path[from_top:]
            folder = name.rpartition("/")[0]
            if top.is_image(name):
                if entry.is_symlink():
                    self._links[len(store.names)] = os.path.realpath(entry)
                store.names.append(entry.path[from_root:])
                self._folders.extend([label or folder])
            elif not folder and entry.is_symlink() and not os.path.exists(entry):
                raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
            else:
                self._others.append((label or folder, entry.name))

    def _add_members(self, store: ArchiveStore, path: DataPath, label: str) -> None:
        """Add the images in the archive `path` to `store`, and record their folders and labels.

        A non-empty `label` is their class, unless they lie in class folders inside the archive.
        """
        archive = path.archive
        assert archive
        names, images = list(path.file_names()), []
        for name in sorted(names) if archive.is_zip else names:
            if path.is_image(name):
                images.append(name)
            else:
                self._others.append((label or posixpath.dirname(name), posixpath.basename(name)))
        has_classes = bool(label) or len(set(map(posixpath.dirname, images))) > 1
        is_enclosed = all(name.startswith(f"{path.stem}/") or "/" not in name for name in images)
        for name in self._shards.add(path, images, names, has_classes):
            inside = posixpath.join(path.inside, name)
            if inside in archive.repeated:
                raise InputError(
                    f"{archive.file.path} has several members called {inside!r}, of which only "
                    "the last would be read. Pack it again with a name for each image."
                )
            store.add(archive.spelling.get(inside, inside), archive.file, archive.member(inside))
            folder = posixpath.dirname(name)
            if is_enclosed:  # as `train.zip` may hold `train/`
                folder = label or folder.partition("/")[2]
            self._folders.extend([folder])

    def _check_others(self) -> None:
        """Record the non-image files as ignored, and raise InputError if there are no images."""
        kinds = collections.Counter(
            "text files" if is_note(name) else Path(name).suffix.lower() or "no extension"
            for _, name in self._others
        )
        for kind, count in kinds.items():
            self.diagnostics.ignore(f"{self.source}: {kind}", "not a format that is read", count)
        if not len(self.store.names):
            others = f", only {some_of(kinds)}. {_CONVERT}" if kinds else "."
            raise InputError(f"{self.source} holds no images{others} Give each class a folder.")

    def _check_formats(self) -> None:
        """Raise InputError if unsupported image formats exceed DATA.MAX_UNREADABLE in a class."""
        pictures = [pair for pair in self._others if matches(UNREAD_FORMAT, pair[1])]
        if not pictures or self.spec.known_classes:
            return
        stems = set(map(stem, self.store.names))  # A RAW file beside its JPEG is no loss.
        lost = collections.Counter(
            "".join(folder.split("/")[self._depth :][:1])
            for folder, name in pictures
            if name.partition(".")[0] not in stems and Path(name).stem not in stems
        )
        read = dict(zip(self.labels.values, np.bincount(self.labels.codes).tolist()))
        for name, count in lost.items():
            total = count + read.get(name, 0)
            if count > self.spec.max_unreadable * total and (name or name in read):
                raise InputError(
                    f"{os.path.join(self.source, name)}: {count:,} of {total:,} images are in "
                    f"formats that are not read, which is over DATA.MAX_UNREADABLE. {_CONVERT}"
                )

    def raw_labels(self, class_names: ClassNames) -> RawLabels:
        """Return the images' labels from WebDataset fields, or else from their folder names.

        Images outside any class folder are dropped. `class_names()` names numeric WebDataset
        labels.
        """
        source, store, labels = self.source, self.store, self.labels.values
        if self.label_fields:
            columns = self._shards.columns(self.label_fields, store)
            keys = label_column_keys(self.label_fields)
            return RawLabels(source, store, columns, class_names, keys, named_by_folder=True)
        if not any(labels):
            remedy = self._shards.remedy() or (
                "Put them in a folder per class, or list paths and classes in "
                f"{self.paths[0].stem}.csv beside it."
            )
            if matches(TRAIN, self.paths[0].name):
                remedy += f" If it is a class, pass {opts('DATA.TRAIN', '.')}."
            reason = f"{source} holds images but no class folders, so they have no labels"
            raise Unlabelled(reason, remedy)
        is_value = self.spec.targets is TargetKind.NUMBERS
        if is_value and not all(map(is_number, labels)):
            reason = f"MODEL.TASK needs numbers, but {source} has no table, nor numbered folders"
            raise Unlabelled(reason, self._shards.remedy())
        if store.has_paths:
            self._check_links()
        inside = self.paths[0].folders() if len(self.paths) == 1 and not self._depth else []
        if empty := sorted({folder.name for folder in inside} - {*labels, self.paths[0].stem}):
            self.diagnostics.ignore(f"{source}: {some_of(empty)}", "no images", 0)
        raw = RawLabels(source, store, [self.labels], positional=is_value, are_names=True)
        if "" not in labels:
            return raw
        is_loose = self.labels.texts() == ""
        loose = [store.names[row] for row in np.flatnonzero(is_loose).tolist()]
        self.diagnostics.ignore(f"{source}: {some_of(loose, 3)}", "in no class folder", len(loose))
        kept = np.flatnonzero(~is_loose)
        return raw.only(kept, store.only(kept.tolist()))

    def _check_links(self) -> None:
        """Raise InputError if symbolic links put one folder or image into two classes."""
        location, names, codes = self.store.location, self.labels.values, self.labels.codes
        firsts = np.unique(self._folders.codes, return_index=True)[1].tolist()
        folders = [(row, os.path.realpath(os.path.dirname(location(row)))) for row in firsts]
        seen: dict[str, int] = {}
        for row, real in [*folders, *self._links.items()]:
            other = seen.setdefault(real, row)
            if real == self._links.get(row) and other == row:
                other = seen.get(os.path.dirname(real), row)
            one, two = names[codes[other]], names[codes[row]]
            if one and two and one != two:
                raise InputError(
                    f"{real} is in both of the classes {one!r} and {two!r}, through a link: see "
                    f"{location(other)} and {location(row)}. Remove the link."
                )


def _enclosing_depth(paths: Sequence[Sequence[str]], spec: DataSpec) -> int:
    """Return how many levels of wrapper folders lie above the class folders.

    `paths` are the folders that hold images, each as a list of its path components.
    """
    depth = 0
    while (
        len(names := {path[depth] for path in paths if len(path) > depth}) == 1
        and class_name(names.pop()) not in spec.known_classes
        and sum(len(path) > depth + 1 for path in paths) > sum(len(p) == depth + 1 for p in paths)
    ):
        depth += 1
    return depth


class _ShardLabels:
    """Collects the fields that could be labels, for each image of some WebDataset shards."""

    def __init__(self, spec: DataSpec, diagnostics: Diagnostics) -> None:
        self.spec = spec
        self.diagnostics = diagnostics
        self._columns: dict[str, Column] = {}
        self._has_record = bytearray()  # for each image, whether it has a .cls or .json member
        self._is_flag: dict[str, bool] = {}  # for each field, whether all its values are flags

    def add(
        self, shard: DataPath, images: Sequence[str], members: Sequence[str], has_classes: bool
    ) -> Sequence[str]:
        """Record the label fields of each sample in a WebDataset shard, and return its images.

        `members` are all the shard's file names, and `images` those of images. If folders give the
        classes (`has_classes`), only the fields `label` and `cls` override them by default.
        """
        samples: dict[str, Record] = {}
        for ending in (".json", ".cls"):  # The second overrules the first.
            for name in (name for name in members if name.endswith(ending)):
                record = self._record(shard / name, has_classes)
                samples.setdefault(name[: -len(ending)], {}).update(record)
        keys = [name.rpartition(".")[0] for name in images]
        if len(set(keys)) < len(keys) or not all(map(samples.get, keys)):
            samples, keys = _by_sample(shard, samples), list(map(_key, images))
        if not any(map(samples.get, keys)):
            samples = {}
        elif len(set(keys)) < len(keys):
            images = self._inputs(shard, images)
            keys = list(map(_key, images))
        records = [samples.get(key, {}) for key in keys]
        for title in (title for record in records for title in record):
            if title not in self._columns:  # A field may first appear in any sample.
                self._columns[title] = Column([""] * len(self._has_record), title)
        for title, column in self._columns.items():
            column.extend(record.get(title, "") for record in records)
        self._has_record.extend(key in samples for key in keys)
        return images

    def _record(self, member: DataPath, has_classes: bool) -> Record:
        fields = _fields(member)
        if fields.get("label") is None and fields.get("cls") is not None:
            fields["label"] = fields["cls"]
        reads_others = not (has_classes and self.spec.targets is TargetKind.CLASS)
        record = {}
        for title, value in fields.items():
            cell = as_cell(value)
            if title in self._is_flag or len(self._is_flag) < _MAX_FIELDS:
                self._is_flag[title] = self._is_flag.get(title, True) and is_flag(cell)
            is_wanted = title == "label" or title in self.spec.label_columns
            if cell and (is_wanted or (reads_others and _is_label(title))):
                record[title] = cell
        return record

    def _inputs(self, shard: DataPath, images: Sequence[str]) -> list[str]:
        """Return the input image of each WebDataset sample, leaving out others such as masks."""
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

    def label_fields(self, source: str) -> Sequence[str]:
        """Return the names of the WebDataset fields that hold labels, or [] if there are none.

        They are DATA.LABEL_COLUMNS, or one field named like `label`. `source` is for error
        messages.
        """
        given = self.spec.label_columns
        absent = [title for title in given if title not in {*self._is_flag, *self._columns}]
        if given and not absent:
            return given
        if absent and self._is_flag and "label_columns" not in self.spec.inherited:
            raise InputError(
                f"DATA.LABEL_COLUMNS names {absent[0]!r}, but the samples of {source} have no such "
                f"field. They have {some_of(self._is_flag, 20)}."
            )
        titles = ["label"] if "label" in self._columns else [*filter(_is_label, self._columns)]
        if len(titles) > 1:
            raise InputError(
                f"{source}: {len(titles)} fields could hold the labels: {some_of(titles)}. Name "
                "yours with DATA.LABEL_COLUMNS."
            )
        if others := [name for name in self._is_flag if _is_label(name) and name not in titles]:
            self.diagnostics.ignore(f"{source}: {some_of(others)}", "not DATA.LABEL_COLUMNS", 0)
        return titles

    def columns(self, titles: Sequence[str], store: EncodedStore) -> list[Column]:
        """Return a Column of per-image values for each WebDataset field in `titles`.

        Raise InputError if an image of `store` has no .cls or .json file.
        """
        if False in self._has_record:
            raise InputError(
                f"{store.location(self._has_record.index(False))} has no label. It needs a .cls or "
                ".json member beside it, as others have."
            )
        return [self._columns.get(t) or Column([""] * len(store.names), t) for t in titles]

    def remedy(self) -> str:
        """Return advice for an error message on naming the label fields, or "" without fields."""
        if not self._is_flag:
            return ""
        flags = [title for title, are_flags in self._is_flag.items() if are_flags]
        has_tags = flags and self.spec.targets is TargetKind.TAGS
        offer = f" For those of 0 and 1, pass {opts(*label_column_keys(flags))}." * bool(has_tags)
        return (
            f"Its samples have the fields {some_of(self._is_flag, 20)}. Name those with the labels "
            f"in DATA.LABEL_COLUMNS.{offer}"
        )


def _is_label(title: str) -> bool:
    return matches(f"{LABEL}|{OTHER_LABEL}", plain(title))


def _key(name: str) -> str:
    """Return a shard file's WebDataset sample key: its path up to the file name's first dot."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, file.partition(".")[0])


def _by_sample(shard: DataPath, by_stem: dict[str, Record]) -> dict[str, Record]:
    """Return label fields by WebDataset sample, merging files like `1.output.cls` and `1.json`.

    `by_stem` has the fields by file name without extension. Conflicting values raise InputError.
    """
    by_key: dict[str, Record] = {}
    for name, record in by_stem.items():
        merged = by_key.setdefault(_key(name), {})
        if any(merged.setdefault(title, cell) != cell for title, cell in record.items()):
            raise InputError(
                f"{shard}: the sample {_key(name)!r} has two labels. A sample is all members "
                "whose names agree up to the first dot; give each one image and one label."
            )
    return by_key


def _fields(member: DataPath) -> dict[str, Any]:
    """Return the fields in a WebDataset sample's .json or .cls file, or {} if it reaches 1 MiB.

    A .cls file gives the field `cls`, and JSON that is not an object gives the field `json`.
    """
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
