"""Finds the image files that a table names."""

from __future__ import annotations

import functools
import os
import posixpath
from pathlib import Path
from typing import Iterable, Sequence

from swin.data.errors import opts
from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, has_image_name, matches, mentions
from swin.data.io.paths import DataPath
from swin.data.io.stores import ArchiveStore, EncodedStore, Files, Member, Names
from swin.data.sources.folders import check_readable, image_names
from swin.data.spec import DataSpec, Diagnostics
from swin.errors import InputError, counted, some_of

_SAMPLED_NAMES = 256


def tidy(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


class Index:
    """Finds images by the end of their paths, with or without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        for path in dict.fromkeys(paths):
            *folders, stem = filenames.without_image_extension(path).split("/")
            for key in (stem, *(f"{folder}/{stem}" for folder in folders[-1:])):
                self._by_stem.setdefault(key, []).append(path)

    def find(self, name: str) -> list[str]:
        """Return the paths that fit a name, which may be longer than they are."""
        stem = filenames.without_image_extension(name)
        parts = stem.split("/")
        found = []
        for path in self._by_stem.get("/".join(parts[-2:]), ()):
            own = path if stem != name else filenames.without_image_extension(path)
            if f"/{own}".endswith(f"/{name}") or name.endswith(f"/{own}"):
                found.append(path)
        return found


class _Folders:
    """Some folders in which to look for images, all on disk or all in one archive."""

    def __init__(self, paths: Sequence[DataPath]) -> None:
        self.paths = paths
        top = Path(os.path.commonpath([folder.path for folder in paths]))
        self.top = DataPath(top, paths[0].archive)

    @functools.cached_property
    def index(self) -> Index:
        """The index of their images, whose paths start with the name of `top`."""
        return Index(
            posixpath.normpath(f"{self.top.name}/{os.path.relpath(p.path, self.top.path)}/{name}")
            for p in self.paths
            for name in image_names(p)
        )

    def find(self, name: str) -> list[str]:
        return [path.partition("/")[2] for path in self.index.find(name)]


class Lookup:
    """Finds a table's images in DATA.IMAGE_DIRS, or beside it, in `own`, and then anywhere."""

    def __init__(
        self,
        table: DataPath,
        root: DataPath,
        own: Sequence[DataPath],
        spec: DataSpec,
        diagnostics: Diagnostics,
    ) -> None:
        self.table = table
        self.root = root
        self.spec = spec
        self.diagnostics = diagnostics
        self._own = own
        is_overruled = own and "image_dirs" in spec.inherited
        names = () if is_overruled else spec.image_dirs
        self._given = [folder for name in names for folder in self._named(name)]
        # With both train_images/ and val_images/ given, an id means the one of its own split.
        own_paths = {folder.path for folder in own}
        if any(folder.path in own_paths for folder in self._given):
            self._given = [
                folder
                for folder in self._given
                if folder.path in own_paths or not matches(mentions(ANY_SPLIT), folder.stem)
            ]

    def _named(self, name: str) -> list[DataPath]:
        found = [folder.opened for folder in self.root.glob(name) if folder.opened.is_folder]
        if not found and "image_dirs" not in self.spec.inherited:
            raise InputError(
                f"DATA.IMAGE_DIRS names {name!r}, which is not a folder in {self.root}. "
                f"That holds {some_of(folder.name for folder in self.root.folders()) or 'none'}."
            )
        return found

    @functools.cached_property
    def _bases(self) -> list[DataPath]:
        """The folders from which the table's names may be paths, as they are written."""
        if self._given:
            return self._given if len(self._given) == 1 else []
        beside = self.table / ".."
        bases = [beside, self.root, *(folder.opened for folder in self._own)]
        return list({str(folder): folder for folder in bases}.values())

    @functools.cached_property
    def _searched(self) -> list[_Folders]:
        if self._given:
            if len({id(folder.archive) for folder in self._given}) > 1:
                raise InputError("DATA.IMAGE_DIRS must lie all on disk, or all in one archive.")
            return [_Folders(self._given)]
        folders = [p for p in self.root.folders() if not matches(mentions(ANY_SPLIT), p.name)]
        own = [folder for folder in self._own if folder.is_folder]
        zips = [folder for folder in self._own if folder.is_archive]
        if not (self.root.archive or self._own):
            zips = self.root.files(r"(.*[_-])?(images?|imgs?|photos)\.(zip|tar)")
        choices = [own, *([folder.opened] for folder in zips), folders, [self.root]]
        return [_Folders(paths) for paths in choices if paths]

    def is_file(self, name: str) -> bool:
        return bool(name) and any(
            base.has_file(tidy(name)) and base.is_image(tidy(name)) for base in self._bases
        )

    def knows(self, name: str) -> bool:
        name = tidy(name)
        return self.is_file(name) or any(folders.find(name) for folders in self._searched)

    def is_within(self, name: str, paths: Sequence[DataPath]) -> bool:
        starts = tuple(f"{folder}/" for folder in paths)
        return any(
            f"{folders.top}/{path}".startswith(starts)
            for folders in self._searched
            for path in folders.find(name)
        )

    def store(self, names: Names) -> EncodedStore:
        """Return the named images. A name that leads nowhere stays, as an unreadable image."""
        sample = [names[row] for row in range(0, len(names), -(-len(names) // _SAMPLED_NAMES))]
        found = 0
        base = self.root
        for folder in self._bases:
            if (count := sum(map(folder.has_file, sample))) > found:
                found, base = count, folder
            if found == len(sample):
                return store_in(base, names)
        best = None
        for folders in [] if found and "/" in sample[0] else self._searched:
            if (count := sum(bool(folders.find(name)) for name in sample)) > found:
                found, best = count, folders
            if found == len(sample):
                break
        if not found:
            raise InputError(
                f"{self.table} lists files that are not there, such as {names[0]!r}. Its paths "
                f"must be relative to {self.root}, or to a folder in DATA.IMAGE_DIRS."
            )
        if best:
            return store_in(best.top, self._resolved(names, best))
        return store_in(base, names)

    def _resolved(self, names: Names, folders: _Folders) -> Names:
        resolved = Names()
        missing = []
        for name in names:
            paths = folders.find(name)
            if len(paths) > 1:
                one, other = (
                    os.path.relpath(folders.top.path / p, self.root.path) for p in paths[:2]
                )
                is_apart = os.path.dirname(one) != os.path.dirname(other)
                keys = opts("DATA.IMAGE_DIRS", os.path.dirname(one) or ".")
                raise InputError(
                    f"{self.table}: {name!r} could be {one} or {other}. Write the whole path"
                    + (f", or say where the images are, such as {keys}." if is_apart else ".")
                )
            resolved.append(paths[0] if paths else name)
            if not paths:
                missing.append(name)
        if missing and missing[-1] == names[len(names) - 1] and not has_image_name(missing[-1]):
            raise InputError(f"{self.table} ends in {missing[-1]!r}, which is no image. Remove it.")
        if missing:
            self.diagnostics.warn(
                f"{self.table} lists {counted(len(missing), 'image')} not found in {folders.top}: "
                f"{some_of(missing, 3)}."
            )
        return resolved


def store_in(base: DataPath, names: Names) -> EncodedStore:
    """Return the files at these paths from `base`, on disk or in an archive."""
    if base.archive is None:
        files = Files(base.path)
        files.names = names
        return files
    members = ArchiveStore(base.inside)
    for name in (name.lstrip("/") for name in names):
        member = base.archive.members.get(posixpath.join(base.inside, name), Member())
        check_readable(member, f"{base}/{name}")
        members.add(name, base.archive.file, member)
    return members
