"""Reads images whose folders give their classes, on disk or in archives."""

from __future__ import annotations

import collections
import os
import posixpath
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from swin.data.cells import Column, is_number
from swin.data.errors import Unlabelled, opts
from swin.data.io import stores
from swin.data.io.filenames import ANY_SPLIT, TRAIN, has_image_name, is_note, matches, mentions
from swin.data.io.paths import DataPath, describe, entries
from swin.data.io.stores import ArchiveStore, EncodedStore, Files
from swin.data.sources.found import Found
from swin.data.sources.webdataset import ShardLabels
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import class_name, unlabelled_split
from swin.data.targets import RawLabels, make_split
from swin.data.targets.raw import ClassNames
from swin.errors import InputError, counted, some_of

_SHARD = rf"(?!class|label)(.*[-_.]|shard|part|data|images)\d+|\d{{3,}}|{mentions(ANY_SPLIT)}"
_DEEPEST = 100


def files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """Yield the files at any depth, in torchvision's order. A link to a parent is not followed."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > _DEEPEST:
        raise InputError(f"{folder} lies more than {_DEEPEST} folders deep. Move its images up.")
    found = [(entry, os.path.isdir(entry)) for entry in entries(folder)]
    yield from (entry for entry, is_folder in found if not is_folder)
    for entry, is_folder in found:
        if is_folder:
            yield from files_under(entry.path, above | {real})


def _is_image(path: str) -> bool:
    return has_image_name(path) or DataPath(Path(path).parent).is_image(os.path.basename(path))


def images_under(folder: str) -> Iterator[str]:
    return (entry.path for entry in files_under(folder) if _is_image(entry.path))


def image_names(folder: DataPath) -> Iterator[str]:
    """Yield the paths from `folder` of its images, at any depth."""
    if folder.archive is None:
        prefix = len(os.path.join(folder.path, ""))
        return (path[prefix:] for path in images_under(str(folder)))
    return filter(folder.is_image, _member_names(folder))


def _member_names(folder: DataPath) -> list[str]:
    assert folder.archive
    prefix = posixpath.join(folder.inside, "")
    return [path[len(prefix) :] for path in folder.archive.members if path.startswith(prefix)]


def check_readable(member: stores.Member, name: object) -> None:
    if member.kind == stores.UNSUPPORTED:
        raise InputError(
            f"{name} is encrypted or compressed in a way that we cannot read. "
            "Pack it again with `zip -0 -r`."
        )


class _Listing:
    """Lists the images of some folders or archives, and the folder in which each lies."""

    def __init__(self, paths: Sequence[DataPath], spec: DataSpec, diagnostics: Diagnostics) -> None:
        self.spec = spec
        self.diagnostics = diagnostics
        self.folders = Column()
        self.stated = ShardLabels(spec, diagnostics)
        self.others: collections.Counter[str] = collections.Counter()  # by extension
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
                self._leave_out(entry.name)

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
                self._leave_out(posixpath.basename(name))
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
            check_readable(member, f"{path}/{name}")
            self._members.add(archive.spelling.get(inside, inside), archive.file, member)
            folder = posixpath.dirname(name)
            if tops == {path.stem} and label:
                folder = label
            elif tops == {path.stem}:  # `train.zip` that holds `train/`
                folder = folder.partition("/")[2]
            self.folders.extend([folder])

    def _leave_out(self, name: str) -> None:
        self.others["" if is_note(name) else Path(name).suffix.lower() or "no extension"] += 1

    def report_others(self, source: str) -> None:
        if notes := self.others.pop("", 0):
            self.diagnostics.ignore(f"{source}: text files", "they are not images", notes)
        for extension, count in self.others.items():
            self.diagnostics.ignore(f"{source}: {extension}", "not a format that is read", count)
        if self.others:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.others.most_common(5))
            message = (
                f"{counted(sum(self.others.values()), 'file')} left out, in formats that are not "
                f"read ({kinds}). Unpack archives; convert DICOM and other images to PNG or TIFF."
            )
            if not len(self.store.names):
                raise InputError(f"{source} holds no images: {message}")
            self.diagnostics.warn(f"{source}: {message}")


def read_folders(
    paths: Sequence[DataPath], spec: DataSpec, diagnostics: Diagnostics, names: ClassNames = list
) -> Found:
    """Read folders or archives as one split. `names` gives the classes that shards number."""
    source = describe(paths)
    listing = _Listing(paths, spec, diagnostics)
    store = listing.store
    listing.report_others(source)
    if not len(store.names):
        raise InputError(f"{source} holds no images. It needs a folder of images for each class.")
    if spec.targets is TargetKind.NONE:
        return Found(unlabelled_split(source, store, len(store.names)))
    if stated := listing.stated.raw_labels(source, store, names):
        titles = [column.title for column in stated.columns]
        return Found(make_split(stated, spec, diagnostics), label_columns=titles)
    return Found(make_split(_by_folder(paths, listing), spec, diagnostics))


def _by_folder(paths: Sequence[DataPath], listing: _Listing) -> RawLabels:
    """Label each image with its outermost folder, below any that enclose all the classes."""
    source = describe(paths)
    store = listing.store
    diagnostics = listing.diagnostics
    parts = [folder.split("/") if folder else [] for folder in listing.folders.values]
    depth = _enclosing_depth(parts, listing.spec)
    labels = [path[depth] if len(path) > depth else "" for path in parts]
    if not any(labels):
        remedy = listing.stated.remedy() or (
            f"Put them in a folder per class, or list paths and classes in {paths[0].stem}.csv "
            "beside it."
        )
        if matches(TRAIN, paths[0].name):
            remedy += f" If it is a class, pass {opts('DATA.TRAIN', '.')}."
        reason = f"{source} holds images but no class folders, so they have no labels"
        raise Unlabelled(reason, remedy)
    if listing.spec.targets is TargetKind.NUMBERS and not all(map(is_number, labels)):
        reason = f"MODEL.TASK needs numbers, but {source} has no table, nor numbered folders"
        raise Unlabelled(reason, listing.stated.remedy())
    column = listing.folders.replaced(labels)
    codes = listing.folders.codes
    if store.has_paths:
        _check_links(store, codes, labels, listing.links)
    if "" in labels:
        is_loose = np.array([not label for label in labels])[codes]
        loose = [store.names[row] for row in np.flatnonzero(is_loose).tolist()]
        diagnostics.ignore(f"{source}: {some_of(loose, 3)}", "in no class folder", len(loose))
        diagnostics.warn(f"{source}: left out, as they lie in no class folder: {some_of(loose)}.")
        store = store.only(np.flatnonzero(~is_loose).tolist())
        column = column.only(np.flatnonzero(~is_loose))
    inside = paths[0].folders() if len(paths) == 1 and not depth else []
    if empty := sorted({folder.name for folder in inside} - {*labels, paths[0].stem}):
        diagnostics.ignore(f"{source}: {some_of(empty)}", "no images", 0)
        diagnostics.warn(f"{source}: not classes, as they hold no images: {some_of(empty)}.")
    is_value = listing.spec.targets is TargetKind.NUMBERS
    return RawLabels(source, store, [column], positional=is_value, are_names=True)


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
