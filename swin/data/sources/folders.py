"""Reads images whose folders give their classes, on disk or in archives."""

from __future__ import annotations

import collections
import os
import posixpath
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from swin.data.cells import Column, is_number
from swin.data.io import stores
from swin.data.io.filenames import (
    ANY_SPLIT,
    TRAIN,
    has_image_name,
    is_note,
    matches,
    mentions,
    stem,
)
from swin.data.io.paths import DataPath, describe, entries
from swin.data.io.stores import ArchiveStore, EncodedStore, Files, Member, Names
from swin.data.sources.webdataset import ShardLabels
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import class_name
from swin.data.targets import RawLabels
from swin.data.targets.raw import ClassNames
from swin.errors import InputError, Unlabelled, opts, some_of

_SHARD = rf"(?!class|label)(.*[-_.]|shard|part|data|images)\d+|\d{{3,}}|{mentions(ANY_SPLIT)}"
_DEEPEST = 100
UNREAD_FORMAT = (
    r".*\.(mh[ad]|nrrd|nii(\.gz)?|svs|ndpi|cr[23]|nef|arw|dng|raw|psd|svg|exr|jxl|fits|npy)"
)
_CONVERT = "Unpack archives, and convert volumes and other images to PNG or TIFF."


def files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """Yield the files at any depth, in torchvision's order. A link to a parent is not followed."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > _DEEPEST:
        raise InputError(f"{folder} lies more than {_DEEPEST} folders deep. Move its images up.")
    listed = [(entry, os.path.isdir(entry)) for entry in entries(folder)]
    yield from (entry for entry, is_folder in listed if not is_folder)
    for entry, is_folder in listed:
        if is_folder:
            yield from files_under(entry.path, above | {real})


def _is_image(path: str) -> bool:
    return has_image_name(path) or DataPath(Path(path).parent).is_image(os.path.basename(path))


def images_under(folder: str) -> Iterator[str]:
    return (entry.path for entry in files_under(folder) if _is_image(entry.path))


def file_names(folder: DataPath) -> Iterable[str]:
    """Return the paths from `folder` of all its files, at any depth."""
    if folder.archive:
        return _member_names(folder)
    prefix = len(os.path.join(folder.path, ""))
    return (entry.path[prefix:] for entry in files_under(str(folder)))


def image_names(folder: DataPath) -> Iterator[str]:
    """Yield the paths from `folder` of its images, at any depth."""
    return filter(folder.is_image, file_names(folder))


def _member_names(folder: DataPath) -> list[str]:
    assert folder.archive
    prefix = posixpath.join(folder.inside, "")
    return [path[len(prefix) :] for path in folder.archive.members if path.startswith(prefix)]


def _check_readable(member: stores.Member, name: object) -> None:
    if member.kind == stores.UNSUPPORTED:
        raise InputError(
            f"{name} is encrypted or compressed in a way that we cannot read. "
            "Pack it again with `zip -0 -r`."
        )


def store_in(base: DataPath, names: Names) -> EncodedStore:
    """Return the files at these paths from `base`, on disk or in an archive."""
    if base.archive is None:
        files = Files(base.path)
        files.names = names
        return files
    members = ArchiveStore(base.inside)
    for name in (name.lstrip("/") for name in names):
        member = base.archive.members.get(posixpath.join(base.inside, name), Member())
        _check_readable(member, f"{base}/{name}")
        members.add(name, base.archive.file, member)
    return members


class Listing:
    """Lists the images of some folders or archives, and the folder in which each lies."""

    def __init__(self, paths: Sequence[DataPath], spec: DataSpec, diagnostics: Diagnostics) -> None:
        self.paths = paths
        self.source = describe(paths)
        self.spec = spec
        self.diagnostics = diagnostics
        self.folders = Column()
        self.stated = ShardLabels(spec, diagnostics)
        self._others: list[tuple[str, str]] = []  # the folder and name of each other file
        self.links: dict[int, str] = {}  # row -> the file that it is a link to
        on_disk = [path.archive is None and not path.is_archive for path in paths]
        if any(on_disk) != all(on_disk):
            raise InputError(f"{some_of(map(str, paths))} mix folders and archives. Unpack them.")
        root = Path(os.path.commonpath([path.path for path in paths]))
        self._members = ArchiveStore()
        self.store: EncodedStore = Files(root) if all(on_disk) else self._members
        are_classes = len(paths) > 1 and all(p.is_folder and not p.folders() for p in paths)
        is_below_class = len({path.name for path in paths}) == 1  # as in `*/images`
        for path in paths:
            label = (path.path.parent if is_below_class else path).name if are_classes else ""
            if all(on_disk):
                self._add_folder(path, root, label)
            elif path.is_archive and len(paths) > 1:  # a copy, so that each index is freed in turn
                self._add_members(
                    (path / ".").opened, "" if matches(_SHARD, path.stem) else path.stem
                )
            else:
                self._add_members(path.opened, label)
        self._check_others()
        self.states_labels = spec.targets is not TargetKind.NONE and bool(
            self.stated.chosen(self.source)
        )
        # An image's class is its outermost folder, below any that enclose all the classes.
        parts = [folder.split("/") if folder else [] for folder in self.folders.values]
        self._depth = depth = _enclosing_depth(parts, spec)
        self._classes = [path[depth] if len(path) > depth else "" for path in parts]
        self.labels = self.folders.replaced(self._classes)
        self._check_formats()

    def _add_folder(self, top: DataPath, root: Path, label: str) -> None:
        from_root, from_top = (len(os.path.join(path, "")) for path in (root, top.path))
        for entry in files_under(str(top)):
            folder = entry.path[from_top:].rpartition("/")[0]
            if _is_image(entry.path):
                if entry.is_symlink():
                    self.links[len(self.store.names)] = os.path.realpath(entry)
                self.store.names.append(entry.path[from_root:])
                self.folders.extend([label or folder])
            elif not folder and entry.is_symlink() and not os.path.exists(entry):
                raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
            else:
                self._others.append((label or folder, entry.name))

    def _add_members(self, path: DataPath, label: str) -> None:
        """List an archive. `label` is the class, if its images lie in no folders of their own."""
        archive = path.archive
        assert archive
        names = _member_names(path)
        images = []
        for name in sorted(names) if archive.is_zip else names:
            if path.is_image(name):
                images.append(name)
            else:
                self._others.append((label or posixpath.dirname(name), posixpath.basename(name)))
        has_classes = bool(label) or len(set(map(posixpath.dirname, images))) > 1
        stated = self.stated.records(path, images, names, has_classes)
        self.stated.extend([stated.get(name) for name in stated or images])
        tops = {name.partition("/")[0] if "/" in name else path.stem for name in images}
        for name in stated or images:
            inside = posixpath.join(path.inside, name)
            if inside in archive.repeated:
                raise InputError(
                    f"{archive.file.path} has several members called {inside!r}, of which only "
                    "the last would be read. Pack it again with a name for each image."
                )
            member = archive.members[inside]
            _check_readable(member, f"{path}/{name}")
            self._members.add(archive.spelling.get(inside, inside), archive.file, member)
            folder = posixpath.dirname(name)
            if tops == {path.stem} and label:
                folder = label
            elif tops == {path.stem}:  # `train.zip` that holds `train/`
                folder = folder.partition("/")[2]
            self.folders.extend([folder])

    def _check_others(self) -> None:
        """Count the files that are not images, and refuse a listing that has nothing else."""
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
        """Count pictures in unread formats as unreadable, class by class."""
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
        """Return the labels that shards state, or else the folders'. Loose images are left out."""
        source, store, labels = self.source, self.store, self._classes
        if stated := self.stated.raw_labels(source, store, class_names):
            return stated
        if not any(labels):
            remedy = self.stated.remedy() or (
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
            raise Unlabelled(reason, self.stated.remedy())
        if store.has_paths:
            _check_links(store, self.folders.codes, labels, self.links)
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


def _enclosing_depth(paths: Sequence[Sequence[str]], spec: DataSpec) -> int:
    """Count the folders that enclose all the classes, as when an archive is unpacked into one."""
    depth = 0
    while (
        len(names := {path[depth] for path in paths if len(path) > depth}) == 1
        and class_name(names.pop()) not in spec.known_classes
        and sum(len(path) > depth + 1 for path in paths) > sum(len(p) == depth + 1 for p in paths)
    ):
        depth += 1
    return depth


def _check_links(
    store: EncodedStore, codes: np.ndarray, labels: Sequence[str], links: dict[int, str]
) -> None:
    """Refuse a folder or a file that links put under two classes."""
    firsts = np.unique(codes, return_index=True)[1].tolist()
    folders = [(row, os.path.realpath(os.path.dirname(store.location(row)))) for row in firsts]
    seen: dict[str, int] = {}
    for row, real in [*folders, *links.items()]:
        other = seen.setdefault(real, row)
        if row in links and real == links[row] and other == row:
            other = seen.get(os.path.dirname(real), row)
        one, two = labels[codes[other]], labels[codes[row]]
        if one and two and one != two:
            raise InputError(
                f"{real} is in both of the classes {one!r} and {two!r}, through a link: see "
                f"{store.location(other)} and {store.location(row)}. Remove the link."
            )
