"""Cuts the bundled sample from the full Fashion-MNIST: the first images of each class.

python scripts/cut_fashion_sample.py /usr/share/datasets/fashion-mnist
"""

import argparse
import lzma
from pathlib import Path

import numpy as np

from swin.data.sources.builtin import FASHION_CLASSES, SAMPLE, read_idx

PER_CLASS = {"train": 600, "t10k": 100}


def write_idx(stem: str, values: np.ndarray) -> None:
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    path = SAMPLE / f"{stem}-idx{values.ndim}-ubyte.xz"
    path.write_bytes(lzma.compress(header + values.tobytes(), preset=9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four idx files")
    folder = parser.parse_args().folder
    for stem, count in PER_CLASS.items():
        images, labels = (
            read_idx(folder, f"{stem}-images", 3),
            read_idx(folder, f"{stem}-labels", 1),
        )
        firsts = [np.flatnonzero(labels == label)[:count] for label in range(len(FASHION_CLASSES))]
        chosen = np.sort(np.concatenate(firsts))
        write_idx(f"{stem}-images", images[chosen])
        write_idx(f"{stem}-labels", labels[chosen])


if __name__ == "__main__":
    main()
