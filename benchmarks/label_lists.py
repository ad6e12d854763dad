"""Start-up time and memory for label lists of ImageNet's and ImageNet-22k's sizes."""

from __future__ import annotations

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

from swin.data.discover import TRAIN, DataFolder

SIZES = ((1_300_000, 1000), (14_000_000, 21_841))  # rows, classes


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def private_megabytes() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) * 1024 / 1e6


def measure(folder: Path) -> None:
    before, start = peak_megabytes(), time.perf_counter()
    split = DataFolder(folder).find(TRAIN)
    assert split is not None
    split.fingerprint()
    seconds, megabytes = time.perf_counter() - start, peak_megabytes() - before
    print(
        f"| {len(split):,} | {seconds:.1f} | {megabytes:,.0f} |",
        end="",
        flush=True,
    )

    def worker() -> None:
        for index in range(0, len(split), 7):
            split.location(index)
        print(f" {private_megabytes():,.0f} |", flush=True)

    in_a_process(worker)


def in_a_process(target: object, *arguments: object) -> None:
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    process.join()


def main() -> None:
    print("| rows | seconds | peak MB | MB that a worker adds |\n|--:|--:|--:|--:|", flush=True)
    for rows, classes in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "n00000000").mkdir()
            (folder / "n00000000/n00000000_0.JPEG").write_text("the one file that must exist")
            with (folder / "train.csv").open("w") as file:
                for row in range(rows):
                    name = f"n{row % classes:08}"
                    file.write(f"{name}/{name}_{row}.JPEG,{name}\n")
            in_a_process(measure, folder)


if __name__ == "__main__":
    main()
