"""Recognizes images, tables, data splits and system clutter by the names of files and folders."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

# A split is identified by the pattern of its usual names.
TRAIN, VAL, TEST = "train(ing)?", "val(id|idation)?", "test(ing)?"
ANY_SPLIT = f"{TRAIN}|{VAL}|{TEST}"
PART = r"(.*[_. -])?(k?fold|split|part|batch|shard|chunk)[_. -]?\d+"
TABLE = r"\.(csv|tsv|txt|jsonl|parquet)"
TAR = r"\.(tar(\.\w+)?|tgz)"
ARCHIVE = rf"(\.zip|{TAR})"

_JUNK_FOLDER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|#recycle|\$RECYCLE\.BIN|(?-i:RECYCLER)"
    r"|System Volume Information|lost\+found|PaxHeaders?(\.\d+)?",
    re.IGNORECASE | re.DOTALL,
)
_JUNK_FILE = re.compile(
    r"\..*|Thumbs\.db|ehthumbs\.db|desktop\.ini|Icon\r|~\$.*|.*~"
    r"|.*Zone\.Identifier|.*\.(bak|tmp|part|crdownload)",
    re.IGNORECASE | re.DOTALL,
)
IMAGE_EXTENSION = (
    r"\.(?:jpe?g|jpe|jfif|png|apng|gif|bmp|tiff?|webp|avif|hei[cf]|jp2|j2k|p[bgpn]m|tga|dcm|dicom)"
)
UNREAD_FORMAT = (
    r".*\.(mh[ad]|nrrd|nii(\.gz)?|svs|ndpi|cr[23]|nef|arw|dng|raw|psd|svg|exr|jxl|fits|npy)"
)
_IMAGE_NAME = re.compile(IMAGE_EXTENSION + "$", re.IGNORECASE)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP"
    rb"|.{4}ftyp(avi[fs]|hei[cx]|mif1)|\0\0\0\x0cjP  |P[1-6]\s+[\d#]",
    re.DOTALL,
)
_NOTES = r".*\.(txt|csv|tsv|jsonl?|xml|md|cls|ya?ml|html?|log|py|ipynb|xmp|aae)|(readme|licen).*"


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL) is not None


def mentions(split: str) -> str:
    """Extend the regex of a data split's names to match names like `seg_train` or `train2017`."""
    return rf"(.*[_. -])?({split})(set|data|images|imgs|labels|[_. \d-].*)?"


def is_junk(name: str, folder: bool = False) -> bool:
    """Return whether a file or folder name is hidden, or clutter from an OS, editor or archiver."""
    return (_JUNK_FOLDER if folder else _JUNK_FILE).fullmatch(name) is not None


def has_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def without_image_extension(name: str) -> str:
    return _IMAGE_NAME.sub("", name)


def stem(path: str) -> str:
    return without_image_extension(path.rpartition("/")[2])


def starts_as_image(content: bytes) -> bool:
    return _IMAGE_START.match(content) is not None


def is_note(name: str) -> bool:
    """Return whether `name` is a kind of text file common beside images, like a README or XML."""
    return matches(_NOTES, name)


def is_table(path: Path) -> bool:
    return matches(f".*{TABLE}", path.name) and not path.is_dir()


def tidy(path: str) -> str:
    """Normalize a path from a table, which may be Windows' or a labelling server's URL."""
    if "?d=" in path:  # as Label Studio serves local files
        path = unquote(path.partition("?d=")[2])
    elif "://" in path:
        path = unquote(re.sub(r"^\w+://[^/]*|\?.*", "", path))
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path
