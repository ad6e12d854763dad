"""Splits Fashion-MNIST's training set in two, so that a recipe is chosen without the test set.

python benchmarks/fashion_holdout.py FASHION_DIR OUT_DIR
swin train --cfg fashion_mnist --data-path OUT_DIR
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from swin.data.builtin import read_idx

HELD_OUT = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for kind, dimensions in (("images", 3), ("labels", 1)):
        values = read_idx(args.source, f"train-{kind}", dimensions)
        for stem, part in (("train", values[:-HELD_OUT]), ("t10k", values[-HELD_OUT:])):
            header = bytes([0, 0, 8, dimensions]) + np.array(part.shape, ">u4").tobytes()
            (args.out / f"{stem}-{kind}-idx{dimensions}-ubyte").write_bytes(header + part.tobytes())


if __name__ == "__main__":
    main()
