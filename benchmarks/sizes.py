"""What TRAIN.IMG_SIZES gains: accuracy and time beside a fixed size, or time beside arithmetic."""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

from harness import jpegs_under

import swin

ONCE = {"TRAIN.EVAL_FREQ": 10**6, "SAVE_FREQ": 10**6}


def accuracy(cfg: str, data: Path, sizes: str, seeds: int, opts: list[str]) -> None:
    """Train from scratch with and without the sizes, in turn. Times are those of whole calls."""
    outcomes: dict[str, list[tuple[float, float]]] = {"": [], sizes: []}
    for seed in range(seeds):
        for side in outcomes:
            keys = {
                **ONCE,
                **dict(zip(opts[::2], opts[1::2])),
                "TRAIN.IMG_SIZES": side,
                "SEED": seed,
            }
            with tempfile.TemporaryDirectory() as output:
                start = time.perf_counter()
                run = swin.train(cfg, keys, data=data, output=output)
                outcomes[side].append((run.metrics[-1]["top1"], time.perf_counter() - start))
    print("| Sizes | Top-1 | Each seed | Seconds |\n|---|--:|---|--:|")
    for side, results in outcomes.items():
        scores, seconds = zip(*results)
        each = ", ".join(f"{score:.2f}" for score in scores)
        print(f"| {side or 'fixed'} | {mean(scores):.2f} | {each} | {mean(seconds):.0f} |")


def arithmetic(photos: Path, epochs: int) -> None:
    """Run a shortened `swin_t_fast` with one update an epoch, on made-up classes."""
    paths = jpegs_under(photos)
    batch = {"DATA.BATCH_SIZE": len(paths), "TRAIN.ACCUMULATION_STEPS": 1, "DATA.VAL_SHARE": 0}
    opts: dict[str, Any] = {**ONCE, **batch, "TRAIN.EPOCHS": epochs, "PRINT_FREQ": 1}
    with tempfile.TemporaryDirectory() as scratch:
        for number, path in enumerate(paths):
            link = Path(scratch, "data", str(number % 2), f"{number}.jpg")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
        run = swin.train("swin_t_fast", opts, data=Path(scratch, "data"), output=scratch)
    plan = swin.plan("swin_t_fast", opts)["arithmetic"]
    lines = iter(run.metrics)
    print("| Size | Images/s | Waiting for data |\n|--:|--:|--:|")
    total = 0.0
    for row in plan["sizes"]:
        updates = [next(lines) for _ in range(round(row["epochs"]))]
        seconds = [len(paths) / line["images_per_s"] for line in updates]
        waiting = mean(line["data_wait"] for line in updates)
        print(f"| {row['size'][0]} | {len(paths) / mean(seconds):.1f} | {waiting:.0%} |")
        total += sum(seconds)
    predicted = plan["full_size_epochs"] * mean(seconds)
    print(f"\n{total:.0f} s, where the arithmetic at the last size's rate gives {predicted:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    first = commands.add_parser("accuracy")
    first.add_argument("cfg")
    first.add_argument("data", type=Path)
    first.add_argument("sizes", help="such as 16,24,32")
    first.add_argument("--seeds", type=int, default=3)
    first.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE")
    second = commands.add_parser("arithmetic")
    second.add_argument("photos", type=Path, help="a folder of about 100 JPEGs")
    second.add_argument("--epochs", type=int, default=12, help="a multiple of 6")
    arguments = vars(parser.parse_args())
    logging.getLogger("swin").setLevel("ERROR")
    {"accuracy": accuracy, "arithmetic": arithmetic}[arguments.pop("command")](**arguments)


if __name__ == "__main__":
    main()
