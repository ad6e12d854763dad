"""Provides the built-in data sets: Fashion-MNIST from its idx files, and synthetic noise."""

from __future__ import annotations

import gzip
import lzma
import zlib
from pathlib import Path

import numpy as np

from swin.data.io.stores import ArrayStore, SyntheticStore
from swin.data.split import Split
from swin.errors import InputError
from swin.utils.seeding import Stream, generator

SAMPLE = Path(__file__).parent / "fashion_sample"
# In the order of the labels in the files. Slashes and spaces would not suit a class folder.
FASHION_CLASSES = [
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle-boot",
]  # fmt: skip

_UNPACK = {".gz": gzip.decompress, ".xz": lzma.decompress}


def idx_folder(root: Path) -> Path | None:
    """Return `root` or its torchvision subfolder if it has Fashion-MNIST's idx files, or None."""
    folders = (root, root / "raw", root / "FashionMNIST" / "raw")
    return next((folder for folder in folders if any(folder.glob("*idx[13]-ubyte*"))), None)


def read_idx(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    name = f"{stem}-idx{dimensions}-ubyte"
    path = next((p for end in ("", *_UNPACK) if (p := folder / f"{name}{end}").is_file()), None)
    if path is None:
        raise InputError(f"{folder} lacks {name} or {name}.gz, one of Fashion-MNIST's four files.")
    try:
        content = _UNPACK.get(path.suffix, bytes)(path.read_bytes())
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("its first bytes are wrong")
        shape = np.frombuffer(content, ">u4", dimensions, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is not a whole idx file ({error}). Copy it again.") from None


def fashion(folder: Path, training: bool) -> Split:
    stem = "train" if training else "t10k"
    pixels = read_idx(folder, f"{stem}-images", 3)
    labels = read_idx(folder, f"{stem}-labels", 1)
    if len(pixels) != len(labels) or labels.max(initial=0) >= len(FASHION_CLASSES):
        raise InputError(
            f"{folder}: {stem} has {len(pixels):,} images and {len(labels):,} labels up to "
            f"{labels.max(initial=0)}. Fashion-MNIST has one label from 0 to 9 for each image."
        )
    source = "the bundled Fashion-MNIST sample" if folder == SAMPLE else str(folder)
    return Split(source, ArrayStore(stem, pixels), labels.astype(np.int32), FASHION_CLASSES, True)


def synthetic(training_images: int, classes: int, seed: int, training: bool) -> Split:
    count = training_images if training else max(1, training_images // 10)
    labels = generator(seed, Stream.SYNTHETIC, 2 + training).integers(classes, size=count)
    names = [str(number) for number in range(classes)]
    return Split(
        "synthetic noise", SyntheticStore(seed, int(training)), labels.astype(np.int32), names, True
    )
