"""Class folders, and telling images from what else lies in a folder."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Iterator

from swin.data.split import NamedLabels, Split
from swin.data.stores import Files
from swin.errors import InputError, some_of

log = logging.getLogger(__name__)

_JUNK = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|#recycle|\$RECYCLE\.BIN|RECYCLER|System Volume Information"
    r"|lost\+found|PaxHeaders?(\.\d+)?|Thumbs\.db|ehthumbs\.db|desktop\.ini|Icon\r|~\$.*|.*~"
    r"|.*Zone\.Identifier|.*\.(bak|tmp|part|crdownload)",
    re.IGNORECASE | re.DOTALL,
)
_IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|apng|gif|bmp|tiff?|webp|avif|hei[cf]|jp2|j2k|p[bgpn]m|tga)$", re.I
)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP"
    rb"|.{4}ftyp(avi[fs]|hei[cx]|mif1)|\0\0\0\x0cjP  |P[1-6]\s+[\d#]",
    re.DOTALL,
)


def is_junk(name: str) -> bool:
    """What operating systems, editors and archivers leave behind."""
    return _JUNK.fullmatch(name) is not None


def has_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def is_image(entry: os.DirEntry[str]) -> bool:
    """By its name, so that a broken image is reported, or else by its first bytes."""
    if has_image_name(entry.name):
        return not entry.is_dir()
    if not entry.is_file():
        return False
    try:
        with open(entry, "rb") as file:
            return _IMAGE_START.match(file.read(16)) is not None
    except OSError:
        return False


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted((e for e in found if not is_junk(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None


def images_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Paths at any depth, in torchvision's order. A link back to a parent is not followed."""
    real = os.path.realpath(folder)
    if real in above:
        return
    found = entries(folder)
    yield from (entry.path for entry in found if is_image(entry))
    for entry in found:
        if entry.is_dir():
            yield from images_under(entry.path, above | {real})


def read_class_folders(root: Path) -> Split:
    store, labels, empty = Files(root), NamedLabels(), []
    found = entries(root)
    prefix = len(os.path.join(root, ""))
    for entry in found:
        if entry.is_dir():
            before = len(store.names)
            for path in images_under(entry.path, frozenset({os.path.realpath(root)})):
                store.names.append(path[prefix:])
                labels.append(entry.name)
            if len(store.names) == before:
                empty.append(entry.name)
        elif entry.is_symlink() and not os.path.exists(entry):
            raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
    loose = [entry.name for entry in found if is_image(entry)]
    if not len(store.names):
        raise InputError(
            f"{root} holds images but no class folders, so they have no labels. Put them in a "
            f"folder per class, or list paths and classes in {root.name}.csv beside it."
            if loose
            else f"{root} holds no images. It needs a folder of images for each class."
        )
    if loose:
        log.warning(f"{root}: left out, as they lie in no class folder: {some_of(loose)}.")
    if empty:
        log.warning(f"{root}: not classes, as they hold no images: {some_of(empty)}.")
    return labels.split(str(root), store)
