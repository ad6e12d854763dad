"""Splits Fashion-MNIST's training set in two, so that a recipe is chosen without the test set.

python benchmarks/fashion_holdout.py FASHION_DIR OUT_DIR
swin train --cfg fashion_mnist --data-path OUT_DIR
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from swin.data.sources.builtin import read_idx

HELD_OUT = 10_000


def write_idx(folder: Path, stem: str, images: np.ndarray, labels: np.ndarray) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind, values in (("images", images), ("labels", labels)):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (folder / f"{stem}-{kind}-idx{values.ndim}-ubyte").write_bytes(header + values.tobytes())


def read_split(folder: Path, stem: str) -> tuple[np.ndarray, np.ndarray]:
    return read_idx(folder, f"{stem}-images", 3), read_idx(folder, f"{stem}-labels", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    images, labels = read_split(args.source, "train")
    write_idx(args.out, "train", images[:-HELD_OUT], labels[:-HELD_OUT])
    write_idx(args.out, "t10k", images[-HELD_OUT:], labels[-HELD_OUT:])


if __name__ == "__main__":
    main()
