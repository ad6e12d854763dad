"""Time and memory from a label list of ImageNet's or ImageNet-22k's size to a run's two splits."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import swin
from swin.config import load
from swin.run.resolve.data import training_data

VAL_ROWS = 50_000
FORMATS = {
    "csv": ("{}.csv", "{image},{name}\n"),
    "txt": ("{}.txt", "{image} {number}\n"),
    "json": ("whole_map_{}.txt", '{mark}["{image}", {number}]'),
}


def write_table(folder: Path, split: str, form: str, rows: range, classes: int) -> None:
    """The classes take turns, so all rows need sorting. Only the first image exists."""
    file_name, line = FORMATS[form]
    with (folder / file_name.format(split)).open("w") as file:
        for row in rows:
            name = f"n{row % classes:08}"
            image = f"{name}/{name}_{row}.JPEG"
            mark = "[" if row == rows[0] else ","
            file.write(line.format(image=image, name=name, number=row % classes, mark=mark))
            if row == rows[0]:
                (folder / name).mkdir(exist_ok=True)
                (folder / image).write_text(image)
        file.write("]" if form == "json" else "")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def private_megabytes() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) * 1024 / 1e6


def measure(folder: Path) -> None:
    cfg = load("swin_t", ["DATA.DATA_PATH", str(folder)])
    before, start = peak_megabytes(), time.process_time()
    split = training_data(cfg)[1].train
    seconds, megabytes = time.process_time() - start, peak_megabytes() - before
    print(f" {seconds:.1f} | {megabytes:,.0f} |", end="", flush=True)

    def worker() -> None:
        for index in range(0, len(split), 7):
            split.location(index)
        print(f" {private_megabytes():,.0f} |", flush=True)

    in_a_process(worker)


def in_a_process(target: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_300_000, 14_000_000])
    parser.add_argument("--format", choices=FORMATS, default="csv")
    args = parser.parse_args()
    print(f"{Path(swin.__file__).parent}\n")
    print("| Rows | Validation | CPU seconds | Peak MB | MB that a worker adds |")
    print("|--:|---|--:|--:|--:|")
    for rows in args.rows:
        classes = 21_841 if rows > 2_000_000 else 1000
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_table(folder, "train", args.format, range(rows), classes)
            print(f"| {rows:,} | held out |", end="", flush=True)
            in_a_process(measure, folder)
            write_table(folder, "val", args.format, range(rows, rows + VAL_ROWS), classes)
            print(f"| {rows:,} | its own table |", end="", flush=True)
            in_a_process(measure, folder)


if __name__ == "__main__":
    main()
