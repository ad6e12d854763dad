"""Images whose folders give their classes, on disk or in archives."""

from __future__ import annotations

import collections
import os
import posixpath
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from swin.data.io import stores
from swin.data.io.filenames import ANY_SPLIT, TRAIN, has_image_name, is_note, matches, mentions
from swin.data.io.paths import Place, entries
from swin.data.io.stores import ArchiveStore, Encoded, Files
from swin.data.sources import webdataset
from swin.data.spec import Description, Unlabelled, opts
from swin.data.split import Column, Split, class_name, named_split, unlabelled_split
from swin.data.targets import ClassNames, class_split
from swin.errors import InputError, counted, some_of

_SHARD = rf"(?!class|label)(.*[-_.]|shard|part|data|images)\d+|\d{{3,}}|{mentions(ANY_SPLIT)}"
_DEEPEST = 100


def files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """At any depth, in torchvision's order. A link back to a parent is not followed."""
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
    return has_image_name(path) or Place(Path(path).parent).is_image(os.path.basename(path))


def images_under(folder: str) -> Iterator[str]:
    return (entry.path for entry in files_under(folder) if _is_image(entry.path))


def image_names(folder: Place) -> Iterator[str]:
    """Paths from `folder`, at any depth."""
    if folder.archive is None:
        prefix = len(os.path.join(folder.path, ""))
        return (path[prefix:] for path in images_under(str(folder)))
    return filter(folder.is_image, _member_names(folder))


def _member_names(folder: Place) -> list[str]:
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
    """The images of some folders or archives, and the folder in which each lies."""

    def __init__(self, places: Sequence[Place], said: Description) -> None:
        self.said, self.several = said, len(places) > 1
        self.folders, self.stated = Column(), Column()  # WebDataset states its labels
        self.others: collections.Counter[str] = collections.Counter()  # by extension
        self.links: dict[int, str] = {}  # row -> the file that it is a link to
        on_disk = [place.archive is None and not place.is_archive for place in places]
        if any(on_disk) != all(on_disk):
            raise InputError(f"{some_of(map(str, places))} mix folders and archives. Unpack them.")
        root = Path(os.path.commonpath([place.path for place in places]))
        self.store: Encoded = Files(root) if all(on_disk) else ArchiveStore()
        are_classes = self.several and all(p.is_folder and not p.folders() for p in places)
        is_below_class = len({place.name for place in places}) == 1  # as in `*/images`
        for place in places:
            label = (place.path.parent if is_below_class else place).name if are_classes else ""
            if all(on_disk):
                self._add_folder(place, root, label)
            elif place.is_archive and self.several:  # a copy, so that each index is freed in turn
                self._add_members(
                    (place / ".").opened, "" if matches(_SHARD, place.stem) else place.stem
                )
            else:
                self._add_members(place.opened, label)

    def _add_folder(self, place: Place, root: Path, label: str) -> None:
        from_root, from_place = (len(os.path.join(path, "")) for path in (root, place.path))
        for entry in files_under(str(place)):
            folder = entry.path[from_place:].rpartition("/")[0]
            if _is_image(entry.path):
                if entry.is_symlink():
                    self.links[len(self.store.names)] = os.path.realpath(entry)
                self.store.names.append(entry.path[from_root:])
                self.folders.append(label or folder)
            elif not folder and entry.is_symlink() and not os.path.exists(entry):
                raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
            else:
                self._leave_out(entry.name)

    def _add_members(self, place: Place, label: str) -> None:
        """`label` is the class, if the images lie in no folders of their own."""
        archive = place.archive
        assert archive and isinstance(self.store, ArchiveStore)
        names, images = _member_names(place), []
        for name in sorted(names) if archive.is_zip else names:
            if place.is_image(name):
                images.append(name)
            else:
                self._leave_out(posixpath.basename(name))
        stated = webdataset.labelled_images(place, images, names, self.said)
        tops = {name.partition("/")[0] if "/" in name else place.stem for name in images}
        for name in stated or images:
            path = posixpath.join(place.inside, name)
            check_readable(archive.members[path], f"{place}/{name}")
            self.store.add(archive.spelling.get(path, path), archive.file, archive.members[path])
            self.stated.append(stated.get(name, ""))
            folder = posixpath.dirname(name)
            if tops == {place.stem} and label:
                folder = label
            elif tops == {place.stem}:  # `train.zip` that holds `train/`
                folder = folder.partition("/")[2]
            self.folders.append(folder)

    def _leave_out(self, name: str) -> None:
        self.others["" if is_note(name) else Path(name).suffix.lower() or "no extension"] += 1

    def report_others(self, source: str) -> None:
        findings = self.said.findings
        if notes := self.others.pop("", 0):
            findings.ignore(f"{source}: text files", "they are not images", notes)
        for extension, count in self.others.items():
            findings.ignore(f"{source}: {extension}", "not a format that is read", count)
        if self.others:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.others.most_common(5))
            message = (
                f"{counted(sum(self.others.values()), 'file')} left out, in formats that are not "
                f"read ({kinds}). Unpack archives; convert DICOM and other images to PNG or TIFF."
            )
            if not len(self.store.names):
                raise InputError(f"{source} holds no images: {message}")
            findings.warn(f"{source}: {message}")


def read_class_folders(root: Path) -> Split:
    return read_folders([Place(root)], Description())


def read_folders(places: Sequence[Place], said: Description, names: ClassNames = list) -> Split:
    """`names` gives those of the classes that WebDataset's shards number."""
    source = str(places[0]) + (f" and {len(places) - 1} more" if len(places) > 1 else "")
    listing = _Listing(places, said)
    store = listing.store
    listing.report_others(source)
    if not len(store.names):
        raise InputError(f"{source} holds no images. It needs a folder of images for each class.")
    if said.targets == "none":
        return unlabelled_split(source, store, len(store.names))
    if any(listing.stated.values):
        if "" in listing.stated.values:
            bare = store.location(listing.stated.first_row(""))
            raise InputError(
                f"{bare} has no label. It needs a .cls file beside it, as others have."
            )
        return class_split(source, store, listing.stated, names, said, by_folder=True)

    paths = [folder.split("/") if folder else [] for folder in listing.folders.values]
    depth = _wrappers(paths, said)
    labels = [path[depth] if len(path) > depth else "" for path in paths]
    if not any(labels):
        is_named_as_split = matches(TRAIN, places[0].name)
        raise Unlabelled(
            f"{source} holds images but no class folders, so they have no labels. Put them in a "
            f"folder per class, or list paths and classes in {places[0].stem}.csv beside it."
            + (f" If it is a class, pass {opts('DATA.TRAIN', '.')}." if is_named_as_split else "")
        )
    codes = listing.folders.codes
    if isinstance(store, Files):
        _check_links(store, codes, labels, listing.links)
    if "" in labels:
        is_loose = np.array([not label for label in labels])[codes]
        loose = [store.names[row] for row in np.flatnonzero(is_loose).tolist()]
        said.findings.ignore(f"{source}: {some_of(loose, 3)}", "in no class folder", len(loose))
        said.findings.warn(f"{source}: left out, as they lie in no class folder: {some_of(loose)}.")
        store = store.only(np.flatnonzero(~is_loose).tolist())
        used, codes = np.unique(codes[~is_loose], return_inverse=True)
        labels = [labels[code] for code in used]
    inside = places[0].folders() if len(places) == 1 and not depth else []
    if empty := sorted({folder.name for folder in inside} - {*labels, places[0].stem}):
        said.findings.ignore(f"{source}: {some_of(empty)}", "no images", 0)
        said.findings.warn(f"{source}: not classes, as they hold no images: {some_of(empty)}.")
    return named_split(source, store, labels, codes)


def _wrappers(paths: Sequence[Sequence[str]], said: Description) -> int:
    """How many folders enclose all the class folders, as when an archive is unpacked into one."""
    depth = 0
    while (
        len(names := {path[depth] for path in paths if len(path) > depth}) == 1
        and class_name(names.pop()) not in said.known_classes
        and sum(len(path) > depth + 1 for path in paths) > sum(len(p) == depth + 1 for p in paths)
    ):
        depth += 1
    return depth


def _check_links(
    store: Files, codes: np.ndarray, labels: Sequence[str], links: dict[int, str]
) -> None:
    """Refuses a folder or a file that links put under two classes."""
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
