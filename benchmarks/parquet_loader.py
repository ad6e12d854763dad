"""Compares the training loader on the same JPEGs as Hugging Face's Parquet and as a tar.

The two take turns, and times are CPU seconds. It needs 300 KB of temporary disk for each image.
"""

from __future__ import annotations

import argparse
import io
import itertools
import os
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Iterator

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image
from workloads import training_loader

CLASSES = 10
GROUP_ROWS = 1000  # of 100 KB each
SHARD_GROUPS = 5
BATCH = 100
DISTINCT = 200  # Copies of these differ in the bytes after the JPEG's end.


def jpeg(rng: np.random.Generator) -> bytes:
    """Return a 500 x 375 image with enough noise to take about 100 KB."""
    coarse = Image.fromarray(rng.integers(40, 216, (12, 16, 3), np.uint8)).resize((500, 375))
    pixels = np.asarray(coarse) + rng.normal(0, 15, (375, 500, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        out := io.BytesIO(), "JPEG", quality=90
    )
    return out.getvalue()


def write_both(folder: Path, images: int) -> None:
    rng = np.random.default_rng(0)
    distinct = [jpeg(rng) for _ in range(DISTINCT)]
    rows = (
        {
            "image": {"bytes": distinct[n % DISTINCT] + b"%d" % n, "path": f"{n:07}.jpg"},
            "label": f"class{rng.integers(CLASSES)}",
        }
        for n in range(images)
    )
    for name in ("tar", "parquet"):
        (folder / name).mkdir()
    shards = -(-images // (GROUP_ROWS * SHARD_GROUPS))
    with tarfile.open(folder / "tar/train.tar", "w") as tar:
        for shard in range(shards):
            part = list(itertools.islice(rows, GROUP_ROWS * SHARD_GROUPS))
            path = folder / f"parquet/train-{shard:05}-of-{shards:05}.parquet"
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), path, GROUP_ROWS)
            for row in part:
                member = tarfile.TarInfo(f"{row['label']}/{row['image']['path']}")
                member.size = len(row["image"]["bytes"])
                tar.addfile(member, io.BytesIO(row["image"]["bytes"]))


def epoch(path: Path) -> Iterator[torch.Tensor | None]:
    """Yield once after opening the data, and then each batch's images."""
    loader = training_loader(path, BATCH)
    yield None
    for batch, _ in loader.batches(range(loader.steps_per_epoch)):
        yield batch.images


def measure(folder: Path, images: int) -> None:
    epochs = {name: epoch(folder / name) for name in ("tar", "parquet")}
    seconds: dict[str, list[float]] = {name: [] for name in epochs}
    for turn in range(images):
        batches = []
        for name in list(epochs)[:: -1 if turn % 2 else 1]:
            start = time.process_time()
            batches += itertools.islice(epochs[name], 1)
            seconds[name].append(time.process_time() - start)
        if not batches:
            break
        if turn and not torch.equal(*batches):
            raise SystemExit(f"Batch {turn} differs between the two sources.")
    tar, parquet = (np.array(seconds[name]) for name in ("tar", "parquet"))
    loaded = (turn - 1) * BATCH
    print(
        f"| {images:,} | {tar[0]:.1f} | {parquet[0]:.1f} | {1e3 * tar[1:].sum() / loaded:.2f} "
        f"| {1e3 * parquet[1:].sum() / loaded:.2f} | {parquet[1:].sum() / tar[1:].sum():.2f} "
        f"| {parquet.sum() / tar.sum():.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[2000, 20_000])
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Images | Start, tar (s) | Start, Parquet (s) | Tar (ms/image) | Parquet (ms/image) "
        "| Ratio | Ratio with the start |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for images in args.images:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            write_both(Path(scratch), images)
            # This loads the libraries, which would otherwise count against the first side.
            list(itertools.islice(epoch(Path(scratch, "tar")), 2))
            measure(Path(scratch), images)


if __name__ == "__main__":
    main()
